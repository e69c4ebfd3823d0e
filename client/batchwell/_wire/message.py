"""Packs a graph's request or answer as a `message` frame: a single row, whose arrays have no batch axis."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import msgpack
import numpy as np

from batchwell._wire.batch import MAX_DEPTH
from batchwell._wire.frame import DTYPE_NAMES, Array, Frame, align, pack_head, read_frame
from batchwell._wire.leaves import to_array, to_key
from batchwell.errors import ProtocolError

Buffer = bytes | bytearray | memoryview

_PLAIN = frozenset({str, float, bool, bytes, type(None)})
_WHOLE = range(-(2**63), 2**64)


class Packed(NamedTuple):
    """The parts of a frame, not yet joined, so that each array is copied only once, straight to its destination."""

    parts: list[bytes | memoryview]
    size: int

    @classmethod
    def of(cls, *parts: bytes | memoryview) -> "Packed":
        return cls(list(parts), sum(map(len, parts)))

    def write(self, out: memoryview, at: int) -> None:
        for part in self.parts:
            out[at : at + len(part)] = part
            at += len(part)

    def join(self) -> bytes:
        return b"".join(self.parts)


def raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def pack_message(message: Mapping[Any, Any]) -> Packed:
    """Pack a dict as a frame. Raises ValueError if it holds a value that cannot be sent."""
    values: dict[str, Any] = {}
    arrays: dict[str, Array] = {}
    structure = _split(message, "", values, arrays, 0)
    entries, end = [], 0
    body: list[bytes | memoryview] = []
    for name, array in arrays.items():
        offset = align(end) if array.size else 0
        entries.append({"name": name, "dtype": DTYPE_NAMES[array.dtype], "shape": array.shape, "offset": offset})
        if array.size:
            body += [bytes(offset - end), raw(array)]
            end = offset + array.nbytes
    head = pack_head({"type": "message", "structure": structure, "arrays": entries, "values": values}, end)
    return Packed([head, *body], len(head) + end)


def _split(node: Any, name: str, values: dict[str, Any], arrays: dict[str, Array], depth: int) -> Any:
    """Add the leaves of a dict or list to `values` and `arrays`, and return its structure.

    A branch that holds no array stays whole, as one value.
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or holds itself")
    structure, is_list = {}, isinstance(node, list | tuple)
    for key, child in enumerate(node) if is_list else node.items():
        if type(key) is not str:
            key = to_key(key)
        field = f"{name}{key}"
        while field in values or field in arrays:  # the key "a/b" and the nested keys a, b give the same name
            field += "'"
        structure[key], kind = field, type(child)
        if kind in _PLAIN or (kind is int and child in _WHOLE):
            values[field] = [child]
        elif isinstance(child := _builtin(child), np.ndarray):
            arrays[field] = to_array(child, field)
        elif _is_plain(child):
            values[field] = [child]
        elif isinstance(child, Mapping | list | tuple):
            structure[key] = _split(child, f"{field}/", values, arrays, depth + 1)
        else:
            arrays[field] = to_array(child, field)
    return list(structure.values()) if is_list else structure


def _builtin(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.tolist() if leaf.dtype.kind in "USOT" else leaf
    return leaf.item() if isinstance(leaf, np.generic) else str(leaf) if isinstance(leaf, PurePath) else leaf


def _is_plain(value: Any) -> bool:
    try:
        msgpack.packb(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def unpack_message(data: Buffer) -> dict[Any, Any]:
    """Decode the single frame in `data`. The result shares no memory with `data`."""
    view, at = memoryview(data), 0

    def read_into(out: memoryview) -> None:
        nonlocal at
        if (end := at + len(out)) > len(view):
            raise ProtocolError(f"the frame is cut short, at {len(view)} bytes.")
        out[:], at = view[at:end], end

    frame = read_frame(read_into, len(view))
    if at < len(view):
        raise ProtocolError(f"{len(view) - at} bytes follow the frame. Send one frame a request.")
    return to_message(frame)


def to_message(frame: Frame) -> dict[Any, Any]:
    header, fields = frame.header, frame.fields
    if header["type"] != "message":
        raise ProtocolError(f"the frame's type is {header['type']!r:.40}; it must be 'message'.")
    for name, rows in header.get("values", {}).items():
        if len(rows) != 1:
            raise ProtocolError(f"a message is one row, but its value {name!r:.80} has {len(rows)}. Wrap it in a list.")
        fields[name] = rows[0]
    if not isinstance(structure := header.get("structure"), dict):
        raise ProtocolError("a message's `structure` must be a map.")
    message: dict[Any, Any] = _build_tree(structure, fields, 0)
    return message


def _build_tree(node: Any, fields: dict[str, Any], depth: int) -> Any:
    if isinstance(node, str) and node in fields:
        return fields.pop(node)
    if isinstance(node, dict) and depth <= MAX_DEPTH:
        return {key: _build_tree(child, fields, depth + 1) for key, child in node.items()}
    if isinstance(node, list) and depth <= MAX_DEPTH:
        return [_build_tree(child, fields, depth + 1) for child in node]
    raise ProtocolError(f"a message's `structure` is over {MAX_DEPTH} deep, or names a field twice or one it lacks.")
