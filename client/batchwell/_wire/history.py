"""A stream's history: where each of its definitions starts, and the arithmetic of epochs that differ in length."""

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from batchwell._wire.address import Address, Position, Series

HISTORY_HEADER = "Batchwell-History"  # sent by a client that can follow a stream's changes


class Period(NamedTuple):
    """One definition of a stream. It holds from its start until the next period's."""

    epoch: int
    offset: int
    fingerprint: str  # a hash of the one before, the start and the change, so it stands for all of the past
    samples: int  # the positions in an epoch. This changes only at the start of one
    rows: int = 0  # with buckets, the rows of an epoch, if they are not those of the first

    def to_dict(self) -> dict[str, int | str]:
        return {key: value for key, value in self._asdict().items() if value or key != "rows"}

    @property
    def start(self) -> Position:
        return Position(self.epoch, self.offset)


class History:
    """The periods of a stream, in order. The first starts at (0, 0)."""

    changes: tuple[tuple[int, int, str], ...] = ()  # the epoch, offset and kind of each, for a run's charts

    def __init__(self, periods: Iterable[Period], changes: Iterable[tuple[int, int, str]] = ()) -> None:
        self.periods, self.changes = tuple(periods), tuple(changes)
        self._starts = [period.start for period in self.periods]
        runs = itertools.groupby(self.periods, key=lambda period: period.samples)
        self._lengths = [next(run) for _, run in runs]  # the periods with which an epoch's length changes

    def number_at(self, position: Position) -> int:
        """Return the number of the period that a position lies in."""
        return bisect.bisect_right(self._starts, position) - 1

    def before(self, position: Position) -> str:
        """Return the fingerprint in force just before a position. A state and a request carry that one."""
        return self.periods[max(bisect.bisect_left(self._starts, position) - 1, 0)].fingerprint

    def number_of_step(self, address: Address) -> int:
        """Return the number of the period at the last real position of a step, over all ranks."""
        series, (epoch, offset) = address
        return (
            self.number_at(Position(epoch, min(offset + series.span, series.samples) - 1)) if self._starts[1:2] else 0
        )

    def of_step(self, address: Address) -> str:
        """Return the fingerprint that a batch carries."""
        return self.periods[self.number_of_step(address)].fingerprint

    def samples_in(self, epoch: int) -> int:
        return self.periods[self.number_at(Position(epoch, 0))].samples

    def steps_in(self, series: Series, epoch: int) -> int:
        return series._replace(samples=self.samples_in(epoch)).steps

    def first_of_other_length(self, series: Series, epoch: int) -> int | None:
        """Return the first epoch after this one that has another number of steps, if there is any."""
        later = (period.epoch for period in self._lengths if period.epoch > epoch)
        return next((each for each in later if self.steps_in(series, each) != self.steps_in(series, epoch)), None)

    def address(self, series: Series, position: Position) -> Address:
        """Return the address of a position. Its series has the length of that position's epoch."""
        if len(self._lengths) == 1 and series.samples == self._lengths[0].samples:
            return Address(series, position)
        return Address(series._replace(samples=self.samples_in(position.epoch)), position)

    def following(self, address: Address) -> Address:
        return self.address(address.series, address.series.after(address.position))

    def check(self, series: Series) -> None:
        """Raise ConfigError unless the series is valid for epochs of every length."""
        for period in self._lengths:
            series._replace(samples=period.samples).check()

    def step_of(self, address: Address) -> int:
        """Return an address's step: the steps of all earlier epochs, plus its step in its own."""
        if len(self._lengths) == 1:
            return address.series.step_of(address.position)
        (series, (epoch, offset)), steps = address, 0
        for period, later in itertools.pairwise(self._lengths):
            if epoch < later.epoch:
                break
            steps += (later.epoch - period.epoch) * series._replace(samples=period.samples).steps
        first = next(period.epoch for period in reversed(self._lengths) if period.epoch <= epoch)
        return steps + series.step_of(Position(epoch - first, offset))

    def address_of(self, series: Series, step: int) -> Address:
        """Return the address of a step, which is counted across epochs."""
        for period, later in itertools.zip_longest(self._lengths, self._lengths[1:]):
            series = series._replace(samples=period.samples)
            if later is None or step < (steps := (later.epoch - period.epoch) * series.steps):
                break
            step -= steps
        epoch, offset = series.position_of(step)
        return Address(series, Position(period.epoch + epoch, offset))

    def first_difference(self, other: "History") -> Position | None:
        """Return the first position at which the two may give other batches, or None if they are equal."""
        for ours, theirs in itertools.zip_longest(self.periods, other.periods):
            if ours != theirs:
                return min(period.start for period in (ours, theirs) if period)
        return None

    def extends(self, other: "History") -> bool:
        """Return whether this history has all periods of the other, and perhaps more after them."""
        return self.periods[: len(other.periods)] == other.periods

    def explain(self, fingerprint: str, position: Position) -> str:
        """Say why a fingerprint that was in force before a position is not in force there now, and what to do."""
        for period, later in itertools.pairwise(self.periods):
            if period.fingerprint == fingerprint and later.start < position:
                return (
                    f"it now has a change at {show(later.start)}, which lies before {show(position)}. Move that "
                    "change to this position or later"
                )
        return (
            "its data, code or definition differs. To change a run, keep the original and add to its `changes`, with "
            "any new code in a new file"
        )


def show(position: Position) -> str:
    return f"epoch {position.epoch}" + (f", offset {position.offset}" if position.offset else "")
