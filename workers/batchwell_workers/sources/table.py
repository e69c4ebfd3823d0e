"""The `table` source, which serves rows of CSV, TSV, JSON, Parquet and Arrow files.

A column may hold encoded images or audio, or the paths of such files.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import counted, printable
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Whole
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.tables import preparing, row_store, slots
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.formats.tables.slots import Layout
from batchwell_workers.formats.tables.survey import survey_of
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import UNREAD, runs_by, split_rows
from batchwell_workers.sources.rows import RowSource
from batchwell_workers.sources.table_media import MediaColumns, MediaScan
from batchwell_workers.storage import layout, listing
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile, key_of


class TableSource(RowSource[TableParams]):
    Params = TableParams

    def scan_rows(self, index: IndexBuilder) -> Sequence[int]:
        items = listing.find(self.params, self.context, index, layout.TABLE_SUFFIXES, remote=True)
        listing.add_to_fingerprint(index, items)
        found = preparing.TableScan(items, self.params, self.context, index).run()
        if found.bad_rows:
            first = found.bad_rows[min(found.bad_rows)]
            if not self.context.skips:  # a stream that skips bad samples unpacked these files
                raise slots.bad_row_error(first)
            index.note(f"{counted(len(found.bad_rows), 'row')} cannot be read, and will be skipped. The first: {first}")
        if found.is_corrected:
            index.add_to_fingerprint("whole JSON values")
        for note in found.notes:
            index.note(note)
        index.add_to_fingerprint(msgspec.msgpack.encode(found.slots))
        index.scan_result.meta |= {"layout": msgspec.msgpack.encode(found), "images": {}, "audio": {}}
        if len(found.classes) == 1:
            (index.scan_result.classes,) = found.classes.values()
        self.open_rows(index.opened())
        if rows := sum(found.lengths):
            MediaScan(self.params, self.context, index, rows, self.field, items[0].folder).run(self.columns)
        return found.lengths

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        return preparing.TableJob(index, self.params, self.context.skips, report).run(kind, pieces, out)

    def describe_shard(self, shard: int, rows: range, samples: int) -> SourceFile:
        return preparing.source_file(self._files[shard], samples, self._form, self._media.versions(rows))

    def open_rows(self, index: Index) -> None:
        found = msgspec.msgpack.decode(index.meta["layout"], type=Layout)
        self._slots, self._record = found.slots, slots.record_of(found.slots)
        self._rows = row_store.open_rows(index, found, self.params)
        self._files, self._first_rows = Listed(index, self.params), starts(found.lengths)
        self._form = key_of(msgspec.msgpack.encode(found.slots), index.meta.get("schema"))
        self._survey = functools.lru_cache(1)(functools.partial(survey_of, index)) if "surveys" in index else None
        self._reasons, self._bad_rows = found.bad_rows, np.array(sorted(found.bad_rows), np.int64)
        self._last_record = sum(found.lengths) - len(found.bad_rows) - 1
        given = self.params.fields
        self._fields = [([printable(slot.path[0]), *slot.path[1:]], at) for at, slot in enumerate(found.slots)]
        if isinstance(given, dict):
            self._fields = [
                ([new, *path[1:]], at) for new, old in given.items() for path, at in self._fields if path[0] == old
            ]
        self.ragged = ["/".join(path) for path, at in self._fields if found.slots[at].kind == "ragged"]

    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        if self._reasons:  # a bad row has no record, so it borrows its neighbour's, which `read` never serves
            rows = np.minimum(rows - np.searchsorted(self._bad_rows, rows), self._last_record)
        fields = self._fields if only is None else [f for f in self._fields if f"{only}/".startswith(f"{f[0][0]}/")]
        varying: dict[int, list[Any]] = {at: [] for _, at in fields if self._slots[at].kind != "array"}
        size, pieces = len(rows) * self._record.itemsize, []
        self.context.check_size(size)
        for places, found, heap in self._rows.pieces(rows):
            pieces.append((places, found))
            for at, values in varying.items():
                spans = found[str(at)]
                self.context.check_size(size := size + int(spans[:, 1].sum()))
                values += slots.pieces(heap, spans, self._slots[at])
        if pieces and isinstance(pieces[0][0], slice):  # one piece, with all rows in order
            records = pieces[0][1]
        else:
            records, order, done = np.empty(len(rows), self._record), np.empty(len(rows), np.int64), 0
            for places, found in pieces:
                records[places], order[places] = found, np.arange(done, done + len(found))
                done += len(found)
            varying = {at: list(map(values.__getitem__, order.tolist())) for at, values in varying.items()}
        return tree.nest(
            (path, slots.to_field(self._slots[at], varying[at]) if at in varying else Whole(records[str(at)]))
            for path, at in fields
        )

    def open(self, index: Index) -> None:
        super().open(index)
        self._media = MediaColumns(self.params, self.context, index, {path[0] for path, _ in self._fields})
        self.ragged, self.costly = [*self.ragged, *self._media.audio], bool(self._media)
        names = [name for path, _ in self._fields for name in (path[0], "/".join(path))]
        self.decoded = None if self.params.window else names

    def can_gather(self, ids: Ids) -> bool:
        if not super().can_gather(ids) or self._media:
            return False
        return not (self._reasons and np.isin(self.rows_at(ids, None), self._bad_rows).any())

    def expect(self, ids: list[int]) -> None:
        if not self.random:
            self._media.expect(self.rows_at(np.array(ids), None).tolist())

    def _stored(self, rows: Ids, only: str | None = None) -> Any:
        """Return the columns of one sample's rows, with the media still encoded."""
        if bad := self._reasons.keys() & rows.tolist():
            raise ValueError(self._reasons[min(bad)])
        return self.gather_rows(rows, only)

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        columns = self._stored(rows := self.rows_at(np.array([id]), draws))
        self._media.decode(columns, rows.tolist(), hint)
        return split_rows(self.folded(columns), 1)[0]

    def skim(self, id: int, field: str) -> Any:
        if self.params.window or not (columns := self._stored(np.array([id]), field)):
            return UNREAD
        columns = self._media.skim(columns, id, field)
        return UNREAD if columns is UNREAD else split_rows(columns, 1)[0]

    def locate(self, id: int) -> str | None:
        row = self._first_row(id)
        return self._media.file_of(row) or self._files.name(self._file_of(row))

    def describe(self, id: int) -> str | None:
        if media_file := self._media.file_of(self._first_row(id)):
            return media_file
        found = self.whereabouts(id)
        return f"{found['file']}, " + (f"line {found['line']}" if "line" in found else f"row {found['row']}")

    def whereabouts(self, id: int) -> dict[str, Any]:
        file = self._file_of(row := self._first_row(id))
        row -= int(self._first_rows[file])
        line = self._survey(file).line_of(row) if self._survey else None
        return {"file": self._files.name(file), "row": row} | ({"line": line} if line else {})

    def named_runs(self, samples: int) -> Iterator[tuple[str, range]]:
        yield from runs_by(lambda id: self._files.name(self._file_of(self._first_row(id))), samples)
        if self._media.file_of(0) is not None:
            yield from ((self.locate(id) or "", range(id, id + 1)) for id in range(samples))

    def _first_row(self, id: int) -> int:
        return int(self.first_rows(np.array([id]))[0]) if self._windows else id

    def _file_of(self, row: int) -> int:
        return int(self._first_rows.searchsorted(row, "right")) - 1

    @property
    def columns(self) -> dict[str, dict[str, str]]:
        """The kind of each leaf of each column, by the leaf's path inside its column."""
        found: dict[str, dict[str, str]] = {}
        for path, at in self._fields:
            found.setdefault(path[0], {})["/".join(path[1:])] = self._slots[at].kind
        return found

    @property
    def bad_rows(self) -> list[int]:
        """The rows that cannot be read. `field` gives a neighbour's value for them."""
        return sorted(self._reasons)

    def items_of(self, rows: Ids) -> list[Item]:
        """Return the file of the table that each of these rows is in."""
        numbers = (np.searchsorted(self._first_rows, rows, "right") - 1).tolist()
        items = {number: self._files[number] for number in set(numbers)}
        return [items[number] for number in numbers]
