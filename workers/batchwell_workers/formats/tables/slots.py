"""The stored form of a table: a fixed-size record for each row, and a heap for values of varying length."""

import itertools
import math
from typing import Any, Literal

import msgpack
import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches.columns import Ragged, Values

# From this many rows, of up to this many bytes on average, it is faster to join the values and then cut them apart.
_MANY_ROWS, _SHORT_TEXT, _SHORT_ARRAY = 64, 48, 4096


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


def pieces(heap: Any, places: Array, slot: Slot) -> list[Any]:
    """Cut each row's value out of a heap, as text or as bytes. `heap` may also be a list, with one for each row."""
    if slot.kind == "text" and not isinstance(heap, list) and (texts := _short_texts(heap, places)):
        return texts
    heaps = heap if isinstance(heap, list) else itertools.repeat(heap)
    spans = zip(heaps, places[:, 0].tolist(), places[:, 1].tolist(), strict=False)
    rows = [own[start : start + size] if size >= 0 else None for own, start, size in spans]
    return [None if row is None else str(row, "utf-8") for row in rows] if slot.kind == "text" else rows


def _short_texts(heap: Any, places: Array) -> list[Any] | None:
    """Gather many short texts into one, with a NUL after each, and split that. This needs no Python work per row.

    Return None if that would be slower, or if a text has a NUL of its own.
    """
    if len(places) < _MANY_ROWS:
        return None
    sizes = np.maximum(places[:, 1], 0) + 1
    ends = sizes.cumsum()
    if not len(places) < ends[-1] <= len(places) * _SHORT_TEXT:
        return None
    sources = (places[:, 0] + sizes - ends).repeat(sizes)
    sources += np.arange(len(sources))
    joined = np.frombuffer(heap, np.uint8).take(sources, mode="clip")  # the last NUL's place may lie past the heap
    joined[ends - 1] = 0
    texts: list[Any] = str(joined[:-1].data, "utf-8").split("\0")
    if len(texts) != len(places):
        return None
    for at in (places[:, 1] < 0).nonzero()[0].tolist():
        texts[at] = None
    return texts


def _arrays(slot: Slot, rows: list[bytes]) -> list[Array]:
    sizes = list(map(len, rows))
    if len(rows) < _MANY_ROWS or sum(sizes) > len(rows) * _SHORT_ARRAY:
        return [np.frombuffer(row, slot.dtype).reshape(-1, *slot.shape) for row in rows]
    items = np.frombuffer(b"".join(rows), slot.dtype).reshape(-1, *slot.shape)
    edges = np.cumsum([0, *sizes]) // (items.itemsize * math.prod(slot.shape))
    return [items[start:end] for start, end in itertools.pairwise(edges.tolist())]


def to_field(slot: Slot, rows: list[Any]) -> Ragged | Values:
    """Make a field of the `pieces` of its rows."""
    if slot.kind == "ragged":
        return Ragged(_arrays(slot, [row or b"" for row in rows]), np.dtype(slot.dtype))
    if slot.kind == "text":
        return Values(list(rows))
    if slot.kind == "value":
        return Values([msgpack.unpackb(row, strict_map_key=False) if row else None for row in rows])
    return Values([None if row is None else bytes(row) for row in rows])
