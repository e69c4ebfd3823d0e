"""The order of a stream over one source, with its `subset` and `weights`. Golden vectors pin it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.order import permutation
from batchwell_workers.order.permutation import Ids

_BLOCK = 4096


@dataclass(frozen=True)
class Selection:
    """The order of a stream over one source.

    The samples that the stream may draw are called its members, and are numbered from 0. Without weights, an epoch
    draws each member once. With weights, it makes `samples` draws in proportion to them.
    """

    source_samples: int
    members: int
    samples: int  # the length of an epoch
    first: int = 0  # where a subset starts among the source's samples
    is_scattered: bool = False  # whether the subset is a range of a fixed permutation of the ids, not of the ids
    listed: Ids | None = None  # each member's id, if the ids are stored rather than computed
    cumulative_weights: Array | None = None

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        slots = permutation.ids_at(self.samples, seed, shuffle, epoch, offsets)
        return np.zeros(len(offsets), np.int64), self.ids_of(self._members_at(seed, epoch, slots))

    def replacement(self, seed: int, origin: int, bad_id: int, attempt: int) -> int:
        slot = np.array([permutation.replacement(self.samples, seed, bad_id, attempt)])
        return int(self.ids_of(self._members_at(seed, attempt, slot))[0])

    def offsets_of(self, seed: int, shuffle: bool, epoch: int, origin: int, id: int) -> Iterator[int]:
        for member in self._members_with(id):
            for slots in self._slots_of(seed, epoch, member):
                yield from permutation.offsets_of(self.samples, seed, shuffle, epoch, slots)

    def _members_with(self, id: int) -> list[int]:
        if self.listed is not None:
            return [int(member) for member in np.flatnonzero(self.listed == id)]
        place = (
            permutation.subset_ids(self.source_samples, np.array([id]), inverse=True)[0] if self.is_scattered else id
        )
        return [int(place) - self.first] if 0 <= place - self.first < self.members else []

    def _slots_of(self, seed: int, epoch: int, member: int) -> Iterator[Ids]:
        """Yield the slots that draw a member. With weights, those are near its own slice of the total weight."""
        if (weights := self.cumulative_weights) is None:
            yield np.array([member])
            return
        low, high = (
            int(end / weights[-1] * self.samples) for end in (weights[member - 1] if member else 0, weights[member])
        )
        near = range(max(low - 2, 0), min(high + 3, self.samples))
        for start in near[::_BLOCK]:
            slots = np.arange(start, min(start + _BLOCK, near.stop))
            yield slots[self._members_at(seed, epoch, slots) == member]

    def ids_of(self, members: Ids) -> Ids:
        if self.listed is not None:
            return self.listed[members]
        places = members + self.first
        return permutation.subset_ids(self.source_samples, places) if self.is_scattered else places

    def _members_at(self, seed: int, epoch: int, slots: Ids) -> Ids:
        """Return the member for each slot of an epoch.

        With weights, each slot draws from its own slice of the total weight, so every epoch stays close to the
        requested proportions.
        """
        if self.cumulative_weights is None:
            return slots
        total = self.cumulative_weights[-1]
        points = (slots + permutation.jitter(seed, epoch, slots)) / self.samples * total
        members: Ids = np.searchsorted(self.cumulative_weights, np.minimum(points, np.nextafter(total, 0)), "right")
        return members
