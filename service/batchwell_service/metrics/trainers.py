"""The trainers that are connected to a stream, and the waiting times that they report."""

import heapq
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from batchwell_service.metrics.meter import Meter
from batchwell_service.scheduling.jobs import Tally

_REPORTS = 6  # how many reports a trainer's recent wait is averaged over
_LINGER, _MOST_LINGERING = 10.0, 4096
_LEAST_ACTIVE = 0.01  # a loader that is read for a smaller share of the time counts as paused


class Identity(NamedTuple):
    id: str = ""  # matches the trainer's wait reports to its subscription
    peer: str = ""
    comes_and_goes: bool = False  # True if it requests single batches, and so counts as connected between requests
    has_queue: bool = True  # False if it decides itself how many batches are built ahead
    process: str = ""
    job: str = ""


class _Report(NamedTuple):
    waited: float
    elapsed: float
    paused: float


class Trainer:
    """One connected loader. `number` is the lowest that was free, which keeps the set of metric labels small."""

    def __init__(self, number: int, identity: Identity, rank: int, world_size: int) -> None:
        self.number, self.identity, self.rank, self.world_size = number, identity, rank, world_size
        self.subscriptions, self.heard = 0, 0.0
        self.connected_at, self.is_paused = time.monotonic(), False
        self.sent: tuple[int, int, int] | None = None  # the step, epoch and offset of the last batch
        self.step: int | None = None  # the step that the trainer last reported
        self.tally: Tally | None = None  # shared by its subscriptions
        self._reports: deque[_Report] = deque(maxlen=_REPORTS)

    @property
    def process(self) -> str:
        """What the loaders of one process have in common. A client that does not say counts as a process."""
        return self.identity.process or self.identity.id or f"{self.identity.peer} {self.connected_at}"

    def report(self, waited: float, elapsed: float, paused: float, meter: Meter) -> float:
        """Record a wait report, and return the seconds waited since the last.

        All times count from the loader's start, which may be long before this connection.
        """
        last = self._reports[-1] if self._reports else _Report(0.0, 0.0, 0.0)
        if not (elapsed > last.elapsed and waited >= last.waited and paused >= last.paused):
            return 0.0
        is_counted, seconds = bool(self._reports) or elapsed < 2, elapsed - last.elapsed
        active = max(seconds - (paused - last.paused), 0.0)
        self.is_paused = active < seconds * _LEAST_ACTIVE
        self._reports.append(_Report(waited, elapsed, paused))
        if not is_counted:
            return 0.0
        active = 0.0 if self.is_paused else active
        meter.trainers_waited += min(waited - last.waited, active)
        meter.trainers_elapsed += active
        meter.trainers_paused += seconds - active
        return min(waited - last.waited, seconds)

    @property
    def wait_share(self) -> float | None:
        """The recent share of waiting, in the time in which the trainer was reading this loader and not another."""
        if not self._reports:
            return None
        first = self._reports[0] if len(self._reports) > 1 else _Report(0.0, 0.0, 0.0)
        waited, elapsed, paused = (new - old for new, old in zip(self._reports[-1], first, strict=True))
        return min(1.0, waited / (elapsed - paused)) if elapsed - paused > elapsed * _LEAST_ACTIVE else 0.0


class Trainers:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._all: dict[str | int, Trainer] = {}  # by id, or by number if the trainer has no id
        self._free_numbers: list[int] = []

    def __iter__(self) -> Iterator[Trainer]:
        return iter(self._all.values())

    def __len__(self) -> int:
        return len(self._all)

    def attach(self, identity: Identity, rank: int = 0, world_size: int = 1) -> Trainer:
        self._meter.subscribed.change(1, time.monotonic())
        if not (trainer := self._all.get(identity.id)):
            number = heapq.heappop(self._free_numbers) if self._free_numbers else len(self._all)
            trainer = self._all[identity.id or number] = Trainer(number, identity, rank, world_size)
            self._meter.attended.change(1, time.monotonic())
        trainer.subscriptions += 1
        return trainer

    def detach(self, trainer: Trainer) -> None:
        trainer.subscriptions, trainer.heard = trainer.subscriptions - 1, time.monotonic()
        self._meter.subscribed.change(-1, trainer.heard)
        if not (trainer.subscriptions or (trainer.identity.comes_and_goes and len(self._all) <= _MOST_LINGERING)):
            self._forget(trainer)

    def hear(self, id: str, step: int | None) -> Trainer | None:
        """Note that a loader is still there, and return it if it is connected."""
        if trainer := self._all.get(id):
            trainer.step, trainer.heard = step, time.monotonic()
        return trainer

    def forget_silent(self, now: float) -> None:
        for trainer in [each for each in self if not each.subscriptions and now - each.heard > _LINGER]:
            self._forget(trainer)

    def _forget(self, trainer: Trainer) -> None:
        self._meter.attended.change(-1, time.monotonic())
        del self._all[trainer.identity.id or trainer.number]
        heapq.heappush(self._free_numbers, trainer.number)
