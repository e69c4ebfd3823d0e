"""The schedule of a mix with `phases`, which spreads its children evenly and uses no seed. Golden vectors pin it."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any

import msgspec
import numpy as np

from batchwell._wire.address import MAX_POSITION, Position
from batchwell.errors import ConfigError
from batchwell_workers.order.mix import MAX_CHILDREN, Weights, check_weights
from batchwell_workers.order.permutation import Ids
from batchwell_workers.protocol.params import Count, parse

MAX_PHASES = 1000


class PhaseParams(msgspec.Struct, frozen=True):
    at: Annotated[int, msgspec.Meta(ge=0, lt=MAX_POSITION)]
    streams: Weights

    def __post_init__(self) -> None:
        check_weights(self.streams)


class PhasedMixParams(msgspec.Struct, frozen=True):
    phases: Annotated[list[Any], msgspec.Meta(min_length=1, max_length=MAX_PHASES)]
    samples: Count


class Phase:
    """Deals positions down a balanced binary tree of the children that have weight, sorted by name.

    Of a node's first n positions, floor(n × left weight / node weight) go left. A node is a range of the children.
    """

    def __init__(self, at: int, streams: Mapping[str, float]) -> None:
        # A weight counts as the decimal that the user wrote. All are scaled to the smallest whole numbers.
        exact = {name: Fraction(str(streams[name])) for name in sorted(streams) if streams[name]}
        scale = math.lcm(*(weight.denominator for weight in exact.values()))
        divisor = math.gcd(*(whole := [int(weight * scale) for weight in exact.values()]))
        self.at, self.names, self.weights = at, list(exact), [weight // divisor for weight in whole]
        self._sums = [0, *itertools.accumulate(self.weights)]

    def draw(self, position: int) -> tuple[int, int]:
        """Return the child at a position, which counts from the phase's start, and its earlier draws in the phase."""
        sums, low, high = self._sums, 0, len(self.names)
        while high - low > 1:
            middle = (low + high) // 2
            left, total = sums[middle] - sums[low], sums[high] - sums[low]
            went_left = position * left // total
            if (position + 1) * left // total > went_left:
                position, high = went_left, middle
            else:
                position, low = position - went_left, middle
        return low, position

    def count(self, child: int, positions: int) -> int:
        """Return how many of the phase's first positions one child gets."""
        sums, low, high = self._sums, 0, len(self.names)
        while high - low > 1:
            middle = (low + high) // 2
            went_left = positions * (sums[middle] - sums[low]) // (sums[high] - sums[low])
            positions, low, high = (went_left, low, middle) if child < middle else (positions - went_left, middle, high)
        return positions

    def counts(self, positions: int, low: int = 0, high: int | None = None) -> Iterator[int]:
        """Yield how many of the phase's first positions each child gets."""
        high = len(self.names) if high is None else high
        if high - low == 1:
            yield positions
            return
        middle, sums = (low + high) // 2, self._sums
        went_left = positions * (sums[middle] - sums[low]) // (sums[high] - sums[low])
        yield from self.counts(went_left, low, middle)
        yield from self.counts(positions - went_left, middle, high)


class Phases:
    """The children are numbered in the order in which they first get weight, so a later phase renumbers none."""

    def __init__(self, phases: Sequence[Phase], samples: int) -> None:
        self.phases, self.samples, self._starts = phases, samples, [phase.at for phase in phases]
        self.names = list(dict.fromkeys(name for phase in phases for name in phase.names))
        numbers = {name: number for number, name in enumerate(self.names)}
        self._origins = [np.array([numbers[name] for name in phase.names]) for phase in phases]
        self._drawn = np.zeros((len(phases), len(self.names)), np.int64)  # each child's draws before each phase
        for at, later in enumerate(phases[1:]):
            self._drawn[at + 1] = self.drawn_before(later.at, at)

    @classmethod
    def of(cls, source: Mapping[str, Any], where: str) -> "Phases":
        """Check the keys of a mix's source, and return its schedule."""
        if "streams" in source:
            raise ConfigError(f"{where} has both streams and phases. Make the streams its first phase, with at = 0.")
        params = parse(source, PhasedMixParams, where, also=["type"])
        listed = [parse(table, PhaseParams, f"{where}.phases[{at}]") for at, table in enumerate(params.phases)]
        if listed[0].at or any(one.at >= later.at for one, later in itertools.pairwise(listed)):
            starts = [phase.at for phase in listed]
            raise ConfigError(f"{where}: its phases start at {starts!s:.200}. The first must be 0, and they must rise.")
        if len(names := {name for phase in listed for name in phase.streams}) > MAX_CHILDREN:
            raise ConfigError(f"{where}: its phases name {len(names)} streams; the limit is {MAX_CHILDREN}.")
        return cls([Phase(phase.at, phase.streams) for phase in listed], params.samples)

    def start_of(self, phase: Phase) -> Position:
        return Position(*divmod(phase.at, self.samples))

    def drawn_before(self, position: int, number: int | None = None) -> Ids:
        """Return each child's draws before a position, which counts across epochs and lies in the phase `number`."""
        number = bisect.bisect_right(self._starts, position) - 1 if number is None else number
        drawn: Ids = self._drawn[number].copy()
        drawn[self._origins[number]] += list(self.phases[number].counts(position - self._starts[number]))
        return drawn

    def draws(self, seed: int, shuffle: bool, epoch: int, places: Ids) -> tuple[Ids, Ids]:
        origins, draws = np.empty((2, len(places)), np.int64)
        positions = places + epoch * self.samples
        numbers = np.searchsorted(self._starts, positions, "right") - 1
        for number in np.unique(numbers).tolist():
            phase, rows = self.phases[number], numbers == number
            children, turns = np.array(list(map(phase.draw, (positions[rows] - phase.at).tolist()))).T
            origins[rows] = self._origins[number][children]
            draws[rows] = self._drawn[number, origins[rows]] + turns
        return origins, draws

    def _drawn_of(self, origin: int, position: int) -> int:
        """Return one child's draws before a position."""
        number = bisect.bisect_right(self._starts, position) - 1
        phase, own = self.phases[number], np.flatnonzero(self._origins[number] == origin)
        return int(self._drawn[number, origin]) + (phase.count(int(own[0]), position - phase.at) if len(own) else 0)

    def drawn_in(self, epoch: int, origin: int) -> range:
        return range(self._drawn_of(origin, epoch * self.samples), self._drawn_of(origin, (epoch + 1) * self.samples))

    def place_of(self, seed: int, shuffle: bool, epoch: int, origin: int, draw: int) -> int:
        first = epoch * self.samples
        return bisect.bisect_right(
            range(self.samples), draw, key=lambda place: self._drawn_of(origin, first + place + 1)
        )
