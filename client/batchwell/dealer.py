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


class Seat:
    """One replica."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.is_up = lanes, True
        self.seconds: float | None = None  # that a batch takes
        self.fetching: dict[int, float] = {}  # since when, by number

    def pace(self, now: float) -> float:
        """A fetch that is still going on counts, so that a replica that hangs is known to be slow."""
        return max(self.seconds or 0.0, now - next(iter(self.fetching.values()), now))


class Dealer:
    def __init__(self, count: float = math.inf) -> None:
        self.seats: list[Seat] = []
        self.head, self._count, self._size = 0, count, 1
        self._done: dict[int, Any] = {}

    def deal(self, seat: Seat, now: float) -> int | float:
        """The number for a free lane of `seat` to fetch, or else as a float the seconds after which to ask again."""
        up = [other for other in self.seats if other.is_up]
        best = min((other.pace(now) for other in up if other.seconds is not None), default=math.inf)
        fast = [other for other in up if other.pace(now) <= best * _SLOW + _MARGIN]
        lanes = sum(other.lanes for other in fast)
        window = max(min(int(lanes * _SLOW), _MOST_BYTES // self._size), len(fast) + 1)
        wanted = [n for n in range(self.head, int(min(self.head + window, self._count))) if n not in self._done]
        if seat not in fast:  # it gets one batch at a time that nobody counts on, to show when it has recovered
            return self._start(seat, wanted[-1], now) if wanted and not seat.fetching else math.inf
        taken = {number for other in fast for number in other.fetching}
        if (number := next((number for number in wanted if number not in taken), None)) is not None:
            return self._start(seat, number, now)
        if not wanted or wanted[0] in seat.fetching:
            return math.inf
        starts = [other.fetching[wanted[0]] for other in fast if wanted[0] in other.fetching]
        left = max(starts) + len(starts) * (_OVERDUE * (seat.seconds or _FIRST_GUESS) + _MARGIN) - now
        return left if left > 0 else self._start(seat, wanted[0], now)

    def finish(self, seat: Seat, number: int, result: Any, size: int, now: float) -> None:
        took = now - seat.fetching.pop(number)
        is_far_off = seat.seconds is None or not seat.is_up
        seat.seconds, seat.is_up = took if is_far_off else 0.7 * (seat.seconds or 0) + 0.3 * took, True
        self._size = max(self._size, size)
        if number >= self.head:
            self._done.setdefault(number, result)

    @property
    def has_next(self) -> bool:
        return self.head in self._done

    def take(self) -> Any:
        self.head += 1
        return self._done.pop(self.head - 1)

    def _start(self, seat: Seat, number: int, now: float) -> int:
        seat.fetching[number] = now
        return number
