"""A stream in a worker.

It builds the batch at an address from an order, a sample reader and a batch builder, and uses only their protocols.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwell._wire.address import Address
from batchwell_workers.batches.batch import Batch
from batchwell_workers.order.base import BatchOrder, Order
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.budget import Budget
from batchwell_workers.pipeline.protocols import BatchBuilder, BuildHooks, Pick, SampleReader
from batchwell_workers.pipeline.row_reader import RowReader
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.spec import MAX_ROWS
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.status import NO_SAMPLE
from batchwell_workers.storage import mapped

_ROWS_TO_ESTIMATE = 256  # rows to read before a batch may be rejected for its estimated size


class Stream:
    def __init__(
        self,
        plan: Plan,
        order: Order,
        reader: SampleReader,
        builder: BatchBuilder,
        budgets: Sequence[Budget | None] = (),
    ) -> None:
        self.plan, self.order, self.reader, self.builder = plan, order, reader, builder
        self.rows = RowReader(order, reader, builder, budgets)

    def build(self, address: Address, hooks: BuildHooks) -> Batch:
        mapped.begin()
        series, position = address
        offsets = series.rows(position.offset)
        origins, ids = self.order.picks(series.seed, series.shuffle, position.epoch, offsets)
        header = self._header(address, offsets, origins, ids)
        legend = self.builder.legend(
            self.plan.scan_result.classes, lambda row: self.reader.origins[origins[row]].locate(header["ids"][row])
        )
        self.reader.set_frame_limit(hooks.frame_limit)
        clock.switch("read")
        if (columns := self.reader.read_columns(ids)) is not None:
            return Batch(
                self._with_documents(header, origins, ids), *self.builder.from_columns(columns, header["ids"]), legend
            )
        places = self._places(offsets, len(ids))
        first_key = Key(series.seed, name_key(self.plan.name), position.epoch, places[0])
        rows = self._read_rows(header, origins, ids, (Key(*first_key[:3], place) for place in places), hooks)
        header = self._with_documents(header, origins, np.array(header["ids"]) if header["replaced"] else ids)
        return Batch(header, *self.builder.from_rows(rows, header["ids"], first_key), legend)

    def _places(self, offsets: range, rows: int) -> Sequence[int]:
        """Return each row's place in the epoch, which keys its random draws. Filler repeats the row that it copies."""
        return [offset % self.order.samples for offset in offsets]

    def _validity(self, address: Address, offsets: range, rows: int) -> dict[str, Any]:
        """Return the header keys that tell filler from real rows."""
        real_rows = max(0, min(rows, self.order.samples - offsets.start))
        return {"valid": [True] * real_rows + [False] * (rows - real_rows)}

    def _with_documents(self, header: dict[str, Any], origins: Ids, ids: Ids) -> dict[str, Any]:
        if (documents := self.reader.documents(origins, ids)) is not None:
            header["documents"] = documents
        return header

    def _header(self, address: Address, offsets: range, origins: Ids, ids: Ids) -> dict[str, Any]:
        series, position = address
        header = {
            "type": "batch",
            "stream": self.plan.name,
            "fingerprint": self.plan.fingerprint,
            "step": series.step_of(position),
            "epoch": position.epoch,
            "offset": position.offset,
            "next": series.after(position)._asdict(),
            "ids": ids.tolist(),
            **self._validity(address, offsets, len(ids)),
            "replaced": [],
        }
        if self.plan.origins:
            header["origins"] = [self.plan.origins[origin] for origin in origins.tolist()]
        return header

    def _read_rows(
        self, header: dict[str, Any], origins: Ids, ids: Ids, keys: Iterator[Key], hooks: BuildHooks
    ) -> list[Any]:
        """Return the batch's rows, and record each replacement of a bad sample in `header`."""
        rows, size, prefetched = [], 0, self.reader.prefetch(origins, ids)
        for at, pick in enumerate(map(Pick, origins.tolist(), ids.tolist(), keys)):
            hooks.begin(NO_SAMPLE)  # prefetching reads many samples, so do not blame this sample for a crash in it
            clock.switch("read")
            row, replacement = self.rows.read_or_replace(pick, next(prefetched), hooks)
            if replacement is not None:
                header["ids"][at], header["valid"][at] = replacement, False
                header["replaced"].append(at)
            rows.append(row)
            # A batch that is too large is refused before the worker has filled its own memory with it.
            size += self.builder.weigh(row)
            likely_size = size * len(ids) // len(rows)
            if size > hooks.frame_limit or (len(rows) >= _ROWS_TO_ESTIMATE and likely_size > 8 * hooks.frame_limit):
                raise failures.too_large(likely_size, hooks.frame_limit)
        hooks.begin(NO_SAMPLE)
        return rows


class BucketedStream(Stream):
    """A stream in which a position is a whole batch."""

    order: BatchOrder

    def _places(self, offsets: range, rows: int) -> Sequence[int]:
        first = offsets.start % self.order.samples * MAX_ROWS % 2**63
        return range(first, first + rows)

    def _validity(self, address: Address, offsets: range, rows: int) -> dict[str, Any]:
        series, (epoch, offset) = address
        keys: dict[str, Any] = {"valid": [offsets.start < series.samples] * rows}
        if offset + series.span > series.samples:  # whoever gathers the ranks' rows cannot tell where the filler starts
            keys["step_rows"] = self.order.count_rows(series.seed, series.shuffle, epoch, range(offset, series.samples))
        return keys
