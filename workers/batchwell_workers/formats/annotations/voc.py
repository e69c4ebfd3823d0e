"""Pascal VOC's XML files, each of which lists the objects in one image."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from batchwell.errors import ConfigError, printable, suggest
from batchwell_workers.formats.annotations.objects import Objects, ObjectsBuilder, save_names
from batchwell_workers.storage import layout, placeholders
from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.index import IndexBuilder

MAX_FILE = 16 << 20

_AHEAD = 256  # remote files that are fetched together


class VocObject(NamedTuple):
    name: str
    corners: tuple[float, ...]
    is_difficult: bool


class VocFile(NamedTuple):
    size: tuple[float, float]  # the height and the width, or 0 where the file does not say
    objects: list[VocObject]


def parse(data: bytes) -> VocFile:
    """Parse one file. Only the root's own `object` elements count, and not the `part` elements inside them."""
    root = _tree(data)
    if root.tag.lower() != "annotation":
        raise ValueError(f"its root element is <{root.tag:.40}>, and Pascal VOC's is <annotation>")
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        if not (name := element.findtext("name", "").strip()):
            raise ValueError(f"its object {number} has no <name>")
        left, top, right, bottom = (
            _number(element, f"bndbox/{tag}", f"its object {number}") for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        if right < left or bottom < top:
            raise ValueError(f"its object {number} has an xmax or a ymax that is less than its xmin or ymin")
        # VOC numbers the pixels from 1, and a box includes its last. Many tools write 0 for the image's edge.
        corners = (left - 1 if left else 0, top - 1 if top else 0, right, bottom)
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        objects.append(VocObject(name, corners, is_difficult))
    height, width = (
        _number(root, path, "it") if root.findtext(path, "").strip() else 0 for path in ("size/height", "size/width")
    )
    return VocFile((height, width), objects)


def _tree(data: bytes) -> Element:
    def refuse_entity(name: str, *_: object) -> None:
        raise ValueError(f"it declares the entity {name!r:.40}, and entities are not expanded")

    if stand_in := placeholders.describe(data):
        raise ValueError(f"it {stand_in}")
    parser, builder = expat.ParserCreate(), TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse_entity
    try:
        parser.Parse(data.lstrip().rstrip(b"\x1a"), True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"it is not valid XML in UTF-8 or in the encoding that it declares: {error}") from None
    return builder.close()


def _number(element: Element, path: str, owner: str) -> float:
    text = element.findtext(path)
    try:
        if abs(number := float(text or "")) <= 1e9:
            return number
    except ValueError:
        pass
    raise ValueError(f"{owner} has no <{path}>" if text is None else f"{owner} has {text!r:.40} as its <{path}>")


def _parse_all(items: Sequence[Item], index: IndexBuilder) -> Iterator[VocFile | ValueError]:
    """Yield what each file holds, or why it cannot be read. A missing file has no objects."""
    for at, item in enumerate(items):
        if not at % _AHEAD:
            index.progress("reading the XML files", at, len(items))
            item.folder.expect(each.whole() for each in items[at : at + _AHEAD] if 0 <= each.stamp.size <= MAX_FILE)
        try:
            if item.stamp.size > MAX_FILE:
                raise ValueError(f"it has {item.stamp.size:,} bytes; the limit is {MAX_FILE:,}")
            yield parse(item.whole().read()) if item.stamp.size >= 0 else VocFile((0, 0), [])
        except ValueError as error:
            yield ValueError(str(error))  # without the traceback, which holds the file's bytes
        except OSError as error:
            raise ConfigError(f"cannot read {item}: {error.strerror}.") from None


def scan(items: Sequence[Item], classes: Sequence[str] | None, may_grow: bool, index: IndexBuilder) -> None:
    """Store the objects of these files, one for each sample. `may_grow` says that the source has a snapshot."""
    files = list(_parse_all(items, index))
    if classes is None:
        classes = sorted(_names(files) | _names(list(_parse_all(_other_files(items), index))))
        if may_grow:
            raise ConfigError(
                "a new XML file with a new class would change the labels in a snapshot's earlier epochs. Set "
                f"box_classes = {printable(json.dumps(classes, ensure_ascii=False))} on an `images` source."
            )
    labels = {name: label for label, name in enumerate(classes)}
    objects = ObjectsBuilder(len(items), "box_labels", "difficult")
    for entry, (item, file) in enumerate(zip(items, files, strict=True)):
        if isinstance(file, ValueError):
            objects.bad[entry] = f"{item}: {file}"
        elif unknown := [each.name for each in file.objects if each.name not in labels]:
            hint = suggest(unknown[0], classes) if not objects.bad else ""  # too slow to work out for every file
            objects.bad[entry] = f"{item}: its class {unknown[0]!r:.80} is not in box_classes. {hint}".rstrip(". ")
        else:
            objects.sizes[entry] = file.size
            for each in file.objects:
                objects.add(entry, each.corners, labels[each.name], each.is_difficult)
    objects.save(index, np.arange(len(items)), lambda entry, _: f"one in {items[entry]}")
    index.add_to_fingerprint(b"".join(map(Objects(index.opened()).digest, range(len(items)))))
    save_names(index, "box classes", dict(enumerate(classes)))


def _names(files: Sequence[VocFile | ValueError]) -> set[str]:
    return {each.name for file in files if isinstance(file, VocFile) for each in file.objects}


def _other_files(items: Sequence[Item]) -> list[Item]:
    """Return the XML files of the data set's other splits, so that all splits give a class the same number."""
    own, others = {_place(item) for item in items}, []
    # A pattern such as "../xml/{stem}.xml" leads out of the images' folder.
    parts = next(item.name for item in items if item.stamp.size >= 0).split("/")
    folder = items[0].folder
    for part in parts[:-1] if ".." in parts else ():
        folder = folder.at(part)
    for each in _in_all_splits(folder):
        others += each.all_items(lambda name: layout.suffix(name) == ".xml")
    return [item for item in others if _place(item) not in own]


def _place(item: Item) -> str:
    return posixpath.normpath(item.folder.show(item.name))


def _in_all_splits(folder: Folder) -> list[Folder]:
    """Return a folder such as `xml/train` or `train/xml` with its like in the other splits, or else it alone."""
    parent = folder.at("..")
    if layout.is_split(folder.name):
        return [parent.at(name) for name in parent.subfolders() if layout.is_split(name)]
    if layout.is_split(parent.name):
        return [split.at(folder.name) for split in _in_all_splits(parent) if folder.name in split.subfolders()]
    return [folder]
