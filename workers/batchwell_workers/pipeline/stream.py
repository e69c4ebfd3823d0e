"""A stream in a worker.

It builds the batch at an address from an order, a sample reader and a batch builder, and uses only their protocols.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire.address import Address
from batchwell.errors import from_wire
from batchwell_workers.batches.batch import Batch
from batchwell_workers.order.base import BatchOrder, Order
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.budget import Budget
from batchwell_workers.pipeline.exclusions import Exclusions, NoStandIn, is_void, stand_ins
from batchwell_workers.pipeline.protocols import BatchBuilder, BuildHooks, Pick, ReadRow, SampleReader
from batchwell_workers.pipeline.row_reader import RowReader
from batchwell_workers.protocol.excluded import among
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.protocol.spec import MAX_ROWS
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.status import NO_SAMPLE
from batchwell_workers.snapshots.gaps import gone
from batchwell_workers.storage import mapped

_MAX_OTHER_BATCHES = 64
_ROWS_TO_ESTIMATE = 256  # rows to read before a batch may be rejected for its estimated size


class Picks(NamedTuple):
    """The samples of a batch's rows, after `exclude`."""

    origins: Ids
    ids: Ids
    excluded: list[Ids | None] | None = None  # for each row, the ids of its origin that are excluded at its position
    replaced: frozenset[int] = frozenset()  # the rows that hold a stand-in for an excluded sample


