"""The order of a mix: which child fills each position, and with which of its samples. Golden vectors pin it."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from batchwell.errors import ConfigError
from batchwell_workers.order import permutation
from batchwell_workers.order.base import MAX_FOUND, BatchOrder, Order
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import words
from batchwell_workers.protocol.params import Count

Child = TypeVar("Child", bound=Order)

MAX_CHILDREN = 1000
_BLOCK = 4096  # changing this changes the order: each block holds the children in proportion, shuffled


Weights = Annotated[dict[str, float], msgspec.Meta(min_length=1, max_length=MAX_CHILDREN)]


def check_weights(weights: Mapping[str, float]) -> None:
    for name, weight in weights.items():
        if not 0 <= weight < float("inf"):
            raise ConfigError(f"the weight of {name!r} is {weight}; it must be finite and not negative.")
    if not any(weights.values()):
        raise ConfigError("every stream has the weight 0.")


class MixParams(msgspec.Struct, frozen=True):
    streams: Weights
    samples: Count | None = None

    def __post_init__(self) -> None:
        check_weights(self.streams)


class Schedule(Protocol):
    """Decides which child fills each position of a mix."""

    samples: int

    def draws(self, seed: int, shuffle: bool, epoch: int, places: Ids) -> tuple[Ids, Ids]:
        """Return the child at each place of an epoch, and how often that child has been drawn before, in all epochs."""

    def drawn_in(self, epoch: int, origin: int) -> range:
        """Return the numbers of a child's draws in an epoch."""

    def place_of(self, seed: int, shuffle: bool, epoch: int, origin: int, draw: int) -> int:
        """Return the place of one of those draws."""


