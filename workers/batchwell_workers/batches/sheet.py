"""Draws a batch as a contact sheet, with each window as a strip and the fields side by side."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell._report.pictures import Color, join
from batchwell._wire.frame import Array, widen_bfloat16
from batchwell.errors import RequestError
from batchwell_workers.batches import overlays
from batchwell_workers.batches.batch import Batch, DisplayHints
from batchwell_workers.batches.columns import Column, Ragged, Values, rows_of
from batchwell_workers.batches.overlays import Overlay

MAX_ROWS, MAX_FIELDS, MAX_FRAMES = 256, 8, 16
_MAX_PICTURES = 1024
_MOST_CLASSES = 64  # a mask with more distinct values is shown in grey, since it is probably a soft one
_LARGEST, _SMALLEST = 224, 96  # a picture's longer side
_FRAME_GAP, _FIELD_GAP, _GAP, _CAPTION = 1, 6, 14, 16
_BACKGROUND, _TEXT, _INVALID = (24, 24, 27), (228, 228, 231), (248, 113, 113)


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
        name
        for name in columns
        if kinds[name] not in overlays.KINDS and as_frames(columns[name][0], kinds[name]) is not None
    ][:MAX_FIELDS]
    has_labels = any(name.endswith("box_labels") for name in columns)
    is_named = has_labels or ("mask" in kinds.values() and bool(batch.legend.names.get("mask")))  # names need room
    cells, pictures = [], 0
    for at in range(min(count, MAX_ROWS) if shown else 0):
        strips = [
            _strip(
                columns[name][at],
                display_hints.get(name, DisplayHints()),
                overlays_of(batch, name, at, {name: (kinds[name], rows) for name, rows in columns.items()}),
                batch.legend.names.get("mask", {}),
                is_named,
            )
            for name in shown
        ]
        cells.append(_beside([_beside(strip, _FRAME_GAP) for strip in strips], _FIELD_GAP))
        if (pictures := pictures + sum(map(len, strips))) >= _MAX_PICTURES:
            break
    return shown, cells


def overlays_of(batch: Batch, image: str, row: int, columns: Mapping[str, tuple[str, Any]]) -> list[Overlay]:
    """Return the annotations to draw on one row of the field `image`. An output's own lie in its branch."""
    legend, branch = batch.legend, image.rpartition("/")[0]
    if image == legend.annotated:
        outputs = tuple(name.removesuffix("image") for name in columns if name.endswith("/image") and name != image)
        own = [name for name in columns if not name.startswith(outputs)]
    else:
        own = [name for name in columns if image.endswith("/image") and name.startswith(f"{branch}/")]
    found = []
    for name in (name for kind in overlays.KINDS for name in own if columns[name][0] == kind):
        beside = name[: name.rfind("/") + 1]
        fields = (batch.fields.get(beside + key) for key in ("box_labels", "labels", "category"))
        labels = next((rows_of(field)[row] for field in fields if isinstance(field, Ragged | Column)), np.zeros(0))
        names = legend.names.get("boxes") or dict(enumerate(legend.classes or ()))
        numbers = [int(label) for label in labels] if labels.ndim == 1 and labels.dtype.kind in "iu" else []
        found.append(Overlay(columns[name][0], columns[name][1][row], numbers, names))
    return found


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


def as_frames(row: Array, kind: str) -> Array | None:
    """Return a row as T×H×W×C, or None if it cannot be an image or a window."""
    if row.ndim not in (2, 3, 4) or not row.size or row.dtype.kind == "c":
        return None
    if row.ndim == 2 or (row.ndim == 3 and row.shape[-1] > 4 and (kind == "mask" or len(row) not in (1, 3, 4))):
        row = row[..., None]
    row = row if row.shape[-1] in (1, 3, 4) else np.moveaxis(row, -3, -1)
    return row.reshape(-1, *row.shape[-3:]) if row.shape[-1] in (1, 3, 4) else None


