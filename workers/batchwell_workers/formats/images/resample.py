"""Antialiased resampling. It uses cykooz.resizer, or Pillow on platforms where that has no wheel.

The two agree to within a level or so, but not bit for bit. A stream's `decoders` says which is in use.
"""

import importlib.util
from typing import Literal

import numpy as np
from PIL import Image

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError

Part = tuple[float, float]  # a height and a width, from the top left corner
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box"]

_TYPE_NAMES = {np.dtype(np.uint8): "U8", np.dtype(np.uint16): "U16", np.dtype(np.float32): "F32"}


def resample(
    pixels: Array, height: int, width: int, part: Part | None = None, interpolation: Interpolation = "bilinear"
) -> Array:
    """Resize an H×W×C image to `height` and `width`.

    `part` leaves out a fraction of the last row and column, as a JPEG that was decoded at a smaller scale needs.
    """
    rows, columns, channels = pixels.shape
    if (rows, columns) == (height, width):
        return pixels.copy()
    if interpolation == "nearest":
        return nearest(pixels, height, width)
    if channels > 4:
        groups = (pixels[..., at : at + 4] for at in range(0, channels, 4))
        return np.concatenate([resample(group, height, width, None, interpolation) for group in groups], 2)
    if pixels.dtype in _TYPE_NAMES:
        return _resample(pixels, height, width, part, interpolation)
    if pixels.dtype.kind == "f":
        return resample(pixels.astype(np.float32), height, width, None, interpolation).astype(pixels.dtype)
    raise ConfigError(
        f"an image of {pixels.dtype} cannot be resized, since blending such values is rarely meant. "
        "If it is, cast it to float32 first; if it is a mask, name it in the stream's `annotations`."
    )


def nearest(pixels: Array, height: int, width: int) -> Array:
    """Resize an image of any dtype, by taking the pixel that is nearest to each new pixel's centre."""
    sides = zip(pixels.shape[:2], (height, width), strict=True)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)
    resized: Array = pixels.take(rows, 0).take(columns, 1)
    return resized


def with_pillow(
    pixels: Array, height: int, width: int, part: Part | None, interpolation: Interpolation = "bilinear"
) -> Array:
    def resize(image: Array) -> Array:
        box = part and (0, 0, part[1], part[0])
        return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling[interpolation.upper()], box))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resize(pixels)
    # Resize each channel alone: Pillow treats a 2nd or 4th channel as alpha, and has only 8-bit multi-channel modes.
    if pixels.dtype == np.uint16:
        resized = with_pillow(pixels.astype(np.float32), height, width, part, interpolation)
        return np.clip(resized.round(), 0, 0xFFFF, out=resized).astype(np.uint16)
    return np.stack([resize(pixels[..., channel]) for channel in range(pixels.shape[2])], 2)


if importlib.util.find_spec("cykooz_resizer"):
    import cykooz_resizer as resizer

    _RESIZER = resizer.Resizer()
    _FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3", "box": "box"}
    _OPTIONS = {
        ours: resizer.ResizeOptions(resizer.ResizeAlg.convolution(resizer.FilterType[theirs]), use_alpha=False)
        for ours, theirs in _FILTERS.items()
    }
    _PIXEL_TYPES = {
        (dtype, channels): resizer.PixelType[name + (f"x{channels}" if channels > 1 else "")]
        for dtype, name in _TYPE_NAMES.items()
        for channels in (1, 2, 3, 4)
    }

    def _resample(pixels: Array, height: int, width: int, part: Part | None, interpolation: Interpolation) -> Array:
        rows, columns, channels = pixels.shape
        kind, options = _PIXEL_TYPES[pixels.dtype, channels], _OPTIONS[interpolation]
        if part:
            options = options.copy()
            options.crop_box = resizer.CropBox(0, 0, part[1], part[0])
        target = resizer.ImageData(width, height, kind)
        # The resizer takes only bytes. A memoryview copies a crop line by line, where older NumPy goes by values.
        lines = pixels if pixels[0].flags.c_contiguous else np.ascontiguousarray(pixels)
        _RESIZER.resize(resizer.ImageData(columns, rows, kind, lines.reshape(rows, -1).data.tobytes()), target, options)
        return np.frombuffer(target.get_buffer(), pixels.dtype).reshape(height, width, channels)

else:
    _resample = with_pillow
