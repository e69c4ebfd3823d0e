"""Parses one annotation file. A ValueError says what is wrong with it."""

import json

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats import npy
from batchwell_workers.formats.images import decode
from batchwell_workers.formats.images.number_rows import parse_rows
from batchwell_workers.storage import layout, placeholders
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.text import decode_text


def _contents(item: Item) -> bytes:
    data = decode.read_image(item)
    if stand_in := placeholders.describe(data):
        raise ValueError(f"it {stand_in}")
    return data


def read_caption(item: Item) -> str:
    try:
        return "\n".join(decode_text(_contents(item)).rstrip("\x1a").strip().splitlines())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it as UTF-8") from None


def read_array(item: Item) -> Array:
    return npy.parse(_contents(item))


def map_array(item: Item) -> Array:
    """Map the annotations of a whole video, of which a sample needs only a few rows. The error names the file."""
    try:
        return np.lib.format.open_memmap(item.path, "r")
    except ValueError as error:
        raise ValueError(f"{item} is no whole .npy file, which a video's annotations must be: {error}") from None


def read_rows(item: Item, key: str, even: bool = True) -> list[list[float]]:
    """Read the rows of numbers in a .npy, JSON or text file. The arguments are as for `parse_rows`."""
    suffix = layout.suffix(item.name)
    if suffix == ".npy":
        array = read_array(item)
        return np.atleast_2d(array).tolist() if array.size else []
    text = decode_text(_contents(item)).rstrip("\x1a")
    if suffix != ".json":
        return parse_rows(text, key, even)
    rows = json.loads(text)
    rows = rows.get(key, rows) if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or any(isinstance(row, dict) for row in rows):
        raise ValueError(f"it must hold a list of rows of numbers, alone or under the key {key!r}")
    return rows
