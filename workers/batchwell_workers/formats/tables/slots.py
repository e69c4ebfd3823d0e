"""The stored form of a table: a fixed-size record for each row, and a heap for values of varying length."""

import itertools
from typing import Any, Literal

import msgpack
import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches.columns import Ragged, Values


class Slot(msgspec.Struct, array_like=True):
    """How one field is stored.

    An `array` is stored in the record itself. For the other kinds, the record has a start and a size in the heap, and a
    size of -1 means None.
    """

    path: list[str]  # its column, and then the members of structs
    kind: Literal["array", "ragged", "text", "bytes", "value"]
    dtype: str = ""
    shape: list[int] = []  # of a row, or of a ragged row's items


class Layout(msgspec.Struct):
    slots: list[Slot]
    notes: list[str]
    classes: dict[str, list[str]]
    lengths: list[int] = []  # the row count of each file
    heap: int = 0  # in an entry of release 0.1.0, the size in bytes of the heap, which precedes the records
    # The parse error of each bad row, by row number. Bad rows count in `lengths`, but have no record.
    bad_rows: dict[int, str] = {}
    is_corrected: bool = False  # whether release 0.1.0 gave other values in the same slots


def bad_row_error(reason: str) -> ConfigError:
    return ConfigError(f'{reason} To serve the other rows, set on_error = "skip" on the stream.')


def record_of(slots: list[Slot]) -> np.dtype[Any]:
    parts = [(slot.dtype, tuple(slot.shape)) if slot.kind == "array" else ("<i8", (2,)) for slot in slots]
    return np.dtype([(str(at), *part) for at, part in enumerate(parts)])


def pieces(places: Array, heap: Any) -> list[bytes | None]:
    """Cut each row's value out of a heap. `heap` may also be a list, with a heap for each row."""
    rows = zip(heap if isinstance(heap, list) else itertools.repeat(heap), places.tolist(), strict=False)
    return [own[start : start + size] if size >= 0 else None for own, (start, size) in rows]


def to_field(slot: Slot, rows: list[bytes | None]) -> Ragged | Values:
    if slot.kind == "ragged":
        arrays = [np.frombuffer(row or b"", slot.dtype).reshape(-1, *slot.shape) for row in rows]
        return Ragged(arrays, np.dtype(slot.dtype))
    if slot.kind == "text":
        return Values([None if row is None else str(row, "utf-8") for row in rows])
    if slot.kind == "value":
        return Values([msgpack.unpackb(row, strict_map_key=False) if row else None for row in rows])
    return Values([None if row is None else bytes(row) for row in rows])
