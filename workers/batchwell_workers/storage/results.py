"""The stored results of passes over the data.

An entry holds the result of one job, and never changes. It lists its pieces, which say what it was made from: a run of
samples in one version of one file. So a later start finds what is stored whichever way the work was divided, and
whichever files have been added since.

An entry has three parts, and then a trailer with the size and the checksum of each: a payload that workers map, a
summary that the scan reads, and the pieces.
"""

import contextlib
import fcntl
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.protocol.jobs import Job, JobResult
from batchwell_workers.storage.cache_folder import (
    EntryWriter,
    NoRoom,
    OverBudget,
    cache_folder,
    checksums,
    new_entry,
    writing_in,
)
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.mapped import File

FORMAT_VERSION = 1  # of the trailer, and of every kind of payload and summary
FOLDER = f"results-v{FORMAT_VERSION}"

_PIECE_FIELDS = [("key", "S16"), ("start", "<i8"), ("count", "<i8")]  # `start` counts within the file
PIECE = np.dtype(_PIECE_FIELDS)
# A job also needs to know where its pieces lie in today's source: the file's number, and the first sample's id.
JOB_PIECE = np.dtype([*_PIECE_FIELDS, ("file", "<i8"), ("id", "<i8"), ("seed", "<u8")])

Work = Callable[[Array, EntryWriter], bytes]  # takes a job's pieces, writes the payload, and returns the summary

_MAGIC = b"BWRESULT"
_TRAILER = struct.Struct("<8sIQIQIQI")  # magic, version, and then a size and a CRC-32 for each part
_SYNCED = 1 << 20  # a payload of this size is flushed to the disk, since a start may not read all of it to check it


class Entry(NamedTuple):
    file: File
    size: int  # of the payload, which starts the file
    checksum: int
    summary_size: int
    summary_checksum: int
    pieces: Array

    @classmethod
    def open(cls, path: Path) -> "Entry | None":
        """Read an entry's pieces. Return None if it does not exist or is damaged. A damaged one is removed."""
        try:
            with open(path, "rb") as file:
                stamp = Stamp.of(os.fstat(file.fileno()))
                tail = os.pread(file.fileno(), _TRAILER.size, max(stamp.size - _TRAILER.size, 0))
                magic, version, *parts, size, checksum = _TRAILER.unpack(tail.rjust(_TRAILER.size))
                start = parts[0] + parts[2]
                if (magic, version, start + size + _TRAILER.size) == (_MAGIC, FORMAT_VERSION, stamp.size):
                    pieces = os.pread(file.fileno(), size, start)
                    if zlib.crc32(pieces) == checksum:
                        return cls._make([File(os.fsencode(path), stamp), *parts, np.frombuffer(pieces, PIECE)])
        except OSError:
            return None
        _remove(path)
        return None

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.file.path))

    def verified_summary(self, checks_payload: bool) -> bytes | None:
        """Return the summary, or None if the entry is gone, or is damaged, in which case it is removed."""
        try:
            with open(self.path, "rb") as file:
                summary = os.pread(file.fileno(), self.summary_size, self.size)
                found = self.checksum
                if checks_payload:
                    _, found = max(checksums(file, self.size), default=(0, 0))  # the pair of the last block
        except OSError:
            return None
        if (zlib.crc32(summary), found) == (self.summary_checksum, self.checksum):
            return summary
        _remove(self.path)
        return None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def folder_for(definition: object, root: Path | None = None) -> Path:
    """Return the folder for one kind of result. `definition` is all that it depends on, apart from the files."""
    return (root or cache_folder() / FOLDER) / blake2b(ascii(definition).encode(), digest_size=16).hexdigest()


def entries_in(folder: Path) -> list[Entry]:
    paths = sorted(path for path in folder.glob("*") if not path.suffix)
    return list(filter(None, map(Entry.open, paths)))


def do_job(job: Job, work: Work, waits: bool, budget: int = sys.maxsize) -> JobResult:
    """Make a job's entry, unless it exists. If another process is making it, wait for that or report it as taken."""
    path, pieces = Path(os.fsdecode(job.entry)), np.frombuffer(job.pieces, JOB_PIECE)
    try:
        with writing_in(path.parent), _claimed(path, waits) as is_ours:
            if not is_ours:
                return JobResult(is_taken=True)
            if entry := Entry.open(path):
                return JobResult(entry.size)
            with new_entry(path, budget) as out:
                parts = [work(pieces, out), pieces[list(PIECE.names or ())].astype(PIECE).tobytes()]
                facts = [number for part in parts for number in (len(part), zlib.crc32(part))]
                out.file.writelines([*parts, _TRAILER.pack(_MAGIC, FORMAT_VERSION, out.size, out.checksum, *facts)])
                if out.size >= _SYNCED:
                    out.file.flush()
                    os.fsync(out.file.fileno())
            return JobResult(out.size)
    except OverBudget as error:
        return JobResult(error.needed)
    except NoRoom as reason:
        return JobResult(no_room=str(reason))


@contextlib.contextmanager
def _claimed(entry: Path, waits: bool) -> Iterator[bool]:
    with open(entry.with_suffix(".lock"), "wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
            return
        yield True
        if entry.exists():  # whoever comes later finds the entry, and needs no lock
            entry.with_suffix(".lock").unlink(missing_ok=True)


class Single:
    """A result that belongs to a whole source, and that the scanning worker makes itself."""

    def __init__(self, index: IndexBuilder, definition: object, root: Path | None = None) -> None:
        self._path = folder_for(definition, root) / "whole"
        index.hold([self._path])

    def load(self) -> tuple[File, bytes] | None:
        """Return the entry and its summary, if it is stored."""
        entry = Entry.open(self._path)
        summary = entry.verified_summary(checks_payload=True) if entry else None
        return (entry.file, summary) if entry and summary is not None else None

    def save(self, work: Callable[[EntryWriter], bytes]) -> bool:
        """Store the result, and return False if there is no room for it."""
        return not do_job(Job(os.fsencode(self._path), b"", 1), lambda pieces, out: work(out), waits=True).no_room
