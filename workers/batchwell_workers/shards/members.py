"""Decoding a file by the extension of its name. Nothing is unpickled: what is unknown stays bytes."""

import io
import json
import zlib
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from batchwell_workers.batches import tree
from batchwell_workers.images.decode import MAX_FILE, decode_image
from batchwell_workers.storage import layout, placeholders

PICKLES = ("pkl", "pickle", "pyd", "pt", "pth")


def kind_of(extension: str) -> str:
    last = extension.removesuffix(".gz").rpartition(".")[2]
    return "image" if f".{last}" in layout.IMAGE_SUFFIXES else last


def unpacked(extension: str, data: bytes) -> bytes:
    """A member's bytes, without its own gzip compression if it has any."""
    if not extension.endswith(".gz"):
        return data
    inflater = zlib.decompressobj(31)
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
            return int(data.decode("utf-8-sig"))
        case "txt" | "text" | "transcript":
            return data.decode("utf-8-sig")
        case "json" | "jsn":
            return tree.as_value(json.loads(data))
        case "mp" | "msgpack" | "msg":
            return tree.as_value(msgpack.unpackb(data, strict_map_key=False))
        case "npy":
            return np.load(io.BytesIO(data), allow_pickle=False)
        case "npz":
            return dict(np.load(io.BytesIO(data), allow_pickle=False))
    return data
