"""Building a batch from ids that the trainer gives, in place of those of the stream's order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._wire.address import Address
from batchwell._wire.given_ids import after_ids
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Key, for_rank
from batchwell_workers.order.selection import Selection
from batchwell_workers.pipeline.stream import Picks, Stream


class GivenStream(Stream):
    """One batch of a stream, whose rows are the given `members`. The stream's order only supplies replacements."""

    order: Selection

    def __init__(self, stream: Stream, members: Ids) -> None:
        vars(self).update(vars(stream))
        self._members = members

    def _offsets(self, address: Address) -> range:
        return range(address.position.offset, after_ids(address).offset)

    def _picks(self, address: Address, offsets: range) -> Picks:
        picks = Picks(np.zeros(len(offsets), np.int64), self.order.ids_of(self._members))
        return self._without_excluded(picks, address, offsets)

    def _row_offsets(self, offsets: range, rows: int) -> Ids:
        return np.arange(offsets.start, offsets.stop)

    def _places(self, offsets: range, rows: int) -> Sequence[int]:
        return offsets

    def _key(self, address: Address, place: int) -> Key:
        return for_rank(super()._key(address, place), address.series.rank)

    def _validity(self, address: Address, offsets: range, rows: int) -> dict[str, Any]:
        return {"valid": [True] * rows}

    def _header(self, address: Address, offsets: range, picks: Picks) -> dict[str, Any]:
        return super()._header(address, offsets, picks) | {"next": after_ids(address)._asdict()}
