"""Reads and writes frames, which consist of a prefix, a header and a body. This knows nothing of sockets."""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from batchwell._wire import compression
from batchwell.errors import ProtocolError

Array = NDArray[Any]
ReadInto = Callable[[memoryview], None]  # fills the whole view or raises

MAGIC = b"BWL1"
PREFIX = struct.Struct("<4sIQ")
ALIGNMENT = 64
MAX_HEADER = 256 << 20
MAX_FRAME = 64 << 30
MAX_DIMENSIONS = 32
MAX_GROUP = 2 << 20  # bytes of small frames that may be sent as one
GROUPS_HEADER = "Batchwell-Groups"  # sent by a client that reads such groups
_PIECE = 1 << 20

# Returns a writable array of this many bytes for a frame's body. A thread sets it to read frames into pinned memory.
ALLOCATOR: ContextVar[Callable[[int], Array] | None] = ContextVar("allocator", default=None)

# NumPy has no bfloat16, so its bits are stored in a one-field record that no arithmetic accepts by accident.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name).newbyteorder("<") for name in _PLAIN.split()}
DTYPES["bfloat16"] = BFLOAT16
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Frame(NamedTuple):
    header: dict[str, Any]
    fields: dict[str, Any]  # name -> an array, a list of arrays (ragged) or a list of values
    size: int


