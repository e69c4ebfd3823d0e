"""What an order is: a pure function from positions to samples. An order does no I/O."""

from typing import Protocol

from batchwell_workers.order.permutation import Ids


class Order(Protocol):
    """Decides which sample stands at each position of an epoch.

    A sample is named by its origin and its id. The origin is the number of a mix's child, and 0 in any other stream.
    """

    @property
    def samples(self) -> int:
        """The number of positions in an epoch."""

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        """The origin and the id at each offset. An offset from `samples` up is filler, and wraps round."""

    def replacement(self, seed: int, origin: int, bad_id: int, attempt: int) -> int:
        """The id, from the same origin, to try in place of a bad sample. It is one that the order could give itself."""