def _strip(
    row: Array, hints: DisplayHints, marks: list[Overlay], names: Mapping[int, str], is_named: bool
) -> list[Image.Image]:
    frames = as_frames(row, hints.kind)
    if frames is None:
        return [Image.new("RGB", (_SMALLEST, _SMALLEST), _BACKGROUND)]
    longer = max(frames.shape[1:3])
    side = _LARGEST if longer > _SMALLEST * 2 or is_named else max(longer, _SMALLEST)
    return draw_frames(row, hints, marks, names, range(len(frames))[:MAX_FRAMES], side)


def draw_frames(
    row: Array, hints: DisplayHints, marks: list[Overlay], names: Mapping[int, str], wanted: range, side: int
) -> list[Image.Image]:
    """Draw some frames of an image or a window, with their annotations. `side` is the pictures' longer side."""
    frames = as_frames(row, hints.kind)
    if frames is None or not wanted:
        return []
    height, width = frames.shape[1:3]
    scale = side / max(height, width)
    size, stride = (max(1, round(width * scale)), max(1, round(height * scale))), max(1, int(0.25 / scale))
    frames = frames[wanted.start : wanted.stop, ::stride, ::stride]  # a huge image is not converted whole
    pictures, has_classes = [], hints.kind == "mask" and frames.dtype.kind in "iu" and frames.shape[-1] == 1
    has_classes = has_classes and bool(names or 2 < len(np.unique(frames)) <= _MOST_CLASSES)
    for at, frame, pixels in zip(wanted, frames, _to_bytes(frames, hints), strict=True):
        if has_classes:
            pictures.append(overlays.class_picture(frame[..., 0], size, names))
        else:
            picture = Image.fromarray(np.repeat(pixels, 3 if pixels.shape[-1] == 1 else 1, -1)[..., :3])
            pictures.append(picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR))
        for mark in marks:
            is_by_frame = row.ndim == 4 and mark.rows.ndim > 2 and at < len(mark.rows)
            overlays.draw(pictures[-1], Overlay(mark.kind, mark.rows[at]) if is_by_frame else mark, scale)
    return pictures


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
    if low < -slack or high > 1 + slack or hints.is_spectrogram:
        values = (values / 2 - low / 2) / (high / 2 - low / 2 or 1)
    pixels: Array = np.rint(np.clip(values, 0, 1) * 255).astype(np.uint8)
    return pixels


def _captions(batch: Batch) -> list[str]:
    ids, label, clip, frame = batch.header["ids"], *(batch.fields.get(name) for name in ("label", "clip", "frame"))
    parts: list[Sequence[Any]] = [[f"#{id}" for id in ids]]
    names, shape = dict(enumerate(batch.legend.classes or [])), getattr(label, "shape", None)
    if shape == (len(ids),):
        parts.append([names.get(number, number) for number in np.asarray(label).tolist()])
    elif names and shape == (len(ids), len(names)):
        parts.append([largest_shares(shares, names) for shares in np.asarray(label)])
    if isinstance(clip, Values) and isinstance(frame, Column) and frame.shape[:1] == (len(ids),) == (len(clip.rows),):
        parts += [clip.rows, np.asarray(frame).tolist()]
    return [" ".join(map(str, row)) for row in zip(*parts, strict=True)]


def largest_shares(shares: Array, names: Mapping[int, str]) -> str:
    """Describe a label that mixup or cutmix has made."""
    shares = widen_bfloat16(shares).astype(np.float32)
    largest = np.argsort(-shares, kind="stable")[:2].tolist()
    return ", ".join(f"{shares[at]:.0%} {names[at]}" for at in largest if shares[at] >= 0.005)


def _label(text: str, width: int, color: Color) -> Image.Image:
    label = Image.new("RGB", (width, _CAPTION), _BACKGROUND)
    ImageDraw.Draw(label).text((0, 2), " ".join(text[:200].split()), color, ImageFont.load_default(11))
    return label
