"""Reads Arrow files: the stream format, which Hugging Face saves, and the file format, which is also Feather."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.columnar import ColumnarReader, cast_columns
from batchwell_workers.storage.folders import Item, LocalFolder

FILE_MAGIC = b"ARROW1\0\0"
_BLOCK = 8 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextlib.contextmanager
def _opened(item: Item) -> Iterator[tuple[pa.Schema, Iterator[Any]]]:
    """Open a file, and yield its schema and an iterator over its record batches."""
    if item.head(4) == b"FEA1":
        raise ConfigError(f"{item} is Feather of version 1. Write it again with pyarrow.feather.write_feather.")
    try:
        with pa.memory_map(str(item.path)) if isinstance(item.folder, LocalFolder) else item.open() as file:
            if item.head(8) == FILE_MAGIC:
                reader = pa.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pa.ipc.open_stream(file)
                yield reader.schema, iter(reader)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{item} is truncated, damaged or not Arrow: {error}") from None


def conform(batch: Any, item: Item, schema: pa.Schema, columns: list[str]) -> pa.Table:
    """Return these columns of a record batch, cast to the types of `schema`."""
    return cast_columns({name: batch.column(name) for name in columns}, item, schema, columns)


class ArrowReader(ColumnarReader):
    def schema(self) -> pa.Schema:
        self.schemas = []  # one for each file
        for item in self.items:
            with _opened(item) as (schema, _):
                self.schemas.append(schema)
            wanted = self.wanted(self.schemas[0].names)
            self.check_columns(self.schemas[0].names, item, schema.names, wanted)
            if item.head(8) != FILE_MAGIC and item.tail(8) != _END_OF_STREAM:
                self.note(f"{item.name} lacks the mark that ends an Arrow stream, so its last rows may be missing.")
        unified = self.unify(zip(self.items, self.schemas, strict=True), wanted)
        self._schema = pa.schema([unified.field(name) for name in wanted])
        return self._schema

    def tables(self, item: Item, columns: list[str]) -> Iterator[pa.Table]:
        self.reached(item, 0)
        with _opened(item) as (_, batches):
            for batch in batches:
                rows = max(1, _BLOCK * len(batch) // max(batch.get_total_buffer_size(), 1))
                for start in range(0, len(batch), rows):
                    yield conform(batch.slice(start, rows), item, self._schema, columns)

    def locate_batches(self) -> list[tuple[int, int, int]] | None:
        """Return the file number, byte offset and row count of every record batch, or None if they must be unpacked."""
        found = []
        for number, item in enumerate(self.items):
            self.reached(item, 0)
            if not isinstance(item.folder, LocalFolder) or (batches := _locate(item, self._schema.names)) is None:
                return None
            found += [(number, offset, rows) for offset, rows in batches]
        return found


def _locate(item: Item, columns: list[str]) -> list[tuple[int, int]] | None:
    """Return each record batch's byte offset and row count, or None if one is compressed or needs a dictionary."""
    found = []
    with _opened(item) as (schema, batches), pa.memory_map(str(item.path)) as file:
        whole = file.read_buffer()
        file.seek(len(FILE_MAGIC) if item.head(8) == FILE_MAGIC else 0)
        try:
            pa.ipc.read_message(file)  # the schema
        except (pa.ArrowException, OSError, EOFError):  # some writers leave out the stream inside the file format
            return None
        for batch in batches:
            offset, message = file.tell(), pa.ipc.read_message(file)
            if message.type != "record batch":
                return None
            buffers = [b for column in pa.ipc.read_record_batch(message, schema).columns for b in column.buffers()]
            if any(b and not whole.address <= b.address < whole.address + whole.size for b in buffers):
                return None
            batch.select(columns).validate(full=True)  # workers trust the offsets inside it
            found.append((offset, len(batch)))
    return found
