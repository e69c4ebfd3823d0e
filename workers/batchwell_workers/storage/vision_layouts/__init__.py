"""Recognises detection and segmentation data sets by their folders, which would otherwise be taken for classes."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NoReturn

from batchwell.errors import ConfigError, printable
from batchwell_workers.storage.folders import Folder
from batchwell_workers.storage.vision_layouts import beside, coco, masks, metadata, pascal_voc, yolo
from batchwell_workers.storage.vision_layouts.base import Layout, of_each_split
from batchwell_workers.storage.vision_layouts.yolo import YAML_SUFFIXES as YAML_SUFFIXES
from batchwell_workers.storage.vision_layouts.yolo import from_data_yaml as from_data_yaml

_Reader = Callable[[Folder, list[str]], Layout | None]  # of a folder and the names of its subfolders

_OF_A_ROOT = (
    yolo.by_folders,
    pascal_voc.by_folders,
    masks.cityscapes,
    coco.by_folders,
    masks.by_folders,
    pascal_voc.by_xml_folder,
)
_OF_A_SPLIT = (yolo.by_folders, masks.by_folders, pascal_voc.by_xml_folder)


def recognise(root: Folder) -> Layout | None:
    """Return the layout of a data set's root folder, or None if its folders may be classes.

    The root may also have a folder for each split, as Roboflow exports them.
    """
    return _first(_OF_A_ROOT, root, root.subfolders()) or of_each_split(root, partial(_first, _OF_A_SPLIT))


def _first(readers: Iterable[_Reader], root: Folder, inside: list[str]) -> Layout | None:
    return next((found for reader in readers if (found := reader(root, inside))), None)


def refuse(root: Folder) -> None:
    """Raise a ConfigError with a config that reads `root`, if it has a known layout."""
    if found := recognise(root):
        _refuse(root, found)


def infer(root: Folder) -> Layout | None:
    """Return the layout that a TARGET is served by. Raises ConfigError if its annotations cannot be paired with images.

    Beyond `recognise`, this finds annotation files among folders that a source could read without them.
    """
    known = recognise(root)
    try:
        if described := yolo.by_data_yaml(root):
            return described
    except ConfigError:
        if known and known.name == yolo.NAME:  # beside other folders, a YAML file is probably about something else
            raise
    if known and known.lacks:
        _refuse(root, known)
    return known or coco.by_files(root) or metadata.by_files(root) or beside.by_files(root)


def _refuse(root: Folder, found: Layout) -> NoReturn:
    reads = (
        f"reads its images alone, since {found.lacks}" if found.lacks else "reads it, as does the folder as a TARGET"
    )
    raise ConfigError(
        f"{printable(str(root))} is laid out as {found.name}, so its folders are not classes. (If they are, list "
        f"them in a source's `classes`.) This .toml config {reads}:\n\n{found.config()}"
    )
