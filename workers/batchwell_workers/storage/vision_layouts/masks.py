"""The layouts of segmentation data sets: Cityscapes, and a folder of images beside one of masks."""

import posixpath
import re

from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder
from batchwell_workers.storage.vision_layouts import base
from batchwell_workers.storage.vision_layouts.base import Layout, Part

NAME = "images and their masks"

_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir")
_HALF_OF_CITYSCAPES = {"op": "resize", "size": [512, 1024]}
_UNPAIRED = "the names of its masks do not follow theirs. The key `masks` takes a pattern"


def cityscapes(root: Folder, inside: list[str]) -> Layout | None:
    """Read the 19 classes that are trained on, if their masks have been made, and otherwise the label ids."""
    kinds = [name for name in ("gtFine", "gtCoarse") if name in inside]
    if "leftImg8bit" not in inside or not kinds:
        return None
    name, images, masks = "a Cityscapes data set", root.at("leftImg8bit"), root.at(kinds[0])
    # The masks of the test set are blank.
    splits = [split for split in ("train", "val") if split in images.subfolders() and split in masks.subfolders()]
    if not splits:
        return base.images_alone(name, images, f"{kinds[0]} has no masks of its train or val split")
    has_train_ids = all(masks.at(split).glob("*/*_labelTrainIds.png") for split in splits)
    ending = f"*_{kinds[0]}_{'labelTrainIds' if has_train_ids else 'labelIds'}.png"
    sources = {split: base.images(images.at(split), masks=masks.at(split).show(ending)) for split in splits}
    return Layout(name, {split: Part(source, _HALF_OF_CITYSCAPES) for split, source in sources.items()})


def by_folders(root: Folder, inside: list[str]) -> Layout | None:
    images, masks = (base.first_folder(root, inside, known) for known in (base.IMAGE_FOLDERS, _MASK_FOLDERS))
    if not (images and masks and base.first_file(images) and base.first_file(masks)):
        return None
    parts = base.mirrored(images, "masks", masks, base.RESIZE)
    split = [name for name in layout.split_folders(images.subfolders()) if name in masks.subfolders()][:1]
    image, mask = (base.first_file(folder.at(*split) if split else folder) or "" for folder in (images, masks))
    if re.match(rf"{re.escape(posixpath.splitext(image)[0])}[_.-]", mask):
        return Layout(NAME, parts)
    return base.images_alone(NAME, images, _UNPAIRED)
