"""The ids that a stream excludes, as its scan has stored them in the index. The workers and the service read them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwell._wire.address import Position
from batchwell._wire.frame import Array
from batchwell_workers.order.permutation import Ids
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.storage.index import Index


class Exclusion(NamedTuple):
    """The sorted ids of one origin that are excluded from a position on. In a packed stream they are documents."""

    start: Position
    origin: int
    ids: Ids


def read_exclusions(plan: Plan, index_descriptor: int) -> Iterator[Exclusion]:
    """Yield the exclusions that the scan has stored for a stream, without those of a mix's children."""
    if plan.exclusions:
        index = Index(index_descriptor, plan.exclusions)
        for key in plan.exclusions.arrays:
            epoch, offset, origin = map(int, key.split())
            yield Exclusion(Position(epoch, offset), origin, index[key])


def among(ids: Array, excluded: Ids) -> Array:
    """Return for each id whether it is excluded."""
    found: Array = excluded[np.minimum(np.searchsorted(excluded, ids), len(excluded) - 1)] == ids
    return found
