"""Reads and writes Open Inference Protocol bodies.

With the protocol's binary tensor extension, a body is JSON followed by the tensors' raw bytes.
"""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from batchwell._wire.frame import BFLOAT16, DTYPES, MAX_DIMENSIONS, Array, widen_bfloat16
from batchwell._wire.leaves import to_array
from batchwell._wire.message import Buffer, Packed, raw
from batchwell.errors import RequestError, suggest
from batchwell_workers.batches import tree

JSON_LENGTH = "Inference-Header-Content-Length"

DATATYPES: dict[str, np.dtype[Any]] = {
    name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP"): dtype
    for name, dtype in DTYPES.items()
    if dtype.kind != "c"
} | {"BYTES": np.dtype(object)}
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}

_MAX_ELEMENTS = 2**31  # limits the product of non-zero sides, so an empty tensor cannot expand to endless lists

Parameters = dict[str, str | float | int | bool | None]


class _Tensor(msgspec.Struct):
    name: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    datatype: str
    parameters: Parameters | None = None
    data: list[Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Tensor] | None = None


class _Response(msgspec.Struct):
    outputs: list[_Tensor]


class _Wanted(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class Envelope(msgspec.Struct):
    """A request without its inputs: the options that shape its response."""

    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[_Wanted] | None = None


def _decode(data: Buffer, kind: Any) -> Any:
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python's json module writes NaN, which msgspec rejects
            return msgspec.convert(json.loads(bytes(data)), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise RequestError(f"this is not the Open Inference Protocol's JSON: {error!s:.300}.") from None


def read_envelope(data: Buffer) -> bytes:
    """Check a request's envelope, and return it encoded for the node that will write the response."""
    envelope: Envelope = _decode(data, Envelope)
    for wanted in envelope.outputs or []:
        if unknown := [key for key, value in (wanted.parameters or {}).items() if value and key != "binary_data"]:
            raise RequestError(f"output {wanted.name!r:.80} asks for {unknown[0]!r:.80}; only binary_data is known.")
    return msgspec.msgpack.encode(envelope)


def read_request(data: Buffer, json_length: int) -> dict[str, Any]:
    """Return a request's inputs by name.

    Numeric tensors become arrays, and BYTES tensors become nested lists of bytes.
    """
    if not (inputs := _decode(data[:json_length], _Request).inputs):
        raise RequestError("the request has no `inputs`.")
    return _read_tensors(inputs, memoryview(data)[json_length:])


def read_response(data: Buffer, json_length: int) -> dict[str, Any]:
    return _read_tensors(_decode(data[:json_length], _Response).outputs, memoryview(data)[json_length:])


def _read_tensors(tensors: list[_Tensor], rest: memoryview) -> dict[str, Any]:
    found = {}
    for tensor in tensors:
        size = (tensor.parameters or {}).get("binary_data_size")
        try:
            if tensor.name in found:
                raise ValueError("it is given twice")
            if tensor.datatype not in DATATYPES:
                raise ValueError(f"its datatype {tensor.datatype!r:.40} is not one of {', '.join(DATATYPES)}")
            if (size is None) == (tensor.data is None):
                raise ValueError("it needs either `data` or the parameter binary_data_size")
            if size is not None and not (type(size) is int and 0 <= size <= len(rest)):
                raise ValueError(f"its binary_data_size is {size!r:.40}, and {len(rest)} bytes are left")
            dtype = DATATYPES[tensor.datatype]
            flat = _from_bytes(rest[:size], dtype) if type(size) is int else _from_json(tensor.data, dtype)
            if flat.size != math.prod(tensor.shape) or math.prod(filter(None, tensor.shape)) > _MAX_ELEMENTS:
                raise ValueError(f"it has {flat.size} elements, which do not fill the shape {tensor.shape}")
        except (ValueError, TypeError, OverflowError) as error:
            raise RequestError(f"tensor {tensor.name!r:.80}: {error!s:.300}.") from None
        array, rest = flat.reshape(tensor.shape), rest[size if type(size) is int else 0 :]
        found[tensor.name] = (array.tolist() if array.size else []) if dtype.hasobject else array
    if rest:
        raise RequestError(f"{len(rest)} bytes follow the last tensor. Check each binary_data_size.")
    return found


def _from_bytes(data: memoryview, dtype: np.dtype[Any]) -> Array:
    if not dtype.hasobject:
        return np.frombuffer(data, np.uint8) > 0 if dtype.kind == "b" else np.frombuffer(data, dtype).copy()
    items = []
    while data:
        if len(data) < (end := 4 + int.from_bytes(data[:4], "little")):
            raise ValueError("an element's length runs past the tensor's end")
        items.append(bytes(data[4:end]))
        data = data[end:]
    return np.array(items, object)


def _from_json(data: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject:
        return np.array([str.encode(item) for item in np.array(data, object).reshape(-1)], object)
    if dtype == BFLOAT16:
        raise ValueError("BF16 travels only as binary data")
    return exactly(data, dtype).reshape(-1)


def exactly(value: Any, dtype: np.dtype[Any]) -> Array:
    """Convert `value` to `dtype`.

    Rounding to a float is allowed, and any other change of a number raises ValueError.
    """
    array = np.asarray(value) if isinstance(value, list | str | bytes) else to_array(value, "given")
    if array.dtype == dtype:
        return array
    if dtype.hasobject:
        if array.size and array.dtype.kind not in "SU":
            raise ValueError(f"it holds {array.dtype}, not text")
        return np.array(value, object)
    array = widen_bfloat16(array)
    if dtype == np.uint64 and isinstance(value, list) and array.dtype.kind == "f" and not (array % 1).any():
        return np.array(value, dtype)  # NumPy infers floats for a mix of large and small integers
    if array.dtype.kind not in "biuf":
        raise ValueError("it holds something other than numbers")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if (np.isinf(cast) > np.isinf(array)).any() if dtype.kind == "f" else (cast != array).any():
        raise ValueError(f"it holds numbers that {dtype} cannot")
    return cast


def write_request(inputs: Mapping[str, Any], outputs: list[str], binary: bool) -> tuple[Packed, int | None]:
    head: dict[str, Any] = {"parameters": {"binary_data_output": True}} if binary else {}
    if outputs:
        head["outputs"] = [
            {"name": name, **({"parameters": {"binary_data": True}} if binary else {})} for name in outputs
        ]
    fields = tree.leaves_of(inputs, in_lists=False)
    return _write(head, "inputs", [(name, leaf, binary) for name, leaf in fields.items()])


def write_response(answer: Mapping[str, Any], detail: Any) -> tuple[Packed, int | None]:
    head, envelope = detail[0], msgspec.msgpack.decode(detail[1], type=Envelope)
    fields = tree.leaves_of(answer, in_lists=False)
    all_binary = (envelope.parameters or {}).get("binary_data_output", False)
    tensors = []
    for wanted in envelope.outputs or map(_Wanted, fields):
        if wanted.name not in fields:
            raise RequestError(f"there is no output {wanted.name!r:.80}. {suggest(wanted.name[:80], fields)}")
        tensors.append((wanted.name, fields[wanted.name], (wanted.parameters or {}).get("binary_data", all_binary)))
    return _write(head | ({} if envelope.id is None else {"id": envelope.id}), "outputs", tensors)


def _write(head: dict[str, Any], key: str, tensors: list[tuple[str, Any, Any]]) -> tuple[Packed, int | None]:
    """Return the body, and the length of its JSON part if binary data follows (otherwise None)."""
    listed: list[dict[str, Any]] = []
    tail: list[bytes | memoryview] = []
    for name, leaf, is_binary in tensors:
        array = _as_tensor(leaf, name)
        entry = {"name": name, "shape": array.shape, "datatype": DATATYPE_NAMES[array.dtype]}
        if is_binary and array.dtype.hasobject:
            tail.append(b"".join(len(item).to_bytes(4, "little") + item for item in array.flat))
        elif is_binary:
            tail.append(raw(array))
        listed.append(
            entry | ({"parameters": {"binary_data_size": len(tail[-1])}} if is_binary else _data(array, name))
        )
    text = msgspec.json.encode(head | {key: listed})
    return Packed.of(text, *tail), len(text) if tail else None


def _data(array: Array, name: str) -> dict[str, Any]:
    if array.dtype == BFLOAT16:
        return {"datatype": "FP32", "data": widen_bfloat16(array).reshape(-1).tolist()}
    try:
        return {"data": [item.decode() for item in array.flat] if array.dtype.hasobject else array.reshape(-1).tolist()}
    except UnicodeError:
        raise RequestError(f"{name!r} holds bytes that are not text. Ask for it as binary data.") from None


def _as_tensor(leaf: Any, name: str) -> Array:
    """Convert a leaf to an array.

    A leaf that is not a tensor, such as a list of dicts, becomes one BYTES item of JSON.
    """
    is_python = leaf is None or isinstance(leaf, list | tuple | str | bytes)
    try:
        array = np.asarray(leaf) if is_python or isinstance(leaf, np.ndarray) else to_array(leaf, name)
    except ValueError:
        if not is_python:
            raise
        array = np.array(None)
    if array.dtype.kind == "f" and isinstance(leaf, list) and set(map(type, np.array(leaf, object).flat)) == {int}:
        array = np.array(leaf, np.uint64)  # NumPy infers floats for a mix of large and small integers
    if array.dtype.kind not in "SUOT":
        if (array := to_array(array, name)).dtype not in DATATYPE_NAMES:
            raise ValueError(f"field {name!r} is {array.dtype}, which the protocol has no datatype for")
        return array
    items = np.array(leaf, object) if array.ndim else np.array(leaf if isinstance(leaf, str | bytes) else None, object)
    if not all(isinstance(item, str | bytes) for item in items.flat):
        return np.array([msgspec.json.encode(leaf, enc_hook=lambda item: np.asarray(item).tolist())], object)
    return np.array([item.encode() if isinstance(item, str) else item for item in items.flat], object).reshape(
        items.shape
    )
