"""A table's one pass from its files to what is kept: the heap, the records, the layout, and the layout's size."""

import tempfile
from collections.abc import Callable, Iterator, Sequence

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.index import Progress
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item
from batchwell_workers.tables import records
from batchwell_workers.tables.delimited import DelimitedReader
from batchwell_workers.tables.jsonl import JsonReader
from batchwell_workers.tables.params import DELIMITED_KEYS, TableParams
from batchwell_workers.tables.parquet import ParquetReader
from batchwell_workers.tables.reader import Reader
from batchwell_workers.tables.slots import Layout, Slot

_READERS: dict[str, type[Reader]] = {".parquet": ParquetReader, ".pq": ParquetReader}
_READERS |= {".jsonl": JsonReader, ".ndjson": JsonReader, ".json": JsonReader}
_UNUSED_KEYS = {ParquetReader: (*DELIMITED_KEYS, "encoding", "types"), JsonReader: DELIMITED_KEYS}
_BLOCK = 4 << 20


def _reader_of(item: Item) -> type[Reader]:
    if item.head(4) == b"PAR1":
        return ParquetReader
    return _READERS.get(layout.suffix(item.name.partition("?")[0]), DelimitedReader)


class Unpacking:
    def __init__(self, items: Sequence[Item], params: TableParams, progress: Progress) -> None:
        kind, *others = dict.fromkeys(map(_reader_of, {layout.suffix(item.name): item for item in items}.values()))
        if others:
            raise ConfigError(
                f"{items[0].folder} holds tables of several formats. Choose one with a path such as *.csv."
            )
        if unused := [key for key in _UNUSED_KEYS.get(kind, ()) if getattr(params, key) not in (None, {})]:
            raise ConfigError(f"{unused[0]} does not apply to the format of {items[0]}. Leave it out.")
        self._notes: dict[str, None] = {}
        self.reader = kind(items, params, self._notes.setdefault, progress)
        self.schema = self.reader.schema()
        self._slots: list[Slot] = []

    def layout(self) -> Layout:
        self._slots = self._slots or records.plan(self.reader, self.schema)
        return Layout(self._slots, list(self._notes), self.reader.classes)

    def blocks(self, spool: str | None, check_size: Callable[[int], None]) -> Iterator[bytes]:
        """The records wait in the folder `spool` until the heap is whole."""
        check_size(getattr(self.reader, "size", 0))
        slots, lengths, heap = self.layout().slots, [], 0
        self.reader.doing = "unpacking"
        with tempfile.TemporaryFile(dir=spool) as waiting:
            for item in self.reader.items:
                lengths.append(0)
                for table in self.reader.tables(item, self.schema.names):
                    rows, data = records.encode(table, slots, heap)
                    waiting.write(rows.tobytes())
                    lengths[-1], heap = lengths[-1] + len(rows), heap + len(data)
                    check_size(heap + waiting.tell())
                    yield data
            waiting.seek(0)
            yield from iter(lambda: waiting.read(_BLOCK), b"")
        packed_layout = msgspec.msgpack.encode(msgspec.structs.replace(self.layout(), lengths=lengths, heap=heap))
        yield packed_layout + len(packed_layout).to_bytes(8, "little")
        pa.default_memory_pool().release_unused()
