"""An image, the frames of a window or a spectrogram, as thumbnails or in their own pixels."""

import base64
import io
import math

import numpy as np
from PIL import Image, ImageOps

from batchwell._wire.frame import Array
from batchwell_workers.batches import overlays, sheet
from batchwell_workers.batches.viewer.cells import Cell, View, span

_BRIEF_FRAMES, _FRAMES = 16, 64
_THUMBNAIL, _FRAME_THUMBNAIL, _LARGE = 224, 160, 640  # the longer side
_MAX_PIXELS = 2**25  # in one original; a larger one is scaled down
_PIXELS_AT_ONCE = 2**22
_LONGEST_SIDE = 2**15  # browsers draw no more


def data_url(picture: Image.Image, is_lossless: bool = False) -> str:
    file = io.BytesIO()
    if is_lossless:
        picture.save(file, "PNG", compress_level=1)
    else:
        picture.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/{'png' if is_lossless else 'jpeg'};base64,{base64.b64encode(file.getvalue()).decode()}"


def _upright(cell: Cell) -> Array:
    """Return the array as it is drawn: a spectrogram with time to the right, and many bands as one frame each."""
    array: Array = cell.value
    if cell.hints.is_spectrogram and array.ndim == 2:
        return (array if cell.hints.is_time_last else array.T)[::-1]
    has_bands = array.ndim == 3 and array.shape[0] == array.shape[1] > array.shape[2] > 4
    return np.moveaxis(array, 2, 0) if has_bands else array


def _drawn(cell: Cell, wanted: range, side: int) -> list[Image.Image]:
    cells, legend = cell.cells, cell.cells.batch.legend
    kinds = {name: hints.kind for name, hints in legend.display_hints.items() if name in cells.batch.fields}
    marks = {name: (kind, cells.rows(name)) for name, kind in kinds.items() if kind in overlays.KINDS}
    marks = {name: mark for name, mark in marks.items() if cells.is_by_row(name) and cells.is_by_row(cell.name)}
    images = {name: ("image", None) for name in cells.batch.fields if name.endswith("/image")}
    own = sheet.overlays_of(cells.batch, cell.name, cell.row, images | marks)
    drawn = sheet.draw_frames(_upright(cell), cell.hints, own, legend.names.get("mask", {}), wanted, side)
    if cell.hints.is_spectrogram:
        return [ImageOps.colorize(each.convert("L"), "#0d0829", "#fcf6a8", "#c03a60") for each in drawn]
    return drawn


def _shape(cell: Cell) -> tuple[int, ...]:
    frames = sheet.as_frames(_upright(cell), cell.hints.kind)
    assert frames is not None
    return frames.shape[:3]


def pictures(cell: Cell, start: int, is_brief: bool) -> View:
    (count, height, width), page = _shape(cell), _BRIEF_FRAMES if is_brief else _FRAMES
    side = _FRAME_THUMBNAIL if count > 1 else _THUMBNAIL if is_brief and not cell.hints.is_spectrogram else _LARGE
    urls = [data_url(each) for each in _drawn(cell, range(count)[start : start + page], side)]
    original_side, originals_page = _original_sizes(height, width)
    return span("frame", start, page, count) | {
        "pictures": urls,
        "width": width,
        "height": height,
        "spectrogram": cell.hints.is_spectrogram,
        "scaled": original_side < max(height, width),
        "originals_page": originals_page,
    }


def _original_sizes(height: int, width: int) -> tuple[int, int]:
    """Return the longer side of an original, and how many of them come in one answer."""
    scale = min(1, math.sqrt(_MAX_PIXELS / (height * width)), _LONGEST_SIDE / max(height, width))
    return int(max(height, width) * scale), max(1, min(_FRAMES, _PIXELS_AT_ONCE // (height * width)))


def originals(cell: Cell, start: int) -> View:
    """Return frames as PNG, one pixel for each value. Several come at once, since each request builds the batch."""
    count, height, width = _shape(cell)
    side, page = _original_sizes(height, width)
    drawn = _drawn(cell, range(count)[start : start + page], side)
    return span("frame", start, page, count) | {"pictures": [data_url(each, True) for each in drawn]}
