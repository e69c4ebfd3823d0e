"""Records which entries of the cache folder a service uses, so that `batchwell cache` can list and prune them.

A record is a file with a JSON line for each group of entries. A running service keeps a shared lock on its record. Once
the service has ended, the record's modification time says when its entries were last used.
"""

import contextlib
import fcntl
import json
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path

from batchwell_workers.storage.cache_folder import cache_folder, writing_in

RECORDS = "used-v1"
TEMPORARY = "temporary"  # holds a folder for each record, with the results that must not outlive its service


@contextlib.contextmanager
def locked(mode: int) -> Iterator[None]:
    """Lock all records: shared to add to one, and exclusive to prune. So no entry is removed once it is recorded."""
    (folder := cache_folder() / RECORDS).mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / ".lock", "ab+") as lock:
        fcntl.flock(lock, mode)
        yield


def is_held(record: Path) -> bool:
    """Return whether a record belongs to a service that is running."""
    try:
        with open(record, "rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def read_record(record: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each group in a record: what its entries are for, and their paths relative to the cache folder."""
    with contextlib.suppress(FileNotFoundError):
        for line in record.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a killed service may leave half a line
                label, entries = json.loads(line)
                yield label, entries


class Usage:
    """The record of one service. The service and its scanning worker each have one, under the same name."""

    def __init__(self, name: str = "") -> None:
        self.name = name or os.urandom(12).hex()
        self._path = cache_folder() / RECORDS / self.name
        self._descriptor: int | None = None

    def add(self, label: str, entries: Iterable[Path]) -> None:
        """Protect entries from pruning. Call this before checking that they exist."""
        root = cache_folder()
        line = json.dumps([label, [str(entry.relative_to(root)) for entry in entries]]) + "\n"
        with contextlib.suppress(OSError), locked(fcntl.LOCK_SH):  # a cache that is read-only can still be used
            os.write(self._open(os.O_CREAT), line.encode())

    def hold(self) -> None:
        """Keep the record locked from this process too, if there is one, since a worker may die."""
        with contextlib.suppress(OSError):
            self._open(0)

    def temporary_folder(self) -> Path:
        """Return a folder that lasts as long as the service, and remove those that killed services left."""
        parent = cache_folder() / TEMPORARY
        with writing_in(parent), locked(fcntl.LOCK_SH):
            self._open(os.O_CREAT)
            for folder in parent.iterdir():
                if folder.is_dir() and not is_held(self._path.with_name(folder.name)):
                    shutil.rmtree(folder, ignore_errors=True)
        return parent / self.name

    def release(self) -> None:
        """End the use. The record is renamed after its content, so that equal starts leave only one."""
        shutil.rmtree(cache_folder() / TEMPORARY / self.name, ignore_errors=True)
        with contextlib.suppress(OSError):
            content = self._path.read_bytes()
            with locked(fcntl.LOCK_SH):
                if all(entry.startswith(TEMPORARY) for _, entries in read_record(self._path) for entry in entries):
                    self._path.unlink()
                else:
                    self._path.touch()
                    self._path.replace(self._path.with_name(blake2b(content, digest_size=16).hexdigest()))
        if self._descriptor is not None:
            self._close()
            self._descriptor = None

    def _open(self, flags: int) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | flags, 0o666)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        return self._descriptor
