"""The `affine` op: random rotation, scaling and shifting about the image's centre."""

import math

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.ops.base import Spread, ends
from batchwell_workers.ops.fill import Fill
from batchwell_workers.ops.remap import Remap, RemapOp
from batchwell_workers.order.rng import Draws


class Turn(Remap):
    def __init__(self, size: tuple[int, int], border: Fill | None, factor: complex, shift: complex) -> None:
        """Points are complex numbers, x + iy, so one multiplication by `factor` both rotates and scales them."""
        super().__init__(*size, border)
        self._factor, self._shift, self._centre = factor, shift, complex(self.width, self.height) / 2

    def origins(self) -> tuple[Array, Array]:
        start = (0.5 + 0.5j - self._centre - self._shift) / self._factor + self._centre - (0.5 + 0.5j)
        across = (start + np.arange(self.width) / self._factor).astype(np.complex64)
        down = (1j * np.arange(self.height)[:, None] / self._factor).astype(np.complex64)
        return across.real + down.real, across.imag + down.imag

    def points(self, xy: Array) -> Array:
        moved = (xy[..., 0] + 1j * xy[..., 1] - self._centre) * self._factor + self._centre + self._shift
        return np.stack([moved.real, moved.imag], -1)


class Affine(RemapOp, kw_only=True):
    rotation: Spread = 10.0
    scale: Spread = 0.05
    shift: Spread = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        shift = ends("shift", self.shift, 0)
        self._ranges = [ends("rotation", self.rotation, 0), ends("scale", self.scale, 1, 0.01), shift, shift]

    @property
    def random(self) -> bool:
        return super().random or any(low < high for low, high in self._ranges)

    def draw(self, draws: Draws, height: int, width: int) -> Turn:
        degrees, scale, across, down = (draws.uniform(*limits) for limits in self._ranges)
        angle = -math.radians(degrees)  # the y axis points down
        factor = scale * complex(math.cos(angle), math.sin(angle))
        return Turn((height, width), self._border, factor, complex(across * width, down * height))
