"""The three stores that a table's rows are read from: unpacked records, mapped Arrow files, or Parquet row groups."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.params import DELIMITED_KEYS, TableParams
from batchwell_workers.formats.tables.slots import Layout, record_of
from batchwell_workers.order.permutation import Ids
from batchwell_workers.protocol.params import chosen
from batchwell_workers.protocol.units import show_size
from batchwell_workers.runtime import extras
from batchwell_workers.storage import compressed
from batchwell_workers.storage.folders import Item, Span
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.layout import ARROW_SUFFIXES, suffix
from batchwell_workers.storage.listing import Listed
from batchwell_workers.storage.mapped import File, JoinedParts
from batchwell_workers.storage.unpack import NoRoom, Unpacker, content_size

IN_MEMORY = 256 << 20  # the most bytes of a table to hold in memory when the disk cache cannot take it
_KEYS_OF_CONTENT = (*DELIMITED_KEYS, "encoding", "types", "fields", "records")

Pieces = Iterator[tuple[Ids | slice, Array, Any]]  # positions in the requested rows, their records, and their heap


def keep(items: Sequence[Item], params: TableParams, index: IndexBuilder, skips: bool) -> Layout:
    """Make the rows available to all workers. If the cache has a valid entry, pyarrow is not even imported."""
    unpacker = Unpacker(index, params.unpack)

    @functools.cache
    def unpacking() -> Any:
        extras.need("pyarrow", "tables", 'type = "table"')
        from batchwell_workers.formats.tables.unpacking import Unpacking

        return Unpacking(items, params, index.progress, skips)

    keys = {key: value for key, value in chosen(params).items() if key in _KEYS_OF_CONTENT}
    if suffix(items[0].name) in ARROW_SUFFIXES:
        # The index of the record batches is small, so it is kept whatever the budget.
        found = Unpacker(index, None).kept(items, f"record batches {keys}", lambda: _index_batches(unpacking()))
        if found:
            return _use_in_place(items, msgspec.msgpack.decode(found, type=_BatchIndex), index)
    try:
        entry = unpacker.unpacked(
            items,
            f"table {keys}",
            None,
            lambda: unpacking().blocks(unpacker.folder, unpacker.check_budget),
            is_still_right=lambda old: _is_still_right(old, items),
        )
    except NoRoom as reason:
        if hasattr(unpacking().reader, "groups"):
            return _leave_packed(items, unpacking(), reason, index)
        return _hold_in_memory(items, unpacking(), reason, index)
    index.scan_result.meta["entry"] = msgspec.msgpack.encode(entry)
    return _layout_of(entry)


def _layout_of(entry: File) -> Layout:
    return _layout_at(lambda start, size: Span(entry.item, start, size).read(), content_size(entry))


def _is_still_right(entry: File, items: Sequence[Item]) -> bool:
    """Whether a table that release 0.1.0 unpacked has no column of a kind that it could misread."""
    layout, formats = _layout_of(entry), {suffix(item.name.partition("?")[0]) for item in items}
    if formats <= {".parquet", ".pq"}:  # Ray's tensors were left flat
        return not any(len(slot.shape) == 1 or slot.path[1:] == ["shape"] for slot in layout.slots)
    is_nested = any(slot.kind == "value" or len(slot.path) > 1 for slot in layout.slots)
    if is_nested or any("with JSON" in note for note in layout.notes) or (".json" in formats and 1 in layout.lengths):
        return False
    records = np.ndarray(sum(layout.lengths), record_of(layout.slots), entry.mapped(), layout.heap)
    texts = (records[str(at)] for at, slot in enumerate(layout.slots) if slot.kind == "text")
    return all((places[:, 1] > 0).any() for places in texts)  # an empty CSV column was text


def _layout_at(read: Callable[[int, int], bytes], end: int) -> Layout:
    size = int.from_bytes(read(end - 8, 8), "little")
    return msgspec.msgpack.decode(read(end - 8 - size, size), type=Layout)


def _hold_in_memory(items: Sequence[Item], unpacking: Any, reason: NoRoom, index: IndexBuilder) -> Layout:
    def check_size(size: int) -> None:
        if size > IN_MEMORY:
            raise ConfigError(f"{items[0]} must be unpacked to be read by row, but {reason}.")

    data = b"".join(unpacking.blocks(None, check_size))
    index.add("table", np.frombuffer(data, np.uint8), in_fingerprint=False)
    index.note(f"the table is held in {show_size(len(data))} of memory, and read again at each start, since {reason}.")
    return _layout_at(lambda start, size: data[start : start + size], len(data))


def _leave_packed(items: Sequence[Item], unpacking: Any, reason: NoRoom, index: IndexBuilder) -> Layout:
    reader = unpacking.reader
    groups = np.array([(file, at, rows) for file, sizes in enumerate(reader.groups) for at, rows in enumerate(sizes)])
    index.add("groups", groups.reshape(-1, 3).astype(np.int64), in_fingerprint=False)
    Listed.save_items(items, index)
    index.scan_result.meta |= {"schema": unpacking.schema.serialize().to_pybytes(), "unit": reader.unit}
    index.note(compressed.cost("Parquet", reason, reader.size / max(len(groups), 1)))
    layout: Layout = msgspec.structs.replace(unpacking.layout(), lengths=list(map(sum, reader.groups)))
    return layout


class _BatchIndex(msgspec.Struct):
    """What is needed to read the rows of Arrow files in place."""

    layout: Layout
    schema: bytes  # of the columns that are served
    file_schemas: list[bytes]
    batches: bytes  # int64: the file number, byte offset and row count of each record batch


def _index_batches(unpacking: Any) -> bytes:
    """Return an encoded _BatchIndex, or b"" for files that have to be unpacked."""
    reader = unpacking.reader
    if not hasattr(reader, "locate_batches") or (located := reader.locate_batches()) is None:
        return b""
    batches = np.array(located, np.int64).reshape(-1, 3)
    lengths = np.bincount(batches[:, 0], batches[:, 2], len(reader.items)).astype(np.int64).tolist()
    schema, *file_schemas = (each.serialize().to_pybytes() for each in (unpacking.schema, *reader.schemas))
    layout = msgspec.structs.replace(unpacking.layout(), lengths=lengths)
    return msgspec.msgpack.encode(_BatchIndex(layout, schema, file_schemas, batches.tobytes()))


def _use_in_place(items: Sequence[Item], found: _BatchIndex, index: IndexBuilder) -> Layout:
    extras.need("pyarrow", "tables", 'type = "table"')
    index.add("record batches", np.frombuffer(found.batches, np.int64).reshape(-1, 3), in_fingerprint=False)
    index.add_texts("file schemas", found.file_schemas, in_fingerprint=False)
    Listed.save_items(items, index)
    index.scan_result.meta["schema"] = found.schema
    return found.layout


def open_rows(index: Index, layout: Layout, params: TableParams) -> "Unpacked | RecordBatches | RowGroups":
    """Open the rows that `keep` has made available."""
    if "record batches" in index:
        return RecordBatches(index, layout, params)
    return RowGroups(index, layout, params) if "groups" in index else Unpacked(index, layout)


class RecordBatches:
    """Rows of mapped Arrow files. Only those that are asked for are converted."""

    def __init__(self, index: Index, layout: Layout, params: TableParams) -> None:
        import pyarrow as pa

        self._files, self._batches, self._slots = Listed(index, params), index["record batches"], layout.slots
        self._parts = JoinedParts(self._batches[:, 2])
        self._parse_schema = functools.lru_cache(16)(lambda data: pa.ipc.read_schema(pa.py_buffer(data)))
        self._schema, self._file_schemas = self._parse_schema(index.meta["schema"]), index.texts("file schemas")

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
        tables = [
            arrow.conform(pa.Table.from_batches(batches), item, self._schema, self._schema.names)
            for item, batches in taken.items()
        ]
        yield np.concatenate(places), *records.encode(pa.concat_tables(tables), self._slots, 0)


class Unpacked:
    def __init__(self, index: Index, layout: Layout) -> None:
        self._record, self._layout = record_of(layout.slots), layout
        self._mapped: Callable[[], Any]
        if "table" in index:
            self._mapped = lambda: index["table"].data
        else:
            self._mapped = msgspec.msgpack.decode(index.meta["entry"], type=File).mapped
        self._shape = (sum(layout.lengths) - len(layout.bad_rows), self._record.itemsize)

    def pieces(self, rows: Ids) -> Pieces:
        memory = self._mapped()
        records = np.ndarray(self._shape, np.uint8, memory, self._layout.heap).take(rows, 0)
        yield slice(None), np.ndarray(len(rows), self._record, records), memory


class RowGroups:
    def __init__(self, index: Index, layout: Layout, params: TableParams) -> None:
        self._files, self._groups, self._slots, self._meta = (
            Listed(index, params),
            index["groups"],
            layout.slots,
            index.meta,
        )
        self._shards = JoinedParts(self._groups[:, 2])

    def pieces(self, rows: Ids) -> Pieces:
        for group, places, own in self._shards.split(rows):
            records, heap = compressed.recent((self, group), lambda: self._load(group))  # noqa: B023
            yield places, records[own], heap

    def _load(self, group: int) -> tuple[tuple[Array, bytes], int]:
        import pyarrow as pa

        from batchwell_workers.formats.tables import parquet, records

        file, at, _ = self._groups[group].tolist()
        item, schema = self._files[file], pa.ipc.read_schema(pa.py_buffer(self._meta["schema"]))
        item.check()
        with parquet.opened(item, self._meta["unit"]) as opened:
            table = opened.read_row_group(
                at, [n for n in schema.names if n in opened.schema_arrow.names], use_threads=False
            )
        item.check()
        rows, heap = records.encode(parquet.conform(table, item, schema, schema.names), self._slots, 0)
        return (rows, heap), rows.nbytes + len(heap)
