"""Decides which pieces of which documents fill each packed row. Golden vectors pin it."""

import bisect
from collections import deque
from typing import NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.order import permutation
from batchwell_workers.order.permutation import Ids

_SHUFFLE = 2**64 - 2  # used as the epoch of the documents' one shuffle, so that it is unlike any epoch's
_BLOCK = 1 << 18  # affects only speed and memory


class Packing(NamedTuple):
    """The pieces of all rows, row after row. A row's padding follows its last piece."""

    rows: Ids  # the number of each row's first piece, and then the number of pieces
    documents: Array  # each piece's document id
    starts: Array  # where each piece starts in its document
    lengths: Array


def joined(parts: list[Packing]) -> Packing:
    """Return the rows of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    rows = np.cumsum(np.concatenate([np.zeros(1, np.int64), *(np.diff(part.rows) for part in parts)]))
    return Packing(rows, *(np.concatenate(column) for column in zip(*(part[1:] for part in parts), strict=True)))


def shuffled(ids: Ids, seed: int) -> Ids:
    blocks = (np.arange(at, min(at + _BLOCK, len(ids))) for at in range(0, len(ids), _BLOCK))
    return np.concatenate([ids[permutation.permute(len(ids), seed, _SHUFFLE, block)] for block in blocks])


def concat(ids: Ids, lengths: Array, length: int) -> Packing:
    """Join documents of these lengths, none of them 0, and cut the result into rows of `length`."""
    parts, tokens, pieces = [], 0, 0
    for at in range(0, len(ids), _BLOCK):
        own = lengths[at : at + _BLOCK].astype(np.int64)
        ends = tokens + np.cumsum(own)
        first_rows = (ends - own) // length
        places, turns = _repeated((ends - 1) // length - first_rows + 1)
        row_starts, document_starts = (first_rows[places] + turns) * length, (ends - own)[places]
        begins = np.maximum(row_starts, document_starts)
        sizes = np.minimum(row_starts + length, ends[places]) - begins
        rows = pieces + np.flatnonzero(begins == row_starts)
        parts.append((rows, narrowest(ids[at + places]), narrowest(begins - document_starts), narrowest(sizes)))
        tokens, pieces = int(ends[-1]), pieces + len(places)
    rows, *columns = (np.concatenate(column) for column in zip(*parts, strict=True))
    return Packing(np.append(rows, pieces), *columns)


def fit(ids: Ids, lengths: Array, length: int) -> Packing:
    """Place each document whole: the longest first, each in the fullest row that has room for it.

    A document that is longer than a row is first cut into whole rows and a rest.
    """
    places, turns = _repeated(-(-lengths.astype(np.int64) // length))
    sizes = narrowest(np.minimum(lengths[places] - turns * length, length))
    longest_first = np.argsort(sizes.max() - sizes, kind="stable")
    rows = _best_fit(np.bincount(sizes), length)
    order = longest_first[np.argsort(rows, kind="stable")]
    edges = np.concatenate([np.zeros(1, np.int64), np.cumsum(np.bincount(rows))])
    return Packing(edges, narrowest(ids[places[order]]), narrowest(turns[order] * length), sizes[order])


def _best_fit(counts: Array, length: int) -> Ids:
    """Return the row of each piece, longest first. `counts` says how many pieces there are of each size.

    Pieces of one size are placed together, and so are rows with the same room. So the steps taken in Python depend on
    `length`, and not on the number of pieces.
    """
    rows, placed, open_rows = np.empty(counts.sum(), np.int64), 0, _OpenRows(length)
    for size in np.flatnonzero(counts)[::-1].tolist():
        left = int(counts[size])
        while left:
            room = open_rows.least_room(size)
            each = room // size  # a row stays the fullest until it has no room for another
            chosen = open_rows.take(room, -(-left // each))
            count = min(left, len(chosen) * each)
            rows[placed : placed + count] = chosen[np.arange(count) // each]
            filled, rest = divmod(count, each)
            open_rows.put(room - each * size, chosen[:filled])
            open_rows.put(room - rest * size, chosen[filled:])
            placed, left = placed + count, left - count
    return rows


class _OpenRows:
    """The rows that have room left, by how much. Among equals, the one that has waited longest comes first."""

    def __init__(self, length: int) -> None:
        self._length, self._count = length, 0
        self._rooms: list[int] = []
        self._rows: dict[int, deque[Ids]] = {}

    def least_room(self, size: int) -> int:
        at = bisect.bisect_left(self._rooms, size)
        return self._rooms[at] if at < len(self._rooms) else self._length

    def take(self, room: int, most: int) -> Ids:
        if room == self._length:
            self._count += most
            return np.arange(self._count - most, self._count)
        waiting, taken = self._rows[room], []
        while waiting and most:
            if len(group := waiting.popleft()) > most:
                waiting.appendleft(group[most:])
            taken.append(group[:most])
            most -= len(taken[-1])
        if not waiting:
            del self._rows[room], self._rooms[bisect.bisect_left(self._rooms, room)]
        return np.concatenate(taken)

    def put(self, room: int, rows: Ids) -> None:
        if room and len(rows):
            if room not in self._rows:
                bisect.insort(self._rooms, room)
            self._rows.setdefault(room, deque()).append(rows)


def _repeated(counts: Ids) -> tuple[Ids, Ids]:
    """Repeat each index `counts` times. Return the indices, and how often each has come before."""
    places = np.repeat(np.arange(len(counts)), counts)
    return places, np.arange(len(places)) - (np.cumsum(counts) - counts)[places]


def joined_ranges(firsts: Array, counts: Array) -> Ids:
    """Return the ranges that start at `firsts` and have these lengths, joined."""
    counts = counts.astype(np.int64)
    ends = np.cumsum(counts)
    joined: Ids = np.arange(ends[-1] if len(ends) else 0) + np.repeat(firsts - (ends - counts), counts)
    return joined


def narrowest(numbers: Array) -> Array:
    """Return whole numbers in the smallest type that holds them."""
    low, high = (int(numbers.min()), int(numbers.max())) if numbers.size else (0, 0)
    kinds = ("<u1", "<u2", "<u4") if low >= 0 else ("<i1", "<i2", "<i4")
    kind = next((kind for kind in kinds if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max), "<i8")
    return numbers.astype(kind, copy=False)
