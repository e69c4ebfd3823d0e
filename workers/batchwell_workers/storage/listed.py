"""A list of files in the index. The scan saves it, and every worker reads it."""

import os
from collections.abc import Sequence
from hashlib import blake2b
from typing import Protocol

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.index import Index, IndexBuilder


class Opener(Protocol):
    """A source's keys, which open a folder with the source's `options` and `retry`."""

    def folder(self, text: str) -> Folder: ...


class Listed:
    """A list of files in one folder. It is stored in the index, so that no worker holds an object for each file."""

    def __init__(self, index: Index, where: Opener, key: str = "") -> None:
        self.folder = where.folder(os.fsdecode(index.meta[f"{key}folder"]))
        self._names = index.texts(f"{key}names")
        self._sizes, self._modified = index[f"{key}sizes"], index[f"{key}modified"]

    @staticmethod
    def save(
        index: IndexBuilder,
        folder: Folder,
        names: Sequence[bytes],
        stamps: Array,
        key: str = "",
        in_fingerprint: bool = True,
    ) -> None:
        index.scan_result.meta[f"{key}folder"] = os.fsencode(str(folder))
        index.add_texts(f"{key}names", names, in_fingerprint)
        stamps = np.asarray(stamps, np.int64).reshape(-1, 2)
        index.add(f"{key}sizes", stamps[:, 0], in_fingerprint)
        index.add(f"{key}modified", stamps[:, 1], in_fingerprint=False)

    @classmethod
    def save_items(
        cls, items: Sequence[Item], index: IndexBuilder, key: str = "", folder: Folder | None = None
    ) -> None:
        """Save a list of files without changing the fingerprint. `listing.add_to_fingerprint` does that separately."""
        names, stamps = [os.fsencode(item.name) for item in items], np.array([item.stamp for item in items])
        cls.save(index, folder or items[0].folder, names, stamps, key, in_fingerprint=False)

    def __getitem__(self, at: int) -> Item:
        return Item(self.folder, os.fsdecode(self._names[at]), Stamp(int(self._sizes[at]), int(self._modified[at])))

    def __len__(self) -> int:
        return len(self._sizes)

    def versions(self, places: range) -> tuple[str, bytes]:
        """Return a value that changes whenever one of these files does."""
        stamps = np.stack([self._sizes[places.start : places.stop], self._modified[places.start : places.stop]])
        return str(self.folder), blake2b(stamps.data).digest()

    def name(self, at: int) -> str:
        return self.folder.plain_name(self._names[at].decode("utf-8", "backslashreplace"))
