"""A stream's running totals of time, and the trainers that are connected to it."""

from collections import defaultdict, deque

from batchwell_workers.clock import Timing

_REPORTS = 6  # that a trainer's recent wait is taken over


class Spans:
    """The summed length of overlapping spans of time, those that are still open included."""

    def __init__(self) -> None:
        self.open = 0
        self._closed, self._since = 0.0, 0.0

    def total(self, now: float) -> float:
        return self._closed + self.open * (now - self._since)

    def change(self, count: int, now: float) -> None:
        self._closed, self._since = self.total(now), now
        self.open += count


class Meter:
    def __init__(self) -> None:
        self.subscribed, self.starved = Spans(), Spans()
        self.stages: dict[str, float] = defaultdict(float)
        self.building = self.blocked = self.trainers_waited = self.trainers_elapsed = 0.0
        self._untimed = 0.0

    def held_up(self, now: float) -> float:
        return max(0.0, self.subscribed.total(now) - self.starved.total(now))

    def built(self, seconds: float, timing: Timing | None) -> None:
        """A timed build stands for those since the last one too."""
        self.building += seconds
        self._untimed += seconds
        if timing:
            scale, self._untimed = self._untimed / (sum(timing.stages.values()) or 1), 0.0
            self.blocked += timing.blocked * scale
            for stage, own in timing.stages.items():
                self.stages[stage] += own * scale


class Trainer:
    """One subscription's other end. `number` is the lowest that was free, so labels stay few."""

    def __init__(self, number: int, id: str, peer: str, rank: int, world_size: int) -> None:
        self.number, self.id, self.peer, self.rank, self.world_size = number, id, peer, rank, world_size
        self.sent: tuple[int, int, int] | None = None  # the step, epoch and offset of the last batch
        self.step: int | None = None  # that it says it is on
        self._reports: deque[tuple[float, float]] = deque(maxlen=_REPORTS)

    def report(self, waited: float, elapsed: float, meter: Meter) -> None:
        """Both count from its loader's start, which may lie long before this connection."""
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
