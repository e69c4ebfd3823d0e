"""The stream key `exclude`, while batches are built: which ids are excluded at a position, and what stands in."""

import bisect
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell._wire.address import Position
from batchwell.errors import ConfigError
from batchwell_workers.order.base import Order
from batchwell_workers.order.permutation import Ids
from batchwell_workers.pipeline.protocols import Origin
from batchwell_workers.protocol.excluded import Exclusion, among

_MAX_TRIES = 2000


class NoStandIn(ConfigError):
    pass


class Exclusions:
    def __init__(self, listed: Sequence[Exclusion] = ()) -> None:
        self.listed = sorted((each for each in listed if len(each.ids)), key=lambda each: each.start)
        self._starts = [each.start for each in self.listed]
        self._joined = functools.lru_cache(4096)(self._join)

    def __bool__(self) -> bool:
        return bool(self.listed)

    def _join(self, count: int, origin: int) -> Ids | None:
        """Return an origin's ids in the first `count` exclusions."""
        parts = [each.ids for each in self.listed[:count] if each.origin == origin]
        return np.unique(np.concatenate(parts)) if parts[1:] else next(iter(parts), None)

    def of_rows(self, epoch: int, offsets: Ids, origins: Ids) -> Iterator[tuple[Ids, Ids]]:
        """Yield groups of a batch's rows, each with the ids that are excluded for them."""
        earlier, within = (bisect.bisect_left(self._starts, Position(each, 0)) for each in (epoch, epoch + 1))
        counts = earlier + np.searchsorted([start.offset for start in self._starts[earlier:within]], offsets, "right")
        for count, origin in np.unique(np.stack([counts, origins], 1), axis=0).tolist():
            if (excluded := self._joined(count, origin)) is not None:
                yield np.flatnonzero((counts == count) & (origins == origin)), excluded


def is_void(origin: Origin, id: int, excluded: Ids | None) -> bool:
    """Return whether a sample is excluded, or whether exclusions leave a packed row with nothing to learn from."""
    if excluded is None:
        return False
    return not origin.has_label(id, excluded) if origin.has_label else bool(among(np.array(id), excluded))


def stand_ins(order: Order, origin: Origin, number: int, seed: int, id: int, excluded: Ids | None) -> Iterator[int]:
    """Yield the ids to try in place of a sample of the origin `number`. None of them is excluded."""
    for attempt in range(_MAX_TRIES):
        if not is_void(origin, other := order.replacement(seed, number, id, attempt), excluded):
            yield other
    raise NoStandIn(
        f"stream {origin.label!r}: no sample was found to stand in for id {id}, since nearly all are excluded. Leave "
        "those out of the source, or give a child of a mix the weight 0."
    )