class Quotas:
    """The schedule of a mix with `streams`: each child has a fixed number of each epoch's positions."""

    def __init__(self, weights: Sequence[float], samples: int) -> None:
        self.samples, self.quotas = samples, tuple(quotas(weights, samples))

    def draws(self, seed: int, shuffle: bool, epoch: int, places: Ids) -> tuple[Ids, Ids]:
        (origins, turns), key = np.empty((2, len(places)), np.int64), (seed, epoch) if shuffle else (0, 0)
        for block in np.unique(places // _BLOCK).tolist():
            rows = places // _BLOCK == block
            origins[rows], turns[rows] = _block(self.quotas, *key, block)[:, places[rows] % _BLOCK]
        return origins, turns + epoch * np.array(self.quotas)[origins]

    def drawn_in(self, epoch: int, origin: int) -> range:
        return range(epoch * self.quotas[origin], (epoch + 1) * self.quotas[origin])

    def place_of(self, seed: int, shuffle: bool, epoch: int, origin: int, draw: int) -> int:
        turn, key = draw - epoch * self.quotas[origin], (seed, epoch) if shuffle else (0, 0)
        starts = range(0, self.samples, _BLOCK)
        block = (
            bisect.bisect_right(starts, turn, key=lambda start: _counts_before(self.quotas, *key, start)[origin]) - 1
        )
        origins, turns = _block(self.quotas, *key, block)
        return starts[block] + int(np.argmax((origins == origin) & (turns == turn)))


def quotas(weights: Sequence[float], samples: int) -> list[int]:
    """Divide `samples` among the weights by the largest remainder method.

    Each weight counts as the decimal that the user wrote, not as its binary approximation.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight * samples / sum(exact) for weight in exact]
    counts = [int(share) for share in shares]
    for child in sorted(range(len(shares)), key=lambda child: counts[child] - shares[child])[: samples - sum(counts)]:
        counts[child] += 1
    return counts


class _Run(NamedTuple):
    """Consecutive positions of one child, and where they stand among the positions that were asked of the mix."""

    origin: int
    epoch: int
    offsets: range
    places: Ids


class Mix(Generic[Child]):
    def __init__(self, children: Sequence[Child], schedule: Schedule) -> None:
        self._children, self._schedule, self.samples = children, schedule, schedule.samples

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        """Return the child and the id at each offset. Offsets from `samples` up are padding, and wrap around."""
        origins, ids = np.empty((2, len(offsets)), np.int64)
        for run in self._runs(seed, shuffle, epoch, offsets):
            origins[run.places] = run.origin
            ids[run.places] = self._children[run.origin].picks(seed, shuffle, run.epoch, run.offsets)[1]
        return origins, ids

    def _runs(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> Iterator[_Run]:
        origins, draws = self._schedule.draws(
            seed, shuffle, epoch, np.arange(offsets.start, offsets.stop) % self.samples
        )
        for origin in np.unique(origins).tolist():
            child, rows = self._children[origin], np.flatnonzero(origins == origin)
            epochs, own = np.divmod(draws[rows], child.samples)
            # A child's draws are consecutive, except where one of its epochs ends or padding wraps around.
            for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(own) != 1) + 1):
                span = range(int(own[run[0]]), int(own[run[-1]]) + 1)
                yield _Run(origin, int(epochs[run[0]]), span, rows[run])

    def replacement(self, seed: int, origin: int, bad_id: int, attempt: int) -> int:
        return self._children[origin].replacement(seed, 0, bad_id, attempt)

    def offsets_of(self, seed: int, shuffle: bool, epoch: int, origin: int, id: int) -> Iterator[int]:
        child, drawn = self._children[origin], self._schedule.drawn_in(epoch, origin)
        own_epochs = range(drawn.start // child.samples, -(-drawn.stop // child.samples))
        for at, own_epoch in enumerate(own_epochs if drawn else ()):
            offsets = list(itertools.islice(child.offsets_of(seed, shuffle, own_epoch, 0, id), MAX_FOUND))
            draws = (own_epoch * child.samples + offset for offset in offsets)
            yield from (self._schedule.place_of(seed, shuffle, epoch, origin, draw) for draw in draws if draw in drawn)
            if at == MAX_FOUND:  # a sample that the child never draws would otherwise be looked for without end
                return


class BatchMix(Mix[BatchOrder]):
    """A mix of streams with buckets. A position is one whole batch of one child."""

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        (run,) = self._runs(seed, shuffle, epoch, offsets)
        _, ids = self._children[run.origin].picks(seed, shuffle, run.epoch, run.offsets)
        return np.full(len(ids), run.origin), ids

    def count_rows(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> int:
        runs = self._runs(seed, shuffle, epoch, offsets)
        return sum(self._children[run.origin].count_rows(seed, shuffle, run.epoch, run.offsets) for run in runs)


@lru_cache(maxsize=16)
def _block(quotas: tuple[int, ...], seed: int, epoch: int, block: int) -> Ids:
    """Return, for each position of a block, its child and that child's count of earlier positions in the epoch."""
    end = min((block + 1) * _BLOCK, sum(quotas))
    before, after = (np.array(_counts_before(quotas, seed, epoch, at)) for at in (block * _BLOCK, end))
    origins = np.repeat(np.arange(len(quotas)), after - before)
    origins = origins[
        permutation.permute(len(origins), words(b"mix block", seed, block)[0], epoch, np.arange(len(origins)))
    ]
    turns = np.empty_like(origins)
    turns[np.argsort(origins, kind="stable")] = np.concatenate(
        [np.arange(*ends) for ends in zip(before, after, strict=True)]
    )
    return np.stack([origins, turns])


def _counts_before(quotas: tuple[int, ...], seed: int, epoch: int, positions: int) -> list[int]:
    """Return how many of the first `positions` positions each child has. No count decreases as `positions` grows."""
    left, counts = sum(quotas), []
    for child, quota in enumerate(quotas):
        counts.append((positions * quota + words(b"mix", seed, epoch, child)[0] % left) // left if quota else 0)
        positions, left = positions - counts[-1], left - quota
    return counts
