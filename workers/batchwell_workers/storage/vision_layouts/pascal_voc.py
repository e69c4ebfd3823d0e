"""Pascal VOC's layout: all images in `JPEGImages`, and the names of each split in `ImageSets`."""

import re

from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.text import decode_text
from batchwell_workers.storage.vision_layouts import base
from batchwell_workers.storage.vision_layouts.base import Layout, Part

NAME = "a Pascal VOC data set"
ROOT_ELEMENT = re.compile(rb"<annotation[\s>]")

_LISTS = {  # the names of each stream's list. CVAT writes them with a capital
    "train": ("train", "Train"),
    "trainval": ("trainval",),
    "default": ("default",),
    "val": ("val", "valid", "validation", "Validation"),
    "test": ("test", "Test"),
}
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
    return Layout(NAME, parts) if parts else None


def by_xml_folder(root: Folder, inside: list[str]) -> Layout | None:
    """Find `images` beside a folder of XML files, as Label Studio exports them."""
    images, xml = (base.first_folder(root, inside, known) for known in (base.IMAGE_FOLDERS, ("annotations", "labels")))
    if not (images and xml and (first := base.first_file(xml, {".xml"})) and base.mentions(xml, [first], ROOT_ELEMENT)):
        return None
    return Layout(NAME, base.mirrored(images, "boxes", xml, base.LETTERBOX))


def _parts(root: Folder, task: str, key: str, pattern: str, fit: base.Table) -> dict[str, Part]:
    lists = _lists(root, f"ImageSets/{task}", pattern) or _lists(root, "ImageSets", pattern)
    if "train" in lists:
        lists.pop("trainval", None)
    elif "trainval" in lists:
        lists.pop("val", None)  # it is part of the training data
    source = base.images(root.at("JPEGImages"), **{key: str(root.at(pattern.partition("/")[0]))})
    parts = {name: Part(source | {"image_list": root.show(found.name)}, fit) for name, found in lists.items()}
    return parts or {"default": Part(source, fit)}


def _lists(root: Folder, folder: str, pattern: str) -> dict[str, Item]:
    found = {
        stream: base.existing(root, [f"{folder}/{name}.txt" for name in names]) for stream, names in _LISTS.items()
    }
    return {stream: own[0] for stream, own in found.items() if own and _is_annotated(own[0], pattern)}


def _is_annotated(names: Item, pattern: str) -> bool:
    """Whether a list names any image. The test set also needs annotations, which are often withheld."""
    first = decode_text(names.head(4096), "replace").split()[:1]
    return bool(
        first and (not names.name.lower().endswith("test.txt") or base.existing(names.folder, [pattern.format(*first)]))
    )
