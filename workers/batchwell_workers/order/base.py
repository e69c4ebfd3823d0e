"""The Order protocol. An order is a pure function from positions to samples, and does no I/O."""

from collections.abc import Iterator
from typing import Protocol

from batchwell_workers.order.permutation import Ids

MAX_FOUND = 1000  # offsets that are looked up for one sample


class Order(Protocol):
    """Decides which sample is at each position of an epoch.

    A sample is identified by its origin and its id. In a mix, the origin is the number of the child stream. In any
    other stream it is 0.
    """

    @property
    def samples(self) -> int:
        """The number of positions in an epoch."""

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        """Return the origin and the id at each offset. Offsets from `samples` up are padding, and wrap around."""

    def replacement(self, seed: int, origin: int, bad_id: int, attempt: int) -> int:
        """Return the id to try in place of a bad sample: an id of the same origin that this order can draw."""

    def offsets_of(self, seed: int, shuffle: bool, epoch: int, origin: int, id: int) -> Iterator[int]:
        """Yield the offsets at which an epoch has a sample, in any order, without going through the epoch."""


class BatchOrder(Order, Protocol):
    """An order in which a position is a whole batch. `picks` takes one offset, and returns all rows of that batch."""

    def count_rows(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> int:
        """Return how many rows the batches at these offsets have in all."""
