"""The `blur` op, which is torchvision's GaussianBlur."""

import math
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.ops.base import Op, both_sides
from batchwell_workers.ops.image_axes import each_image, image_at
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability

Width = Annotated[int, msgspec.Meta(ge=1, le=1001)]
Sigma = Annotated[float, msgspec.Meta(gt=0, le=100)]

_REACH = 4  # in standard deviations. The weights further out add up to under 1e-4, and are left out


class Blur(Op, kw_only=True):
    takes_picture: ClassVar[bool] = True
    field: str = "image"
    kernel_size: Width | Annotated[list[Width], msgspec.Meta(min_length=2, max_length=2)] = 1001
    sigma: Sigma | Annotated[list[Sigma], msgspec.Meta(min_length=2, max_length=2)] = msgspec.field(
        default_factory=lambda: [0.1, 2.0]
    )
    p: Probability = 1.0

    def __post_init__(self) -> None:
        self._sigmas = self.sigma if isinstance(self.sigma, list) else [self.sigma, self.sigma]
        if self._sigmas[0] > self._sigmas[1]:
            raise ConfigError(f"sigma is {self.sigma}; the smaller number comes first.")
        if not all(width % 2 for width in both_sides(self.kernel_size)):
            raise ConfigError(f"kernel_size is {self.kernel_size}; it must be odd.")

    @property
    def random(self) -> bool:
        return super().random or self._sigmas[0] < self._sigmas[1]

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, shape, pixels = image_at(sample, self, self.field)
        if pixels.dtype.kind not in "uf":
            raise ConfigError(f"field {self.field!r} is {pixels.dtype}, which cannot be blended. Cast it to float32.")
        sigma, (across, down) = draws.uniform(*self._sigmas), both_sides(self.kernel_size)

        def blur(image: Array) -> Array:
            blurred = _smooth(_smooth(image.astype(np.float32), 0, down, sigma), 1, across, sigma)
            return (blurred if image.dtype.kind == "f" else np.rint(blurred, out=blurred)).astype(image.dtype)

        return tree.put(sample, path, each_image(pixels, blur).reshape(shape))


def _smooth(image: Array, axis: int, width: int, sigma: float) -> Array:
    """Convolve one axis with a Gaussian. The image is mirrored at its edges."""
    radius, length = min(width // 2, math.ceil(_REACH * sigma)), image.shape[axis]
    weights = [math.exp(-((distance / sigma) ** 2) / 2) for distance in range(radius + 1)]
    total = 2 * sum(weights) - 1
    padded = np.pad(image, [(radius, radius) if at == axis else (0, 0) for at in range(3)], "reflect")

    def shifted(by: int) -> Array:
        return padded[(slice(None),) * axis + (slice(radius + by, radius + by + length),)]

    out: Array = image * np.float32(1 / total)
    pair = np.empty_like(out)
    for distance in range(1, radius + 1):
        np.add(shifted(-distance), shifted(distance), out=pair)
        pair *= np.float32(weights[distance] / total)
        out += pair
    return out
