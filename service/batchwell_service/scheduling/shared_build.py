"""One batch whose rows several workers read, because its trainer is waiting and they are idle. This does no I/O.

Each worker writes its part into the arena. The last one to finish then builds the batch from the parts.
"""

import sys

from batchwell_service.memory.arena import Lease
from batchwell_service.scheduling.frame_store import FrameStore
from batchwell_service.scheduling.jobs import Need
from batchwell_workers.protocol.messages import Built

_LEAST_PART = 0.005  # seconds of work that are worth another worker
_SPARE_SPACE = Need(True, sys.maxsize)  # a part evicts no frame that a trainer is promised


def count_parts(workers: int, rows: float, row_seconds: float) -> int:
    """Return among how many of these workers to share a batch. `row_seconds` is infinite if it is not known."""
    return max(int(min(workers, rows, rows * row_seconds / _LEAST_PART)), 1)


class SharedBuild:
    def __init__(self, store: FrameStore, parts: int) -> None:
        self._store, self.unfinished = store, parts
        self._leases: dict[object, Lease] = {}
        self.parts: list[tuple[int, int]] = []  # the offset and the size of each finished part
        self.has_lost_a_worker = False

    def lease(self, worker: object, size: int, now: float) -> int | None:
        """Return the offset at which a worker may write its part, or None if there is no room."""
        if lease := self._store.lease(size, _SPARE_SPACE, now):
            self._leases[worker] = lease
        return lease.offset if lease else None

    def finish(self, worker: object, built: Built | None) -> None:
        """Record that a worker is done with its part. `built` is None if nothing came of it."""
        self.unfinished -= 1
        if built and built.size:
            self.parts.append((self._leases[worker].offset, built.size))

    def release(self) -> None:
        while self._leases:
            self._store.allocator.free(self._leases.popitem()[1])
