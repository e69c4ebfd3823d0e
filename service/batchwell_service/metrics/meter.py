"""A stream's running totals of time."""

from collections import defaultdict

from batchwell_workers.runtime.clock import Timing


class Spans:
    """Measures time spans that may overlap, including those that are still open."""

    def __init__(self) -> None:
        self._open, self._total, self._covered, self._since = 0, 0.0, 0.0, 0.0

    @property
    def is_open(self) -> bool:
        return self._open > 0

    def total(self, now: float) -> float:
        """Return the summed length of all spans."""
        return self._total + self._open * (now - self._since)

    def covered(self, now: float) -> float:
        """Return the time during which at least one span was open."""
        return self._covered + bool(self._open) * (now - self._since)

    def change(self, count: int, now: float) -> None:
        self._total, self._covered, self._since = self.total(now), self.covered(now), now
        self._open += count


class Meter:
    def __init__(self) -> None:
        self.subscribed, self.starved = Spans(), Spans()  # spans in which a subscription is open, or waits for a batch
        self.attended = Spans()  # spans in which a trainer is connected
        self.stages: dict[str, float] = defaultdict(float)
        self.building = self.blocked = self.trainers_waited = self.trainers_elapsed = 0.0
        self.trainers_paused = 0.0  # not a part of `trainers_elapsed`
        self._untimed = 0.0

    def held_up(self, now: float) -> float:
        """Return the seconds that subscriptions spent waiting for their trainers rather than for a batch."""
        return max(0.0, self.subscribed.total(now) - self.starved.total(now))

    def built(self, seconds: float, timing: Timing | None) -> None:
        """Record a build. Only some builds time their stages, so `timing` is scaled up to include the untimed ones."""
        self.building += seconds
        self._untimed += seconds
        if timing:
            scale, self._untimed = self._untimed / (sum(timing.stages.values()) or 1), 0.0
            self.blocked += timing.blocked * scale
            for stage, own in timing.stages.items():
                self.stages[stage] += own * scale
