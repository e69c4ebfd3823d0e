"""Reads Parquet files. A `name=value` folder in a file's path becomes a column."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.columnar import ColumnarReader, cast_columns
from batchwell_workers.storage.folders import Item

_BLOCK = 8 << 20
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


def conform(table: pa.Table, item: Item, schema: pa.Schema, columns: list[str]) -> pa.Table:
    given = {name: pa.repeat(pa.scalar(value, pa.string()), len(table)) for name, value in partition(item).items()}
    given |= zip(table.column_names, table.columns, strict=True)
    return cast_columns(given, item, schema, columns)


class ParquetReader(ColumnarReader):
    unit = "ns"

    def schema(self) -> pa.Schema:
        self.groups: list[list[int]] = []  # for each file, the row count of each row group
        self.size = 0  # without compression
        names: list[list[str]] = []
        for item in self.items:
            self.reached(item, 0)
            with opened(item, "ms") as file:
                own = file.schema_arrow
                names.append([*own.names, *(name for name in partition(item) if name not in own.names)])
                wanted = self.wanted(names[0])
                self.check_columns(names[0], item, names[-1], wanted)
                self._scan_file(item, file, wanted)
        stored = self.unify(((item, self._stored_schema(item)) for item in self.items), wanted)
        fields = [stored.field(name) if name in stored.names else self._partition_field(name) for name in wanted]
        self._schema = pa.schema(fields)
        return self._schema

    def _scan_file(self, item: Item, file: Any, wanted: list[str]) -> None:
        groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        self.groups.append([group.num_rows for group in groups])
        for group in groups:
            chunks = (group.column(at) for at in range(group.num_columns))
            self.size += sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.partition(".")[0] in wanted)
        for name in [
            column.path for column in file.schema if column.physical_type == "INT96" and column.path in wanted
        ]:
            for batch in file.iter_batches(columns=[name], use_threads=False):
                if (pc.max(pc.abs(batch[0].cast(pa.int64()))).as_py() or 0) >= _NANOSECOND_RANGE:
                    self.unit = "us"

    def _stored_schema(self, item: Item) -> pa.Schema:
        with opened(item, self.unit) as file:
            return file.schema_arrow

    def _partition_field(self, name: str) -> Any:
        values = {partition(item)[name] for item in self.items} - {None}
        is_whole = all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", value or "") for value in values)
        return pa.field(name, pa.int64() if is_whole else pa.string())

    def tables(self, item: Item, columns: list[str]) -> Iterator[pa.Table]:
        with opened(item, self.unit) as file:
            stored = [name for name in columns if name in file.schema_arrow.names]
            for at in range(file.num_row_groups):
                self.reached(item, at / file.num_row_groups)
                group = file.metadata.row_group(at)
                rows = max(1, min(_MAX_ROWS, _BLOCK * group.num_rows // max(group.total_byte_size, 1)))
                for batch in file.iter_batches(rows, [at], stored, use_threads=False):
                    yield conform(pa.Table.from_batches([batch]), item, self._schema, columns)
