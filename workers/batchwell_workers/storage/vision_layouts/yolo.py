"""YOLO's layout, in which `labels` mirrors `images`, and the data.yaml that names its splits and classes."""

import functools
import os
import posixpath
from typing import Annotated, Any

import msgspec

from batchwell.errors import ConfigError, printable
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder, Item, LocalFolder
from batchwell_workers.storage.locations import folder_at
from batchwell_workers.storage.text import decode_text, read_text
from batchwell_workers.storage.vision_layouts import base
from batchwell_workers.storage.vision_layouts.base import Layout, Part

NAME = "a YOLO data set"
YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML = 1 << 20
MAX_CLASSES = 100_000

_MOST_FILES = 32  # that are searched for the one that describes the data set


class _DataYaml(msgspec.Struct):
    train: str | list[str]
    val: str | list[str] = ""
    valid: str | list[str] = ""
    validation: str | list[str] = ""
    test: str | list[str] = ""
    path: str = ""
    names: list[str] | dict[Annotated[int, msgspec.Meta(ge=0, lt=MAX_CLASSES)], str] = []
    kpt_shape: tuple[int, int] | None = None
    flip_idx: list[int] = []


def by_folders(root: Folder, inside: list[str]) -> Layout | None:
    if "images" not in inside or "labels" not in inside or not base.first_file(root.at("labels"), {".txt"}):
        return None
    return Layout(NAME, base.mirrored(root.at("images"), "boxes", root.at("labels"), base.LETTERBOX))


def by_data_yaml(root: Folder) -> Layout | None:
    """Read the YAML file in a data set's root, if exactly one names a training split or is called data.yaml."""
    items = base.existing(root, root.own_files(*YAML_SUFFIXES)[:_MOST_FILES])
    items = [item for item in items if b"train:" in base.excerpt(item)]
    items = [item for item in items if item.name == "data.yaml"] or items
    return _layout(items[0]) if len(items) == 1 else None


def from_data_yaml(path: str) -> Layout:
    """Return the layout that the YAML file at an absolute path or a URL describes."""
    parent, name = layout.split_name(path)
    if not (items := base.existing(folder_at(parent), [name])):
        raise ConfigError(f"{printable(path)} is no file.")
    return _layout(items[0])


def _layout(file: Item) -> Layout:
    data, parts = _parse(file), dict[str, Part]()
    keys: base.Table = {}
    if names := data.names if isinstance(data.names, dict) else dict(enumerate(data.names)):
        keys["box_classes"] = [names.get(label, f"unused {label}") for label in range(max(names) + 1)]
    flip: base.Table | None = base.FLIP
    if data.kpt_shape:
        keys |= {"yolo": "poses", "keypoint_shape": list(data.kpt_shape)}
        swaps = [[one, other] for one, other in enumerate(data.flip_idx) if one < other]
        flip = base.FLIP | {"swap": swaps} if swaps else base.FLIP if data.flip_idx else None
    splits = {"train": data.train, "val": data.val or data.valid or data.validation, "test": data.test}
    for split, given in splits.items():
        entries = [entry for entry in ([given] if isinstance(given, str) else given) if entry not in ("", "null", "~")]
        try:
            sources = [_source(file, data.path, entry) | keys for entry in entries]
        except ConfigError:
            if split != "test":
                raise
            continue  # exports name a test set that they do not have, and its labels are often withheld
        own = [Part(source, base.LETTERBOX, flip) for source in sources]
        parts |= _mixed(split, own) if len(own) > 1 else dict(zip([split], own, strict=False))
    if "train" not in parts:
        raise ConfigError(f"{file} has no folder under its key train.")
    return Layout(NAME, parts)


def _mixed(split: str, parts: list[Part]) -> dict[str, Part]:
    """Return a stream for each of a split's folders, after a mix of them that has each image once in an epoch."""
    children = {f"{split}_{number}": part for number, part in enumerate(parts, 1)}
    counts = {name: _count(part.source) for name, part in children.items()}
    return {split: Part({"type": "mix", "streams": counts}, None), **children}


