"""The status page that a worker shares with the service.

It shows which sample the worker is reading, and holds the worker's stack after a hang or a crash.
"""

import contextlib
import faulthandler
import mmap
import os
import signal
import struct
import time
from collections.abc import Iterator

from batchwell._wire.address import MAX_POSITION
from batchwell.errors import printable

NO_SAMPLE = -1
DUMP_STACK = signal.SIGUSR1

_SLOT = struct.Struct("<dq")  # the current sample's start time (on the machine's monotonic clock) and id
_TASK = struct.Struct("256s")  # a description of the user's start-up code that is running
_FILE = struct.Struct("<q1024s")  # a sample and its file
_FILE_AT = _SLOT.size + _TASK.size
_HEAD = _FILE_AT + _FILE.size
_MAX_STACK = 16_384

_own: "Status | None" = None


def mark(origin: int, id: int) -> int:
    """Combine the number of a mix's child and a sample id into one number. Outside a mix, the result is the id."""
    return origin * MAX_POSITION + id


def unmark(number: int) -> tuple[int, int]:
    return divmod(number, MAX_POSITION)


def begin(id: int) -> None:
    """Publish the sample that this process is on, if it is a worker."""
    if _own:
        _own.begin(id)


def beat() -> None:
    """Restart the current sample's timeout.

    Batchwell's own long operations, which have separate time limits, call this so that they do not look like a hang.
    """
    if _own:
        _own.begin(_own.current()[1])


@contextlib.contextmanager
def running(task: str) -> Iterator[None]:
    """Publish which start-up code is running, so that the service can name it if it is slow."""
    outer = _own.task() if _own else ""
    try:
        if _own:
            _own.set_task(task)
        yield
    finally:
        if _own:
            _own.set_task(outer)


class Status:
    """A status file. It holds the current sample, the start-up task, a file name, and the output of faulthandler."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        if not os.fstat(descriptor).st_size:
            os.write(descriptor, _SLOT.pack(0, NO_SAMPLE) + _TASK.pack(b"") + _FILE.pack(NO_SAMPLE, b""))
        self._slot = mmap.mmap(descriptor, _HEAD)
        self._stack_start = _HEAD

    def own(self) -> None:
        """Make this the status page of the current process, and send the process's stack dumps to it."""
        global _own
        _own = self
        faulthandler.enable(self.descriptor)
        faulthandler.register(DUMP_STACK, self.descriptor)

    def begin(self, id: int) -> None:
        self._slot[: _SLOT.size] = _SLOT.pack(time.monotonic(), id)

    def current(self) -> tuple[float, int]:
        since, id = _SLOT.unpack_from(self._slot)
        return since, id

    def set_task(self, task: str) -> None:
        _TASK.pack_into(self._slot, _SLOT.size, task.encode(errors="replace"))

    def task(self) -> str:
        return self._slot[_SLOT.size : _FILE_AT].rstrip(b"\0").decode(errors="ignore")

    def set_file(self, sample: int, file: str | None) -> None:
        """Publish a sample's file. The service cannot look it up, and a worker that hangs cannot be asked."""
        _FILE.pack_into(self._slot, _FILE_AT, sample, (file or "").encode(errors="backslashreplace"))

    def file_of(self, sample: int) -> str | None:
        published, file = _FILE.unpack_from(self._slot, _FILE_AT)
        return printable(file.rstrip(b"\0").decode(errors="ignore")) or None if published == sample else None

    def forget_stack(self) -> None:
        """Exclude everything that has been dumped so far from later calls of `stack`."""
        self._stack_start = os.fstat(self.descriptor).st_size

    def stack(self) -> str:
        """Return the dumped frames of the user's code and of what it called, innermost first."""
        lines = os.pread(self.descriptor, _MAX_STACK, self._stack_start).decode(errors="replace").splitlines()
        ours = ("/batchwell_workers/", "<frozen runpy>", "Extension modules:")
        theirs = [line for line in lines if line and not any(mark in line for mark in ours)]
        return "\n".join(theirs if any("File " in line for line in theirs) else lines)

    def close(self) -> None:
        self._slot.close()
        os.close(self.descriptor)
