"""Converts Arrow columns to slots: chooses how each column is stored, and encodes the rows."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgpack
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.cells import EXACT
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.json_types import WHOLE, two_of
from batchwell_workers.formats.tables.slots import Slot, record_of
from batchwell_workers.storage.index import starts

_NO_TIME = -(2**63)  # NumPy's NaT
_is = pa.types


def _plain(array: Any) -> Any:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.dictionary_decode() if _is.is_dictionary(array.type) else array


def _leaves(name: str, array: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    array = _plain(array)
    if not _is.is_struct(array.type):
        yield (name,), array
        return
    for field, member in zip(array.type, array.flatten(), strict=True):
        yield from (((name, *path), leaf) for path, leaf in _leaves(field.name, member))


def leaves(table: pa.Table) -> dict[tuple[str, ...], Any]:
    return {path: leaf for name in table.column_names for path, leaf in _leaves(name, table[name])}


def _levels(array: Any) -> list[Any]:
    """Return each nesting level of a list column: the column, the items of its lists, and so on."""
    levels = [array]
    while _is_list(levels[-1].type):
        levels.append(_plain(levels[-1].flatten()))
    return levels


def _is_list(kind: Any) -> bool:
    return bool(_is.is_list(kind) or _is.is_large_list(kind) or _is.is_fixed_size_list(kind))


def _is_number(kind: Any) -> bool:
    tests = (_is.is_integer, _is.is_floating, _is.is_boolean, _is.is_decimal, _is.is_temporal)
    return any(test(kind) for test in tests)


class ValueStats(msgspec.Struct):
    """Statistics of one leaf column's values, with an item for each level of nesting."""

    lengths: list[set[int]]  # two at most
    nulls: list[int]
    largest: int = 0

    def see(self, array: Any) -> None:
        for at, level in enumerate(_levels(array)):
            is_list = at < len(self.lengths)
            self.nulls[at] += level.null_count
            if len(level) > level.null_count and (is_list or _is.is_integer(level.type)):
                ends = pc.min_max(pc.list_value_length(level) if is_list else level).as_py().values()
                if is_list:
                    self.lengths[at] = two_of({*self.lengths[at], *ends})
                else:
                    self.largest = max(self.largest, *map(abs, ends))

    def merge(self, other: "ValueStats") -> None:
        self.lengths = [two_of(ours | theirs) for ours, theirs in zip(self.lengths, other.lengths, strict=True)]
        self.nulls = [ours + theirs for ours, theirs in zip(self.nulls, other.nulls, strict=True)]
        self.largest = max(self.largest, other.largest)


class _LeafColumn:
    """A column, or a member of a struct column, for which a slot is to be chosen."""

    def __init__(self, empty: Any, nullable: bool) -> None:
        *lists, items = _levels(empty)
        self._kind, self._depth = items.type, len(lists)
        self.seen = ValueStats([set() for _ in lists], [0] * (self._depth + 1))
        has_no_nan = _is.is_integer(self._kind) or _is.is_boolean(self._kind)
        self.needs_values = _is_number(self._kind) and (bool(lists) or (nullable and has_no_nan))

    def slot(self, path: list[str], note: Callable[[str], None]) -> Slot:
        kind, name = self._kind, "/".join(path)
        if not _is_number(kind):
            if re.search(r"\b(time|date|duration|decimal)\w*[\[(]", str(kind)):
                note(f"the times and decimals inside column {name!r} are served as text.")
            is_text = _is.is_string(kind) or _is.is_large_string(kind) or _is.is_string_view(kind) or _is.is_null(kind)
            return Slot(path, "value" if self._depth or _is.is_nested(kind) else "text" if is_text else "bytes")
        lengths = [min(seen, default=0) for seen in self.seen.lengths]
        if any(len(seen) > 1 for seen in self.seen.lengths[1:]) or any(self.seen.nulls[1:-1]) or 0 in lengths[1:]:
            note(f"column {name!r} is served as plain lists, since its inner lists differ in length.")
            return Slot(path, "value")
        if _is.is_temporal(kind):
            note(f"column {name!r} is {kind}, and is served as int64 in that unit.")
            dtype = "int64"
        elif _is.is_decimal(kind):
            note(f"column {name!r} is {kind}, and is served as float64.")
            dtype = "float64"
        elif self.seen.nulls[-1] and not _is.is_floating(kind):
            if self.seen.largest > EXACT:
                note(f"column {name!r} is not an array: it has missing values, and numbers too long for float64.")
                return Slot(path, "value" if self._depth else "text")
            note(f"column {name!r} is float64, with NaN for its {self.seen.nulls[-1]} missing values.")
            dtype = "float64"
        else:
            dtype = pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name
        if self._depth and (len(self.seen.lengths[0]) > 1 or self.seen.nulls[0]):
            if self.seen.nulls[0]:
                note(f"column {name!r} has {self.seen.nulls[0]} missing lists, which are served as empty ones.")
            return Slot(path, "ragged", dtype, lengths[1:])
        return Slot(path, "array", dtype, lengths)


