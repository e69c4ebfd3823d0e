"""Recognises the folders of detection and segmentation data sets, which would otherwise be taken for classes."""

import fnmatch
import json
import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from batchwell.errors import ConfigError, printable
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder, LocalFolder

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir")
_MOST_SPLITS = 8  # the most split folders that are inspected
_RESIZE = '{ op = "resize", size = [512, 512] }'
_NAME_FIELDS = '{ op = "rename", fields = { 0 = "image", 1 = "mask" } }'
_NEEDS_TORCHVISION = "reads its images and masks, through torchvision"


class Layout(NamedTuple):
    """How a data set is laid out, and the source that reads each of its splits."""

    name: str
    sources: dict[str, dict[str, Any]]  # by stream
    reads: str  # what those sources read, as a phrase

    def config(self) -> str:
        """Return the text of a .toml config with a stream for each source."""
        streams = []
        for name, source in self.sources.items():
            ops = f"{_NAME_FIELDS}, {_RESIZE}" if source["type"] == "dataset" else _RESIZE
            streams.append(f"[streams.{name}]\nsource = {_toml(source)}\nops = [{ops}]")
        return "\n\n".join(streams)


def refuse(root: Folder) -> None:
    """Raise a ConfigError with a config that reads `root`, if it has a known layout."""
    if found := recognise(root):
        raise ConfigError(
            f"{printable(str(root))} is laid out as {found.name}, so its folders are not classes. (If they are, list "
            f"them in a source's `classes`.) This .toml config {found.reads}:\n\n{found.config()}"
        )


def recognise(root: Folder) -> Layout | None:
    """Return the layout of a data set's root folder, or None if it has no known layout.

    The root may also have a folder for each split, as Roboflow exports them.
    """
    inside = root.subfolders()
    for reader in (_yolo, _pascal_voc, _cityscapes, _coco, _images_and_masks):
        if found := reader(root, inside):
            return found
    parts = {}
    for name in _splits(inside):
        part = root.at(name)
        own = part.subfolders()
        if (found := _yolo(part, own) or _images_and_masks(part, own)) and len(found.sources) == 1:
            parts[_stream_name(name)] = found
    if not parts:
        return None
    sources = {name: source for name, part in parts.items() for source in part.sources.values()}
    return next(iter(parts.values()))._replace(sources=sources)


def _yolo(root: Folder, inside: list[str]) -> Layout | None:
    if "images" not in inside or "labels" not in inside or not _first(root.at("labels"), {".txt"}):
        return None
    return Layout("a YOLO data set", _mirrored(root.at("images"), "boxes", root.at("labels")), "reads it")


def _pascal_voc(root: Folder, inside: list[str]) -> Layout | None:
    if "JPEGImages" not in inside:
        below = [name for name in inside if re.fullmatch(r"VOCdevkit|VOC20\d\d", name)]
        if not below or root.name == below[-1] or root.name.startswith("VOC20"):  # a link may form a cycle
            return None
        return _pascal_voc(root.at(below[-1]), root.at(below[-1]).subfolders())
    if "Annotations" not in inside and "SegmentationClass" not in inside:
        return None
    name, images = "a Pascal VOC data set", root.at("JPEGImages")
    if "SegmentationClass" not in inside:
        return Layout(name, {"default": _images(images)}, _images_alone("XML"))
    # In the official sets, only the images that these lists name have masks.
    year, devkit = root.name.removeprefix("VOC"), root.at("..")
    splits = [split for split in ("train", "val") if root.stamps([f"ImageSets/Segmentation/{split}.txt"])[0]]
    if splits and isinstance(root, LocalFolder) and devkit.name == "VOCdevkit" and "2007" <= year <= "2012":
        args = {"root": str(devkit.at("..")), "year": year}
        sources = {split: _torchvision("VOCSegmentation", **args, image_set=split) for split in splits}
        return Layout(name, sources, _NEEDS_TORCHVISION)
    reads = "reads its images and masks. It does not use ImageSets, and an image without a mask is a bad sample"
    return Layout(name, {"default": _images(images, masks=str(root.at("SegmentationClass")))}, reads)


