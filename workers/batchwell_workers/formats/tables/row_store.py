"""The stores that a table's rows are read from: unpacked records, Arrow files, Parquet row groups, or one sequence."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.formats.tables.slots import Layout, record_of
from batchwell_workers.formats.tables.survey import survey_of
from batchwell_workers.order.permutation import Ids
from batchwell_workers.runtime import status
from batchwell_workers.storage import chunks
from batchwell_workers.storage.folders import LocalFolder
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.mapped import File, JoinedParts

Pieces = Iterator[tuple[Ids | slice, Array, Any]]  # positions in the requested rows, their records, and their heap

_ROWS_PER_CALL = 48  # copying this many records one by one takes as long as the NumPy calls for one part


class RowStore(Protocol):
    def pieces(self, rows: Ids) -> Pieces:
        """Yield the records of these rows, which count only the rows that can be parsed."""


def open_rows(index: Index, layout: Layout, params: TableParams) -> RowStore:
    """Open the store that the scan has chosen."""
    stores: dict[str, Any] = {
        "unpacked": Unpacked,
        "record batches": RecordBatches,
        "row groups": RowGroups,
        "sequential": Sequential,
    }
    store: RowStore = stores[index.meta["store"]](index, layout, params)
    return store


def save_unpacked(index: IndexBuilder, parts: Sequence[tuple[File | None, int, int]]) -> None:
    """Record where the rows are. A part is an entry (None for the index), its records' offset, and its rows."""
    index.scan_result.meta |= {
        "store": "unpacked",
        "parts": msgspec.msgpack.encode([part for part in parts if part[2]]),
    }


class Unpacked:
    def __init__(self, index: Index, layout: Layout, params: TableParams) -> None:
        self._index, self._record = index, record_of(layout.slots)
        self._parts = msgspec.msgpack.decode(index.meta["parts"], type=list[tuple[File | None, int, int]])
        self._joined = JoinedParts(rows for _, _, rows in self._parts)
        self._offsets = np.array([offset for _, offset, _ in self._parts], np.int64)

    def pieces(self, rows: Ids) -> Pieces:
        if len(self._parts) == 1:
            yield slice(None), *self._take(0, rows)
        elif len(self._parts) * _ROWS_PER_CALL <= len(rows):
            yield from ((places, *self._take(part, own)) for part, places, own in self._joined.split(rows))
        else:
            parts, size = np.searchsorted(self._joined.starts, rows, "right") - 1, self._record.itemsize
            offsets = (self._offsets[parts] + (rows - self._joined.starts[parts]) * size).tolist()
            memories = {part: self._memory(part) for part in set(parts.tolist())}
            heaps = [memories[part] for part in parts.tolist()]
            records = b"".join([heap[offset : offset + size] for heap, offset in zip(heaps, offsets, strict=True)])
            yield slice(None), np.ndarray(len(rows), self._record, records), heaps

    def _memory(self, part: int) -> Any:
        entry = self._parts[part][0]
        return entry.mapped_entry() if entry else self._index["table"].data

    def _take(self, part: int, rows: Ids) -> tuple[Array, Any]:
        memory, (_, offset, count) = self._memory(part), self._parts[part]
        records = np.ndarray((count, self._record.itemsize), np.uint8, memory, offset).take(rows, 0)
        return np.ndarray(len(rows), self._record, records), memory


class RecordBatches:
    """Rows of mapped Arrow files. Only those that are asked for are converted."""

    def __init__(self, index: Index, layout: Layout, params: TableParams) -> None:
        from batchwell_workers.formats.tables.columnar import parse_schema

        self._files, self._batches, self._slots = Listed(index, params), index["batches"], layout.slots
        self._parts, self._parse_schema = JoinedParts(self._batches[:, 2]), functools.lru_cache(16)(parse_schema)
        self._schema, self._file_schemas = parse_schema(index.meta["schema"]), index.texts("file schemas")

    @staticmethod
    def save(index: IndexBuilder, files: int) -> None:
        from batchwell_workers.formats.tables.arrow import Details

        opened = index.opened()
        found = [msgspec.msgpack.decode(survey_of(opened, file).details, type=Details) for file in range(files)]
        batches = [(file, *batch) for file, details in enumerate(found) for batch in details.batches or ()]
        index.add("batches", np.array(batches, np.int64).reshape(-1, 3), in_fingerprint=False)
        index.add_texts("file schemas", [details.schema for details in found], in_fingerprint=False)
        index.scan_result.meta["store"] = "record batches"

    def pieces(self, rows: Ids) -> Pieces:
        import pyarrow as pa

        from batchwell_workers.formats.tables import arrow, records

        places, taken = [], defaultdict(list)
        for number, at, own in self._parts.split(rows):
            file, offset, _ = self._batches[number].tolist()
            item = self._files[file]
            memory = pa.py_buffer(File(os.fsencode(item.path), item.stamp).mapped())
            batch = pa.ipc.read_record_batch(memory[offset:], self._parse_schema(self._file_schemas[file]))
            taken[item].append(batch.select(self._schema.names).take(own))
            places.append(at)
        tables = [arrow.conform(pa.Table.from_batches(batches), item, self._schema) for item, batches in taken.items()]
        yield np.concatenate(places), *records.encode(pa.concat_tables(tables), self._slots, 0)


