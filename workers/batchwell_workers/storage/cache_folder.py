"""The folder on disk that holds unpacked data and the results of passes, and how an entry is written into it."""

import contextlib
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from batchwell_workers.protocol.units import show_size

DEFAULT_BUDGET = "64GiB"

_BLOCK = 4 << 20
_KEEP_FREE = 256 << 20


class NoRoom(Exception):
    """Raised when data cannot be stored in the cache folder. The message is the reason."""


class OverBudget(NoRoom):
    """Raised when data needs more than its source's `unpack` allows. `needed` is its size, or an estimate of that."""

    def __init__(self, budget: int, needed: int) -> None:
        super().__init__(f'it does not fit in the source\'s budget, unpack = "{show_size(budget)}"')
        self.budget, self.needed = budget, needed


def cache_folder() -> Path:
    if chosen := os.environ.get("BATCHWELL_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)) / "batchwell"


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Create a folder of the cache, and turn a failure to write there into NoRoom."""
    try:
        for each in [*reversed(folder.relative_to(cache_folder()).parents[:-1]), folder]:
            (cache_folder() / each).mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        named = Path(os.fsdecode(error.filename or folder))
        if error.errno is None or not (named.is_relative_to(folder) or folder.is_relative_to(named)):
            raise  # the source's fault, not the cache's
        raise NoRoom(f"{folder} cannot be written ({error.strerror}); set BATCHWELL_CACHE_DIR") from None


class EntryWriter:
    """Appends to a new entry, and keeps its size and its checksum."""

    def __init__(self, file: IO[bytes], folder: Path, budget: int) -> None:
        self.file, self.folder, self._budget = file, folder, budget
        self._room = max(shutil.disk_usage(folder).free - _KEEP_FREE, _BLOCK)
        self.size = self.checksum = 0

    def expect(self, size: int) -> None:
        """Raise NoRoom unless the entry may grow to `size` bytes."""
        if size > self._budget:
            raise OverBudget(self._budget, size)
        if size > self._room:
            raise NoRoom(f"the disk of {self.folder} is too full; set BATCHWELL_CACHE_DIR")

    def write(self, data: bytes | memoryview) -> None:
        self.expect(size := self.size + memoryview(data).nbytes)
        self.file.write(data)
        self.size, self.checksum = size, zlib.crc32(data, self.checksum)

    def write_aligned(self, data: memoryview) -> int:
        """Write an array's bytes at a multiple of 8, and return their offset."""
        self.write(bytes(-self.size % 8))
        offset = self.size
        self.write(data)
        return offset


@contextlib.contextmanager
def new_entry(path: Path, budget: int = sys.maxsize) -> Iterator[EntryWriter]:
    """Write an entry that appears whole or not at all. The caller must hold the entry's lock."""
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb") as file:
            yield EntryWriter(file, path.parent, budget)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def checksums(file: IO[bytes], size: int) -> Iterator[tuple[int, int]]:
    """Read a file's first `size` bytes. After each block, yield the number read and the checksum so far."""
    found = 0
    for start in range(0, size, _BLOCK):
        found = zlib.crc32(os.pread(file.fileno(), min(_BLOCK, size - start), start), found)
        yield min(start + _BLOCK, size), found
