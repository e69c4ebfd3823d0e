"""The arena, an anonymous shared mapping that holds every finished frame, and the allocator of its space."""

import bisect
import contextlib
import mmap
import os
import secrets
import tempfile
from typing import NamedTuple

from batchwell._wire.frame import align
from batchwell.errors import ConfigError
from batchwell_workers.protocol.units import show_size


def nameless_file(label: str) -> int:
    """Return the descriptor of a file that vanishes with its last user. A small /dev/shm does not limit its size."""
    if hasattr(os, "memfd_create") and not os.environ.get("BATCHWELL_NO_MEMFD"):
        with contextlib.suppress(OSError):  # some sandboxes forbid it
            return os.memfd_create(f"batchwell-{label}")
    with tempfile.TemporaryFile(prefix=f"batchwell-{label}-") as file:
        return os.dup(file.fileno())


class Lease(NamedTuple):
    offset: int
    size: int


class Allocator:
    """A first-fit allocator over a sorted list of holes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.holes = [Lease(0, size)]

    def allocate(self, size: int) -> Lease | None:
        size = align(size)
        for at, hole in enumerate(self.holes):
            if hole.size >= size:
                self.holes[at : at + 1] = [Lease(hole.offset + size, hole.size - size)] if hole.size > size else []
                self.used += size
                return Lease(hole.offset, size)
        return None

    def free(self, lease: Lease) -> int:
        """Free a lease, and return the size of the hole that it is now part of."""
        self.used -= lease.size
        first = last = bisect.bisect(self.holes, lease)
        start, end = lease.offset, lease.offset + lease.size
        if first and sum(self.holes[first - 1]) == start:
            first -= 1
            start = self.holes[first].offset
        if last < len(self.holes) and self.holes[last].offset == end:
            end = sum(self.holes[last])
            last += 1
        self.holes[first:last] = [Lease(start, end - start)]
        return end - start

    def shrink(self, lease: Lease, size: int) -> Lease:
        size = align(size)
        if size < lease.size:
            self.free(Lease(lease.offset + size, lease.size - size))
        return Lease(lease.offset, size)


class Arena:
    def __init__(self, size: int, writable: bool = False) -> None:
        self.name = f"arena-{secrets.token_hex(8)}"  # lets a trainer check that it has opened the right file
        self.descriptor = nameless_file(self.name)
        try:
            os.ftruncate(self.descriptor, size)
            # Never closed: a transport may hold a view until the process ends.
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._memory = memoryview(mmap.mmap(self.descriptor, size, access=access))
        except (OSError, OverflowError) as error:
            os.close(self.descriptor)
            raise ConfigError(f"memory is {show_size(size)}, which cannot be mapped ({error}). Use less.") from None

    def view(self, offset: int, size: int) -> memoryview:
        return self._memory[offset : offset + size]
