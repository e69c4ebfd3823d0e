"""Reads Arrow files: the stream format, which Hugging Face saves, and the file format, which is also Feather."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.columnar import cast_columns, parse_schema, unify_schemas
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.reader import Reader, Skip
from batchwell_workers.formats.tables.survey import Survey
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


def conform(batch: Any, item: Item, schema: pa.Schema) -> pa.Table:
    """Return the columns of a record batch that `schema` has, cast to its types."""
    return cast_columns({name: batch.column(name) for name in schema.names}, item, schema)


class Details(msgspec.Struct):
    schema: bytes
    batches: list[tuple[int, int]] | None  # each record batch's byte offset and row count, if it can be read in place


class ArrowReader(Reader):
    def inspect(self) -> Details:
        item = self.item
        with _opened(item) as (schema, batches):
            columns = [name for name in self.among_fields(schema.names) if schema.names.count(name) == 1]
            located = _locate(item, columns) if isinstance(item.folder, LocalFolder) else None
            self.count(sum(map(len, batches)) if located is None else sum(rows for _, rows in located))
        if item.head(8) != FILE_MAGIC and item.tail(8) != _END_OF_STREAM:
            self.note(f"{item.name} lacks the mark that ends an Arrow stream, so its last rows may be missing.")
        return Details(schema.serialize().to_pybytes(), located)

    @classmethod
    def unify(cls, table: Columns) -> pa.Schema:
        schemas = [(item, parse_schema(details.schema)) for item, details in table.details(Details)]
        wanted = table.wanted(first := schemas[0][1].names)
        for item, schema in schemas:
            table.check_same(first, item, schema.names, wanted)
        table.is_mapped = all(details.batches is not None for _, details in table.details(Details))
        unified = unify_schemas(table, schemas, wanted)
        return pa.schema([unified.field(name) for name in wanted])

    def tables(self, survey: Survey, schema: pa.Schema, skip: Skip) -> Iterator[pa.Table]:
        with _opened(self.item) as (_, batches):
            for batch in batches:
                rows = max(1, _BLOCK * len(batch) // max(batch.get_total_buffer_size(), 1))
                for part in (batch.slice(start, rows) for start in range(0, len(batch), rows)):
                    if not skip(len(part)):
                        yield conform(part, self.item, schema)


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