class Stream:
    """One definition of a stream. `adopt` gives it what belongs to the stream as a whole."""

    gone_file: str | None = None  # a file without which its order could not be planned

    def __init__(
        self,
        plan: Plan,
        order: Order,
        reader: SampleReader,
        builder: BatchBuilder,
        budgets: Sequence[Budget | None] = (),
    ) -> None:
        self.order, self.reader, self.builder, self.exclusions = order, reader, builder, Exclusions()
        self.rows = RowReader(order, reader, builder, budgets)
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        self.plan, self._history = plan, plan.history

    def check_planned(self) -> None:
        if self.gone_file:
            raise gone(self.gone_file)

    def build(self, address: Address, hooks: BuildHooks) -> Batch:
        offsets, picks = self._begin(address, hooks)
        header = self._header(address, offsets, picks)
        legend = self.builder.legend(
            self.plan.scan_result.classes,
            lambda row: (self.reader.origins[picks.origins[row]], header["ids"][row]),
        )
        if (columns := self._read_columns(picks, picks.ids)) is not None:
            return Batch(
                self._with_documents(header, picks), *self.builder.from_columns(columns, header["ids"]), legend
            )
        wanted = [at for at in range(len(picks.ids)) if at not in hooks.done]
        read = {**hooks.done, **dict(zip(wanted, self._read(address, offsets, picks, wanted, hooks), strict=True))}
        rows = []
        for at in range(len(picks.ids)):
            row, replacement, bad = read[at]
            rows.append(row)
            for error in bad:
                hooks.bad(from_wire(error))
            if replacement is not None:
                header["ids"][at], header["valid"][at] = replacement, False
                header["replaced"] = sorted({*header["replaced"], at})
        header = self._with_documents(header, picks._replace(ids=np.array(header["ids"])))
        first_key = self._key(address, self._places(offsets, len(rows))[0])
        return Batch(header, *self.builder.from_rows(rows, header["ids"], first_key), legend)

    def read_part(self, address: Address, hooks: BuildHooks, number: int, parts: int) -> dict[int, ReadRow]:
        """Read one of `parts` equal runs of a batch's rows. Return none if the batch is gathered as columns."""
        offsets, picks = self._begin(address, hooks)
        wanted = range(len(picks.ids) * number // parts, len(picks.ids) * (number + 1) // parts)
        if not wanted or self._read_columns(picks, picks.ids[wanted]) is not None:
            return {}
        bad: list[dict[str, Any]] = []
        hooks, rows = hooks._replace(bad=lambda error: bad.append(error.to_wire())), {}
        for at, read in zip(wanted, self._read(address, offsets, picks, wanted, hooks), strict=True):
            rows[at] = read._replace(bad=bad[:])
            bad.clear()
        return rows

    def _begin(self, address: Address, hooks: BuildHooks) -> tuple[range, Picks]:
        self.check_planned()
        mapped.begin()
        offsets = self._offsets(address)
        self.reader.set_frame_limit(hooks.frame_limit)
        return offsets, self._picks(address, offsets)

    def _read_columns(self, picks: Picks, ids: Ids) -> Any:
        clock.switch("read")
        has_gaps = picks.excluded and any(origin.has_label for origin in self.reader.origins)  # in packed rows
        return None if has_gaps else self.reader.read_columns(ids)

    def _offsets(self, address: Address) -> range:
        return address.series.rows(address.position.offset)

    def _key(self, address: Address, place: int) -> Key:
        return Key(address.series.seed, name_key(self.plan.name), address.position.epoch, place)

    def _picks(self, address: Address, offsets: range) -> Picks:
        series, position = address
        picks = Picks(*self.order.picks(series.seed, series.shuffle, position.epoch, offsets))
        return self._without_excluded(picks, address, offsets)

    def _without_excluded(self, picks: Picks, address: Address, offsets: range) -> Picks:
        if not self.exclusions:
            return picks
        origins, ids, replaced = picks.origins, picks.ids.copy(), set()
        row_offsets = self._row_offsets(offsets, len(ids))
        by_row: list[Ids | None] = [None] * len(ids)
        for rows, excluded in self.exclusions.of_rows(address.position.epoch, row_offsets, origins):
            origin = self.reader.origins[number := int(origins[rows[0]])]
            for row in rows.tolist():
                by_row[row] = excluded
            for row in (rows if origin.has_label else rows[among(ids[rows], excluded)]).tolist():
                if is_void(origin, id := int(ids[row]), excluded):
                    ids[row] = next(stand_ins(self.order, origin, number, address.series.seed, id, excluded))
                    replaced.add(row)
        return Picks(origins, ids, by_row if any(each is not None for each in by_row) else None, frozenset(replaced))

    def _row_offsets(self, offsets: range, rows: int) -> Ids:
        """Return each row's position in the epoch. Filler has that of the row that it copies."""
        return np.broadcast_to(np.arange(offsets.start, offsets.stop) % self.order.samples, rows)

    def _places(self, offsets: range, rows: int) -> Sequence[int]:
        """Return the number that keys each row's random draws."""
        return [offset % self.order.samples for offset in offsets]

    def _validity(self, address: Address, offsets: range, rows: int) -> dict[str, Any]:
        """Return the header keys that tell filler from real rows."""
        real_rows = max(0, min(rows, self.order.samples - offsets.start))
        return {"valid": [True] * real_rows + [False] * (rows - real_rows)}

    def _with_documents(self, header: dict[str, Any], picks: Picks) -> dict[str, Any]:
        if (documents := self.reader.documents(picks.origins, picks.ids)) is not None:
            for row, excluded in enumerate(picks.excluded or ()):
                if excluded is not None:
                    documents[row] = list(compress(documents[row], ~among(np.array(documents[row]), excluded)))
            header["documents"] = documents
        return header

    def _header(self, address: Address, offsets: range, picks: Picks) -> dict[str, Any]:
        series, position = address
        header = {
            "type": "batch",
            "stream": self.plan.name,
            "fingerprint": self._history.of_step(address),
            "step": self._history.step_of(address),
            "epoch": position.epoch,
            "offset": position.offset,
            "next": series.after(position)._asdict(),
            "ids": picks.ids.tolist(),
            **self._validity(address, offsets, len(picks.ids)),
            "replaced": sorted(picks.replaced),
        }
        for row in picks.replaced:
            header["valid"][row] = False
        if self.plan.origins:
            header["origins"] = [self.plan.origins[origin] for origin in picks.origins.tolist()]
        return header

    def _read(
        self, address: Address, offsets: range, picks: Picks, wanted: Sequence[int], hooks: BuildHooks
    ) -> Iterator[ReadRow]:
        """Yield the rows at these places of the batch."""
        if not wanted:
            return
        places, row_offsets = self._places(offsets, len(picks.ids)), self._row_offsets(offsets, len(picks.ids)).tolist()
        key, origins, ids = self._key(address, 0), picks.origins.tolist(), picks.ids.tolist()
        size, prefetched = 0, self.reader.prefetch(picks.origins[wanted], picks.ids[wanted])
        for count, at in enumerate(wanted, 1):
            excluded = picks.excluded[at] if picks.excluded else None
            pick = Pick(origins[at], ids[at], Key(*key[:3], places[at]), row_offsets[at], excluded)
            hooks.begin(NO_SAMPLE)  # prefetching reads many samples, so do not blame this sample for a crash in it
            clock.switch("read")
            read = ReadRow(*self.rows.read_or_replace(pick, next(prefetched), hooks))
            # A batch that is too large is refused before the worker has filled its own memory with it.
            size += self.builder.weigh(read.row)
            likely_size = size * len(wanted) // count
            if size > hooks.frame_limit or (count >= _ROWS_TO_ESTIMATE and likely_size > 8 * hooks.frame_limit):
                raise failures.too_large(likely_size, hooks.frame_limit)
            yield read
        hooks.begin(NO_SAMPLE)


class BucketedStream(Stream):
    """A stream in which a position is a whole batch."""

    order: BatchOrder

    def _picks(self, address: Address, offsets: range) -> Picks:
        """If a whole bucket is excluded, no sample has the shape to stand in. One of the next batches then does."""
        series, position = address
        for shift in range(_MAX_OTHER_BATCHES):
            other = range(offsets.start + shift, offsets.stop + shift)
            picks = Picks(*self.order.picks(series.seed, series.shuffle, position.epoch, other))
            try:
                picks = self._without_excluded(picks, address, offsets)
            except NoStandIn as error:
                failure = error
            else:
                return picks._replace(replaced=frozenset(range(len(picks.ids)))) if shift else picks
        raise failure

    def _places(self, offsets: range, rows: int) -> Sequence[int]:
        """Give each position a range of MAX_ROWS numbers, so that no two rows of an epoch share their draws."""
        first = offsets.start % self.order.samples * MAX_ROWS % 2**63
        return range(first, first + rows)

    def _validity(self, address: Address, offsets: range, rows: int) -> dict[str, Any]:
        series, (epoch, offset) = address
        keys: dict[str, Any] = {"valid": [offsets.start < series.samples] * rows}
        if offset + series.span > series.samples:  # whoever gathers the ranks' rows cannot tell where the filler starts
            keys["step_rows"] = self.order.count_rows(series.seed, series.shuffle, epoch, range(offset, series.samples))
        return keys
