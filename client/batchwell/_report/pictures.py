"""Draws a model's inputs and outputs as pictures, whatever their layout and scale."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell._wire.frame import Array, widen_bfloat16
from batchwell._wire.leaves import to_array

Color = tuple[int, int, int]

_SIDES = (128, 512)  # a picture is scaled so that its longer side is in this range
_GAP = 4
_CHANNELS = (1, 3, 4)
_SHOWN = 3  # how many of a classifier's best scores are shown
_PALETTE = (np.arange(256)[:, None] * [97, 151, 211] % 256).astype(np.uint8)


def pairs(inputs: Any, outputs: Any, limit: int, classes: Sequence[str] | None) -> list[Image.Image]:
    """Return a picture for each of the first `limit` rows, with the row's input beside its output."""
    found = []
    for at in range(min(limit, len(inputs), len(outputs))):
        left = _draw(_numbers(inputs[at]), (_SIDES[0] * 2, _SIDES[0]), None)
        found.append(join([left, _draw(_numbers(outputs[at]), left.size, classes)], across=True))
    return found


def join(images: Sequence[Image.Image], across: bool, gap: int = _GAP, ground: Color = (255, 255, 255)) -> Image.Image:
    """Paste images into one: side by side if `across`, and otherwise one below the other."""
    along, other = (0, 1) if across else (1, 0)
    size = [sum(image.size[along] + gap for image in images) - gap, max(image.size[other] for image in images)]
    sheet, at = Image.new("RGB", (size[along], size[other]), ground), 0
    for image in images:
        sheet.paste(image, (at, 0) if across else (0, at))
        at += image.size[along] + gap
    return sheet


def to_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _numbers(row: Any) -> Array:
    return widen_bfloat16(to_array(row, "to draw"))


def _draw(array: Array, size: tuple[int, int], classes: Sequence[str] | None) -> Image.Image:
    if array.ndim < 2 or not array.size:
        return _caption(array.reshape(-1), size, classes)
    if array.ndim > 3:  # a window's frames
        return join([_draw(frame, size, classes) for frame in array[:4]], across=True)
    if array.ndim == 3 and array.shape[-1] not in _CHANNELS and array.shape[0] < array.shape[-1]:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[-1] not in _CHANNELS:  # a score for each class at each pixel
        array = array.argmax(-1)
    if array.ndim == 2 and array.dtype.kind in "iu" and (array.dtype != np.uint8 or array.max() < 32):
        image = Image.fromarray(_PALETTE[array % 256])
    else:
        pixels = _to_bytes(np.atleast_3d(array)[..., :3])
        image = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))))
    scale = float(np.clip(max(image.size), *_SIDES)) / max(image.size)
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), resampling)


def _to_bytes(pixels: Array) -> Array:
    """Convert pixels to uint8. Values near [0, 1] keep that scale, and others are first stretched to fit it."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64), nan=0, posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if low < -0.25 or high > 1.25:
        values = (values - low) / (high - low or 1)
    return np.rint(np.clip(values, 0, 1) * 255).astype(np.uint8)


def _caption(values: Array, size: tuple[int, int], classes: Sequence[str] | None) -> Image.Image:
    if classes and len(values) == 1 and values.dtype.kind in "iu" and 0 <= values[0] < len(classes):
        lines = [classes[values[0]]]
    elif classes and len(values) == len(classes):
        lines = [f"{classes[at][:20]}  {values[at]:.3g}" for at in np.argsort(values)[::-1][:_SHOWN]]
    elif len(values) > 2 * _SHOWN:
        lines = [f"[{at}]  {values[at]:.3g}" for at in np.argsort(values)[::-1][:_SHOWN]]
    else:
        lines = [f"{value:.4g}" for value in values.tolist()]
    font = ImageFont.load_default(14)
    width = max([size[0], _SIDES[0], *(int(font.getlength(line[:60])) + 16 for line in lines)])
    image = Image.new("RGB", (width, size[1]), "white")
    ImageDraw.Draw(image).multiline_text((8, 8), "\n".join(lines), "black", font)
    return image
