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
from batchwell_workers.protocol.messages import Contents, Purpose
from batchwell_workers.protocol.timers import timer

PROVEN_AFTER = 8 << 20  # bytes sent that prove a trainer reads: more than socket buffers can hold
IDLE_AFTER = timer("idle", 2.0)  # seconds without progress after which a trainer's frames may be evicted first


class JobKey(NamedTuple):
    """Everything that a frame's bytes depend on. Trainers that ask for equal keys share one build."""

    fingerprint: str  # the stream's first one, which stays as its history grows
    address: Address
    format: str = "frame"
    purpose: Purpose = "serve"
    copy: int = 0  # `check` builds one address more than once
    period: str = ""  # the fingerprint that the batch carries
    ids: bytes = b""  # a digest of the ids, if the trainer has given them. Its account has the ids themselves

    def is_of_series(self, other: "JobKey") -> bool:
        """Return whether whoever has asked for one of the two keys may come to ask for the other."""
        return (self.address.series, self.format, self.copy) == (other.address.series, other.format, other.copy)


class State(Enum):
    WAITING = auto()
    BUILDING = auto()
    READY = auto()
    FAILED = auto()


class Job:
    """The build and the frame for one key, shared by all the trainers that want it."""

    def __init__(self, key: JobKey) -> None:
        self.key = key
        self.state = State.WAITING
        self.claims: dict[Account, int] = {}  # the job's number in each claiming account's sequence
        self.lease: Lease | None = None
        self.size = 0  # the frame's bytes, or 0 until known
        self.rows = 0  # known once it is built
        self.contents: Contents | None = None
        self.error: Error | None = None
        self.deaths: list[int] = []  # for each worker that died on this job, the sample that it was on
        self.was_preempted = self.was_shared = False
        self.started = self.part_seconds = 0.0  # the latter is what its parts took, if workers have shared it
        self.payer: Account | None = None
        self.charged = 0.0
        self.share = 1.0  # how many workers it occupies: a fraction in a burst, and several if they share it

    def need(self, now: float) -> "Need":
        return min(account.need(number, now) for account, number in self.claims.items())


class Need(NamedTuple):
    """How soon a frame is needed: a lower Need is more urgent. A frame may evict only frames with a higher Need."""

    idle: bool
    depth: int


AWAITED = Need(False, 0)


class Tally:
    """What the scheduler remembers of one trainer.

    A trainer that asks for several single batches at once has an account for each. They share one tally, so that it
    gets no more worker time than a trainer with one subscription.
    """

    def __init__(self, queue: int) -> None:
        self.spent = 0.0  # worker time, on the scheduler's virtual clock
        self.sent = 0
        self.takes: deque[float] = deque(maxlen=max(queue, 2))


class Account:
    """The scheduler's record of one subscription, used to share out workers and space."""

    def __init__(self, fingerprint: str, tally: Tally, wake: Callable[[], None], reset: Callable[[], None]) -> None:
        self.fingerprint, self.tally = fingerprint, tally
        self.ids = b""  # those of its one batch, if the trainer has given them
        self.wake = wake  # called when the account's first job becomes READY or FAILED
        self.reset = reset  # cuts the connection; must stop all use of the pinned frame before it returns
        self.jobs: dict[int, Job] = {}
        self.unbuilt: list[int] = []  # a heap of job numbers; some may have been built or taken since
        self.head = self.tail = 0
        self.waiting = False
        self.opened_at = self.active_at = 0.0
        self.build_time = math.inf  # seconds that its latest batch took
        self.depth = 1  # the most batches that it may claim at present

    @property
    def is_new(self) -> bool:
        """Whether too little has been sent to prove that the trainer reads."""
        return self.tally.sent < PROVEN_AFTER

    def need(self, number: int, now: float) -> Need:
        if self.waiting:
            return Need(False, number - self.head)
        return Need(now - self.active_at > IDLE_AFTER, number - self.head + 1)
