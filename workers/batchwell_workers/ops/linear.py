"""Shears and turns of an image, with the same pixels as Pillow's affine transformation."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from batchwell._wire.frame import Array
from batchwell_workers.ops.fill import Fill
from batchwell_workers.ops.remap import Remap


def with_pillow(change: Callable[[Image.Image], Image.Image]) -> Callable[[Array], Array]:
    """Return `change` as a function of a uint8 array with 1 or 3 channels."""

    def apply(pixels: Array) -> Array:
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        return np.asarray(change(image)).reshape(pixels.shape)

    return apply


class Linear(Remap):
    """A move that reads the pixel at (x, y) from (ax + by + c, dx + ey + f), for `matrix` = (a, b, c, d, e, f)."""

    def __init__(self, height: int, width: int, fill: Fill, matrix: tuple[float, ...], interpolation: str) -> None:
        super().__init__(height, width, fill)
        self._fill, self._matrix, self._interpolation = fill, matrix, Image.Resampling[interpolation.upper()]

    def origins(self) -> tuple[Array, Array]:
        a, b, c, d, e, f = self._matrix
        x, y = np.arange(self.width, dtype=np.float32) + 0.5, np.arange(self.height, dtype=np.float32)[:, None] + 0.5
        return a * x + (b * y + c - 0.5), d * x + (e * y + f - 0.5)

    def points(self, xy: Array) -> Array:
        a, b, c, d, e, f = self._matrix
        x, y = xy[..., 0] - c, xy[..., 1] - f
        return np.stack([e * x - b * y, a * y - d * x], -1) / (a * e - b * d)

    def image(self, pixels: Array) -> Array:
        if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):  # a second image, such as a depth map
            return super().image(pixels)
        color = tuple(np.broadcast_to(self._fill.for_image(pixels), pixels.shape[2]).tolist())
        return with_pillow(
            lambda image: image.transform(
                image.size, Image.Transform.AFFINE, self._matrix, self._interpolation, fillcolor=color
            )
        )(pixels)


class Shear(Linear):
    """A shear moves each line by a constant amount, so interpolating it takes a tenth of the time of Pillow's way."""

    def image(self, pixels: Array) -> Array:
        if self._interpolation == Image.Resampling.NEAREST or pixels.dtype != np.uint8:
            return super().image(pixels)
        fill = self._fill.for_image(pixels)
        if self._matrix[1]:
            return _shear_lines(pixels, self._matrix[1], self._interpolation, fill)
        return _transposed(_shear_lines(_transposed(pixels), self._matrix[3], self._interpolation, fill))


def _transposed(pixels: Array) -> Array:
    out = np.empty((pixels.shape[1], len(pixels), pixels.shape[2]), pixels.dtype)
    for channel in range(pixels.shape[2]):  # NumPy is slow at copying three bytes at a time
        out[..., channel] = pixels[..., channel].T
    return out


def _shear_lines(pixels: Array, slope: float, interpolation: Image.Resampling, fill: Array) -> Array:
    """Read each line from `slope` times its own height further right, with Pillow's weights and its rounding."""
    height, width, channels = pixels.shape
    shifts = slope * (np.arange(height) + 0.5)
    whole, t = np.floor(shifts).astype(np.intp), (shifts % 1).astype(np.float32)[:, None]
    is_cubic = interpolation == Image.Resampling.BICUBIC
    weights = [-t * (1 - t) ** 2, 1 + t * t * (t - 2), t * (1 + t - t * t), t * t * (t - 1)] if is_cubic else [1 - t, t]
    margin = int(np.abs(whole).max()) + 2
    padded = np.empty((height, width + 2 * margin, channels), np.uint8)  # only two pixels of each margin are used
    padded[:, margin:-margin] = pixels
    padded[:, margin - 2 : margin], padded[:, width + margin : width + margin + 2] = pixels[:, :1], pixels[:, -1:]
    runs = sliding_window_view(padded.reshape(height, -1), (width + len(weights) - 1) * channels, 1)
    lines = runs[np.arange(height), (whole + margin - is_cubic) * channels].astype(np.float32)
    total = np.full((height, width * channels), 1e-3, np.float32)  # so that 6.9999 is not cut down to 6
    for tap, weight in enumerate(weights):
        total += lines[:, tap * channels :][:, : width * channels] * weight
    out = total.clip(0, 255, out=total).astype(np.uint8).reshape(pixels.shape)
    padding = np.full((width, channels), fill)
    for line, first in zip(out, np.ceil(-0.5 - shifts).astype(int).tolist(), strict=True):
        outside = slice(0, first) if first >= 0 else slice(max(width + first, 0), width)
        line[outside] = padding[outside]
    return out
