"""The jobs of a pass over the data, and the decisions about them: which one runs next, and when the pass stops."""

import sys
from collections import deque
from typing import Any

import msgspec

_JOBS_TO_ESTIMATE = 8  # finished jobs from which the size of the whole result may be estimated
_ESTIMATE_MARGIN = 2  # files differ, so an estimate stops the pass only if it is this many times the budget


class Job(msgspec.Struct, array_like=True):
    """Work on some consecutive samples or files. Its result is one entry in the cache folder."""

    entry: bytes  # the entry's path
    pieces: bytes  # an array of `results.JOB_PIECE`
    cost: float  # relative to the other jobs of its pass


class Pass(msgspec.Struct):
    """The jobs that a stream's scan is waiting for."""

    kind: str  # selects the function that does a job
    what: str  # describes the pass in progress reports
    jobs: list[Job]
    budget: int = sys.maxsize  # the most bytes that the jobs may store


class JobResult(msgspec.Struct):
    """How a job, or a whole pass, has ended."""

    size: int = 0  # the bytes stored. Above the budget, the bytes that would be needed
    is_taken: bool = False  # another service is doing the job
    error: dict[str, Any] | None = None
    no_room: str = ""  # why the cache folder cannot take the result


class JobQueue:
    """Hands out the jobs of one pass. It does no I/O.

    A job that another service has taken goes to the back of the queue. The second time, its worker waits for it.
    """

    def __init__(self, todo: Pass) -> None:
        self._costs, self._budget = [job.cost for job in todo.jobs], todo.budget
        self._waiting = deque((number, False) for number in range(len(todo.jobs)))
        self._total = sum(self._costs)
        self._shares: dict[int, float] = {}  # of the jobs that are under way, here or in another service
        self._failures: dict[int, JobResult] = {}
        self._finished = self._size = 0
        self._finished_cost = 0.0

    def take(self) -> tuple[int, bool] | None:
        """Return the next job's number, and whether to wait if it is taken. Return None if there is none to start."""
        return self._waiting.popleft() if self._waiting and not (self._failures or self._is_over_budget) else None

    def report(self, number: int, share: float) -> None:
        self._shares[number] = share

    def finish(self, number: int, result: JobResult) -> None:
        self._shares.pop(number, None)
        if result.is_taken:
            self._waiting.append((number, True))
            self._shares[number] = 0.99  # it will probably be finished by the time that its turn comes again
        elif result.error or result.no_room:
            self._failures[number] = result
        else:
            self._finished, self._size = self._finished + 1, self._size + result.size
            self._finished_cost += self._costs[number]

    @property
    def share_done(self) -> float:
        under_way = sum(self._costs[number] * share for number, share in self._shares.items())
        return min((self._finished_cost + under_way) / self._total, 1)

    @property
    def _estimate(self) -> int:
        return int(self._size * self._total / self._finished_cost) if self._size else 0

    @property
    def _is_over_budget(self) -> bool:
        is_hopeless = self._finished >= _JOBS_TO_ESTIMATE and self._estimate > _ESTIMATE_MARGIN * self._budget
        return self._size > self._budget or is_hopeless

    def result(self) -> JobResult:
        """Return how the pass has ended. Of several failures, it gives the one that comes first in the data."""
        if self._failures:
            return self._failures[min(self._failures)]
        return JobResult(max(self._estimate, self._size) if self._is_over_budget else self._size)
