"""Moves that read each output pixel from a computed position in the input.

The positions are computed once for all frames of a window.
"""

import sys
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Literal

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.ops.fill import Fill, PaddingOp
from batchwell_workers.protocol.params import Probability

_EVEN_BYTES, _HALVES = np.uint32(0x00FF00FF), np.uint32(0x00800080)


class RemapOp(PaddingOp, kw_only=True):
    """An op that draws a Remap. Outside the image it repeats the nearest edge, or pads if `border = "zero"`."""

    border: Literal["edge", "zero"] = "edge"
    p: Probability = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.border == "edge" and self._fill != Fill():
            raise ConfigError('fill and mask_fill need border = "zero". Without it, the edge of the image is repeated.')
        self._border = None if self.border == "edge" else self._fill


class Remap(ABC):
    """A move that is defined by `origins`. `border` is the padding outside the image, or None to repeat the edge."""

    bottom = sys.maxsize

    def __init__(self, height: int, width: int, border: Fill | None) -> None:
        self.height, self.width, self._border = height, width, border

    @abstractmethod
    def origins(self) -> tuple[Array, Array]:
        """Return the input x and y that each output pixel is read from. (0, 0) is the first pixel's centre."""

    @abstractmethod
    def points(self, xy: Array) -> Array: ...

    @cached_property
    def _places(self) -> tuple[Array, Array]:
        """The origins in 256ths of a pixel, in the coordinates of an image with a border of one pixel."""
        x, y = self.origins()
        return _fixed(x, self.width), _fixed(y, self.height)

    @cached_property
    def _corners(self) -> tuple[Array, Array, Array]:
        """The index of the top left of the four pixels around each origin, and the right and lower ones' weights."""
        x, y = self._places
        first = ((y >> 8) * (self.width + 3) + (x >> 8)).astype(np.intp)
        return first, (x & 255).view(np.uint32), (y & 255).view(np.uint32)

    def _bordered(self, pixels: Array, padding: Array | None) -> Array:
        """Add a border to the image, and return it as a flat list of pixels.

        A second border line below and to the right keeps every lookup in bounds.
        """
        out = np.zeros((self.height + 3, self.width + 3, pixels.shape[2]), pixels.dtype)
        out[1:-2, 1:-2] = pixels
        if padding is None:
            out[0], out[-2] = out[1], out[-3]
            out[:, 0], out[:, -2] = out[:, 1], out[:, -3]
        else:
            out[0] = out[-2] = out[:, 0] = out[:, -2] = padding
        return out.reshape(-1, pixels.shape[2])

    def mask(self, pixels: Array, is_instance: bool = False) -> Array:
        x, y = ((places + 128) >> 8 for places in self._places)
        padding = None
        if self._border and (min(x.min(), y.min()) < 1 or x.max() > self.width or y.max() > self.height):
            padding = self._border.for_mask(pixels, is_instance)
        moved: Array = self._bordered(pixels, padding).take(y * (self.width + 3) + x, 0)
        return moved.reshape(pixels.shape)

    def image(self, pixels: Array) -> Array:
        source = self._bordered(pixels, self._border.for_image(pixels) if self._border else None)
        if pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
            return self._bytes(pixels, source)
        if pixels.dtype.kind not in "fu" or pixels.dtype in (np.uint32, np.uint64):
            raise ConfigError(
                f"an image of {pixels.dtype} cannot be blended. If it should be, cast it to float32 first; if it is a "
                "mask, name it in the stream's `annotations`."
            )
        (first, right, below), line = self._corners, self.width + 3
        right, below = (weight[:, None].astype(np.float32) / 256 for weight in (right, below))
        top, low = (
            source[at:].take(first, 0) * (1 - right) + source[at + 1 :].take(first, 0) * right for at in (0, line)
        )
        out: Array = top * (1 - below) + low * below
        return (out if pixels.dtype.kind == "f" else np.rint(out)).astype(pixels.dtype).reshape(pixels.shape)

    def _bytes(self, pixels: Array, source: Array) -> Array:
        """Interpolate a uint8 image.

        NumPy is slow on an axis of 3, so each pixel is read as one 32-bit word, and two channels are blended at once.
        """
        (first, right, below), channels, line = self._corners, pixels.shape[2], self.width + 3
        words = np.ndarray(len(source) - 3, "<u4", source, strides=(channels,)).copy()
        corners = [words[at:].take(first, mode="clip") for at in (0, 1, line, line + 1)]
        left, above, out = 256 - right, 256 - below, np.zeros(len(first), np.uint32)
        for shift in (0, 8)[:channels]:
            a, b, c, d = ((corner >> shift) & _EVEN_BYTES for corner in corners)
            out |= _blend(_blend(a, b, left, right), _blend(c, d, left, right), above, below) << shift
        result = np.empty(pixels.shape, np.uint8)
        for channel in range(channels):
            result.reshape(-1, channels)[:, channel] = out >> (8 * channel)
        return result


def _fixed(places: Array, side: int) -> Array:
    fixed: Array = ((np.clip(places, -1, side) + 1) * 256 + 0.5).astype(np.int32).reshape(-1)
    return fixed


def _blend(one: Array, other: Array, weight: Array, other_weight: Array) -> Array:
    """Return the weighted average of two arrays of packed channels. Both arrays are overwritten."""
    one *= weight
    other *= other_weight
    one += other
    one += _HALVES
    one >>= 8
    one &= _EVEN_BYTES
    return one
