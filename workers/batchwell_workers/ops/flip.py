"""Mirroring."""

import sys
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from batchwell.frame import Array
from batchwell_workers.ops.base import GeometricOp
from batchwell_workers.params import Probability
from batchwell_workers.rng import Draws


class Mirror(NamedTuple):
    axis: int | None

    @property
    def bottom(self) -> int:
        return sys.maxsize

    def image(self, pixels: Array) -> Array:
        if self.axis is None:
            return pixels
        if self.axis == 1 and pixels.dtype == np.uint8 and pixels.shape[2] == 3 and pixels.shape[1] % 8 == 0:
            return _mirror_rgb(pixels)
        return np.flip(pixels, self.axis)


def _mirror_rgb(pixels: Array) -> Array:
    """np.flip(pixels, 1) at a tenth of the cost: NumPy is slow at copying three bytes at a time."""
    words = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view("<u8")
    backwards = words[:, ::-1].astype(">u8").view(np.uint8).reshape(-1)  # mirrored, but as BGR
    red, green, blue = _channel_masks(backwards.size)
    out = backwards & green
    out[:-2] |= backwards[2:] & red[:-2]
    out[2:] |= backwards[:-2] & blue[2:]
    mirrored: Array = out.reshape(pixels.shape)
    return mirrored


@lru_cache(maxsize=4)
def _channel_masks(size: int) -> tuple[Array, Array, Array]:
    pattern = np.tile(np.array([255, 0, 0], np.uint8), size // 3 + 1)
    return pattern[:size], pattern[2 : size + 2], pattern[1 : size + 1]


class Flip(GeometricOp, kw_only=True):
    p: Probability = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"

    @property
    def random(self) -> bool:
        return 0 < self.p < 1

    def draw(self, draws: Draws, height: int, width: int) -> Mirror:
        return Mirror(int(self.direction == "horizontal") if draws.uniform() < self.p else None)
