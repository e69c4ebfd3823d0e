"""Decides which batch is built next. Each is built once for all who want it, and worker time is shared fairly.

The scheduler owns the jobs and, through the store, their space. It knows nothing of workers, sockets or the clock. The
dispatcher reports events to it, and calls `next_job` whenever a worker is idle.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwell._wire.frame import MAX_GROUP
from batchwell.errors import Error
from batchwell_service.scheduling.frame_sizes import FrameSizes
from batchwell_service.scheduling.frame_store import FrameStore
from batchwell_service.scheduling.jobs import AWAITED, Account, Job, JobKey, State
from batchwell_service.scheduling.worker_time import WorkerTime

_BURST = 0.002  # seconds of work that a worker may be given at once
_PROTECTED_FOR = 60.0  # seconds after a proven trainer's last read in which new clients' space is limited
_NEWEST_FIRST_FOR = 10.0  # seconds after a stalled connection was cut
_LARGE_FRAME = 256 << 10


@dataclass
class _Search:
    """The streams and accounts that one call of `next_job` has decided to skip."""

    streams: set[str] = field(default_factory=set)
    accounts: set[Account] = field(default_factory=set)
    is_blocked: bool = False  # a batch that a trainer waits for has found no space


class Scheduler:
    def __init__(self, memory: int) -> None:
        self.store = FrameStore(memory, self._evicted, self._cut)
        self.jobs: dict[JobKey, Job] = {}
        self.accounts: dict[str, dict[Account, None]] = defaultdict(dict)
        self.short_of_space = False  # an awaited job does not fit; it may fit later even if no event occurs
        self.space_shortages = Counter[str]()  # by fingerprint: how often a worker was idle for lack of space
        self._runnable: dict[Account, None] = {}
        self._sizes, self._time = FrameSizes(memory // 2), WorkerTime()
        self._proven_at = -math.inf  # when a trainer that is proven to read last took a batch
        self._cut_at = -math.inf  # when a stalled connection was last cut

    # Called by subscriptions.

    def open(self, account: Account, now: float) -> None:
        account.opened_at = account.active_at = now
        self.accounts[account.fingerprint][account] = None

    def claim(self, account: Account, key: JobKey) -> Job:
        """Add this batch to the end of the account's queue, and return its job."""
        if not (account.tail or self.store.is_sharing):
            others = (other for other in self.accounts[key.fingerprint] if other.tally is not account.tally)
            firsts = (next(iter(other.jobs.values())) for other in others if other.jobs)
            self.store.is_sharing = any(key.is_of_series(job.key) for job in firsts)
        account.tail += 1
        return self._claim(account, key, account.tail - 1)

    def _claim(self, account: Account, key: JobKey, number: int) -> Job:
        job = self.jobs.get(key) or self.jobs.setdefault(key, Job(key))
        job.claims[account], account.jobs[number] = number, job
        if job.state is State.READY:
            self.store.keep(job)
        elif job.state is State.WAITING:
            heapq.heappush(account.unbuilt, number)
        self._mark_runnable(account)
        return job

    def wait(self, account: Account) -> Job:
        """Record that the trainer is waiting for the account's first batch, and return that batch's job."""
        job = account.jobs[account.head]
        if job.error and job.error.code == "read_failed" and not account.waiting:
            job = self._claim(account, job.key, account.head)  # a prefetch failed, perhaps transiently, so retry
        account.waiting = True
        self._mark_runnable(account)
        return job

    def pin(self, account: Account, now: float, most_bytes: int = 0) -> list[Job]:
        """Protect the account's first batch, which is READY, from eviction while it is sent, and return it.

        The READY batches that follow it are added, as long as all fit into `most_bytes`.
        """
        account.waiting, account.active_at = False, now
        jobs = self.store.pins[account] = [account.jobs[account.head]]
        room = most_bytes - jobs[0].size
        while (job := account.jobs.get(account.head + len(jobs))) and job.state is State.READY and job.size <= room:
            jobs.append(job)
            room -= job.size
        return jobs

    def take(self, account: Account, now: float) -> None:
        """Record that the account's first batch has been sent, and remove it from the queue."""
        self.store.pins.pop(account, None)
        account.tally.sent += account.jobs[account.head].size
        if not account.is_new:
            self._proven_at = now
        self._unclaim(account, account.jobs.pop(account.head))
        account.head += 1
        account.active_at = now
        account.tally.takes.append(now)
        self._mark_runnable(account)

    def close(self, account: Account) -> None:
        self.store.pins.pop(account, None)
        self._runnable.pop(account, None)
        self.accounts[account.fingerprint].pop(account, None)
        account.unbuilt.clear()
        while account.jobs:
            self._unclaim(account, account.jobs.popitem()[1])

    # Called by the dispatcher.

    def next_job(self, idle: int, now: float) -> Job | None:
        """Start and return the next job, with space reserved for its likely size. `idle` counts the idle workers."""
        self.short_of_space = False
        search = _Search()
        while account := self._next_account(search, now):
            job = self._first_unbuilt(account)
            if job is None:
                del self._runnable[account]
            elif self._may_start(job, account, idle, search, now) and self._find_space(job, account, search, now):
                self._start(job, account, now)
                return job
        return None

    def _next_account(self, search: _Search, now: float) -> Account | None:
        """Return the account that has had the least worker time, among those that the search does not skip."""
        candidates = [a for a in self._runnable if a.fingerprint not in search.streams and a not in search.accounts]
        fairest = min(candidates, key=lambda account: (account.tally.spent, not account.waiting), default=None)
        if fairest and now - self._cut_at < _NEWEST_FIRST_FOR and self._may_never_read(fairest):
            # A client that never reads holds its space for seconds before it is cut. Serve the newest first, so that
            # a new trainer does not wait until a crowd of such clients have all had their turn.
            return max(filter(self._may_never_read, candidates), key=lambda account: account.opened_at)
        return fairest

    def _may_never_read(self, account: Account) -> bool:
        """Whether the account waits for a large batch, and has not yet proven that its trainer reads."""
        is_waiting = account.is_new and account.waiting
        return is_waiting and self._sizes.likely(account.jobs[account.head].key) >= _LARGE_FRAME

    def _may_start(self, job: Job, account: Account, idle: int, search: _Search, now: float) -> bool:
        """Whether the job may have a worker and compete for space. If not, the search skips its account."""
        if idle == 1 and self._time.must_leave_a_worker(job, self.accounts, now):
            search.streams.add(account.fingerprint)
            return False
        if account.is_new and self._is_crowded(job, now):
            if job.need(now) == AWAITED:
                self.short_of_space = True
                search.accounts.update(other for other in self._runnable if other.is_new)
            else:
                del self._runnable[account]
            return False
        if not job.claims:  # making room cut the only connection that wanted it
            return False
        if search.is_blocked and not self._time.may_overtake(job, now):
            search.accounts.add(account)
            return False
        return True

    def _find_space(self, job: Job, account: Account, search: _Search, now: float) -> bool:
        """Reserve the job's space, and return whether there was any. If not, the search skips its account."""
        if self._reserve(job, job.size or self._sizes.likely(job.key), now):
            return True
        self.space_shortages[account.fingerprint] += 1
        if job.claims and job.need(now) == AWAITED:
            self.short_of_space = search.is_blocked = True
            search.accounts.add(account)
        else:
            self._runnable.pop(account, None)  # until its trainer asks for or takes a batch
        return False

    def burst(self, first: Job, most: int, now: float) -> list[Job]:
        """Return the jobs to send to one worker at once, starting with `first`.

        The trainer's next jobs are added if its batches take less time to build than to hand to a worker.
        """
        jobs, account = [first], first.payer
        assert account
        if first.lease and not (first.deaths or self.short_of_space):
            while len(jobs) < min(most, _BURST / account.build_time) and (job := self._first_unbuilt(account)):
                if job.deaths or not self._reserve(job, job.size or first.lease.size, now):
                    break
                self._start(job, account, now)
                jobs.append(job)
        for job in jobs:
            job.share = 1 / len(jobs)
        return jobs

    def spare_workers(self, job: Job, idle: int, now: float) -> int:
        """Return how many of the idle workers may share a job that has just started, the first one included."""
        if job.was_shared or job.deaths or job.key.purpose != "serve" or job.need(now) != AWAITED:
            return 1
        awaited = sum(other.waiting and other.jobs[other.head].state is State.WAITING for other in self._runnable)
        has_other_streams = any(accounts for stream, accounts in self.accounts.items() if stream != job.key.fingerprint)
        return (idle - has_other_streams) // (awaited + 1)

    def wanted_depth(self, account: Account, workers: int) -> int:
        """Return how many batches a waiting trainer must claim to keep its share of the workers busy."""
        share = workers / sum(map(len, self.accounts.values()))
        size = self._sizes.likely(account.jobs[account.head].key) or _LARGE_FRAME
        burst = max(min(_BURST / account.build_time, MAX_GROUP / size), 1)
        return math.ceil((1.5 * share + 2) * burst)  # the half covers batches that finish out of order

    def preempt(self, on_sample: Mapping[Job, float], now: float) -> Job | None:
        """Return the build to abandon when no worker is idle and another stream waits, or None.

        `on_sample` gives the seconds that each build has spent on its current sample. One sample that hangs can be in
        several of a stream's batches, and so occupy every worker.
        """
        if victim := self._time.least_needed_stuck(on_sample, self._runnable, now):
            victim.was_preempted = True
        return victim

    def resize(self, job: Job, size: int, now: float) -> bool:
        """Find space for a frame that has outgrown its lease.

        If there is none now, requeue the job and return False.
        """
        self.store.release(job)
        job.size = size
        self._sizes.learn(job.key, size)
        if job.claims and self._reserve(job, size, now):
            return True
        self.requeue(job, now)
        return False

    def built(self, job: Job, size: int, now: float, seconds: float = math.inf) -> None:
        """Record a finished build. `seconds` is its duration by the worker's own clock."""
        assert job.lease and job.payer
        job.payer.build_time = max(seconds, 1e-6)
        self._time.settle(job, now)
        job.size = size
        self._sizes.learn(job.key, size)
        if size < job.lease.size * 0.75:  # a smaller saving is not worth a hole in the arena
            job.lease = self.store.allocator.shrink(job.lease, size)
        job.state = State.READY
        job.deaths.clear()
        self.store.keep(job)
        self._wake(job)

    def fail(self, job: Job, error: Error, now: float) -> None:
        self._time.settle(job, now)
        self.store.release(job)
        job.state, job.error = State.FAILED, error
        del self.jobs[job.key]
        self._wake(job)

    def requeue(self, job: Job, now: float) -> None:
        """Free the job's space and let it be built again. No worker may still be able to write into that space."""
        self._time.settle(job, now)
        self.store.release(job)
        self._evicted(job)
        for account in job.claims:
            self._mark_runnable(account)

    # Jobs.

    def _mark_runnable(self, account: Account) -> None:
        if account.unbuilt and account not in self._runnable:
            self._time.resume(account)
            self._runnable[account] = None

    def _start(self, job: Job, payer: Account, now: float) -> None:
        job.state, job.started = State.BUILDING, now
        self._time.charge(job, payer, len(self._runnable))

    def _unclaim(self, account: Account, job: Job) -> None:
        del job.claims[account]
        if job.state is State.READY:
            self.store.keep(job)
        elif job.state is State.WAITING and not job.claims:
            del self.jobs[job.key]

    def _evicted(self, job: Job) -> None:
        """Return a job to WAITING, or forget it if it is unclaimed.

        Its accounts are not marked runnable, because rebuilding at once for a paused trainer would only thrash.
        """
        job.state = State.WAITING
        for account, number in job.claims.items():
            if number not in account.unbuilt:
                heapq.heappush(account.unbuilt, number)
        if not job.claims:
            del self.jobs[job.key]

    def _cut(self, account: Account, now: float) -> None:
        self._cut_at = now
        account.reset()
        self.close(account)

    def _wake(self, job: Job) -> None:
        for account, number in job.claims.items():
            if number == account.head:
                account.wake()

    def _first_unbuilt(self, account: Account) -> Job | None:
        while account.unbuilt:
            job = account.jobs.get(account.unbuilt[0])
            if job and job.state is State.WAITING:
                return job
            heapq.heappop(account.unbuilt)
        return None

    # Space.

    def _reserve(self, job: Job, size: int, now: float) -> bool:
        if not size:
            return True
        lease = self.store.lease(size, job.need(now), now)
        if lease and not job.claims:  # making room cut the only connection that wanted it
            self.store.allocator.free(lease)
            return False
        job.lease = lease
        return lease is not None

    def _is_crowded(self, job: Job, now: float) -> bool:
        """Whether new clients hold too much space for this job to start.

        Clients that repeatedly connect, stall and are cut must not crowd out a trainer that reads.
        """
        if now - self._proven_at > _PROTECTED_FOR:
            return False
        if job.need(now) != AWAITED:
            return self.store.held_by_new_clients() > self.store.allocator.size // 4
        return not self.store.admit_new_client(job.size or self._sizes.likely(job.key), now) and bool(job.claims)
