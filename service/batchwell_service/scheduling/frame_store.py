"""Allocates arena space to frames, and chooses which frames to evict. It does no I/O and reads no clock.

A batch that a trainer is waiting for has the highest priority. Prefetched batches come next, and last the frames that
are kept only in case another trainer asks for them.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from batchwell_service.memory.arena import Allocator, Lease
from batchwell_service.scheduling.jobs import AWAITED, IDLE_AFTER, Account, Job, Need

MAX_SHARED = 4096  # frames; bounds the bookkeeping when they are tiny
KEPT_BEFORE_SHARING = 64 << 20  # bytes kept until trainers share frames, so that one trainer does not page in the arena


class FrameStore:
    """The frames in the arena.

    `evicted` is called with each job that loses its frame, and `cut` with each account whose connection must be cut.
    """

    def __init__(self, size: int, evicted: Callable[[Job], None], cut: Callable[[Account, float], None]) -> None:
        self.allocator = Allocator(size)
        self._evicted, self._cut = evicted, cut
        self._shared: OrderedDict[Job, None] = OrderedDict()  # unclaimed frames, least recently used first
        self._shared_bytes = 0
        self.is_sharing = False
        self._queued: dict[Job, None] = {}  # frames that a subscription has claimed
        self.pins: dict[Account, list[Job]] = {}  # frames that are being sent

    def lease(self, size: int, need: Need, now: float) -> Lease | None:
        if lease := self.allocator.allocate(size):
            return lease
        for victim in self._victims(need, now):
            if self._evict(victim) >= size and (lease := self.allocator.allocate(size)):
                return lease
        return None

    def held_by_new_clients(self) -> int:
        return sum(job.size for job in self._pinned_by(account for account in self.pins if account.is_new))

    def _pinned_by(self, accounts: Iterable[Account]) -> set[Job]:
        return {job for account in accounts for job in self.pins[account]}

    def admit_new_client(self, size: int, now: float) -> bool:
        """Return whether new clients, which have not proven that they read, may hold `size` more bytes.

        Together they may hold half of the arena. Stalled ones are cut to make room.
        """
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
        """Record a READY job as queued if a subscription claims it, or else as kept for sharing."""
        if job.claims:
            self._unshare(job)
            self._queued[job] = None
            return
        self._queued.pop(job, None)
        self._shared[job] = None
        self._shared_bytes += job.size
        while len(self._shared) > (MAX_SHARED if self.is_sharing or self._shared_bytes <= KEPT_BEFORE_SHARING else 1):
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
        """Yield the jobs to evict for a frame with this `need`, the least needed first. This may cut connections."""
        while self._shared:
            yield next(iter(self._shared))
        pinned = self._pinned_by(self.pins)
        queued = [(job.need(now), job) for job in self._queued if job not in pinned]
        queued = sorted((entry for entry in queued if entry[0] > need), key=lambda entry: entry[0], reverse=True)
        yield from (job for its, job in queued if its.idle)
        # A cut forces a reconnect, so cut here only while stalled sockets hold over half of the arena.
        if not need.idle:
            yield from self._stalled(now, self.allocator.size // 2)
        yield from (job for its, job in queued if not its.idle and job.lease)
        if need == AWAITED:
            yield from self._stalled(now, 0)

    def _stalled(self, now: float, tolerated: int) -> Iterator[Job]:
        """Cut stalled connections until they hold at most `tolerated` bytes, and yield the jobs that can then go.

        The connection that has gone longest without progress is cut first.
        """
        stalled = [account for account in self.pins if now - account.active_at > IDLE_AFTER]
        held = sum(job.size for job in self._pinned_by(stalled))
        for account in sorted(stalled, key=lambda account: account.active_at):
            if held <= tolerated:
                return
            jobs = self.pins[account]
            self._cut(account, now)
            still_pinned = self._pinned_by(self.pins)
            for job in (job for job in jobs if job not in still_pinned):
                held -= job.size
                if job.lease and job.claims and job.need(now) > AWAITED:
                    yield job
            while self._shared:
                yield next(iter(self._shared))
