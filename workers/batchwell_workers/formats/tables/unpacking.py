"""Converts a table's files to a cache entry, which holds the heap, the records, the layout and the layout's size."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables import records
from batchwell_workers.formats.tables.arrow import FILE_MAGIC, ArrowReader
from batchwell_workers.formats.tables.delimited import DelimitedReader
from batchwell_workers.formats.tables.jsonl import JsonReader
from batchwell_workers.formats.tables.params import DELIMITED_KEYS, TableParams
from batchwell_workers.formats.tables.parquet import ParquetReader
from batchwell_workers.formats.tables.reader import Reader
from batchwell_workers.formats.tables.slots import Layout, Slot
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Progress, starts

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


def _reader_of(item: Item) -> type[Reader]:
    head = item.head(8)
    if head.startswith(b"PAR1"):
        return ParquetReader
    if head.startswith((FILE_MAGIC, b"\xff\xff\xff\xff")):
        return ArrowReader
    return _READERS.get(layout.suffix(item.name.partition("?")[0]), DelimitedReader)


class Unpacking:
    def __init__(self, items: Sequence[Item], params: TableParams, progress: Progress, skips: bool) -> None:
        kind, *others = dict.fromkeys(map(_reader_of, {layout.suffix(item.name): item for item in items}.values()))
        if others:
            raise ConfigError(
                f"{items[0].folder} holds tables of several formats. Choose one with a path such as *.csv."
            )
        if unused := [key for key in _UNUSED_KEYS[kind] if getattr(params, key) not in (None, {})]:
            raise ConfigError(f"{unused[0]} does not apply to the format of {items[0]}. Leave it out.")
        if kind is not JsonReader and (odd := {"json", "fields"} & set(params.types.values())):
            raise ConfigError(f'the type "{min(odd)}" is for JSON, which {items[0]} is not. Use "text" or "number".')
        self._notes: dict[str, None] = {}
        self.reader = kind(items, params, self._notes.setdefault, progress, skips)
        self.schema = self.reader.schema()
        self._slots: list[Slot] = []

    def layout(self) -> Layout:
        self._slots = self._slots or records.plan(self.reader, self.schema)
        return Layout(self._slots, list(self._notes), self.reader.classes, is_corrected=self.reader.is_corrected)

    def blocks(self, spool: str | None, check_size: Callable[[int], None]) -> Iterator[bytes]:
        """Yield the bytes of the entry. The records are buffered in the folder `spool` until the heap is complete."""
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
        packed_layout = msgspec.msgpack.encode(self._finished_layout(lengths, heap))
        yield packed_layout + len(packed_layout).to_bytes(8, "little")
        pa.default_memory_pool().release_unused()

    def _finished_layout(self, good_rows: list[int], heap: int) -> Layout:
        reader = self.reader
        reader.check_some_are_good(sum(good_rows))
        bad_counts = Counter(item for item, _ in reader.bad_rows)
        lengths = [good + bad_counts[item] for item, good in zip(reader.items, good_rows, strict=True)]
        first_rows = dict(zip(reader.items, starts(lengths).tolist(), strict=False))
        bad_rows = {first_rows[item] + row: reason for (item, row), reason in reader.bad_rows.items()}
        return msgspec.structs.replace(self.layout(), lengths=lengths, heap=heap, bad_rows=bad_rows)
