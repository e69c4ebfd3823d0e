"""Accounts for the workers' time, so that trainers share it fairly. It does no I/O and reads no clock.

Trainers are ordered by start-time fair queueing. A build is charged at its stream's average when it starts, and the
charge is corrected when it ends. Builds cannot be interrupted, so further rules keep one stream from holding every
worker.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from batchwell_service.scheduling.jobs import AWAITED, Account, Job

_FIRST_COST = 0.01  # seconds; the guess for a stream that has built nothing
_STUCK = 1.0  # a build is stuck after this many seconds, plus several times its stream's usual build time
_SHORT_BUILD = 0.02  # seconds; a build shorter than this keeps nobody waiting


class WorkerTime:
    def __init__(self) -> None:
        self._building: dict[Job, None] = {}
        self._clock = 0.0  # the virtual time on which trainers' tallies are compared
        self._cost: dict[str, float] = {}  # by fingerprint: the moving average of a build's seconds

    def resume(self, account: Account) -> None:
        """Record that an account has work again. An idle trainer saves up no worker time."""
        account.tally.spent = max(account.tally.spent, self._clock)

    def charge(self, job: Job, payer: Account, runnable: int) -> None:
        """Charge a build that starts. `runnable` counts the accounts that have work."""
        job.payer, job.charged = payer, self._cost.get(job.key.fingerprint, _FIRST_COST)
        self._clock = max(self._clock + job.charged / (runnable + 1), payer.tally.spent)
        payer.tally.spent += job.charged
        self._building[job] = None

    def settle(self, job: Job, now: float) -> None:
        """Correct the payer's estimated charge to the build's real time, and update the stream's average cost."""
        if job.payer:
            took, stream = (now - job.started) * job.share, job.key.fingerprint
            job.payer.tally.spent += took - job.charged
            job.payer = None
            self._cost[stream] = 0.75 * self._cost.get(stream, took) + 0.25 * took
            del self._building[job]

    def may_overtake(self, job: Job, now: float) -> bool:
        """Whether the job may go ahead of an awaited frame that has found no space.

        Normally it may not, or that frame might never fit. A quick, awaited job may do so while a stuck build holds
        space.
        """
        is_quick = job.need(now) == AWAITED and self._cost.get(job.key.fingerprint, 0.0) < _STUCK / 2
        return is_quick and any(other.lease and now - other.started > _STUCK for other in self._building)

    def must_leave_a_worker(self, job: Job, by_stream: Mapping[str, Collection[Account]], now: float) -> bool:
        """Whether the last idle worker must be kept for another stream, as when this one is slow and that one quick."""
        if len(by_stream) < 2:
            return False
        stream = job.key.fingerprint
        running = Counter(other.key.fingerprint for other in self._building)
        if not running[stream]:
            return False
        own = [other for other in self._building if other.key.fingerprint == stream]
        is_wanted = any(accounts and not running[other] for other, accounts in by_stream.items())
        if (job.deaths and all(other.deaths for other in own)) or (job.was_preempted and is_wanted):
            return True  # a sample that hangs must not hold every worker
        cost = max(self._cost.get(stream, math.inf), now - own[0].started)
        return cost > _SHORT_BUILD and any(
            # At its current pace, this trainer would empty its queue before the slow build is done.
            len(takes := account.tally.takes) == takes.maxlen and now - takes[0] < min(cost, 10.0)
            for other, accounts in by_stream.items()
            if not running[other] and self._cost.get(other, 0.0) * 4 < cost
            for account in accounts
        )

    def least_needed_stuck(self, on_sample: Mapping[Job, float], runnable: Iterable[Account], now: float) -> Job | None:
        """Return a stuck build of a stream that has several workers, if a trainer waits for a stream that has none."""
        running = Counter(job.key.fingerprint for job in on_sample)
        if not any(account.waiting and not running[account.fingerprint] for account in runnable):
            return None
        stuck = [
            job
            for job, seconds in on_sample.items()
            if running[job.key.fingerprint] > 1
            and seconds > _STUCK + 4 * self._cost.get(job.key.fingerprint, _STUCK / 4)
        ]
        return max(stuck, key=lambda job: (job.need(now) if job.claims else (True, 0), job.started), default=None)
