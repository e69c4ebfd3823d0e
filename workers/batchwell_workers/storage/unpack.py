"""The disk cache of data that is unpacked once from slow files, so that it can be memory-mapped.

An entry holds the unpacked bytes and then a trailer. The trailer identifies the source files and has a checksum.
"""

import fcntl
import os
import re
import shutil
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from pathlib import Path

from batchwell.errors import ConfigError, printable
from batchwell_workers.protocol.units import parse_size, show_size
from batchwell_workers.storage.folders import Item, Span, is_url
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.mapped import File

FORMAT_VERSION = 1  # of the trailer and of every kind of content
DEFAULT_BUDGET = "64GiB"

Blocks = Callable[[], Iterable[bytes | memoryview]]

_MAGIC = b"BWUNPACK"
_TRAILER = struct.Struct("<8sI16sQI")  # magic, version, origin, size, CRC-32
_BLOCK = 4 << 20
_KEEP_FREE = 256 << 20
# The parameters with which S3, CloudFront, Google Cloud Storage and Azure sign a link. They change with each signing.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[estv]))=",
    re.IGNORECASE,
)


class NoRoom(Exception):
    """Raised when data cannot be unpacked into the cache. The message is the reason."""


def cache_folder() -> Path:
    if chosen := os.environ.get("BATCHWELL_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)) / "batchwell"


def content_size(entry: File) -> int:
    return entry.stamp.size - _TRAILER.size


class Unpacker:
    """Unpacks the data of one source into the cache, within the source's `unpack` budget."""

    def __init__(self, index: IndexBuilder, budget: int | str | None) -> None:
        self._index = index
        self._budget = self._left = sys.maxsize if budget is None else parse_size("unpack", budget)
        self.folder = cache_folder() / f"unpacked-v{FORMAT_VERSION}"

    def unpacked(
        self,
        sources: Sequence[Item],
        part: str,
        size: int | None,
        blocks: Blocks,
        label: str = "",
        is_still_right: Callable[[File], bool] = lambda entry: True,
    ) -> File:
        """Return the cache entry that starts with the bytes of `blocks()`, and write it first if need be.

        Those bytes must depend only on `sources` and `part`. `size` is their number, if it is known. `label` names them
        in progress reports. An entry that release 0.1.0 stored for the same sources is used if `is_still_right` accepts
        it. Raises NoRoom if the entry exceeds the budget or cannot be written.
        """
        self.check_budget(size or 0)
        entry = self._entry(repr([(_place(item), _unsigned(item.name)) for item in sources]), part)
        origin, name = _origin(sources), printable(label or sources[0].name)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(entry.with_suffix(".lock"), "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # a second service waits here, and then finds the entry written
                if not self._is_valid(entry, origin, name):
                    old = self._old_entry(sources, part)
                    if old and self._is_valid(old, origin, name) and is_still_right(File.at(old)):
                        entry = _linked(old, entry)
                    else:
                        self._write(entry, origin, name, size, blocks())
                if _origin(sources) != origin:
                    raise ConfigError(f"{sources[0]} changed while it was being read. Wait until it is written.")
                file = File.at(entry)
        except OSError as error:
            named = Path(os.fsdecode(error.filename or self.folder))
            if error.errno is None or not (named.is_relative_to(self.folder) or self.folder.is_relative_to(named)):
                raise  # the source's fault, not the cache's
            raise NoRoom(f"{self.folder} cannot be written ({error.strerror}); set BATCHWELL_CACHE_DIR") from None
        self.check_budget(content_size(file))
        self._left -= content_size(file)
        return file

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
            raise NoRoom(f'it does not fit in the source\'s budget, unpack = "{show_size(self._budget)}"')

    def _entry(self, *identity: str) -> Path:
        return self.folder / blake2b(os.fsencode("\0".join(identity)), digest_size=16).hexdigest()

    def _old_entry(self, sources: Sequence[Item], part: str) -> Path | None:
        """Return the path at which release 0.1.0 stored this entry, or None if that entry cannot be trusted.

        Several sources can share that path, so it is read but never written. The trailer tells those sources apart,
        except for URLs that differ only in their query.
        """
        if any(is_url(str(item)) and "?" in _unsigned(item.name) for item in sources):
            return None
        return self._entry(_place(sources[0]), str(len(sources)), part)

    def _is_valid(self, entry: Path, origin: bytes, name: str) -> bool:
        if not entry.exists() or (size := entry.stat().st_size - _TRAILER.size) < 0:
            return False
        with open(entry, "rb") as file:
            *facts, checksum = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, size))
            if facts != [_MAGIC, FORMAT_VERSION, origin, size]:
                return False
            self.check_budget(size)
            found = 0
            for start in range(0, size, _BLOCK):
                found = zlib.crc32(file.read(min(_BLOCK, size - start)), found)
                self._index.progress(f"checking the unpacked {name}", start, size)
        return bool(found == checksum)

    def _write(
        self, entry: Path, origin: bytes, name: str, size: int | None, blocks: Iterable[bytes | memoryview]
    ) -> None:
        entry.unlink(missing_ok=True)
        partial, checksum, written = entry.with_suffix(".partial"), 0, 0
        room = shutil.disk_usage(entry.parent).free - _KEEP_FREE
        try:
            with open(partial, "wb") as file:
                for block in blocks:
                    written += memoryview(block).nbytes
                    self.check_budget(written)
                    if max(written, size or 0) > max(room, _BLOCK):
                        raise NoRoom(f"the disk of {entry.parent} is too full; set BATCHWELL_CACHE_DIR")
                    file.write(block)
                    checksum = zlib.crc32(block, checksum)
                    if size:  # without a size, the producer of the blocks reports progress
                        self._index.progress(f"unpacking {name}", written, size)
                file.write(_TRAILER.pack(_MAGIC, FORMAT_VERSION, origin, written, checksum))
            os.replace(partial, entry)
        finally:
            partial.unlink(missing_ok=True)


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


def _place(item: Item) -> str:
    return str(item) if is_url(str(item)) else str(item.path.resolve())


def _unsigned(name: str) -> str:
    """Return a file's name without the signing parameters of its query. The other parameters identify the file."""
    path, _, query = name.partition("?")
    kept = "&".join(pair for pair in query.split("&") if not _SIGNING.match(pair))
    return f"{path}?{kept}" if kept else path


def _origin(sources: Sequence[Item]) -> bytes:
    facts = [(item.name.partition("?")[0], item.folder.origin(item)) for item in sources]
    return blake2b(repr(facts).encode(), digest_size=16).digest()
