"""A table as it is kept: a record of fixed size for each row, and a heap for what varies in length."""

from typing import Any, Literal

import msgpack
import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches.columns import Ragged, Values


class Slot(msgspec.Struct, array_like=True):
    """One field. An `array` lies in the record; for the rest, that has a start and a size (-1 for None)."""

    path: list[str]  # its column, and then the members of structs
    kind: Literal["array", "ragged", "text", "bytes", "value"]
    dtype: str = ""
    shape: list[int] = []  # of a row, or of a ragged row's items


class Layout(msgspec.Struct):
    slots: list[Slot]
    notes: list[str]
    classes: dict[str, list[str]]
    lengths: list[int] = []  # the rows of each file
    heap: int = 0  # bytes, before the records
    bad_rows: dict[
        int, str
    ] = {}  # why each could not be parsed, by its number. They count in `lengths`, with no record
    is_corrected: bool = False  # whether release 0.1.0 gave other values in the same slots


def bad_row_error(reason: str) -> ConfigError:
    return ConfigError(f'{reason} To serve the other rows, set on_error = "skip" on the stream.')


def record_of(slots: list[Slot]) -> np.dtype[Any]:
    parts = [(slot.dtype, tuple(slot.shape)) if slot.kind == "array" else ("<i8", (2,)) for slot in slots]
    return np.dtype([(str(at), *part) for at, part in enumerate(parts)])


def pieces(places: Array, heap: Any) -> list[bytes | None]:
    return [heap[start : start + size] if size >= 0 else None for start, size in places.tolist()]


def to_field(slot: Slot, rows: list[bytes | None]) -> Ragged | Values:
    if slot.kind == "ragged":
        arrays = [np.frombuffer(row or b"", slot.dtype).reshape(-1, *slot.shape) for row in rows]
        return Ragged(arrays, np.dtype(slot.dtype))
    if slot.kind == "text":
        return Values([None if row is None else str(row, "utf-8") for row in rows])
    if slot.kind == "value":
        return Values([msgpack.unpackb(row, strict_map_key=False) if row else None for row in rows])
    return Values([None if row is None else bytes(row) for row in rows])
