"""The encodings, called forms, of requests and answers. Between nodes, only `own` and `plain` are used."""

import json
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import msgpack
import msgspec
import numpy as np

from batchwell._wire.batch import MAX_DEPTH
from batchwell._wire.frame import widen_bfloat16
from batchwell._wire.leaves import to_array
from batchwell._wire.message import Buffer, Packed, pack_message, unpack_message
from batchwell.errors import NodeError, ProtocolError, RequestError
from batchwell_workers.graphs import inference
from batchwell_workers.protocol.nesting import is_deeper_than


def read_json(data: Buffer) -> dict[str, Any]:
    try:
        try:
            request = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):  # Python's json writes NaN; Windows adds a BOM or uses UTF-16
            request = json.loads(bytes(data))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        start = bytes(data[:24])
        raise RequestError(
            f"the request is neither JSON nor a message frame: {error}. It starts with {start!r}. "
            "A picture by itself needs a Content-Type such as image/jpeg."
        ) from None
    if not isinstance(request, dict):
        raise RequestError(f'the request is {request!r:.60}; it must be a JSON object, as in {{"x": [1, 2]}}.')
    return request if len(data) < 2 * MAX_DEPTH else _shallow(request)


def _read_frame(data: Buffer) -> dict[str, Any]:
    try:
        return _shallow(unpack_message(data))
    except ProtocolError as error:
        raise RequestError(f"the request is a malformed frame: {error}") from None


def _shallow(request: dict[str, Any]) -> dict[str, Any]:
    """Return the request, or raise RequestError if it is nested too deeply."""
    if is_deeper_than(MAX_DEPTH, request):
        raise _too_deep()
    return request


def _too_deep() -> RequestError:
    return RequestError(f"the request is nested more than {MAX_DEPTH} deep. Flatten it.")


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, Mapping):
        return dict(leaf)
    if isinstance(leaf, PurePath):
        return str(leaf)
    array = np.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) else to_array(leaf, "of the answer")
    if array.dtype.kind == "c":
        raise ValueError("JSON has no complex numbers")
    return widen_bfloat16(array).tolist()


def write_between(output: Mapping[str, Any]) -> tuple[str, Packed]:
    """Encode an output for the next node, and return its form and its bytes.

    An output without arrays is plain msgpack, which halves a worker's cost for a small message.
    """
    try:
        data = _PACKER.pack(output)
    except (TypeError, ValueError, OverflowError):
        return "own", pack_message(output)
    return "plain", Packed([data], len(data))


def _read_plain(data: Buffer, detail: Any) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False)
    except TypeError:
        raise NodeError("its input has a dict whose keys are tuples; keys must be text or whole numbers.") from None


_PACKER = msgpack.Packer()
_JSON = msgspec.json.Encoder(enc_hook=_plain)

READERS: dict[str, Callable[[Buffer, Any], dict[str, Any]]] = {
    "own": lambda data, detail: unpack_message(data),
    "plain": _read_plain,
    "frame": lambda data, detail: _read_frame(data),
    "json": lambda data, detail: read_json(data),
    "image": lambda data, detail: {"image": bytes(data)},
    "inference": inference.read_request,
}
WRITERS: dict[str, Callable[[Mapping[str, Any], Any], tuple[Packed, Any]]] = {
    "own": lambda answer, detail: (pack_message(answer), None),
    "json": lambda answer, detail: (Packed.of(_JSON.encode(answer)), None),
    "inference": inference.write_response,
}
