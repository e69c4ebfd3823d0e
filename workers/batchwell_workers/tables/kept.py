"""Where a table's rows are gathered from: what was unpacked, or beyond the budget Parquet's own row groups."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell.errors import ConfigError
from batchwell.frame import Array
from batchwell_workers import extras
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.order.permutation import Ids
from batchwell_workers.params import chosen
from batchwell_workers.storage import compressed
from batchwell_workers.storage.folders import Item, Span
from batchwell_workers.storage.listing import Listed
from batchwell_workers.storage.mapped import File, JoinedParts
from batchwell_workers.storage.unpack import NoRoom, Unpacker, content_size
from batchwell_workers.tables.params import DELIMITED_KEYS, TableParams
from batchwell_workers.tables.slots import Layout, record_of
from batchwell_workers.units import show_size

IN_MEMORY = 256 << 20  # of a text table that the cache folder cannot take

Pieces = Iterator[tuple[Ids | slice, Array, Any]]  # places among the wanted rows, their records, and their heap


def keep(items: Sequence[Item], params: TableParams, index: IndexBuilder) -> Layout:
    """Make the rows available to all workers. With a sound entry in the cache, pyarrow is not even imported."""
    unpacker = Unpacker(index, params.unpack)

    @functools.cache
    def unpacking() -> Any:
        extras.need("pyarrow", "tables", 'type = "table"')
        from batchwell_workers.tables.unpacking import Unpacking

        return Unpacking(items, params, index.progress)

    keys = {
        key: value for key, value in chosen(params).items() if key in (*DELIMITED_KEYS, "encoding", "types", "fields")
    }
    try:
        entry = unpacker.unpacked(
            items, f"table {keys}", None, lambda: unpacking().blocks(unpacker.folder, unpacker.check_budget)
        )
    except NoRoom as reason:
        if hasattr(unpacking().reader, "groups"):
            return _leave_packed(items, unpacking(), reason, index)
        return _hold_in_memory(items, unpacking(), reason, index)
    index.survey.meta["entry"] = msgspec.msgpack.encode(entry)
    return _layout_at(lambda start, size: Span(entry.item, start, size).read(), content_size(entry))


def _layout_at(read: Callable[[int, int], bytes], end: int) -> Layout:
    size = int.from_bytes(read(end - 8, 8), "little")
    return msgspec.msgpack.decode(read(end - 8 - size, size), type=Layout)


def _hold_in_memory(items: Sequence[Item], unpacking: Any, reason: NoRoom, index: IndexBuilder) -> Layout:
    def check_size(size: int) -> None:
        if size > IN_MEMORY:
            raise ConfigError(f"{items[0]} must be unpacked to be read by row, but {reason}.")

    data = b"".join(unpacking.blocks(None, check_size))
    index.add("table", np.frombuffer(data, np.uint8), cover=False)
    index.note(f"the table is held in {show_size(len(data))} of memory, and read again at each start, since {reason}.")
    return _layout_at(lambda start, size: data[start : start + size], len(data))


def _leave_packed(items: Sequence[Item], unpacking: Any, reason: NoRoom, index: IndexBuilder) -> Layout:
    reader = unpacking.reader
    groups = np.array([(file, at, rows) for file, sizes in enumerate(reader.groups) for at, rows in enumerate(sizes)])
    index.add("groups", groups.reshape(-1, 3).astype(np.int64), cover=False)
    Listed.save_items(items, index)
    index.survey.meta |= {"schema": unpacking.schema.serialize().to_pybytes(), "unit": reader.unit}
    index.note(compressed.cost("Parquet", reason, reader.size / max(len(groups), 1)))
    layout: Layout = msgspec.structs.replace(unpacking.layout(), lengths=list(map(sum, reader.groups)))
    return layout


class Unpacked:
    def __init__(self, index: Index, layout: Layout) -> None:
        self._record, self._layout = record_of(layout.slots), layout
        self._mapped: Callable[[], Any]
        if "table" in index:
            self._mapped = lambda: index["table"].data
        else:
            self._mapped = msgspec.msgpack.decode(index.meta["entry"], type=File).mapped
        self._shape = (sum(layout.lengths), self._record.itemsize)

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

        from batchwell_workers.tables import parquet, records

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