class RowGroups:
    """Rows of Parquet files that could not be unpacked. Each worker keeps the row groups that it has used last."""

    def __init__(self, index: Index, layout: Layout, params: TableParams) -> None:
        self._files, self._groups, self._slots = Listed(index, params), index["batches"], layout.slots
        self._parts, self._schema = JoinedParts(self._groups[:, 2]), index.meta["schema"]

    @staticmethod
    def save(index: IndexBuilder, files: int) -> int:
        """Record where the row groups are, and return their number."""
        from batchwell_workers.formats.tables.parquet import Details

        opened = index.opened()
        found = (msgspec.msgpack.decode(survey_of(opened, file).details, type=Details) for file in range(files))
        groups = [(file, *group) for file, details in enumerate(found) for group in enumerate(details.groups)]
        index.add("batches", np.array(groups, np.int64).reshape(-1, 3), in_fingerprint=False)
        index.scan_result.meta["store"] = "row groups"
        return len(groups)

    def pieces(self, rows: Ids) -> Pieces:
        for group, places, own in self._parts.split(rows):
            records, heap = chunks.recent((self, group), functools.partial(self._load, group))
            yield places, records[own], heap

    def _load(self, group: int) -> tuple[tuple[Array, bytes], int]:
        from batchwell_workers.formats.tables import columnar, parquet, records

        file, at, _ = self._groups[group].tolist()
        item, schema = self._files[file], columnar.parse_schema(self._schema)
        item.check()
        with parquet.opened(item, parquet.unit_of(schema)) as opened:
            stored = [name for name in schema.names if name in opened.schema_arrow.names]
            table = opened.read_row_group(at, stored, use_threads=False)
        item.check()
        rows, heap = records.encode(parquet.conform(table, item, schema), self._slots, 0)
        return (rows, heap), rows.nbytes + len(heap)


class Sequential:
    """Rows that are read straight from their files, for a stream that reads them only once, in order.

    Going forward skips what lies between. Going back starts the file again.
    """

    def __init__(self, index: Index, layout: Layout, params: TableParams) -> None:
        self._index, self._params, self._slots, self._files = index, params, layout.slots, Listed(index, params)
        edges = starts(layout.lengths)
        self._parts = JoinedParts(np.diff(edges - np.searchsorted(sorted(layout.bad_rows), edges)))
        self._tables: Iterator[Any] | None = None
        self._file = -1
        self._wanted = self._start = self._end = 0  # rows of that file. The current block runs from start to end

    def pieces(self, rows: Ids) -> Pieces:
        for file, places, own in self._parts.split(rows):
            while len(own):
                self._move_to(file, int(own.min()))
                inside = own < self._end
                yield places[inside], self._records[own[inside] - self._start], self._heap
                places, own = places[~inside], own[~inside]

    def _move_to(self, file: int, row: int) -> None:
        if file == self._file and self._start <= row < self._end:
            return
        from batchwell_workers.formats.tables import files, records

        if self._tables is None or file != self._file or row < self._start:
            table = files.TableFiles(self._index, self._params, skips=True)
            self._tables, self._end = table.tables(file, lambda share: None, self._skip), 0
        self._file, self._wanted = -1, row  # after a failure, the file is started again
        while self._end <= row:
            block = next(self._tables)
            self._start, self._end = self._end, self._end + len(block)
        self._records, self._heap = records.encode(block, self._slots, 0)
        if isinstance((item := self._files[file]).folder, LocalFolder):  # a remote read checks the version itself
            item.check()
        self._file = file

    def _skip(self, rows: int) -> bool:
        status.beat()
        is_skipped = self._end + rows <= self._wanted
        self._end += rows if is_skipped else 0
        return is_skipped
