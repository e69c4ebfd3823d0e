"""A node's load statistics: totals, and measurements of recent requests."""

from collections import deque
from collections.abc import Collection

from batchwell_service.metrics.rate import Rate

RECENT = 1024  # how many recent requests or calls are kept
PERCENTILES = (50, 90, 95, 99)


def percentile(values: Collection[float], rank: int) -> float:
    return sorted(values)[max(0, -(-len(values) * rank // 100) - 1)] if values else 0.0


class Load:
    def __init__(self) -> None:
        self.requests = self.failures = 0
        self.last_error: str | None = None
        self.batch_sizes: deque[int] = deque(maxlen=RECENT)
        self.waits: deque[float] = deque(maxlen=RECENT)  # seconds spent in the channel
        self.latencies: deque[float] = deque(maxlen=RECENT)  # seconds from a request's last input to its output
        self.busy = Rate()

    def count(self, requests: int, seconds: float, now: float) -> None:
        self.requests += requests
        self.batch_sizes.append(requests)
        self.busy.add(seconds, now)
