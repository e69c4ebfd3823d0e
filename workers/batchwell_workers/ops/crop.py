"""Cutting out a rectangle."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.ops.base import MAX_SIDE, Size, both_sides
from batchwell_workers.ops.fill import Fill, PaddingOp
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability


class Box(NamedTuple):
    """A rectangle to cut out. Any part of it that lies outside the image is padded with `fill`."""

    top: int
    left: int
    height: int
    width: int
    fill: Fill = Fill()

    @property
    def bottom(self) -> int:
        return max(self.top + self.height, 0)

    def inside(self, pixels: Array) -> Array:
        rows = slice(max(self.top, 0), self.bottom)
        return pixels[rows, max(self.left, 0) : max(self.left + self.width, 0)]

    def image(self, pixels: Array) -> Array:
        return self._cut(pixels, self.fill.for_image)

    def mask(self, pixels: Array, is_instance: bool = False) -> Array:
        return self._cut(pixels, lambda mask: self.fill.for_mask(mask, is_instance))

    def _cut(self, pixels: Array, padding: Callable[[Array], Array]) -> Array:
        part = self.inside(pixels)
        if part.shape[:2] == (self.height, self.width):
            return part.copy()  # a view would keep the whole photo alive until the batch is done
        out = np.empty((self.height, self.width, pixels.shape[2]), pixels.dtype)
        out[...] = np.full(out.shape[1:], padding(pixels))  # line by line, since NumPy is slow on an axis of 3
        top, left = max(-self.top, 0), max(-self.left, 0)
        out[top : top + part.shape[0], left : left + part.shape[1]] = part
        return out

    def points(self, xy: Array) -> Array:
        return np.subtract(xy, (self.left, self.top))


class CenterCrop(PaddingOp, kw_only=True):
    size: Size

    def draw(self, draws: Draws, height: int, width: int) -> Box:
        rows, columns = both_sides(self.size)
        return Box(_centre(height, rows), _centre(width, columns), rows, columns, self._fill)


def _centre(have: int, want: int) -> int:
    return round((have - want) / 2) if have >= want else -((want - have) // 2)  # as torchvision rounds


class RandomCrop(PaddingOp, kw_only=True):
    size: Size
    padding: Annotated[int, msgspec.Meta(ge=0, le=MAX_SIDE)] = 0
    p: Probability = 1.0

    @property
    def random(self) -> bool:
        return True

    def draw(self, draws: Draws, height: int, width: int) -> Box:
        (rows, columns), pad = both_sides(self.size), self.padding
        if rows > height + 2 * pad or columns > width + 2 * pad:
            raise ValueError(
                f"the image is {height}×{width}, too small for a crop of {rows}×{columns}; "
                "put a resize before it, or set padding"
            )
        return Box(
            draws.integer(-pad, height + pad - rows),
            draws.integer(-pad, width + pad - columns),
            rows,
            columns,
            self._fill,
        )
