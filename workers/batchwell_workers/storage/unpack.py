"""The disk cache of data that is unpacked once from slow files, so that it can be memory-mapped.

An entry holds the unpacked bytes and then a trailer. The trailer identifies the source files and has a checksum.
"""

import fcntl
import os
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from pathlib import Path

from batchwell.errors import ConfigError, printable
from batchwell_workers.protocol.units import parse_size
from batchwell_workers.storage.cache_folder import NoRoom, OverBudget, cache_folder, checksums, new_entry, writing_in
from batchwell_workers.storage.folders import Item, Span, is_url
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.mapped import File

FORMAT_VERSION = 1  # of the trailer and of every kind of content
FOLDER = f"unpacked-v{FORMAT_VERSION}"

Blocks = Callable[[], Iterable[bytes | memoryview]]

_MAGIC = b"BWUNPACK"
_TRAILER = struct.Struct("<8sI16sQI")  # magic, version, origin, size, CRC-32


def content_size(entry: File) -> int:
    return entry.stamp.size - _TRAILER.size


class Unpacker:
    """Unpacks the data of one source into the cache, within the source's `unpack` budget."""

    def __init__(self, index: IndexBuilder, budget: int | str | None) -> None:
        self._index = index
        self._budget = self._left = sys.maxsize if budget is None else parse_size("unpack", budget)
        self.folder = cache_folder() / FOLDER

    def unpacked(self, sources: Sequence[Item], part: str, size: int | None, blocks: Blocks, label: str = "") -> File:
        """Return the cache entry that starts with the bytes of `blocks()`, and write it first if need be.

        Those bytes must depend only on `sources` and `part`. `size` is their number, if it is known. `label` names them
        in progress reports. Raises NoRoom if the entry exceeds the budget or cannot be written.
        """
        self.check_budget(size or 0)
        entry = self._entry(repr([item.folder.identity(item) for item in sources]), part)
        origin, name = _origin(sources), printable(label or sources[0].name)
        self._index.hold([entry])
        with writing_in(self.folder), open(entry.with_suffix(".lock"), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a second service waits here, and then finds the entry written
            if not self._is_valid(entry, origin, name):
                if old := self.from_first_release(sources, part):
                    entry = _linked(old.item.path, entry)
                else:
                    self._write(entry, origin, name, size, blocks())
            if _origin(sources) != origin:
                raise ConfigError(f"{sources[0]} changed while it was being read. Wait until it is written.")
            file = File.at(entry)
        self.check_budget(content_size(file))
        self._left -= content_size(file)
        return file

    def from_first_release(self, sources: Sequence[Item], part: str) -> File | None:
        """Return the entry that release 0.1.0 stored for these sources, if there is one that can be trusted.

        Several sources can share its path, so it is read but never written. The trailer tells those sources apart,
        except for URLs that differ only in their query.
        """
        entry = self._entry(sources[0].folder.identity(sources[0])[0], str(len(sources)), part)
        if not entry.exists() or any(is_url(str(item)) and "?" in item.folder.identity(item)[1] for item in sources):
            return None
        self._index.hold([entry])
        return File.at(entry) if self._is_valid(entry, _origin(sources), printable(sources[0].name)) else None

    def kept(self, sources: Sequence[Item], part: str, make: Callable[[], bytes]) -> bytes:
        """Return the result of `make()`, which is small but slow to compute, through the cache.

        If the result cannot be cached, it is computed at every start.
        """
        try:
            entry = self.unpacked(sources, part, None, lambda: [make()])
        except NoRoom:
            return make()
        return Span(entry.item, 0, content_size(entry)).read()

    def check_budget(self, size: int) -> None:
        if size > self._left:
            raise OverBudget(self._budget, self._budget - self._left + size)

    def _entry(self, *identity: str) -> Path:
        return self.folder / blake2b(os.fsencode("\0".join(identity)), digest_size=16).hexdigest()

    def _is_valid(self, entry: Path, origin: bytes, name: str) -> bool:
        if not entry.exists() or (size := entry.stat().st_size - _TRAILER.size) < 0:
            return False
        with open(entry, "rb") as file:
            *facts, checksum = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, size))
            if facts != [_MAGIC, FORMAT_VERSION, origin, size]:
                return False
            self.check_budget(size)
            found = 0
            for done, found in checksums(file, size):  # noqa: B007 (the last checksum is used below)
                self._index.progress(f"checking the unpacked {name}", done, size)
        return bool(found == checksum)

    def _write(
        self, entry: Path, origin: bytes, name: str, size: int | None, blocks: Iterable[bytes | memoryview]
    ) -> None:
        entry.unlink(missing_ok=True)
        with new_entry(entry) as out:
            out.expect(size or 0)
            for block in blocks:
                self.check_budget(out.size + memoryview(block).nbytes)
                out.write(block)
                if size:  # without a size, the producer of the blocks reports progress
                    self._index.progress(f"unpacking {name}", out.size, size)
            out.file.write(_TRAILER.pack(_MAGIC, FORMAT_VERSION, origin, out.size, out.checksum))


def _linked(old: Path, new: Path) -> Path:
    """Hard-link an old entry to its new name, so that later starts need not check it as an old entry again.

    Returns the old path on a file system without hard links.
    """
    try:
        new.unlink(missing_ok=True)
        os.link(old, new)
    except OSError:
        return old
    return new


def _origin(sources: Sequence[Item]) -> bytes:
    facts = [(item.name.partition("?")[0], item.folder.origin(item)) for item in sources]
    return blake2b(repr(facts).encode(), digest_size=16).digest()
