"""Decodes a tar member by its extension. Nothing is unpickled, and unknown extensions stay bytes."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import msgpack

from batchwell_workers.batches import tree
from batchwell_workers.formats import npy
from batchwell_workers.formats.images.decode import MAX_FILE, decode_image
from batchwell_workers.storage import chunks, layout, placeholders
from batchwell_workers.storage.text import decode_text

PICKLES = ("pkl", "pickle", "pyd", "pt", "pth")


def kind_of(extension: str) -> str:
    last = extension.removesuffix(".gz").rpartition(".")[2]
    return "image" if f".{last}" in layout.IMAGE_SUFFIXES else last


def unpacked(extension: str, data: bytes) -> bytes:
    """Return a member's bytes, decompressed if its extension ends in .gz."""
    if not extension.endswith(".gz"):
        return data
    inflater = zlib.decompressobj(chunks.GZIP)
    data = inflater.decompress(data, MAX_FILE)
    if not inflater.eof:
        raise ValueError(f"the member is truncated, or unpacks to more than the limit of {MAX_FILE} bytes")
    return data


def decode(extension: str, data: bytes, read_image: Callable[[bytes], Any] = decode_image) -> Any:
    # A member may well be a web page, so of all placeholders only a Git LFS pointer is refused.
    if data.startswith(b"version https://") and (stand_in := placeholders.describe(data)):
        raise ValueError(f"it {stand_in}, and pack the shard again")
    data = unpacked(extension, data)
    match kind_of(extension):
        case "image":
            return read_image(data)
        case "cls" | "cls2" | "class" | "count" | "index" | "inx" | "id":
            return int(decode_text(data))
        case "txt" | "text" | "transcript":
            return data.decode("utf-8-sig")  # not `decode_text`: a NUL may start a text
        case "json" | "jsn":
            return tree.as_value(json.loads(data))
        case "mp" | "msgpack" | "msg":
            return tree.as_value(msgpack.unpackb(data, strict_map_key=False))
        case "npy":
            return npy.parse(data)
        case "npz":
            return _read_arrays(data)
    return data


def _read_arrays(data: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()  # zipfile never gives more than the sizes that are listed here
        if (size := sum(member.file_size for member in members)) > MAX_FILE:
            raise ValueError(f"the member unpacks to {size} bytes; the limit is {MAX_FILE}")
        return {
            member.filename.removesuffix(".npy"): (
                npy.read_array(archive.open(member), member.file_size)
                if member.filename.endswith(".npy")
                else archive.read(member)
            )
            for member in members
        }
