"""The records that the store and the scheduler share.

A job's states:

    WAITING  -> BUILDING   given to a worker
    BUILDING -> READY      built
    BUILDING -> WAITING    its worker died, or it turned out not to fit
    BUILDING -> FAILED     final; a later claim of the same key starts a new job
    READY    -> WAITING    evicted while claimed
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from batchwell._wire.address import Address
from batchwell.errors import Error
from batchwell_service.memory.arena import Lease
from batchwell_workers.protocol.messages import Purpose
from batchwell_workers.protocol.timers import timer

PROVEN_AFTER = 8 << 20  # bytes sent: more than a socket takes from a trainer that never reads
IDLE_AFTER = timer("idle", 2.0)  # without progress, after which a trainer's frames yield to those of others


class JobKey(NamedTuple):
    """All that a frame's bytes depend on. Trainers that ask for equal keys share one build."""

    fingerprint: str
    address: Address
    format: str = "frame"
    purpose: Purpose = "serve"
    copy: int = 0  # `check` builds one address more than once


class State(Enum):
    WAITING = auto()
    BUILDING = auto()
    READY = auto()
    FAILED = auto()


class Job:
    """One key's frame, however many trainers want it."""

    def __init__(self, key: JobKey) -> None:
        self.key = key
        self.state = State.WAITING
        self.claims: dict[Account, int] = {}  # each claimant's number for it
        self.lease: Lease | None = None
        self.size = 0  # once known
        self.error: Error | None = None
        self.deaths: list[int] = []  # the sample that each worker lost to it was on
        self.was_preempted = False
        self.started = 0.0
        self.payer: Account | None = None
        self.charged = 0.0
        self.share = 1.0  # of its worker's time, which those of a burst divide

    def need(self, now: float) -> "Need":
        return min(account.need(number, now) for account, number in self.claims.items())


class Need(NamedTuple):
    """How soon a frame is needed; the lower, the sooner. Space goes only from higher to lower."""

    idle: bool
    depth: int


AWAITED = Need(False, 0)


class Account:
    """One subscription, as far as sharing out workers and space needs to know it."""

    def __init__(self, fingerprint: str, queue: int, wake: Callable[[], None], reset: Callable[[], None]) -> None:
        self.fingerprint = fingerprint
        self.wake = wake  # the job it waits for is READY or FAILED
        self.reset = reset  # must stop all use of the frame on its socket, before it returns
        self.jobs: dict[int, Job] = {}
        self.unbuilt: list[int] = []  # a heap, which may hold numbers that have been built or taken since
        self.head = self.tail = self.sent = 0
        self.waiting = False
        self.opened_at = self.active_at = 0.0
        self.takes: deque[float] = deque(maxlen=max(queue, 2))
        self.build_time = math.inf  # of its latest batch
        self.spent = 0.0  # worker time, on the scheduler's virtual clock

    @property
    def is_new(self) -> bool:
        return self.sent < PROVEN_AFTER

    def need(self, number: int, now: float) -> Need:
        if self.waiting:
            return Need(False, number - self.head)
        return Need(now - self.active_at > IDLE_AFTER, number - self.head + 1)
