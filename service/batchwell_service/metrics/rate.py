"""Measures a rate over the last few seconds."""

from collections import deque

RATE_WINDOW = 10.0


class Rate:
    """An amount per second, over the last RATE_WINDOW seconds."""

    def __init__(self) -> None:
        self._buckets: deque[list[float]] = deque(maxlen=int(RATE_WINDOW * 4) + 1)  # [start, amount]

    def add(self, amount: float, now: float) -> None:
        if not self._buckets or now - self._buckets[-1][0] >= 0.25:
            self._buckets.append([now, 0])
        self._buckets[-1][1] += amount

    def per_second(self, now: float) -> float:
        recent = [bucket for bucket in self._buckets if now - bucket[0] <= RATE_WINDOW]
        return sum(amount for _, amount in recent) / max(now - recent[0][0], 1.0) if recent else 0.0
