"""Encodes a built batch in the requested format. The size is known before any byte is written."""

import io
import json
import zipfile
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire import compression, frame
from batchwell._wire.frame import Array
from batchwell.errors import RequestError
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.columns import Column, Field, Ragged, Values, rows_of
from batchwell_workers.protocol.units import show_size
from batchwell_workers.protocol.view import ViewRequest, is_view
from batchwell_workers.runtime.clock import clock


class Encoded(NamedTuple):
    size: int
    write: Callable[[Array], None]  # fills `size` bytes

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Encoded":
        return cls(len(data), lambda out: np.copyto(out, np.frombuffer(data, np.uint8)))


def encode(batch: Batch, format: str, limit: int = frame.MAX_FRAME) -> Encoded:
    if format == compression.CODEC:
        return _compressed(_frame(batch), limit)
    if format == "frame":
        return _frame(batch)
    return Encoded.of(_view(batch, format) if is_view(format) else _FILE_FORMATS[format](batch))


def _frame(batch: Batch) -> Encoded:
    arrays: list[dict[str, Any]] = []
    placed: list[tuple[int, int, Column | Ragged]] = []
    values, end = {}, 0
    for name, field in batch.fields.items():
        if isinstance(field, Values):
            values[name] = field.rows
            continue
        offset = frame.align(end) if (size := field.nbytes) else 0
        shape = {"shape": field.shape} if isinstance(field, Column) else {"shapes": [r.shape for r in field.rows]}
        arrays.append({"name": name, "dtype": frame.DTYPE_NAMES[field.dtype], **shape, "offset": offset})
        if size:
            placed.append((offset, size, field))
            end = offset + size
    header = {**batch.header, "arrays": arrays, "values": values, "structure": batch.structure}
    if values and (lone := [name for name, field in batch.fields.items() if getattr(field, "is_lone", False)]):
        header["lone"] = lone
    head = frame.pack_head(header, end)
    if len(head) > frame.MAX_HEADER:
        raise RequestError(
            f"this batch's text and bytes make a header of {show_size(len(head))}; the limit is "
            f"{show_size(frame.MAX_HEADER)}. Use a smaller batch_size, or send bytes as ragged uint8 arrays.",
            "frame_too_large",
        )

    def write(out: Array) -> None:
        out[: len(head)] = np.frombuffer(head, np.uint8)
        body, written = out[len(head) :], 0
        for offset, size, field in placed:
            if written < offset:
                body[written:offset] = 0  # clear the padding, which may hold bytes of earlier batches
            written = offset + size
            shape = field.shape if isinstance(field, Column) else size // field.dtype.itemsize
            field.write(np.ndarray(shape, field.dtype, body, offset))

    return Encoded(len(head) + end, write)


def _compressed(plain: Encoded, limit: int) -> Encoded:
    """Compress a frame.

    Return the plain frame if compression does not shrink it. Also return it if it is over `limit`, because a client
    applies the limit to the uncompressed size too.
    """
    if plain.size > limit:
        return plain
    plain.write(data := np.empty(plain.size, np.uint8))
    clock.switch("compress")
    body = compression.compress(data.data)
    head = frame.pack_head({"type": "compressed", "codec": compression.CODEC}, len(body))
    return Encoded.of(head + body if len(head) + len(body) < plain.size else data.data)


def _npz(batch: Batch) -> bytes:
    members: dict[str, Array] = {}
    for name, field in batch.fields.items():
        rows = rows_of(field)
        if isinstance(field, Column):
            members[name] = np.asarray(rows)
        elif isinstance(field, Ragged):
            members |= {f"{name}/{at}": row.astype(field.dtype, copy=False) for at, row in enumerate(rows)}
        elif any(isinstance(row, list | dict) for row in rows):
            members[name] = np.array([json.dumps(row, ensure_ascii=False, default=repr) for row in rows], np.str_)
        elif any(isinstance(row, bytes) for row in rows):  # NumPy's own byte strings lose trailing zeros
            encoded = (row.encode() if isinstance(row, str) else row or b"" for row in rows)
            members |= {f"{name}/{at}": np.frombuffer(row, np.uint8) for at, row in enumerate(encoded)}
        else:
            members[name] = np.array([row or "" for row in rows], np.str_)
    for name in ("ids", "valid", "step", "epoch", "offset", "origins"):
        if name in batch.header:
            members[f"batchwell/{name}" if name in members else name] = np.array(batch.header[name])
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:  # no timestamp
                np.save(member, frame.widen_bfloat16(array), allow_pickle=False)
    return file.getvalue()


def _png(batch: Batch) -> bytes:
    from batchwell_workers.batches.sheet import contact_sheet

    return contact_sheet(batch)


def _json(batch: Batch) -> bytes:
    from batchwell_workers.batches.view import view

    return view(batch)


def _view(batch: Batch, format: str) -> bytes:
    from batchwell_workers.batches.viewer.answer import answer

    return answer(batch, ViewRequest.of(format))


def _tokens(batch: Batch) -> bytes:
    from batchwell_workers.batches.token_view import token_view

    return token_view(batch).encode()


def describe_fields(batch: Batch) -> dict[str, dict[str, Any]]:
    """Return each field's dtype and the shape of one row."""
    fields: dict[str, dict[str, Any]] = {}
    for name, field in batch.fields.items():
        if isinstance(field, Values):
            fields[name] = {"dtype": _value_kind(field.rows[0]), "shape": []}
        elif isinstance(field, Ragged):
            shape = [None] * field.rows[0].ndim
            fields[name] = {"dtype": frame.DTYPE_NAMES[field.dtype], "shape": shape, "ragged": True}
        else:
            fields[name] = {"dtype": frame.DTYPE_NAMES[field.dtype], "shape": list(field.shape[1:])}
    return fields


def _value_kind(row: Any) -> str:
    return "bytes" if isinstance(row, bytes) else "value" if isinstance(row, list | dict) else "text"


def _digests(batch: Batch) -> bytes:
    """Return JSON with a hash of each field, for comparing two builds of a batch."""

    def digest(field: Field) -> str:
        hasher = blake2b()
        for row in [np.asarray(field)] if isinstance(field, Column) else field.rows:
            hasher.update(row.tobytes() if isinstance(row, np.ndarray) else repr(row).encode())
        return hasher.hexdigest()

    return json.dumps({name: digest(field) for name, field in batch.fields.items()}).encode()


_FILE_FORMATS: dict[str, Callable[[Batch], bytes]] = {
    "npz": _npz,
    "png": _png,
    "json": _json,
    "tokens": _tokens,
    "digests": _digests,
    "fields": lambda batch: json.dumps(describe_fields(batch)).encode(),
}
