"""Choosing a stream's buckets: edges for lengths, and shapes for images. Golden vectors pin both.

Only arithmetic that IEEE 754 defines exactly is used, so that every machine arrives at the same buckets.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchwell._wire.frame import Array

# The edges that are tried: from the longest sample down, each 0.5% below the one before.
_LADDER = np.cumprod([1.0] + [0.995] * 2000)
# A further bucket must save this share of all the data. It keeps a huge stream from having thousands of buckets.
_LEAST_SAVING = 0.0002
# What a bucket wastes, in full batches. Its last batch is half empty on average. A bucket that fills only one batch
# would also give its samples the same neighbours in every epoch, so it must save more to be chosen.
_SHORT_BATCH, _ONLY_BATCH = 0.5, 2.0
_WIDEST = 4  # the most that a shape's longer side exceeds its shorter one, as a factor


class Capacity(NamedTuple):
    """What follows from a bucket's upper edge."""

    longest: float  # the most that a row can have after the ops, in the units of the budget
    rows: int  # of a full batch


def choose_edges(lengths: Array, capacity: Callable[[float], Capacity], budget: float | None) -> list[float]:
    """Return the upper edges that waste the least, as padding and as unused room in batches.

    `lengths` is sorted. The best division is found by dynamic programming over a ladder of possible edges.
    """
    ends = np.unique(np.searchsorted(lengths, lengths[-1] * _LADDER, "right"))
    ends = np.concatenate([[0], ends[ends > 0]])  # how many samples lie at or below each possible edge
    edges = lengths[ends[1:] - 1].tolist()
    longest, rows = np.array([capacity(edge) for edge in edges], np.float64).T
    # A row costs its padded length, and a part of the room that its batch has left under the budget.
    unused = np.minimum(budget / rows - longest, longest / rows) if budget else 0
    row_costs = longest + unused / 2
    bucket_cost = _LEAST_SAVING * np.cumsum(np.diff(ends) * longest)[-1]
    best, starts = np.zeros(len(ends)), np.zeros(len(ends), np.int64)
    for end, (row_cost, full) in enumerate(zip(row_costs, rows, strict=True), 1):
        counts = ends[end] - ends[:end]
        wasted_rows = full * np.where(counts > full, _SHORT_BATCH, _ONLY_BATCH)
        costs = best[:end] + (counts + wasted_rows) * row_cost + bucket_cost
        starts[end] = costs.argmin()
        best[end] = costs[starts[end]]
    chosen, end = [], len(edges)
    while end:
        chosen.append(edges[end - 1])
        end = int(starts[end])
    return chosen[::-1]


class Shapes:
    """The shapes of aspect buckets, from the tallest to the widest.

    Each has sides that are multiples of `multiple`, and as many pixels as it can without exceeding `size` squared.
    """

    def __init__(self, size: int, multiple: int) -> None:
        shorter = range(size // multiple * multiple, 0, -multiple)
        sides = [(side, size * size // side // multiple * multiple) for side in shorter]
        wide = [(short, long) for short, long in sides if long <= _WIDEST * short]
        shapes = {*wide, *((long, short) for short, long in wide)}
        self.listed = sorted(shapes, key=lambda shape: shape[1] / shape[0])
        ratios = np.array([width / height for height, width in self.listed])
        self._edges = np.sqrt(ratios[:-1] * ratios[1:])

    def nearest(self, height: int | Array, width: int | Array) -> Array:
        """Return the number of the shape that crops the least from an image of this size."""
        return np.asarray(np.searchsorted(self._edges, np.divide(width, height)))
