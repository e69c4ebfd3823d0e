"""Hugging Face's layout for images: a table called `metadata` with the column `file_name`."""

from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.vision_layouts import base
from batchwell_workers.storage.vision_layouts.base import Layout, Part

NAMES = ["metadata.jsonl", "metadata.csv", "metadata.parquet"]


def by_files(root: Folder) -> Layout | None:
    """Find the table of each split, in its folder or beside it. Images in class folders keep their labels instead."""
    splits = layout.splits(root)
    folders = {name.lower(): root.at(name) for name in splits} or {"default": root}
    tables = {name: _table(folder) or _table(root) for name, folder in folders.items()}
    if not next(iter(tables.values())) or any(len(folder.subfolders()) > 1 for folder in folders.values()):
        return None
    if not base.first_file(root):  # audio has the same layout
        return None
    parts: dict[str, Part] = {}
    for name, table in tables.items():
        source = {"type": "images", "path": str(folders[name])}
        # A shared table may leave out a split, such as one whose labels are withheld.
        if table and (table.folder is folders[name] or not parts or _mentions(table, folders[name].name)):
            source["metadata"] = table.folder.show(table.name)
        parts[name] = Part(source, None)
    return Layout("images with metadata", parts)


def _table(folder: Folder) -> Item | None:
    names = [name for name in folder.own_files(*NAMES) if name in NAMES]
    return next((item for item in base.existing(folder, names) if b"file_name" in base.excerpt(item)), None)


def _mentions(table: Item, folder: str) -> bool:
    """Whether a table may name files in this folder. Only a small text file can show that it does not."""
    text = base.excerpt(table)
    return len(text) < table.stamp.size or table.name.endswith(".parquet") or folder.encode() in text
