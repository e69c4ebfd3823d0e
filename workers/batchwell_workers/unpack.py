"""Compressed data, unpacked once into the user's cache folder so that it can be mapped.

An entry is the unpacked bytes and then a trailer, which says what they were made from and their checksum.
"""

import fcntl
import os
import shutil
import struct
import sys
import zlib
from collections.abc import Callable, Iterable
from hashlib import blake2b
from pathlib import Path

from batchwell.errors import printable
from batchwell_workers import files
from batchwell_workers.index import IndexBuilder
from batchwell_workers.params import parse_size, show_size

FORMAT_VERSION = 1
DEFAULT_BUDGET = "64GiB"

_MAGIC = b"BWUNPACK"
_TRAILER = struct.Struct("<8sI16sQI")  # magic, version, origin, size, CRC-32
_BLOCK = 4 << 20
_KEEP_FREE = 1 << 30


class NoRoom(Exception):
    """Says why something is not unpacked."""


def cache_folder() -> Path:
    if chosen := os.environ.get("BATCHWELL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)) / "batchwell"


class Unpacker:
    """Unpacks for one source, within its `unpack` budget."""

    def __init__(self, index: IndexBuilder, budget: int | str) -> None:
        self._index = index
        self._budget = self._left = parse_size("unpack", budget)

    def unpacked(self, source: Path, part: str, size: int | None, blocks: Callable[[], Iterable[bytes]]) -> Path:
        """A file that starts with the bytes of `blocks()`. `size` is their number, where that is known."""
        self._check_budget(size or 0)
        folder = cache_folder() / f"unpacked-v{FORMAT_VERSION}"
        entry = folder / blake2b(os.fsencode(f"{source.resolve()}\0{part}"), digest_size=16).hexdigest()
        origin, name = _origin(source), printable(f"{source.name} {part}".strip())
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(entry.with_suffix(".lock"), "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # a second service waits, and then finds it done
                if not self._is_sound(entry, origin, name):
                    self._write(entry, origin, name, size, blocks())
                held = entry.stat().st_size - _TRAILER.size
        except OSError as error:
            if error.errno is None or (error.filename and not str(error.filename).startswith(str(cache_folder()))):
                raise  # the source's fault, not the cache's
            raise NoRoom(f"{folder} cannot be written ({error.strerror}); set BATCHWELL_CACHE_DIR") from None
        self._check_budget(held)
        self._left -= held
        return entry

    def _check_budget(self, size: int) -> None:
        if size > self._left:
            raise NoRoom(f'it does not fit in the source\'s budget, unpack = "{show_size(self._budget)}"')

    def _is_sound(self, entry: Path, origin: bytes, name: str) -> bool:
        if not entry.exists() or (size := entry.stat().st_size - _TRAILER.size) < 0:
            return False
        with open(entry, "rb") as file:
            *facts, checksum = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, size))
            if facts != [_MAGIC, FORMAT_VERSION, origin, size]:
                return False
            found = 0
            for start in range(0, size, _BLOCK):
                found = zlib.crc32(file.read(min(_BLOCK, size - start)), found)
                self._index.progress(f"checking the unpacked {name}", start, size)
        return bool(found == checksum)

    def _write(self, entry: Path, origin: bytes, name: str, size: int | None, blocks: Iterable[bytes]) -> None:
        entry.unlink(missing_ok=True)
        partial, checksum, written = entry.with_suffix(".partial"), 0, 0
        room = shutil.disk_usage(entry.parent).free - _KEEP_FREE
        try:
            with open(partial, "wb") as file:
                for block in blocks:
                    written += len(block)
                    self._check_budget(written)
                    if max(written, size or 0) > room:
                        raise NoRoom(f"the disk of {entry.parent} is too full; set BATCHWELL_CACHE_DIR")
                    file.write(block)
                    checksum = zlib.crc32(block, checksum)
                    self._index.progress(f"unpacking {name}", written, size)
                file.write(_TRAILER.pack(_MAGIC, FORMAT_VERSION, origin, written, checksum))
            os.replace(partial, entry)
        finally:
            partial.unlink(missing_ok=True)


def _origin(source: Path) -> bytes:
    """Changes whenever the file does: no program can set a file's change time back."""
    status = source.stat()
    return blake2b(repr((*files.Stamp.of(status), status.st_ctime_ns)).encode(), digest_size=16).digest()
