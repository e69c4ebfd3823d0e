"""Reads Parquet files. A `name=value` folder in a file's path becomes a column."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.columnar import cast_columns, parse_schema, unify_schemas
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.reader import Reader, Skip
from batchwell_workers.formats.tables.survey import Survey
from batchwell_workers.storage.folders import Item

_BLOCK = 8 << 20
_UNIT = b"int96"  # the key in a unified schema's metadata that gives the unit of INT96 timestamps
_MAX_ROWS = 65_536
_NANOSECOND_RANGE = 2**63 // 10**6  # in milliseconds: the years 1677 to 2262


@contextlib.contextmanager
def opened(item: Item, unit: str) -> Iterator[Any]:
    """Open a Parquet file. `unit` is the time unit in which Spark's INT96 timestamps are read."""
    options = {"buffer_size": _BLOCK, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with item.open() as file:
            yield pq.ParquetFile(file, coerce_int96_timestamp_unit=unit, **options)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{item} is truncated, damaged or not Parquet: {error}") from None


def partition(item: Item) -> dict[str, str | None]:
    pairs = [part.split("=", 1) for part in item.name.split("/")[:-1] if "=" in part]
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def conform(table: pa.Table, item: Item, schema: pa.Schema) -> pa.Table:
    given = {name: pa.repeat(pa.scalar(value, pa.string()), len(table)) for name, value in partition(item).items()}
    given |= zip(table.column_names, table.columns, strict=True)
    return cast_columns(given, item, schema)


class Details(msgspec.Struct):
    schemas: dict[str, bytes]  # by the unit in which INT96 timestamps are read
    groups: list[int]  # the row count of each row group
    sizes: dict[str, int]  # of each column, without compression
    beyond_nanoseconds: list[str]  # the INT96 columns with a time that nanoseconds cannot hold


def unit_of(schema: pa.Schema) -> str:
    return str((schema.metadata or {}).get(_UNIT, b"ns").decode())


class ParquetReader(Reader):
    def inspect(self) -> Details:
        with opened(self.item, "ms") as file:
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
            sizes = Counter[str]()
            for chunk in (group.column(at) for group in groups for at in range(group.num_columns)):
                sizes[chunk.path_in_schema.partition(".")[0]] += chunk.total_uncompressed_size
            times = [column.path for column in file.schema if column.physical_type == "INT96"]
            named = set(self.among_fields(file.schema_arrow.names))
            beyond = [name for name in times if name in named and _is_beyond_nanoseconds(file, name)]
            schemas = {"ns": file.schema_arrow.serialize().to_pybytes()}
        for unit in ("ns", "us") if times else ():
            with opened(self.item, unit) as file:
                schemas[unit] = file.schema_arrow.serialize().to_pybytes()
        self.count(sum(group.num_rows for group in groups))
        return Details(schemas, [group.num_rows for group in groups], dict(sizes), beyond)

    @classmethod
    def unify(cls, table: Columns) -> pa.Schema:
        first: list[str] = []
        wanted: list[str] = []
        unit = "ns"
        for item, details in table.details(Details):
            stored = parse_schema(details.schemas["ns"]).names
            names = [*stored, *(name for name in partition(item) if name not in stored)]
            first, wanted = first or names, wanted or table.wanted(names)
            table.check_same(first, item, names, wanted)
            table.size += sum(details.sizes.get(name, 0) for name in wanted)
            unit = "us" if set(details.beyond_nanoseconds) & set(wanted) else unit
        schemas = ((item, parse_schema(d.schemas.get(unit, d.schemas["ns"]))) for item, d in table.details(Details))
        unified = unify_schemas(table, schemas, wanted)
        fields = [unified.field(name) if name in unified.names else _partition_field(table, name) for name in wanted]
        return pa.schema(fields, {_UNIT: unit})

    def tables(self, survey: Survey, schema: pa.Schema, skip: Skip) -> Iterator[pa.Table]:
        with opened(self.item, unit_of(schema)) as file:
            stored = [name for name in schema.names if name in file.schema_arrow.names]
            for at in range(file.num_row_groups):
                self.report(at / file.num_row_groups)
                group = file.metadata.row_group(at)
                if skip(group.num_rows):
                    continue
                rows = max(1, min(_MAX_ROWS, _BLOCK * group.num_rows // max(group.total_byte_size, 1)))
                for batch in file.iter_batches(rows, [at], stored, use_threads=False):
                    if not skip(len(batch)):
                        yield conform(pa.Table.from_batches([batch]), self.item, schema)


def _is_beyond_nanoseconds(file: Any, column: str) -> bool:
    batches = file.iter_batches(columns=[column], use_threads=False)
    return any((pc.max(pc.abs(batch[0].cast(pa.int64()))).as_py() or 0) >= _NANOSECOND_RANGE for batch in batches)


def _partition_field(table: Columns, name: str) -> Any:
    values = {partition(item)[name] for item in table.items} - {None}
    is_whole = all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", value or "") for value in values)
    return pa.field(name, pa.int64() if is_whole else pa.string())
