"""Decides which replica fetches which batch. This does no I/O, and the caller supplies the time.

Each replica has a few slots. A free slot takes the next batch, so faster replicas take more batches. Batches are
numbered from the loader's position. Only those within a window after the next one to be yielded are fetched.
"""

import math
from typing import Any

_SLOW, _MARGIN = 3.0, 0.01  # a replica is set aside if it takes over _SLOW × the best time + _MARGIN seconds
_OVERDUE = 2.0  # a free slot also fetches the awaited batch once that has taken this many times its own usual time
_FIRST_GUESS = 0.5
_MOST_BYTES = 512 << 20


class ReplicaLoad:
    """One replica's speed, and the fetches that it has in progress."""

    def __init__(self, slots: int) -> None:
        self.slots, self.is_up = slots, True
        self.seconds: float | None = None  # a moving average of the time that a batch takes
        self.fetching: dict[int, float] = {}  # the start time of each fetch, by batch number

    def pace(self, now: float) -> float:
        """Return the seconds that a batch takes. An unfinished fetch counts, so a replica that hangs is slow."""
        return max(self.seconds or 0.0, now - next(iter(self.fetching.values()), now))


class ReplicaBalancer:
    """Assigns `count` batches to replicas, and returns the results in order. `head` is the next to be taken.

    With `fills_slots`, every slot gets a batch even where the batches are too large for that to fit in _MOST_BYTES.
    """

    def __init__(self, count: float = math.inf, fills_slots: bool = False) -> None:
        self.loads: list[ReplicaLoad] = []
        self.head, self.count, self._size, self._fills_slots = 0, count, 1, fills_slots
        self._done: dict[int, Any] = {}

    def assign(self, load: ReplicaLoad, now: float) -> int | float:
        """Find work for a free slot of the replica `load`.

        Return the number of the batch to fetch as an int, or else the seconds after which to ask again as a float.
        """
        up = [other for other in self.loads if other.is_up]
        best = min((other.pace(now) for other in up if other.seconds is not None), default=math.inf)
        fast = [other for other in up if other.pace(now) <= best * _SLOW + _MARGIN]
        slots = sum(other.slots for other in fast)
        window = max(
            min(int(slots * _SLOW), _MOST_BYTES // self._size), len(fast) + 1, slots if self._fills_slots else 0
        )
        wanted = [n for n in range(self.head, int(min(self.head + window, self.count))) if n not in self._done]
        if load not in fast:  # a slow replica gets one spare batch at a time, to show when it has recovered
            return self._start(load, wanted[-1], now) if wanted and not load.fetching else math.inf
        taken = {number for other in fast for number in other.fetching}
        if (number := next((number for number in wanted if number not in taken), None)) is not None:
            return self._start(load, number, now)
        if not wanted or wanted[0] in load.fetching:
            return math.inf
        starts = [other.fetching[wanted[0]] for other in fast if wanted[0] in other.fetching]
        left = max(starts) + len(starts) * (_OVERDUE * (load.seconds or _FIRST_GUESS) + _MARGIN) - now
        return left if left > 0 else self._start(load, wanted[0], now)

    def finish(self, load: ReplicaLoad, number: int, result: Any, size: int, now: float) -> None:
        """Record a completed fetch, and update the replica's speed. The first result for a batch is kept."""
        took = now - load.fetching.pop(number)
        is_far_off = load.seconds is None or not load.is_up
        load.seconds, load.is_up = took if is_far_off else 0.7 * (load.seconds or 0) + 0.3 * took, True
        self._size = max(self._size, size)
        if number >= self.head:
            self._done.setdefault(number, result)

    @property
    def has_next(self) -> bool:
        return self.head in self._done

    def take(self) -> Any:
        self.head += 1
        return self._done.pop(self.head - 1)

    def _start(self, load: ReplicaLoad, number: int, now: float) -> int:
        load.fetching[number] = now
        return number