def _leaf_columns(schema: pa.Schema) -> dict[tuple[str, ...], _LeafColumn]:
    return {
        path: _LeafColumn(leaf, len(path) > 1 or schema.field(path[0]).nullable)
        for path, leaf in leaves(schema.empty_table()).items()
    }


def undecided(schema: pa.Schema) -> pa.Schema:
    """Return the columns whose slots depend on their values, and not only on their types."""
    names = dict.fromkeys(path[0] for path, column in _leaf_columns(schema).items() if column.needs_values)
    return pa.schema(map(schema.field, names), schema.metadata)


def value_stats(tables: Iterable[pa.Table], schema: pa.Schema) -> list[ValueStats]:
    """Return the statistics of one file, from its tables with the `undecided` columns."""
    columns = {path: column for path, column in _leaf_columns(schema).items() if column.needs_values}
    for table in tables:
        for path, leaf in leaves(table).items():
            if path in columns:
                columns[path].seen.see(leaf)
    return [column.seen for column in columns.values()]


def choose_slots(
    table: Columns, schema: pa.Schema, stats: Iterable[list[ValueStats]], binary_is_packed: bool
) -> list[Slot]:
    """Choose how each column is stored. `stats` has the `value_stats` of each file."""
    columns = _leaf_columns(schema)
    for of_file in stats:
        for column, seen in zip([column for column in columns.values() if column.needs_values], of_file, strict=True):
            column.seen.merge(seen)
    slots = [column.slot(list(path), table.note) for path, column in columns.items()]
    for slot in slots:
        if slot.kind == "bytes" and binary_is_packed:
            slot.kind = "value"
        if shape := table.shapes.get(slot.path[0]):
            if slot.kind == "array" and math.prod(slot.shape) == math.prod(shape):
                slot.shape = shape
            else:
                table.note(f"the tensors of {slot.path[0]!r} are served flat, since not all fill the shape {shape}.")
    return slots


def _numbers(array: Any, dtype: str) -> Array:
    if _is.is_temporal(array.type):
        array = (
            array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).cast(pa.int64()).fill_null(_NO_TIME)
        )
    numbers: Array = array.cast(pa.from_numpy_dtype(np.dtype(dtype)), safe=False).to_numpy(zero_copy_only=False)
    return numbers


def _varying(slot: Slot, array: Any) -> tuple[Array, bytes]:
    """Encode a variable-length column. Returns the row offsets, with the end of the last row, and the bytes."""
    if slot.kind == "ragged":
        width = int(np.prod(slot.shape)) * np.dtype(slot.dtype).itemsize
        counts = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        return starts(counts * width), _numbers(_levels(array)[-1], slot.dtype).tobytes()
    if slot.kind == "value" and array.type != WHOLE:
        try:
            rows = [msgpack.packb(row, default=str) for row in array.to_pylist()]
        except ValueError as error:
            raise ConfigError(
                f"column {slot.path[0]!r} cannot be served: {error}. Leave it out with `fields`."
            ) from None
        return starts(map(len, rows)), b"".join(rows)
    array = array.cast(pa.large_string() if slot.kind == "text" else pa.large_binary())
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    return edges - edges[0], data[edges[0] : edges[-1]].to_pybytes() if edges[-1] > edges[0] else b""


def encode(table: pa.Table, slots: list[Slot], heap_at: int) -> tuple[Array, bytes]:
    """Encode rows. Returns their records, and the bytes to append to a heap that already holds `heap_at` bytes."""
    records, found, heap = np.zeros(len(table), record_of(slots)), leaves(table), []
    for at, slot in enumerate(slots if len(table) else []):
        array, place = found[tuple(slot.path)], records[str(at)]
        if slot.kind == "array":
            place[...] = _numbers(_levels(array)[-1], slot.dtype).reshape(place.shape)
            continue
        edges, data = _varying(slot, array)
        place[:, 0] = heap_at + edges[:-1]
        place[:, 1] = np.where(array.is_null().to_numpy(zero_copy_only=False), -1, np.diff(edges))
        heap.append(data)
        heap_at += len(data)
    return records, b"".join(heap)