def _count(source: base.Table) -> int:
    if "image_list" in source:
        parent, name = layout.split_name(source["image_list"])
        return len(_lines(base.existing(folder_at(parent), [name])[0], 1 << 30))
    return sum(layout.suffix(name) in layout.IMAGE_SUFFIXES for name in folder_at(source["path"]).all_names())


def _lines(item: Item, most_bytes: int) -> list[str]:
    return [line.strip() for line in decode_text(item.head(most_bytes), "replace").splitlines() if line.strip()]


def _parse(file: Item) -> _DataYaml:
    import yaml  # here, since it would slow the start of every worker

    text = read_text(file, MAX_YAML, "a YAML file")
    try:
        # This loader keeps every value as text, so a class called `no` stays one, and it obeys no tags.
        document: Any = yaml.load(text, yaml.BaseLoader)
        return msgspec.convert(document, _DataYaml, strict=False, str_keys=True)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid YAML: {error!s:.400}") from None
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{file} is not a YOLO data set's file, with `train`, `val` and `names`: {error}. Batchwell's own configs "
            "are .toml files."
        ) from None


def _source(file: Item, root: str, entry: str) -> base.Table:
    """Return the source for one entry of a split, which is a folder of images or a text file that lists them."""
    keys, entry = {}, entry.replace("\\", "/")
    if layout.suffix(entry) == ".txt":
        folder, name = posixpath.split(entry)
        found = [item for at in _folders(file.folder, root, folder) for item in base.existing(at, [name])]
        if not found or not (lines := _lines(found[0], 4096)):
            raise ConfigError(f"{file} names {entry!r:.200}, which is empty or does not exist.")
        keys["image_list"] = found[0].folder.show(name)
        before, marker, _ = f"/{lines[0]}".replace("\\", "/").rpartition("/images/")
        entry = (before + marker)[1:] or posixpath.dirname(lines[0].replace("\\", "/"))
        places = _folders(found[0].folder, "", entry, least=1) or _folders(file.folder, root, entry)
    else:
        places = _folders(file.folder, root, entry)
    if not places:
        raise ConfigError(f"{file} names the folder {entry!r:.200}, which does not exist. Correct it, or its `path`.")
    images = places[0].at("images") if "images" in places[0].subfolders() else places[0]
    before, marker, after = f"{images}/".rpartition("/images/")
    labels = folder_at(f"{before}/labels/{after}".rstrip("/"))
    if marker and _exists(labels):
        return base.images(images, boxes=str(labels), **keys)
    first = base.first_file(images)
    if first and base.existing(images, [f"{posixpath.splitext(first)[0]}.txt"]):
        return base.images(images, boxes="{stem}.txt", **keys)
    raise ConfigError(
        f"{file} names {images}, which has no labels: neither in a folder `labels`, nor beside its images."
    )


def _folders(beside: Folder, root: str, entry: str, least: int = 2) -> list[Folder]:
    """Return the existing folders that an entry may mean, the likeliest first. `root` is the file's `path`.

    These files are often written for another place: Roboflow's start with a `../` too many, and others hold the paths
    of another machine. So the last parts of the entry, but at `least` this many, are also tried beside the file.
    """
    root, parts = root.replace("\\", "/"), [part for part in entry.split("/") if part not in ("", ".")]
    ends = [entry.removeprefix("../"), *("/".join(parts[start:]) for start in range(1, len(parts) + 1 - least))]
    paths = [posixpath.join(root, entry), entry, posixpath.join("../datasets", root, entry), *ends]
    return list(filter(_exists, (_at(beside, path) for path in paths)))


def _at(folder: Folder, path: str) -> Folder:
    if isinstance(folder, LocalFolder):
        return folder.at(path)
    return functools.reduce(lambda at, part: at.at(part), (p for p in path.split("/") if p not in ("", ".")), folder)


def _exists(folder: Folder) -> bool:
    return (
        os.path.isdir(folder.path) if isinstance(folder, LocalFolder) else folder.name in folder.at("..").subfolders()
    )
