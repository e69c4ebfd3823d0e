"""Who has which part of the arena, and who must give it up. No I/O, and no clock of its own.

Space goes first to the batch that a trainer waits for, then to prefetch, then to sharing.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from batchwell_service.memory.arena import Allocator, Lease
from batchwell_service.scheduling.jobs import AWAITED, IDLE_AFTER, Account, Job, Need

MAX_SHARED = 4096  # frames; bounds the bookkeeping when they are tiny
KEPT_ON_SPEC = 64 << 20  # until trainers are seen to share: a lone one should not fault in the whole arena


class FrameStore:
    """`evicted` is told of each job that loses its frame, and `cut` of each connection that must go."""

    def __init__(self, size: int, evicted: Callable[[Job], None], cut: Callable[[Account, float], None]) -> None:
        self.allocator = Allocator(size)
        self._evicted, self._cut = evicted, cut
        self._shared: OrderedDict[Job, None] = OrderedDict()  # unclaimed, the longest unused first
        self._shared_bytes = 0
        self.is_sharing = False
        self._queued: dict[Job, None] = {}  # claimed
        self.pins: dict[Account, Job] = {}  # on a socket

    def lease(self, size: int, need: Need, now: float) -> Lease | None:
        if lease := self.allocator.allocate(size):
            return lease
        for victim in self._victims(need, now):
            if self._evict(victim) >= size and (lease := self.allocator.allocate(size)):
                return lease
        return None

    def held_by_new_clients(self) -> int:
        return sum(job.size for job in {job for account, job in self.pins.items() if account.is_new})

    def admit_new_client(self, size: int, now: float) -> bool:
        """Whether trainers that have yet to read anything would hold at most half, once the stalled are cut."""
        while (held := self.held_by_new_clients()) and held + size > self.allocator.size // 2:
            oldest = min((account for account in self.pins if account.is_new), key=lambda account: account.active_at)
            if now - oldest.active_at <= IDLE_AFTER:
                return False
            self._cut(oldest, now)
        return True

    def release(self, job: Job) -> int:
        """Free a job's space, and return the size of the hole that leaves."""
        lease, job.lease = job.lease, None
        return self.allocator.free(lease) if lease else 0

    def keep(self, job: Job) -> None:
        """File a READY job according to whether anyone claims it now."""
        if job.claims:
            self._unshare(job)
            self._queued[job] = None
            return
        self._queued.pop(job, None)
        self._shared[job] = None
        self._shared_bytes += job.size
        while len(self._shared) > (MAX_SHARED if self.is_sharing or self._shared_bytes <= KEPT_ON_SPEC else 1):
            self._evict(next(iter(self._shared)))

    def _unshare(self, job: Job) -> None:
        if job in self._shared:
            del self._shared[job]
            self._shared_bytes -= job.size

    def _evict(self, job: Job) -> int:
        self._unshare(job)
        self._queued.pop(job, None)
        self._evicted(job)
        return self.release(job)

    def _victims(self, need: Need, now: float) -> Iterator[Job]:
        while self._shared:
            yield next(iter(self._shared))
        pinned = set(self.pins.values())
        queued = [(job.need(now), job) for job in self._queued if job not in pinned]
        queued = sorted((entry for entry in queued if entry[0] > need), key=lambda entry: entry[0], reverse=True)
        yield from (job for its, job in queued if its.idle)
        # A cut costs a reconnect, so it is worth it only while stalled sockets crowd the others out.
        if not need.idle:
            yield from self._stalled(now, self.allocator.size // 2)
        yield from (job for its, job in queued if not its.idle and job.lease)
        if need == AWAITED:
            yield from self._stalled(now, 0)

    def _stalled(self, now: float, tolerated: int) -> Iterator[Job]:
        """Cut connections, the one longest without progress first, until they hold only `tolerated` bytes."""
        stalled = [account for account in self.pins if now - account.active_at > IDLE_AFTER]
        held = sum(job.size for job in {self.pins[account] for account in stalled})
        for account in sorted(stalled, key=lambda account: account.active_at):
            if held <= tolerated:
                return
            job = self.pins[account]
            self._cut(account, now)
            held -= 0 if job in self.pins.values() else job.size
            if job.lease and job.claims and job not in self.pins.values() and job.need(now) > AWAITED:
                yield job
            while self._shared:
                yield next(iter(self._shared))
