"""Bending an image smoothly, by a random grid."""

from typing import Annotated

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.ops.fill import Fill
from batchwell_workers.ops.remap import Remap, RemapOp
from batchwell_workers.order.rng import Draws

_STEEPEST = 0.4  # the limit for grid × amount, at which displacement changes by under 0.8 pixels per pixel
_ROUNDS = 200


class Bend(Remap):
    """Reads each pixel from its own position plus a displacement, which is a cubic B-spline over the grid."""

    def __init__(self, size: tuple[int, int], border: Fill | None, knots: Array) -> None:
        super().__init__(*size, border)
        self._knots = knots  # x and y, by row and column

    def _weights(self, places: Array, side: int) -> Array:
        cells = self._knots.shape[1] - 3
        distance = np.abs(np.clip(places / side, 0, 1)[..., None] * cells + 1 - np.arange(cells + 3))
        weights: Array = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
        return weights

    def origins(self) -> tuple[Array, Array]:
        x, y = np.arange(self.width, dtype=np.float32), np.arange(self.height, dtype=np.float32)
        down = self._weights(y + 0.5, self.height).astype(np.float32)
        # einsum rather than a matrix product, whose last bits depend on the machine's BLAS.
        lines = np.einsum("crk,xk->crx", self._knots, self._weights(x + 0.5, self.width)).astype(np.float32, order="C")
        dx, dy = np.einsum("yr,crx->cyx", down, lines)
        return dx + x, dy + y[:, None]

    def points(self, xy: Array) -> Array:
        """Return where each point moves to, by inverting the displacement with fixed-point iteration."""
        moved = xy
        for _ in range(_ROUNDS):
            across, down = self._weights(moved[..., 0], self.width), self._weights(moved[..., 1], self.height)
            miss = xy - np.einsum("...r,crk,...k->...c", down, self._knots, across) - moved
            moved = moved + miss
            if not (np.abs(miss) > 1e-3).any():
                break
        return moved


class Warp(RemapOp, kw_only=True):
    grid: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    amount: Annotated[float, msgspec.Meta(ge=0)] = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid * self.amount > _STEEPEST + 1e-9:
            raise ConfigError(
                f"amount is {self.amount}, a share of the image's side, which could fold a grid of {self.grid} over "
                f"itself. Use {_STEEPEST / self.grid:.3g} at most, or a smaller grid."
            )

    @property
    def random(self) -> bool:
        return super().random or self.amount > 0

    def draw(self, draws: Draws, height: int, width: int) -> Bend:
        count = self.grid + 3
        knots = np.array([draws.uniform(-self.amount, self.amount) for _ in range(2 * count * count)])
        return Bend(
            (height, width), self._border, knots.reshape(2, count, count) * np.array([width, height])[:, None, None]
        )
