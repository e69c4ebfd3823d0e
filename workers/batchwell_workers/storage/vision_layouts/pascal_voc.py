"""Pascal VOC's layout: all images in `JPEGImages`, and the names of each split in `ImageSets`."""

import re

from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.text import decode_text
from batchwell_workers.storage.vision_layouts import base
from batchwell_workers.storage.vision_layouts.base import Layout, Part

_LETTERBOX_MASKS = {"op": "letterbox", "size": 512, "mask_fill": 255}  # 255 marks the pixels that a loss ignores


def by_folders(root: Folder, inside: list[str]) -> Layout | None:
    """Return streams of boxes and streams of masks. They are apart, since only some of the images have masks."""
    if "JPEGImages" not in inside:
        below = [name for name in inside if re.fullmatch(r"VOCdevkit|VOC20\d\d", name)]
        if not below or root.name == below[-1] or root.name.startswith("VOC20"):  # a link may form a cycle
            return None
        return by_folders(root.at(below[-1]), root.at(below[-1]).subfolders())
    parts = {}
    if "Annotations" in inside:
        parts = _parts(root, "Main", "boxes", "Annotations/{}.xml", base.LETTERBOX)
    if "SegmentationClass" in inside:
        own = _parts(root, "Segmentation", "masks", "SegmentationClass/{}.png", _LETTERBOX_MASKS)
        if list(parts) == ["default"] and "default" not in own:  # the lists of splits are all about the masks
            parts = {}
        parts |= {f"segmentation_{name}" if parts else name: part for name, part in own.items()}
    return Layout("a Pascal VOC data set", parts) if parts else None


def _parts(root: Folder, task: str, key: str, pattern: str, fit: base.Table) -> dict[str, Part]:
    names = ["train", "trainval", "default", "val", "test"]
    lists = dict(zip(names, (base.existing(root, [f"ImageSets/{task}/{name}.txt"]) for name in names), strict=True))
    lists = {name: found for name, found in lists.items() if found and _is_annotated(found[0], pattern)}
    if "train" in lists:
        lists.pop("trainval", None)
    elif "trainval" in lists:
        lists.pop("val", None)  # it is part of the training data
    source = base.images(root.at("JPEGImages"), **{key: str(root.at(pattern.partition("/")[0]))})
    parts = {name: Part(source | {"image_list": root.show(found[0].name)}, fit) for name, found in lists.items()}
    return parts or {"default": Part(source, fit)}


def _is_annotated(names: Item, pattern: str) -> bool:
    """Whether a list names any image. The test set also needs annotations, which are often withheld."""
    first = decode_text(names.head(4096), "replace").split()[:1]
    return bool(
        first and (not names.name.endswith("test.txt") or base.existing(names.folder, [pattern.format(*first)]))
    )
