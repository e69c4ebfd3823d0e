"""Reads arrays that are stored in their in-memory layout, through a bounded cache of memory mappings."""

import mmap
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.order.permutation import Ids
from batchwell_workers.storage import files
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Item, LocalFolder
from batchwell_workers.storage.index import starts

_ROOT = LocalFolder(Path("/"))
_SOFT_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_OPEN_FILES = _SOFT_LIMIT * 3 // 8 if 0 < _SOFT_LIMIT < 8192 else 3072  # a mapping holds a descriptor


class File(msgspec.Struct, frozen=True, array_like=True):
    """A file as it was when it was listed."""

    path: bytes
    stamp: Stamp

    @classmethod
    def at(cls, path: Path) -> "File":
        return cls(os.fsencode(path.absolute()), files.stamp_of(path))

    @property
    def item(self) -> Item:
        return Item(_ROOT, os.fsdecode(self.path), self.stamp)

    def check(self) -> None:
        try:
            stamp = Stamp.of(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            raise files.changed(self.path, "has been removed") from None
        if stamp != self.stamp:
            raise files.changed(self.path)

    def mapped(self) -> mmap.mmap:
        """Return the file's memory mapping. Data read from it is valid only once `check_unchanged` has passed."""
        if self not in _read:
            self.check()  # check before reading, because a read past a truncated file's end is a SIGBUS
            _read.add(self)
        return _mapping(self)

    def mapped_entry(self) -> mmap.mmap:
        """Return the mapping of an entry in the cache folder. An entry never changes, so it needs no check."""
        return _mapping(self)


_read: set[File] = set()


def begin() -> None:
    """Start a batch or a job: forget which files have been read."""
    _read.clear()


def check_unchanged() -> None:
    """Raise if a file that has been read since `begin` has changed."""
    for file in _read:
        file.check()


@lru_cache(maxsize=_OPEN_FILES)
def _mapping(file: File) -> mmap.mmap:
    descriptor = files.open_listed(file.path)
    try:
        files.check_unchanged(descriptor, file.path, file.stamp)
        return mmap.mmap(descriptor, file.stamp.size, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)


class Extent(msgspec.Struct, array_like=True, tag=True):
    """Consecutive rows of an array, stored in one region of a file."""

    file: File
    offset: int
    rows: int
    fortran: bool = False
    stride: int | None = None  # items from one row's start to the next, if 1-D rows overlap or leave gaps

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None:
        if not out.size:
            return
        memory = self.file.mapped()
        if self.stride:
            steps = (self.stride * stored.itemsize, stored.itemsize)
            out[...] = np.ndarray((self.rows, out.shape[1]), stored, memory, self.offset, steps)[ids]
        elif self.fortran or stored != out.dtype:
            shape = (self.rows, *out.shape[1:])
            out[...] = np.ndarray(shape, stored, memory, self.offset, order="F" if self.fortran else "C")[ids]
        else:  # as bytes, since np.take would first copy the whole of an array that is not aligned
            rows = np.ndarray((self.rows, out.nbytes // len(out)), np.uint8, memory, self.offset)
            rows.take(ids, 0, out.reshape(len(out), -1).view(np.uint8), "clip")  # "raise" would buffer


class JoinedParts:
    """Maps row ids to parts, for several parts whose rows are numbered consecutively."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self.starts = starts(lengths)

    def split(self, ids: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """Group `ids` by part. Yields the part's number, the positions in `ids`, and the row ids within the part."""
        parts = np.searchsorted(self.starts, ids, "right") - 1
        by_part = np.argsort(parts, kind="stable")
        for places in np.split(by_part, np.flatnonzero(np.diff(parts[by_part])) + 1):
            part = int(parts[places[0]])
            yield part, places, ids[places] - self.starts[part]

    def take(self, take: Callable[[int, Ids, Array], None], ids: Ids, out: Array) -> None:
        if len(self.starts) == 2:
            take(0, ids, out)
            return
        for part, places, own in self.split(ids):
            rows = np.empty((len(own), *out.shape[1:]), out.dtype)
            take(part, own, rows)
            out[places] = rows
