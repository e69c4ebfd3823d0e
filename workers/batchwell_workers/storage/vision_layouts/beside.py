"""The exports that put each image's XML, YOLO labels or mask beside it, as Roboflow, CVAT and LabelImg do."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterable

from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder
from batchwell_workers.storage.vision_layouts import base, masks, pascal_voc, yolo
from batchwell_workers.storage.vision_layouts.base import Layout, Part

MASK_ENDING = "_mask.png"

_INSPECTED_NAMES, _INSPECTED_FILES = 2000, 32
_YOLO_LINE = re.compile(rb"\d+( +[01]\.\d+){4}")  # which tells labels from captions


def by_files(root: Folder) -> Layout | None:
    """Find such files in a folder, or in its splits. Images in class folders keep their labels instead."""
    if inside := root.subfolders():
        return base.of_each_split(root, _one_folder) if all(map(layout.split_of, inside)) else None
    return _one_folder(root, inside)


def masks_among(folders: Iterable[list[bytes]]) -> list[str]:
    """Return the images that are named as the mask of another. `folders` has the names of each folder's images."""
    found, ending = [], MASK_ENDING.encode()
    for images in folders:
        if named := [name for name in images if name.endswith(ending)]:
            stems = {posixpath.splitext(name)[0] for name in images}
            found += [os.fsdecode(name) for name in named if name.removesuffix(ending) in stems]
    return found


def _one_folder(folder: Folder, inside: list[str]) -> Layout | None:
    if inside:
        return None
    names = set(itertools.islice(folder.all_names(), _INSPECTED_NAMES))
    images = sorted(name for name in names if layout.suffix(name) in layout.IMAGE_SUFFIXES)
    stems = [posixpath.splitext(name)[0] for name in images if not name.endswith(MASK_ENDING)]
    for name, key, ending, sign, fit in (
        (pascal_voc.NAME, "boxes", ".xml", pascal_voc.ROOT_ELEMENT, base.LETTERBOX),
        (yolo.NAME, "boxes", ".txt", _YOLO_LINE, base.LETTERBOX),
        (masks.NAME, "masks", MASK_ENDING, None, base.RESIZE),
    ):
        own = [stem + ending for stem in stems if stem + ending in names]
        if 2 * len(own) > len(stems) and (not sign or base.mentions(folder, own[:_INSPECTED_FILES], sign)):
            return Layout(name, {"default": Part(base.images(folder, **{key: f"{{stem}}{ending}"}), fit)})
    return None
