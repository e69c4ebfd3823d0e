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


class Identity(NamedTuple):
    id: str = ""  # matches the trainer's wait reports to its subscription
    peer: str = ""
    comes_and_goes: bool = False  # True if it requests single batches, and so counts as connected between requests


class Trainer:
    """One connected trainer. `number` is the lowest that was free, which keeps the set of metric labels small."""

    def __init__(self, number: int, identity: Identity, rank: int, world_size: int) -> None:
        self.number, self.identity, self.rank, self.world_size = number, identity, rank, world_size
        self.subscriptions, self.heard = 0, 0.0
        self.sent: tuple[int, int, int] | None = None  # the step, epoch and offset of the last batch
        self.step: int | None = None  # the step that the trainer last reported
        self.tally: Tally | None = None  # shared by its subscriptions
        self._reports: deque[tuple[float, float]] = deque(maxlen=_REPORTS)

    def report(self, waited: float, elapsed: float, meter: Meter) -> None:
        """Record a wait report. Both times count from the loader's start, which may be long before this connection."""
        last_waited, last_elapsed = self._reports[-1] if self._reports else (0.0, 0.0)
        if elapsed > last_elapsed and waited >= last_waited:
            if self._reports or elapsed < 2:
                meter.trainers_waited += min(waited - last_waited, elapsed - last_elapsed)
                meter.trainers_elapsed += elapsed - last_elapsed
            self._reports.append((waited, elapsed))

    @property
    def wait_share(self) -> float | None:
        if not self._reports:
            return None
        (waited, elapsed), first = self._reports[-1], self._reports[0] if len(self._reports) > 1 else (0.0, 0.0)
        return min(1.0, (waited - first[0]) / (elapsed - first[1]))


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

    def hear(self, id: str, step: int | None, waited: float, elapsed: float) -> None:
        if trainer := self._all.get(id):
            trainer.step, trainer.heard = step, time.monotonic()
            trainer.report(waited, elapsed, self._meter)

    def forget_silent(self, now: float) -> None:
        for trainer in [each for each in self if not each.subscriptions and now - each.heard > _LINGER]:
            self._forget(trainer)

    def _forget(self, trainer: Trainer) -> None:
        self._meter.attended.change(-1, time.monotonic())
        del self._all[trainer.identity.id or trainer.number]
        heapq.heappush(self._free_numbers, trainer.number)