def _cityscapes(root: Folder, inside: list[str]) -> Layout | None:
    modes = [mode for mode in ("fine", "coarse") if f"gt{mode.title()}" in inside]
    if "leftImg8bit" not in inside or not modes:
        return None
    name, images = "a Cityscapes data set", root.at("leftImg8bit")
    splits = [split for split in ("train", "val") if split in images.subfolders()]
    if not splits or not isinstance(root, LocalFolder):
        return Layout(name, _each_split(images), _images_alone("gtFine or gtCoarse"))
    args = {"root": str(root), "mode": modes[0], "target_type": "semantic"}
    return Layout(
        name, {split: _torchvision("Cityscapes", **args, split=split) for split in splits}, _NEEDS_TORCHVISION
    )


def _coco(root: Folder, inside: list[str]) -> Layout | None:
    if "annotations" not in inside:
        return None
    _, entries = next(root.at("annotations").walk(lambda name: False), ("", []))
    if not fnmatch.filter([name for name, _ in entries], "*.json"):
        return None
    if "images" not in inside and (not _splits(inside) or layout.splits(root)):
        return None  # plain `train` and `val` folders are read correctly, and may hold classes
    images = root.at("images") if "images" in inside else root
    return Layout("a COCO data set", _each_split(images), _images_alone("JSON")) if _first(images) else None


def _images_and_masks(root: Folder, inside: list[str]) -> Layout | None:
    folders = {name.lower(): name for name in inside}
    images, masks = (
        next((root.at(folders[name]) for name in known if name in folders), None)
        for known in (_IMAGE_FOLDERS, _MASK_FOLDERS)
    )
    if not (images and masks and (image := _first(images)) and (mask := _first(masks))):
        return None
    stem = posixpath.splitext(image)[0]
    if posixpath.splitext(mask)[0] == stem:
        sources = _mirrored(images, "masks", masks)
    elif "/" not in mask and mask.startswith(stem):
        sources = {"default": _images(images, masks=f"../{masks.name}/{{stem}}{mask.removeprefix(stem)}")}
    else:
        return Layout("images and their masks", _each_split(images), _images_alone("mask"))
    return Layout("images and their masks", sources, "reads it")


def _mirrored(images: Folder, key: str, annotations: Folder) -> dict[str, dict[str, Any]]:
    """Return the sources for images whose annotations are in a parallel folder tree."""
    annotated = annotations.subfolders()
    splits = [name for name in _splits(images.subfolders()) if name in annotated]
    sources = {_stream_name(name): _images(images.at(name), **{key: str(annotations.at(name))}) for name in splits}
    return sources or {"default": _images(images, **{key: str(annotations)})}


def _each_split(images: Folder) -> dict[str, dict[str, Any]]:
    sources = {_stream_name(name): _images(images.at(name)) for name in _splits(images.subfolders())}
    return sources or {"default": _images(images)}


def _splits(names: list[str]) -> list[str]:
    """Return the names that stand for splits. The training split comes first, so it becomes the default stream."""
    splits = [name for name in names if layout.split_of(name)]
    return sorted(splits, key=lambda name: layout.split_of(name) not in layout.TRAIN_NAMES)[:_MOST_SPLITS]


def _stream_name(folder: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", folder)


def _first(folder: Folder, suffixes: Collection[str] = layout.IMAGE_SUFFIXES) -> str | None:
    """Return the relative path of the first file with one of `suffixes`. Parallel folder trees give matching files."""
    names = (prefix + name for prefix, entries in folder.walk(lambda name: False) for name, _ in entries)
    return next((name for name in names if layout.suffix(name) in suffixes), None)


def _images(folder: Folder, **keys: str) -> dict[str, Any]:
    return {"type": "images", "path": str(folder), **keys, "classes": False}


def _images_alone(kind: str) -> str:
    return f'reads its images alone. To read its {kind} files too, give a Dataset that does, with type = "dataset"'


def _torchvision(dataset: str, **args: str) -> dict[str, Any]:
    return {"type": "dataset", "call": f"torchvision.datasets:{dataset}", "args": args}


def _toml(value: Any) -> str:
    """Format a value as TOML. JSON's strings and booleans are also valid TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(printable(value) if isinstance(value, str) else value, ensure_ascii=False)
