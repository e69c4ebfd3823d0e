"""The `erase` op, which is torchvision's RandomErasing."""

import functools
import math
from statistics import NormalDist
from typing import Any, ClassVar, Literal

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.batches import tree
from batchwell_workers.ops.base import Op, Positive, array_at
from batchwell_workers.ops.fill import Color, in_dtype
from batchwell_workers.ops.image_axes import plane_axes, region
from batchwell_workers.ops.resize import check_scale_and_ratio
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability


class Erase(Op, kw_only=True):
    """Overwrites a random rectangle. It takes channels-first images too, since it often comes last."""

    takes_picture: ClassVar[bool] = True
    field: str = "image"
    p: Probability = 0.5
    scale: tuple[Probability, Probability] = (0.02, 0.33)
    ratio: tuple[Positive, Positive] = (0.3, 3.3)
    value: Color | Literal["random"] = 0

    def __post_init__(self) -> None:
        check_scale_and_ratio(self.scale, self.ratio)

    @property
    def random(self) -> bool:
        return True

    def rectangle(self, draws: Draws, height: int, width: int) -> tuple[slice, slice] | None:
        """Return the rows and the columns to erase, or None if ten tries give none that fits."""
        for _ in range(10):
            area = height * width * draws.uniform(*self.scale)
            aspect = math.exp(draws.uniform(*map(math.log, self.ratio)))
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = draws.integer(0, height - rows), draws.integer(0, width - columns)
                return slice(top, top + rows), slice(left, left + columns)
        return None

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, pixels = array_at(sample, self.field)
        axes = plane_axes(pixels.shape, self, self.field)
        if (rectangle := self.rectangle(draws, *(pixels.shape[axis] for axis in axes))) is None:
            return sample
        pixels = pixels.copy(order="K")
        part = pixels[region(axes, *rectangle)]
        part[...] = _noise(part, draws) if self.value == "random" else self._constant(pixels, axes, self.value)
        return tree.put(sample, path, pixels)

    def _constant(self, pixels: Array, axes: tuple[int, int], value: Color) -> Array:
        constant = in_dtype("value", value, pixels)
        channels = 1 if pixels.ndim == 2 else pixels.shape[-3 if axes[1] == -1 else -1]
        if constant.size not in (1, channels):
            raise ConfigError(f"value is {value}, but the image has {counted(channels, 'channel')}. Give one for each.")
        return constant.reshape(-1, 1, 1) if constant.size > 1 and axes[1] == -1 else constant


def _noise(like: Array, draws: Draws) -> Array:
    """Return standard normal values for floats, and otherwise values that cover the dtype's range evenly."""
    dtype = np.dtype("<u2") if like.dtype.kind == "f" else like.dtype
    words = draws.many_bits(-(-like.size * dtype.itemsize // 8))
    bits: Array = words.view(dtype)[: like.size].reshape(like.shape)
    return _normal_quantiles().take(bits) if like.dtype.kind == "f" else bits


@functools.cache
def _normal_quantiles() -> Array:
    return np.array([NormalDist().inv_cdf((at + 0.5) / 2**16) for at in range(2**16)], np.float32)
