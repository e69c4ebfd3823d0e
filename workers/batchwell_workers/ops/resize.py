"""Antialiased bilinear resizing, of the whole image or of a random part."""

import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.images.decode import MAX_PIXELS
from batchwell_workers.formats.images.hints import Shrink
from batchwell_workers.formats.images.resample import resample
from batchwell_workers.ops.base import Size, both_sides
from batchwell_workers.ops.crop import Box
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.order.rng import Draws

Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]


class Scale(NamedTuple):
    """A move that cuts out a box inside the image and resizes it."""

    box: Box
    height: int
    width: int

    @property
    def bottom(self) -> int:
        return self.box.bottom

    def image(self, pixels: Array) -> Array:
        return resample(self.box.inside(pixels), self.height, self.width)

    def mask(self, pixels: Array) -> Array:
        sides = ((self.box.height, self.height), (self.box.width, self.width))
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)  # nearest to each centre
        return self.box.inside(pixels).take(rows, 0).take(columns, 1)

    def points(self, xy: Array) -> Array:
        return np.multiply(self.box.points(xy), (self.width / self.box.width, self.height / self.box.height))


class Resize(GeometricOp, kw_only=True):
    size: Size

    def draw(self, draws: Draws, height: int, width: int) -> Scale:
        return Scale(Box(0, 0, height, width), *self._size_for(height, width))

    def shrink(self) -> Shrink | None:
        if self.field != "image":
            return None
        return Shrink(self._size_for, lambda pixels, part, size: resample(pixels, *size, part))

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, int):
            shorter = min(height, width)
            rows, columns = self.size * height // shorter, self.size * width // shorter
        else:
            rows, columns = self.size
        check_pixels(height, width, rows, columns)
        return rows, columns


def check_pixels(height: int, width: int, rows: int, columns: int) -> None:
    if rows * columns > MAX_PIXELS:
        raise ValueError(f"a {height}×{width} image would become {rows}×{columns}; the limit is {MAX_PIXELS} pixels")


class RandomResizedCrop(GeometricOp, kw_only=True):
    """Crops a random part and resizes it.

    As in torchvision, it tries a random area and aspect ratio ten times, and then falls back to a centre crop.
    """

    size: Size
    scale: tuple[Positive, Positive] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (low, high) in (("scale", self.scale), ("ratio", self.ratio)):
            if low > high:
                raise ConfigError(f"{name} is [{low}, {high}]; the smaller number comes first.")
        if self.scale[0] > 1:
            raise ConfigError(f"scale is {list(self.scale)}; it is a share of the area, as in [0.08, 1.0].")

    @property
    def random(self) -> bool:
        return True

    def draw(self, draws: Draws, height: int, width: int) -> Scale:
        return Scale(self._box(draws, height, width), *both_sides(self.size))

    def _box(self, draws: Draws, height: int, width: int) -> Box:
        narrowest, widest = self.ratio
        for _ in range(10):
            area = height * width * draws.uniform(*self.scale)
            aspect = math.exp(draws.uniform(math.log(narrowest), math.log(widest)))
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                return Box(draws.integer(0, height - rows), draws.integer(0, width - columns), rows, columns)
        rows, columns = (
            max(1, min(height, round(width / narrowest))),
            max(1, min(width, round(height * widest))),
        )
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)
