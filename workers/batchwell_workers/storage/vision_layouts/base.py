"""What the readers of all layouts share."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from batchwell.errors import printable
from batchwell_workers.storage import files, layout
from batchwell_workers.storage.folders import Folder, Item

Table = dict[str, Any]  # of a config

LETTERBOX: Table = {"op": "letterbox", "size": 640}
RESIZE: Table = {"op": "resize", "size": [512, 512]}
FLIP: Table = {"op": "flip"}
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")

_PIECES, _PIECE = 8, 64 << 10  # of a file that is searched for a word


class Part(NamedTuple):
    """One stream of a layout."""

    source: Table
    fit: Table | None  # the op that brings its images to one size; None for the usual ops of classification
    flip: Table | None = FLIP  # the op that mirrors them in training, unless that would confuse left and right

    def stream(self, is_held_out: bool) -> Table:
        ops: list[Table] | str = "val" if is_held_out else "train"
        if self.source["type"] == "mix":
            ops = []
        elif self.fit:
            ops = [self.fit, self.flip] if self.flip and not is_held_out else [self.fit]
        return {"source": self.source, "ops": ops, "shuffle": not is_held_out}


class Layout(NamedTuple):
    """How a data set is laid out, and how each of its splits is read."""

    name: str
    parts: dict[str, Part]  # by stream
    lacks: str = ""  # why its annotations are not read, as a phrase

    def streams(self, folder: str = "") -> dict[str, Table]:
        """Return the `streams` of a config. `folder` is the root's name, which tells a split that is served alone."""
        splits = {name: layout.split_of(name) or folder.lower() for name in self.parts}
        return {name: part.stream(splits[name] in layout.HELD_OUT_WORDS) for name, part in self.parts.items()}

    def config(self) -> str:
        """Return the same as the text of a .toml config."""
        return "\n\n".join(
            "\n".join([f"[streams.{name}]", *(f"{key} = {_toml(value)}" for key, value in stream.items())])
            for name, stream in self.streams().items()
        )


def images(folder: Folder, **keys: Any) -> Table:
    return {"type": "images", "path": str(folder), **keys, "classes": False}


def images_alone(name: str, folder: Folder, lacks: str) -> Layout:
    splits = {stream_name(split): folder.at(split) for split in layout.split_folders(folder.subfolders())}
    return Layout(name, {key: Part(images(at), RESIZE) for key, at in (splits or {"default": folder}).items()}, lacks)


def mirrored(folder: Folder, key: str, annotations: Folder, fit: Table) -> dict[str, Part]:
    """Return the streams of images whose annotations are in a parallel folder tree."""
    annotated = annotations.subfolders()
    splits = [name for name in layout.split_folders(folder.subfolders()) if name in annotated]
    pairs = {stream_name(name): (folder.at(name), annotations.at(name)) for name in splits}
    pairs = pairs or {"default": (folder, annotations)}
    return {name: Part(images(own, **{key: str(theirs)}), fit) for name, (own, theirs) in pairs.items()}


def of_each_split(root: Folder, reader: Callable[[Folder, list[str]], Layout | None]) -> Layout | None:
    """Join the layouts of the split folders in `root`. `reader` takes a folder and the names of its subfolders."""
    found = {}
    for name in layout.split_folders(root.subfolders()):
        if (own := reader(root.at(name), root.at(name).subfolders())) and len(own.parts) == 1:
            found[stream_name(name)] = own
    if not found:
        return None
    parts = {name: part for name, own in found.items() for part in own.parts.values()}
    return Layout(next(iter(found.values())).name, parts, max(own.lacks for own in found.values()))


def stream_name(folder: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", folder)


def first_folder(root: Folder, inside: list[str], known: Collection[str]) -> Folder | None:
    """Return the subfolder with the first of the `known` names that any has, in any case."""
    folders = {name.lower(): name for name in inside}
    return next((root.at(folders[name]) for name in known if name in folders), None)


def first_file(folder: Folder, suffixes: Collection[str] = layout.IMAGE_SUFFIXES) -> str | None:
    """Return the relative path of the first file with one of `suffixes`. Parallel folder trees give matching files."""
    return next((name for name in folder.all_names() if layout.suffix(name) in suffixes), None)


def existing(folder: Folder, names: list[str]) -> list[Item]:
    """Return those of these files that exist."""
    return [Item(folder, name, stamp) for name, stamp in zip(names, folder.stamps(names), strict=True) if stamp]


def excerpt(item: Item) -> bytes:
    """Return a small file, or evenly spaced pieces of a large one, to search for words in ASCII or UTF-16."""
    with files.reading(item):
        return b"".join(span.read() for span in item.pieces(_PIECES, _PIECE)).replace(b"\0", b"")


def mentions(folder: Folder, names: list[str], sign: re.Pattern[bytes]) -> bool:
    """Whether the excerpt of any of these files has a match."""
    return any(sign.search(excerpt(item)) for item in existing(folder, names))


def _toml(value: Any) -> str:
    """Format a value as TOML. JSON's strings, numbers and booleans are also valid TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(printable(value) if isinstance(value, str) else value, ensure_ascii=False)
