"""Remembers which batches a loader has yielded, so that a reporter can say which ones a value came from."""

from collections import deque

from batchwell._wire.address import Position, Series
from batchwell._wire.batch import Info
from batchwell._wire.points import MAX_RANGES, BatchRange


class YieldedBatches:
    """The latest batches, as ranges of consecutive steps. A new epoch, a skip or a loaded state starts a range."""

    def __init__(self) -> None:
        self.count = 0
        self.series: Series | None = None  # that of all the ranges. None for a generator
        self.is_read_ahead = False  # whether a framework takes batches before it trains on them
        self._ranges: deque[list[int]] = deque(maxlen=MAX_RANGES)
        self._next: Position | None = None

    def add(self, info: Info, following: Position, series: Series | None) -> None:
        if series != self.series:
            self._ranges.clear()
        if self._ranges and info.offset and (info.epoch, info.offset) == self._next:
            self._ranges[-1][-1] += 1
        else:
            self._ranges.append([info.step, info.epoch, info.offset, 1])
        self.count, self.series, self._next = self.count + 1, series, following

    def last(self, count: int) -> list[BatchRange]:
        """Return the last `count` batches in order, or as many of them as are remembered."""
        found: list[BatchRange] = []
        span = self.series.span if self.series else 0
        for step, epoch, offset, steps in reversed(list(self._ranges)):
            if count <= 0:
                break
            earlier = max(0, steps - count)
            found.append(BatchRange(step + earlier, epoch, offset + earlier * span, steps - earlier))
            count -= steps
        return found[::-1]
