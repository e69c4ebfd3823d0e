"""The work on a table's files that needs pyarrow: surveying each, planning the whole table, and unpacking."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables import records
from batchwell_workers.formats.tables.arrow import FILE_MAGIC, ArrowReader
from batchwell_workers.formats.tables.columnar import parse_schema
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.delimited import DelimitedReader
from batchwell_workers.formats.tables.jsonl import JsonReader
from batchwell_workers.formats.tables.params import DELIMITED_KEYS, TableParams
from batchwell_workers.formats.tables.parquet import ParquetReader
from batchwell_workers.formats.tables.reader import Reader, Skip, check_some_are_good
from batchwell_workers.formats.tables.slots import Layout, Slot, bad_row_error
from batchwell_workers.formats.tables.survey import Survey, TablePlan, survey_of
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, starts
from batchwell_workers.storage.listed import Listed

_READERS: dict[str, type[Reader]] = {".parquet": ParquetReader, ".pq": ParquetReader}
_READERS |= {".jsonl": JsonReader, ".ndjson": JsonReader, ".json": JsonReader}
_READERS |= dict.fromkeys(layout.ARROW_SUFFIXES, ArrowReader)
_TEXT_KEYS = (*DELIMITED_KEYS, "encoding", "types", "records")
_UNUSED_KEYS: dict[type[Reader], Sequence[str]] = {
    ParquetReader: _TEXT_KEYS,
    ArrowReader: _TEXT_KEYS,
    JsonReader: DELIMITED_KEYS,
    DelimitedReader: ["records"],
}
_BLOCK = 4 << 20

Report = Callable[[float], None]  # takes the fraction of a file that has been read


def _reader_of(item: Item) -> type[Reader]:
    head = item.head(8)
    if head.startswith(b"PAR1"):
        return ParquetReader
    if head.startswith((FILE_MAGIC, b"\xff\xff\xff\xff")):
        return ArrowReader
    return _READERS.get(layout.suffix(item.plain_name), DelimitedReader)


def choose_format(items: Sequence[Item], params: TableParams) -> str:
    """Return the name of the reader for these files, and check that the config's keys apply to it."""
    one_of_each_suffix = {layout.suffix(item.name): item for item in items}.values()
    kind, *others = dict.fromkeys(map(_reader_of, one_of_each_suffix))
    if others:
        raise ConfigError(f"{items[0].folder} holds tables of several formats. Choose one with a path such as *.csv.")
    if unused := [key for key in _UNUSED_KEYS[kind] if getattr(params, key) not in (None, {})]:
        raise ConfigError(f"{unused[0]} does not apply to the format of {items[0]}. Leave it out.")
    if kind is not JsonReader and (odd := {"json", "fields"} & set(params.types.values())):
        raise ConfigError(f'the type "{min(odd)}" is for JSON, which {items[0]} is not. Use "text" or "number".')
    return kind.__name__


class TableFiles:
    """The files of a table in any worker. It knows what the scan has put into the index so far."""

    def __init__(self, index: Index, params: TableParams, skips: bool) -> None:
        self._index, self._params, self._skips = index, params, skips
        self._items = Listed(index, params)
        self._kind = next(kind for kind in _UNUSED_KEYS if kind.__name__ == index.meta["format"])

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        return parse_schema(self._index.meta["schema"])

    def survey(self, file: int, report: Report) -> bytes:
        survey = self._kind(self._items[file], self._params, report, self._skips).survey()
        self._check_unchanged(file)
        return msgspec.msgpack.encode(survey)

    def value_stats(self, file: int, report: Report) -> bytes:
        schema = records.undecided(self._schema)
        return msgspec.msgpack.encode(records.value_stats(self.tables(file, report, schema=schema), schema))

    def tables(
        self, file: int, report: Report, skip: Skip = lambda rows: False, schema: pa.Schema | None = None
    ) -> Iterator[pa.Table]:
        """Yield a file's good rows, in tables of bounded size."""
        reader = self._kind(self._items[file], self._params, report)
        try:
            yield from reader.tables(survey_of(self._index, file), schema or self._schema, skip)
        except Exception:
            self._check_unchanged(file)  # a change would explain the failure
            raise
        self._check_unchanged(file)

    def unpack(
        self, files: Sequence[int], slots: list[Slot], write: Callable[[bytes], None], spool: str | None, report: Report
    ) -> int:
        """Write the heap of these files and then their records, and return the heap's size.

        The records wait in a file in the folder `spool` until the heap is complete.
        """
        heap = 0
        with tempfile.TemporaryFile(dir=spool) as waiting:
            for at, file in enumerate(files):
                for table in self.tables(file, lambda share: report((at + share) / len(files))):  # noqa: B023
                    rows, data = records.encode(table, slots, heap)
                    waiting.write(rows.tobytes())
                    write(data)
                    heap += len(data)
            waiting.seek(0)
            for block in iter(lambda: waiting.read(_BLOCK), b""):
                write(block)
        pa.default_memory_pool().release_unused()
        return heap

    def plan(
        self, table: Columns, surveys: Sequence[Survey], value_stats: Callable[[bytes, bytes], list[bytes]]
    ) -> TablePlan:
        """Choose the types and the slots of the columns.

        `value_stats` takes the serialized schema and its `undecided` part, and returns the statistics of each file.
        """
        lengths = [survey.rows for survey in surveys]
        firsts = zip(starts(lengths).tolist(), surveys, strict=False)
        bad_rows = {first + row: reason for first, survey in firsts for row, reason in survey.bad_rows.items()}
        if bad_rows and not self._skips:  # a stream that skips bad samples surveyed these files
            raise bad_row_error(next(iter(bad_rows.values())))
        check_some_are_good(bad_rows, sum(lengths) - len(bad_rows))
        schema = self._kind.unify(table)
        serialized, undecided = schema.serialize().to_pybytes(), records.undecided(schema)
        stats = value_stats(serialized, undecided.serialize().to_pybytes()) if undecided else []
        decoded = map(msgspec.msgpack.Decoder(list[records.ValueStats]).decode, stats)
        slots = records.choose_slots(table, schema, decoded, self._kind.binary_is_packed)
        found = Layout(slots, list(table.notes), table.classes, lengths, 0, bad_rows, table.is_corrected)
        return TablePlan(found, serialized, table.unread, table.size, table.is_mapped)

    def _check_unchanged(self, file: int) -> None:
        item = self._items[file]
        if item.folder.stamps([item.name]) != [item.stamp]:
            raise ConfigError(f"{item} changed while it was being read. Wait until it is written.")
