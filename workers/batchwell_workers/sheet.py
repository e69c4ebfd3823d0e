"""A batch as a contact sheet, for a person to look at."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell.errors import RequestError
from batchwell.frame import BFLOAT16, Array, widen_bfloat16
from batchwell_workers.collate import Batch
from batchwell_workers.columns import Column, Field, Ragged, rows_of

MAX_ROWS = 256
_LARGEST, _SMALLEST = 224, 96  # a picture's longer side
_GAP, _CAPTION = 6, 16
_BACKGROUND, _TEXT, _INVALID = (24, 24, 27), (228, 228, 231), (248, 113, 113)


def contact_sheet(batch: Batch) -> bytes:
    count = min(len(batch.header["ids"]), MAX_ROWS)
    columns = [rows_of(field) for field in batch.fields.values() if _has_rows(field)]
    columns = [rows for rows in columns if len(rows) >= count and _channels_last(rows[0]) is not None]
    if not columns:
        raise RequestError(
            f"format=png needs a field that holds images, and none of {', '.join(batch.fields)} does. Use format=npz."
        )
    cells = [[_picture(rows[at]) for rows in columns[:8]] for at in range(count)]
    width = max(sum(picture.width + 2 for picture in cell) - 2 for cell in cells) + _GAP
    height = max(picture.height for cell in cells for picture in cell) + _CAPTION + _GAP
    across = min(count, max(1, math.ceil(math.sqrt(count * height / width))))
    sheet = Image.new("RGB", (across * width + _GAP, -(-count // across) * height + _GAP), _BACKGROUND)
    for at, (cell, caption) in enumerate(zip(cells, _captions(batch), strict=False)):
        left, top = at % across * width + _GAP, at // across * height + _GAP
        color = _TEXT if batch.header["valid"][at] else _INVALID
        sheet.paste(_label(caption, width - _GAP, color), (left, top + height - _GAP - _CAPTION))
        for picture in cell:
            sheet.paste(picture, (left, top))
            left += picture.width + 2
    file = io.BytesIO()
    sheet.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _has_rows(field: Field) -> bool:
    return isinstance(field, Ragged) or (isinstance(field, Column) and len(field.shape) > 2)


def _channels_last(row: Array) -> Array | None:
    """A row as H×W×C, if it can be an image."""
    row = row[..., None] if row.ndim == 2 else row
    if row.ndim != 3 or not row.size or row.dtype.kind == "c":
        return None
    if row.shape[-1] not in (1, 3, 4):
        row = np.moveaxis(row, 0, -1)
    return row if row.shape[-1] in (1, 3, 4) else None


def _picture(row: Array) -> Image.Image:
    pixels = _channels_last(row)
    if pixels is None:
        return Image.new("RGB", (_SMALLEST, _SMALLEST), _BACKGROUND)
    picture = Image.fromarray(np.repeat(_to_bytes(pixels), 3 if pixels.shape[-1] == 1 else 1, -1)[..., :3])
    longer = max(picture.size)
    scale = min(_LARGEST / longer, math.ceil(_SMALLEST / longer))
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def _to_bytes(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num((widen_bfloat16(pixels) if pixels.dtype == BFLOAT16 else pixels).astype(np.float64))
    low, high = values.min(), values.max()
    if low < 0 or high > 1:
        values = (values / 2 - low / 2) / (high / 2 - low / 2 or 1)
    return np.rint(values * 255).astype(np.uint8)


def _captions(batch: Batch) -> list[str]:
    ids = batch.header["ids"]
    labels: Sequence[object] = [""] * len(ids)
    field = batch.fields.get("label")
    if getattr(field, "shape", None) == (len(ids),):
        names = dict(enumerate(batch.classes or []))
        labels = [names.get(label, label) for label in np.asarray(field).tolist()]
    return [f"#{id} {label}" for id, label in zip(ids, labels, strict=True)]


def _label(text: str, width: int, color: tuple[int, int, int]) -> Image.Image:
    label = Image.new("RGB", (width, _CAPTION), _BACKGROUND)
    ImageDraw.Draw(label).text((0, 2), " ".join(text[:200].split()), color, ImageFont.load_default(11))
    return label
