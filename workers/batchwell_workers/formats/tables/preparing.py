"""The scan of a table: it makes the rows available to all workers, and has them share the work file by file.

Up to three passes are needed. The first surveys each file. The second gathers statistics of the columns whose stored
form depends on their values. The third unpacks the rows. If all are stored already, pyarrow is not even imported.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.formats.tables import first_release
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.params import DELIMITED_KEYS, TableParams
from batchwell_workers.formats.tables.row_store import RecordBatches, RowGroups, save_unpacked
from batchwell_workers.formats.tables.slots import Layout, Slot, record_of
from batchwell_workers.formats.tables.survey import Survey, TablePlan, survey_of
from batchwell_workers.protocol.params import chosen
from batchwell_workers.protocol.units import parse_size, show_size
from batchwell_workers.runtime import extras
from batchwell_workers.storage import chunks, results
from batchwell_workers.storage.cache_folder import EntryWriter, NoRoom, OverBudget, cache_folder
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile, key_of, run_pass
from batchwell_workers.usercode.context import Context

if TYPE_CHECKING:
    from batchwell_workers.formats.tables.files import TableFiles

IN_MEMORY = 256 << 20  # the most bytes of a table to hold in memory when the disk cache cannot take it
_KEYS_OF_CONTENT = (*DELIMITED_KEYS, "encoding", "types", "fields", "records")


def source_file(item: Item, rows: int, *facts: object) -> SourceFile:
    """Describe a file for a pass. Of the folders above it, only those that make a column affect its rows."""
    return SourceFile.of([item], rows, [part for part in item.name.split("/")[:-1] if "=" in part], *facts)


def _need_pyarrow() -> None:
    extras.need("pyarrow", "tables", 'type = "table"')


def _table_files(index: Index, params: TableParams, skips: bool) -> "TableFiles":
    _need_pyarrow()
    from batchwell_workers.formats.tables.files import TableFiles

    return TableFiles(index, params, skips)


class TableJob:
    """A job of one of the passes, in any worker. These passes count each file as one sample."""

    def __init__(self, index: Index, params: TableParams, skips: bool, report: Callable[[float], None]) -> None:
        self._index, self._table, self._report = index, _table_files(index, params, skips), report

    def run(self, kind: str, pieces: Array, out: EntryWriter) -> bytes:
        files = pieces["file"].tolist()
        if kind == "unpack":
            slots = msgspec.msgpack.decode(self._index.meta["slots"], type=list[Slot])
            heap = self._table.unpack(files, slots, out.write, str(out.folder), self._report)
            surveys = (survey_of(self._index, file) for file in files)
            return msgspec.msgpack.encode((heap, [survey.rows - len(survey.bad_rows) for survey in surveys]))
        work, found = getattr(self._table, kind), []
        for at, file in enumerate(files):
            found.append(work(file, lambda share: self._report((at + share) / len(files))))  # noqa: B023
        return msgspec.msgpack.encode(found)


class TableScan:
    def __init__(self, items: Sequence[Item], params: TableParams, context: Context, index: IndexBuilder) -> None:
        self._items, self._params, self._context, self._index = items, params, context, index
        self._keys = {key: value for key, value in chosen(params).items() if key in _KEYS_OF_CONTENT}
        self._meta = index.scan_result.meta
        self._entries: list[bytes] = []

    def run(self) -> Layout:
        index = self._index
        Listed.save_items(self._items, index)
        if not self._context.reads_once and (old := first_release.find(self._items, self._keys, self._params, index)):
            entry, layout = old
            save_unpacked(index, [(entry, layout.heap, sum(layout.lengths))])
            return layout
        plan = self._plan()
        self._meta |= {"schema": plan.schema, "slots": msgspec.msgpack.encode(plan.layout.slots)}
        index.scan_result.unread = plan.unread
        if self._context.reads_once:
            self._meta["store"] = "sequential"
        elif plan.is_mapped:
            _need_pyarrow()
            RecordBatches.save(index, len(self._items))
        else:
            try:
                self._unpack(plan)
            except NoRoom as reason:
                if plan.size:  # only Parquet states its size, and only Parquet can be read by chunk
                    self._leave_packed(plan, reason)
                else:
                    self._hold_in_memory(plan, reason)
        return plan.layout

    @functools.cached_property
    def _files(self) -> list[SourceFile]:
        return [source_file(item, 1) for item in self._items]

    def _table(self) -> "TableFiles":
        return _table_files(self._index.opened(), self._params, self._context.skips)

    def _plan(self) -> TablePlan:
        whole = ("table", self._keys, self._context.needed, key_of([file.key for file in self._files]))
        stored = results.Single(self._index, (*whole, [item.folder.identity(item)[1] for item in self._items]))
        if found := stored.load():
            self._meta["format"], plan = msgspec.msgpack.decode(found[1], type=tuple[str, TablePlan])
            entries = (cache_folder() / os.fsdecode(entry) for entry in plan.entries)
            # An absolute path may name a place that the cache folder has been moved from.
            self._index.hold([entry for entry in entries if entry.is_relative_to(cache_folder())])
            self._survey()
            return plan
        _need_pyarrow()
        from batchwell_workers.formats.tables.files import choose_format

        self._meta["format"] = choose_format(self._items, self._params)
        surveys = [msgspec.msgpack.decode(survey, type=Survey) for survey in self._survey()]
        columns, self._entries = Columns(self._items, surveys, self._params, self._context.needed), []
        plan = self._table().plan(columns, surveys, self._value_stats)
        plan.entries = self._entries
        stored.save(lambda out: msgspec.msgpack.encode((self._meta["format"], plan)))
        return plan

    def _survey(self) -> list[bytes]:
        surveys = self._for_each_file("survey", "reading", None)
        self._index.add_texts("surveys", surveys, in_fingerprint=False)
        return surveys

    def _value_stats(self, schema: bytes, undecided: bytes) -> list[bytes]:
        self._meta["schema"] = schema
        return self._for_each_file("value_stats", "checking", undecided)

    def _for_each_file(self, kind: str, doing: str, depends_on: object) -> list[bytes]:
        """Return the result of the method `kind` of TableFiles for each file, through the cache if it has room."""
        what = f"{doing} {counted(len(self._items), 'table file')}"
        folder = results.folder_for((kind, self._meta["format"], self._keys, depends_on))
        try:
            stored = run_pass(self._index, kind, what, folder, self._files)
        except NoRoom:
            work, count = getattr(self._table(), kind), len(self._items)
            return [work(at, lambda share: self._index.progress(what, at, count)) for at in range(count)]  # noqa: B023
        self._entries += [os.fsencode(entry.path.relative_to(cache_folder())) for entry in stored.entries]
        found = [msgspec.msgpack.decode(summary, type=list[bytes]) for summary in stored.summaries]
        return [each for run in stored.runs for each in found[run.entry][run.position : run.position + run.samples]]

    def _unpack(self, plan: TablePlan) -> None:
        if plan.size > (budget := parse_size("unpack", self._params.unpack)) or not budget:
            raise OverBudget(budget, plan.size)
        folder = results.folder_for(("unpack", self._meta["format"], self._keys, plan.schema, self._meta["slots"]))
        what = f"unpacking {counted(len(self._items), 'table file')}"
        stored = run_pass(self._index, "unpack", what, folder, self._files, budget)
        summaries = [msgspec.msgpack.decode(summary) for summary in stored.summaries]
        edges = [starts(rows).tolist() for _, rows in summaries]
        parts, record_size = [], record_of(plan.layout.slots).itemsize
        for entry, position, files in stored.runs:
            first, end = edges[entry][position], edges[entry][position + files]
            parts.append((stored.entries[entry].file, summaries[entry][0] + first * record_size, end - first))
        save_unpacked(self._index, parts)

    def _hold_in_memory(self, plan: TablePlan, reason: NoRoom) -> None:
        data = bytearray()

        def write(block: bytes) -> None:
            if len(data) + len(block) > IN_MEMORY:
                raise ConfigError(f"{self._items[0]} must be unpacked to be read by row, but {reason}.")
            data.extend(block)

        def report(share: float) -> None:
            self._index.progress(f"unpacking {counted(len(self._items), 'table file')}", int(share * 1000), 1000)

        heap = self._table().unpack(range(len(self._items)), plan.layout.slots, write, None, report)
        self._index.add("table", np.frombuffer(data, np.uint8), in_fingerprint=False)
        save_unpacked(self._index, [(None, heap, sum(plan.layout.lengths) - len(plan.layout.bad_rows))])
        self._index.note(
            f"the table is held in {show_size(len(data))} of memory, and read again at each start, since {reason}."
        )

    def _leave_packed(self, plan: TablePlan, reason: NoRoom) -> None:
        groups = RowGroups.save(self._index, len(self._items))
        self._index.note(chunks.cost_warning("Parquet", reason, plan.size / max(groups, 1)))
