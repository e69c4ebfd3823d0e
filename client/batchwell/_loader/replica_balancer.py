"""Which replica fetches which batch. No I/O, and no clock of its own.

Each replica has a few lanes, and a lane takes the next batch when it is free, so the faster ones take more. Batches are
numbered from the loader's position, and only those within a window of the next one to be yielded are fetched.
"""

import math
from typing import Any

_SLOW, _MARGIN = 3.0, 0.01  # a replica that takes this many times the best one's seconds, and these more, is set aside
_OVERDUE = 2.0  # times a free lane's own seconds, after which it fetches the awaited batch as well
_FIRST_GUESS = 0.5
_MOST_BYTES = 512 << 20


class ReplicaLoad:
    """One replica."""

    def __init__(self, slots: int) -> None:
        self.slots, self.is_up = slots, True
        self.seconds: float | None = None  # that a batch takes
        self.fetching: dict[int, float] = {}  # since when, by number

    def pace(self, now: float) -> float:
        """A fetch that is still going on counts, so that a replica that hangs is known to be slow."""
        return max(self.seconds or 0.0, now - next(iter(self.fetching.values()), now))


class ReplicaBalancer:
    def __init__(self, count: float = math.inf) -> None:
        self.loads: list[ReplicaLoad] = []
        self.head, self._count, self._size = 0, count, 1
        self._done: dict[int, Any] = {}

    def assign(self, load: ReplicaLoad, now: float) -> int | float:
        """The number for a free lane of `seat` to fetch, or else as a float the seconds after which to ask again."""
        up = [other for other in self.loads if other.is_up]
        best = min((other.pace(now) for other in up if other.seconds is not None), default=math.inf)
        fast = [other for other in up if other.pace(now) <= best * _SLOW + _MARGIN]
        slots = sum(other.slots for other in fast)
        window = max(min(int(slots * _SLOW), _MOST_BYTES // self._size), len(fast) + 1)
        wanted = [n for n in range(self.head, int(min(self.head + window, self._count))) if n not in self._done]
        if load not in fast:  # it gets one batch at a time that nobody counts on, to show when it has recovered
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
