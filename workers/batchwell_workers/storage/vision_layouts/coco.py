"""COCO's layout, with a folder `annotations`, and the exports that put one COCO file beside the images."""

import re

from batchwell_workers.storage import layout, placeholders
from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.vision_layouts import base
from batchwell_workers.storage.vision_layouts.base import Layout, Part

NAME = "a COCO data set"

_MOST_FILES = 32  # a folder with more JSON files has one for each image


def by_folders(root: Folder, inside: list[str]) -> Layout | None:
    if "annotations" not in inside or not root.at("annotations").own_files(".json"):
        return None
    if "images" not in inside and (not layout.split_folders(inside) or layout.splits(root)):
        return None  # plain `train` and `val` folders can be read, and may hold classes
    images = root.at("images") if "images" in inside else root
    if not base.first_file(images):
        return None
    lacks = "it is not clear which JSON file holds their boxes. Name it with the key `coco`"
    return _paired(images, _files(root.at("annotations"))) or base.images_alone(NAME, images, lacks)


def by_files(root: Folder) -> Layout | None:
    """Find COCO files for images that are in no class folders."""
    inside = root.subfolders()
    splits = layout.split_folders(inside)
    if splits and not any(root.at(name).subfolders() for name in splits):
        listed = _files(root.at("annotations") if "annotations" in inside else root)
        if (found := _paired(root, listed)) and base.first_file(root):
            return found
    return _beside_images(root, inside) or base.of_each_split(root, _beside_images)


def _beside_images(root: Folder, inside: list[str]) -> Layout | None:
    if inside not in ([], ["images"], ["data"]) or not (listed := _files(root)):
        return None
    images = root.at(inside[0]) if inside else root
    if not base.first_file(images):
        return None
    return _paired(images, listed) if listed[1:] else Layout(NAME, {"default": _part(images, listed[0])})


def _files(folder: Folder) -> list[Item]:
    """Return the files directly in a folder that hold boxes, and not captions or panoptic segments."""
    names = folder.own_files(".json")
    return list(filter(_has_boxes, base.existing(folder, names))) if len(names) <= _MOST_FILES else []


def _has_boxes(item: Item) -> bool:
    text = base.excerpt(item)
    is_coco = b'"bbox"' in text and b'"image_id"' in text and b'"images"' in text and b'"segments_info"' not in text
    return is_coco or (item.name.startswith("instances") and (b'"bbox"' in text or bool(placeholders.describe(text))))


def _paired(images: Folder, listed: list[Item]) -> Layout | None:
    """Give each split its file. The splits are the folders in `images`, or else those that the files are named for."""
    listed = [item for item in listed if item.name.startswith("instances")] or listed
    if folders := layout.split_folders(images.subfolders()):
        choices = {name: (images.at(name), _named_for(name, listed)) for name in folders}
    elif len(listed) == 1:
        choices = {"default": (images, listed)}
    else:
        splits = layout.split_folders(sorted({layout.split_of(item.name) or "" for item in listed}))
        choices = {name: (images, _named_for(name, listed)) for name in splits}
    counts = [len(own) for _, own in choices.values()]
    if not counts or counts[0] != 1 or max(counts) > 1:  # a later split may have no file, as COCO's test set has none
        return None
    return Layout(NAME, {base.stream_name(name): _part(at, own[0]) for name, (at, own) in choices.items() if own})


def _named_for(split: str, listed: list[Item]) -> list[Item]:
    """Return the files that have a split's whole name, such as `val2017`, or else its word and no other year."""
    whole = re.compile(rf"(.*[_.-])?{re.escape(split)}\.json", re.IGNORECASE)
    word, year = (layout.split_of(split) or "")[:3], re.sub(r"\D", "", split)
    named = [item for item in listed if whole.fullmatch(item.name)]
    alike = (item for item in listed if (layout.split_of(item.name) or "")[:3] == word)
    return named or [item for item in alike if not year or re.sub(r"\D", "", item.name) in ("", year)]


def _part(images: Folder, file: Item) -> Part:
    source = base.images(images, coco=file.folder.show(file.name))
    if "keypoints" in file.name:
        return Part(source | {"coco_fields": ["keypoints"]}, base.LETTERBOX, None)
    return Part(source, base.LETTERBOX)
