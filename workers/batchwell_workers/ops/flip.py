"""The `flip` op, which mirrors an image."""

import sys
from functools import lru_cache
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.ops.geometry import GeometricOp, Move
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability


class Mirror(NamedTuple):
    axis: int | None
    side: int  # the image's length along `axis`

    @property
    def bottom(self) -> int:
        return sys.maxsize

    def image(self, pixels: Array) -> Array:
        if self.axis is None:
            return pixels
        if self.axis == 1 and pixels.dtype == np.uint8 and pixels.shape[2] == 3 and pixels.shape[1] % 8 == 0:
            return _mirror_rgb(pixels)
        return np.flip(pixels, self.axis)

    def mask(self, pixels: Array, is_instance: bool = False) -> Array:
        return self.image(pixels)

    def points(self, xy: Array) -> Array:
        return xy if self.axis is None else np.where([self.axis == 1, self.axis == 0], self.side - xy, xy)


def _mirror_rgb(pixels: Array) -> Array:
    """Compute np.flip(pixels, 1) at a tenth of the cost. NumPy is slow at copying three bytes at a time."""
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
    applies_p: ClassVar[bool] = True
    p: Probability = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"
    swap: list[tuple[int, int]] = []  # noqa: RUF012 (msgspec copies it)

    def __post_init__(self) -> None:
        super().__post_init__()
        named = [at for pair in self.swap for at in pair]
        if len(set(named)) < len(named) or min(named, default=0) < 0:
            raise ConfigError(f"swap is {self.swap}; it lists pairs of keypoints by number from 0, each once.")

    @property
    def random(self) -> bool:
        return 0 < self.p < 1

    def draw(self, draws: Draws, height: int, width: int) -> Mirror:
        axis = int(self.direction == "horizontal")
        return Mirror(axis if draws.uniform() < self.p else None, (height, width)[axis])

    def follow_keypoints(self, points: Array, move: Move) -> Array:
        points = super().follow_keypoints(points, move)
        if self.swap and points.size:
            pairs = np.array(self.swap)
            if points.ndim < 2 or pairs.max() >= points.shape[-2]:
                raise ConfigError(f"swap names keypoint {pairs.max()}, but the keypoints have shape {points.shape}.")
            if isinstance(move, Mirror) and move.axis is not None:
                points[..., pairs, :] = points[..., pairs[:, ::-1], :]
        return points
