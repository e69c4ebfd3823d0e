"""Antialiased resizing, of the whole image or of a random part."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.images.decode import MAX_PIXELS
from batchwell_workers.formats.images.hints import Shrink
from batchwell_workers.formats.images.resample import Interpolation, nearest, resample
from batchwell_workers.ops.base import Positive, Side, Size, both_sides
from batchwell_workers.ops.crop import Box
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability


class Scale(NamedTuple):
    """A move that cuts out a box inside the image and resizes it."""

    box: Box
    height: int
    width: int
    interpolation: Interpolation = "bilinear"

    @property
    def bottom(self) -> int:
        return self.box.bottom

    def image(self, pixels: Array) -> Array:
        return resample(self.box.inside(pixels), self.height, self.width, None, self.interpolation)

    def mask(self, pixels: Array, is_instance: bool = False) -> Array:
        return nearest(self.box.inside(pixels), self.height, self.width)

    def points(self, xy: Array) -> Array:
        return np.multiply(self.box.points(xy), (self.width / self.box.width, self.height / self.box.height))


class ScaleAndCrop(NamedTuple):
    """A move that resizes an image, and then cuts out a box, which may reach outside it."""

    scale: Scale
    crop: Box

    @property
    def bottom(self) -> int:
        return self.scale.bottom

    def image(self, pixels: Array) -> Array:
        return self.crop.image(self.scale.image(pixels))

    def mask(self, pixels: Array, is_instance: bool = False) -> Array:
        return self.crop.mask(self.scale.mask(pixels), is_instance)

    def points(self, xy: Array) -> Array:
        return self.crop.points(self.scale.points(xy))


def shrink_hint(
    field: str, size_for: Callable[[int, int], tuple[int, int]], interpolation: Interpolation
) -> Shrink | None:
    """Return the hint of an op that starts by resizing the whole image."""
    if field != "image" or interpolation == "nearest":
        return None
    return Shrink(size_for, lambda pixels, part, size: resample(pixels, *size, part, interpolation))


class Resize(GeometricOp, kw_only=True):
    size: Size
    max_size: Side | None = None
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_size and not (isinstance(self.size, int) and self.size <= self.max_size):
            raise ConfigError(
                f"max_size is {self.max_size} and size is {self.size}. max_size limits the longer side, so size must "
                "be one number for the shorter side, and no larger."
            )

    def draw(self, draws: Draws, height: int, width: int) -> Scale:
        return Scale(Box(0, 0, height, width), *self._size_for(height, width), self.interpolation)

    def shrink(self) -> Shrink | None:
        return shrink_hint(self.field, self._size_for, self.interpolation)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, int):
            shorter = min(height, width)
            rows, columns = self.size * height // shorter, self.size * width // shorter
            if self.max_size and (longer := max(rows, columns)) > self.max_size:
                rows, columns = (max(side * self.max_size // longer, 1) for side in (rows, columns))
        else:
            rows, columns = self.size
        check_pixels(height, width, rows, columns)
        return rows, columns


def check_pixels(height: int, width: int, rows: int, columns: int) -> None:
    if rows * columns > MAX_PIXELS:
        raise ValueError(f"a {height}×{width} image would become {rows}×{columns}; the limit is {MAX_PIXELS} pixels")


def check_scale_and_ratio(scale: tuple[float, float], ratio: tuple[float, float]) -> None:
    """Check the ranges from which an op draws a rectangle's area and its aspect ratio."""
    for name, (low, high) in (("scale", scale), ("ratio", ratio)):
        if low > high:
            raise ConfigError(f"{name} is [{low}, {high}]; the smaller number comes first.")
    if scale[0] > 1:
        raise ConfigError(f"scale is {list(scale)}; it is a share of the area, as in [0.08, 1.0].")


class RandomResizedCrop(GeometricOp, kw_only=True):
    """Crops a random part and resizes it.

    As in torchvision, it tries a random area and aspect ratio ten times, and then falls back to a centre crop.
    """

    size: Size
    scale: tuple[Positive, Positive] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    p: Probability = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scale_and_ratio(self.scale, self.ratio)

    @property
    def random(self) -> bool:
        return True

    def draw(self, draws: Draws, height: int, width: int) -> Scale:
        return Scale(self._box(draws, height, width), *both_sides(self.size), self.interpolation)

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
