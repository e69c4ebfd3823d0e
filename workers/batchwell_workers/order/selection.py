"""The order of a stream over one source, with its `subset` and `weights`. Golden vectors pin it."""

from dataclasses import dataclass

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.order import permutation
from batchwell_workers.order.permutation import Ids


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

    def ids_of(self, members: Ids) -> Ids:
        if self.listed is not None:
            return self.listed[members]
        places = members + self.first
        return permutation.shared_out(self.source_samples, places) if self.is_scattered else places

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
