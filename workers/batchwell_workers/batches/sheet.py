"""Draws a batch as a contact sheet, with each window as a strip and the fields side by side."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell._report.pictures import Color, join
from batchwell._wire.frame import Array, widen_bfloat16
from batchwell.errors import RequestError
from batchwell_workers.batches.batch import Batch, DisplayHints
from batchwell_workers.batches.columns import Column, Ragged, Values, rows_of

MAX_ROWS, MAX_FIELDS, MAX_FRAMES = 256, 8, 16
_MAX_PICTURES = 1024
_LARGEST, _SMALLEST = 224, 96  # a picture's longer side
_FRAME_GAP, _FIELD_GAP, _GAP, _CAPTION = 1, 6, 14, 16
_BACKGROUND, _TEXT, _INVALID, _MARK = (24, 24, 27), (228, 228, 231), (248, 113, 113), (250, 204, 21)
_DRAWN = ("keypoints", "boxes")


def row_pictures(batch: Batch) -> tuple[list[str], list[Image.Image]]:
    """Return the names of the image fields, and for each of the first rows one picture that shows those fields."""
    count, display_hints = len(batch.header["ids"]), batch.legend.display_hints
    columns = {
        name: rows_of(field)
        for name, field in batch.fields.items()
        if isinstance(field, Ragged) or len(getattr(field, "shape", ())) > 2
    }
    columns = {name: rows for name, rows in columns.items() if len(rows) >= count}
    kinds = {name: display_hints.get(name, DisplayHints()).kind for name in columns}
    shown = [
        name for name in columns if kinds[name] not in _DRAWN and _frames(columns[name][0], kinds[name]) is not None
    ][:MAX_FIELDS]
    cells, pictures = [], 0
    for at in range(min(count, MAX_ROWS) if shown else 0):
        marks = [(kinds[name], columns[name][at]) for name in columns if kinds[name] in _DRAWN]
        strips = [
            _strip(
                columns[name][at],
                display_hints.get(name, DisplayHints()),
                marks if name == batch.legend.annotated else [],
            )
            for name in shown
        ]
        cells.append(_beside([_beside(strip, _FRAME_GAP) for strip in strips], _FIELD_GAP))
        if (pictures := pictures + sum(map(len, strips))) >= _MAX_PICTURES:
            break
    return shown, cells


def contact_sheet(batch: Batch) -> bytes:
    count, (shown, cells) = len(batch.header["ids"]), row_pictures(batch)
    if not shown:
        raise RequestError(
            f"format=png needs a field that holds images, and none of {', '.join(batch.fields)} does. Use format=npz."
        )
    title = f"{batch.header['stream']}, step {batch.header['step']}: {' | '.join(shown)}"
    title += f" (the first {len(cells)} of {count} rows)" if len(cells) < count else ""
    file = io.BytesIO()
    _arranged(cells, title, _captions(batch), batch.header["valid"]).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _arranged(cells: list[Image.Image], title: str, captions: list[str], valid: list[bool]) -> Image.Image:
    width, height = max(cell.width for cell in cells) + _GAP, max(cell.height for cell in cells) + _CAPTION + _FIELD_GAP
    across, top = min(len(cells), max(1, math.ceil(math.sqrt(len(cells) * height / width)))), _CAPTION + 2 * _FIELD_GAP
    sheet = Image.new("RGB", (across * width + _GAP, -(-len(cells) // across) * height + top), _BACKGROUND)
    sheet.paste(_label(title, sheet.width, _TEXT), (_GAP, _FIELD_GAP))
    for at, cell in enumerate(cells):
        x, y = at % across * width + _GAP, at // across * height + top
        sheet.paste(cell, (x, y))
        sheet.paste(_label(captions[at], width - _GAP, _TEXT if valid[at] else _INVALID), (x, y + cell.height))
    return sheet


def _beside(pictures: list[Image.Image], gap: int) -> Image.Image:
    return join(pictures, True, gap, _BACKGROUND)


def _frames(row: Array, kind: str) -> Array | None:
    """Return a row as T×H×W×C, or None if it cannot be an image or a window."""
    if row.ndim not in (2, 3, 4) or not row.size or row.dtype.kind == "c":
        return None
    if row.ndim == 2 or (row.ndim == 3 and row.shape[-1] > 4 and (kind == "mask" or len(row) not in (1, 3, 4))):
        row = row[..., None]
    row = row if row.shape[-1] in (1, 3, 4) else np.moveaxis(row, -3, -1)
    return row.reshape(-1, *row.shape[-3:]) if row.shape[-1] in (1, 3, 4) else None


def _strip(row: Array, hints: DisplayHints, marks: list[tuple[str, Array]]) -> list[Image.Image]:
    frames = _frames(row, hints.kind)
    if frames is None:
        return [Image.new("RGB", (_SMALLEST, _SMALLEST), _BACKGROUND)]
    pictures = []
    for at, pixels in enumerate(_to_bytes(frames[:MAX_FRAMES], hints)):
        picture = Image.fromarray(np.repeat(pixels, 3 if pixels.shape[-1] == 1 else 1, -1)[..., :3])
        longer = max(picture.size)
        scale = (_LARGEST if longer > _SMALLEST * 2 else max(longer, _SMALLEST)) / longer
        size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
        pictures.append(picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR))
        for kind, rows in marks:
            _draw(pictures[-1], kind, rows[at] if row.ndim == 4 and rows.ndim > 2 and at < len(rows) else rows, scale)
    return pictures


def _draw(picture: Image.Image, kind: str, rows: Array, scale: float) -> None:
    pen, width = ImageDraw.Draw(picture), 2 if kind == "keypoints" else 4
    if rows.ndim and rows.shape[-1] >= width and rows.dtype.kind in "iuf":
        for row in rows[..., :width].reshape(-1, width)[:1000].astype(np.float64):
            corners = row * scale if kind == "boxes" else np.tile((row + 0.5) * scale, 2) + np.array([-1, -1, 1, 1])
            if (np.abs(corners) < 1e6).all() and (corners[2:] > corners[:2]).all():
                pen.rectangle(corners.tolist(), outline=_MARK)


def _to_bytes(frames: Array, hints: DisplayHints) -> Array:
    """Convert frames to uint8, with one scale for all.

    Values that cannot be restored to [0, 1] are stretched to fit.
    """
    values = np.nan_to_num(widen_bfloat16(frames).astype(np.float32))
    for undo in hints.undo:
        values = undo(values)
    if hints.kind == "mask":
        values = values / (values.max() or 1)
    elif frames.dtype == np.uint8:
        return values.astype(np.uint8)
    low, high = values.min(), values.max()
    slack = 1 if hints.undo else 0.01  # noise added after normalize overshoots, and is clipped
    if low < -slack or high > 1 + slack:
        values = (values / 2 - low / 2) / (high / 2 - low / 2 or 1)
    pixels: Array = np.rint(np.clip(values, 0, 1) * 255).astype(np.uint8)
    return pixels


def _captions(batch: Batch) -> list[str]:
    ids, label, clip, frame = batch.header["ids"], *(batch.fields.get(name) for name in ("label", "clip", "frame"))
    parts: list[Sequence[Any]] = [[f"#{id}" for id in ids]]
    if getattr(label, "shape", None) == (len(ids),):
        names = dict(enumerate(batch.legend.classes or []))
        parts.append([names.get(number, number) for number in np.asarray(label).tolist()])
    if isinstance(clip, Values) and isinstance(frame, Column) and frame.shape[:1] == (len(ids),) == (len(clip.rows),):
        parts += [clip.rows, np.asarray(frame).tolist()]
    return [" ".join(map(str, row)) for row in zip(*parts, strict=True)]


def _label(text: str, width: int, color: Color) -> Image.Image:
    label = Image.new("RGB", (width, _CAPTION), _BACKGROUND)
    ImageDraw.Draw(label).text((0, 2), " ".join(text[:200].split()), color, ImageFont.load_default(11))
    return label