class _Entry(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shapes: list[list[int]]
    ragged: bool
    start: int
    end: int


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack_head(header: dict[str, Any], body_size: int = 0) -> bytes:
    """Return a frame's prefix, header and padding. With no body, that is a whole frame."""
    packed = msgpack.packb(header)
    head = PREFIX.pack(MAGIC, len(packed), body_size) + packed
    return head.ljust(align(len(head)), b"\0")


def widen_bfloat16(array: Array) -> Array:
    """Convert a bfloat16 array to float32, which is exact. Any other array is returned unchanged."""
    if array.dtype != BFLOAT16:
        return array
    bits = array.view("<u2").astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def read_frame(read_into: ReadInto, limit: int = MAX_FRAME, may_be_wrapped: bool = False) -> Frame:
    """Read one frame. The body is allocated only once the header has accounted for its size.

    With `may_be_wrapped`, the frame may be compressed, or be a group, whose only field is the list `frames`.
    """
    prefix = bytearray(PREFIX.size)
    read_into(memoryview(prefix))
    magic, header_size, body_size = PREFIX.unpack(prefix)
    if magic != MAGIC:
        if magic[:3] == MAGIC[:3] and magic[3:].isdigit():
            raise ProtocolError(
                f"the frame has version {magic[3:].decode()}, and this release reads 1. Upgrade batchwell."
            )
        raise ProtocolError(f"expected a batchwell frame, got bytes that start with {bytes(prefix)!r}.")
    if header_size > MAX_HEADER:
        raise ProtocolError(f"a frame's header claims {header_size} bytes; the limit is {MAX_HEADER}.")
    head_size = align(PREFIX.size + header_size)
    if head_size + body_size > limit:
        raise ProtocolError(f"a frame claims {head_size + body_size} bytes; the limit is {limit}.")
    header = _read_header(read_into, header_size, head_size - PREFIX.size)
    if header["type"] == "compressed" and may_be_wrapped:
        return read_frame(compression.reader(header.get("codec"), b"".join(_pieces(read_into, body_size))), limit)
    if header["type"] == "group" and may_be_wrapped:
        if body_size > MAX_GROUP:
            raise ProtocolError(f"a group of frames claims {body_size} bytes; the limit is {MAX_GROUP}.")
        read_into(body := np.empty(body_size, np.uint8).data)
        return Frame(header, {"frames": _read_group(body, limit)}, head_size + body_size)
    if header["type"] not in ("batch", "message"):
        for _ in _pieces(read_into, body_size):
            pass
        return Frame(header, {}, head_size + body_size)

    fields = _read_arrays(read_into, header, body_size) if body_size or "arrays" in header else {}
    values = header.get("values", {})
    if not isinstance(values, dict) or not all(isinstance(column, list) for column in values.values()):
        raise ProtocolError("a frame's `values` is not a map of lists, each with one value a row.")
    if lone := header.get("lone"):
        if not (isinstance(lone, list) and all(isinstance(name, str) and values.get(name) for name in lone)):
            raise ProtocolError("a frame's `lone` is not a list of the names of its `values`.")
        values = values | {name: values[name][0] for name in lone}
    return Frame(header, fields | values, head_size + body_size)


def _read_group(body: memoryview, limit: int) -> list[Frame]:
    rest, frames = body, []

    def read_into(view: memoryview) -> None:
        nonlocal rest
        if len(view) > len(rest):
            raise ProtocolError("a group ends in the middle of a frame.")
        view[:], rest = rest[: len(view)], rest[len(view) :]

    while rest:
        frames.append(read_frame(read_into, limit))
    return frames


def _read_arrays(read_into: ReadInto, header: dict[str, Any], body_size: int) -> dict[str, Any]:
    if not body_size and header["arrays"] == []:
        return {}
    entries = _entries(header, body_size)
    body = _aligned_buffer(body_size)
    if body_size:
        read_into(body.data)
    try:
        return {entry.name: _view(entry, body) for entry in entries}
    except (ValueError, TypeError, OverflowError) as error:  # an empty array whose other dimensions are huge
        raise ProtocolError(f"a frame holds an impossible shape: {error}") from None


def _pieces(read_into: ReadInto, size: int) -> Iterator[bytearray]:
    """Read `size` bytes in small pieces, so that memory use follows what arrives and not what the header claims."""
    while size:
        piece = bytearray(min(size, _PIECE))
        read_into(memoryview(piece))
        size -= len(piece)
        yield piece


def _read_header(read_into: ReadInto, size: int, padded: int) -> dict[str, Any]:
    if padded <= _PIECE:
        read_into(packed := memoryview(bytearray(padded)))
    else:
        packed = memoryview(b"".join(_pieces(read_into, padded)))
    try:
        header = msgpack.unpackb(packed[:size], strict_map_key=False)  # a sample's dict may have integer keys
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a frame's header is not msgpack: {error!r:.200}") from None
    if not isinstance(header, dict) or not isinstance(header.get("type"), str):
        raise ProtocolError("a frame's header is not a map with a `type`.")
    return header


def _entries(header: dict[str, Any], body_size: int) -> list[_Entry]:
    try:
        entries = [_entry(item) for item in header.get("arrays", [])]
    except (KeyError, TypeError, ValueError) as error:
        raise ProtocolError(f"a frame's `arrays` is malformed: {error!r:.200}") from None
    end = total = 0
    for entry in entries:
        end, total = max(end, entry.end), total + entry.end - entry.start
    if not end <= body_size <= align(end):
        raise ProtocolError(f"a frame's arrays take {end} bytes, but its body claims {body_size}.")
    if total > body_size:
        raise ProtocolError("a frame's arrays overlap.")
    return entries


def _entry(item: dict[str, Any]) -> _Entry:
    name, dtype, start, ragged = item["name"], DTYPES[item["dtype"]], item["offset"], "shapes" in item
    shapes = item["shapes"] if ragged else [item["shape"]]
    if type(name) is not str or type(start) is not int or start < 0 or start % ALIGNMENT:
        raise ValueError(f"name {name!r} at offset {start!r}")
    count = 0
    for shape in shapes:
        if len(shape) > MAX_DIMENSIONS or not set(map(type, shape)) <= {int} or min(shape, default=0) < 0:
            raise ValueError(f"shape {shape!r}")
        count += math.prod(shape)
    return _Entry(name, dtype, shapes, ragged, start, start + count * dtype.itemsize)


def _aligned_buffer(size: int) -> Array:
    try:
        raw = allocate(size + ALIGNMENT) if (allocate := ALLOCATOR.get()) else np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise ProtocolError(f"a frame of {size} bytes does not fit in this machine's memory.") from None
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT
    return raw[skip : skip + size]


def _view(entry: _Entry, body: Array) -> Array | list[Array]:
    size = entry.end - entry.start
    flat = np.ndarray(size // entry.dtype.itemsize if entry.ragged else entry.shapes[0], entry.dtype, body, entry.start)
    # Small arrays are copied, so that collecting an epoch's labels does not keep every batch's images alive.
    flat = flat.copy() if size * 16 < body.nbytes else flat
    if not entry.ragged:
        return flat
    rows, at = [], 0
    for shape in entry.shapes:
        count = math.prod(shape)
        rows.append(flat[at : at + count].reshape(tuple(shape)))
        at += count
    return rows
