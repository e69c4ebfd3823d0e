"""A stream's running totals of time."""

from collections import defaultdict

from batchwell_workers.clock import Timing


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
