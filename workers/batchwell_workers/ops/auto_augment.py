"""RandAugment and TrivialAugment, with the transformations and the magnitudes of torchvision's."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from PIL import ImageEnhance, ImageOps

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.color import refuse_bgr, solarized
from batchwell_workers.ops.crop import Box
from batchwell_workers.ops.fill import PaddingOp
from batchwell_workers.ops.geometry import Move
from batchwell_workers.ops.image_axes import each_image, image_at
from batchwell_workers.ops.linear import Linear, Shear, with_pillow
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability


class Limits(NamedTuple):
    """The strongest setting of each kind of transformation."""

    shear: float
    shift: float  # a share of the side, or pixels if it is above 1
    degrees: float
    enhancement: float
    dropped_bits: int


_MOVES = ("shear_x", "shear_y", "shift_x", "shift_y", "rotate")
_ENHANCERS: dict[str, Any] = {
    "brightness": ImageEnhance.Brightness,
    "color": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
}
TRANSFORMATIONS = ("identity", *_MOVES, *_ENHANCERS, "posterize", "solarize", "autocontrast", "equalize")


class AutoAugment(PaddingOp, kw_only=True):
    """An op that applies transformations that it draws from TRANSFORMATIONS. Annotations follow those that move."""

    limits: ClassVar[Limits]
    num_magnitude_bins: Annotated[int, msgspec.Meta(ge=2, le=1000)] = 31
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    p: Probability = 1.0

    @property
    def random(self) -> bool:
        return True

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        refuse_bgr(display_hints.get(self.field))

    def lines(self, draws: Draws) -> None:
        return None

    def magnitudes(self, draws: Draws) -> list[int]:
        """Return the bin of each transformation's magnitude."""
        raise NotImplementedError

    def choose(self, draws: Draws) -> list[tuple[str, float]]:
        """Return each transformation's name, and its strength from -1 to 1."""
        return [
            (
                TRANSFORMATIONS[draws.integer(0, len(TRANSFORMATIONS) - 1)],
                magnitude / (self.num_magnitude_bins - 1) * (-1 if draws.integer(0, 1) else 1),
            )
            for magnitude in self.magnitudes(draws)
        ]

    def __call__(self, sample: Any, draws: Draws) -> Any:
        sample = self.pass_over(sample)
        for name, strength in self.choose(draws):
            sample = self.transform(sample, name, strength)
        return sample

    def transform(self, sample: Any, name: str, strength: float) -> Any:
        path, shape, pixels = image_at(sample, self, self.field)
        if pixels.dtype != np.uint8 or (pixels.ndim > 2 and pixels.shape[-1] not in (1, 3)):
            raise ConfigError(
                f"field {self.field!r} is {pixels.dtype} {shape}; this op needs uint8 with 1 or 3 channels. "
                "Put it before normalize and cast."
            )
        if name in _MOVES:
            return self.move(sample, lambda height, width: self._move(name, strength, height, width))
        if name == "identity":
            return sample
        return tree.put(sample, path, each_image(pixels, self._recolor(name, strength)).reshape(shape))

    def _move(self, name: str, strength: float, height: int, width: int) -> Move:
        limits = self.limits
        if name.startswith("shear"):
            shear = limits.shear * strength
            matrix: tuple[float, ...] = (1, shear, 0, 0, 1, 0) if name == "shear_x" else (1, 0, 0, shear, 1, 0)
            return Shear(height, width, self._fill, matrix, self.interpolation)
        if name == "rotate":
            angle, x, y = -math.radians(limits.degrees * strength), width / 2, height / 2
            cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
            matrix = (cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y)
            return Linear(height, width, self._fill, matrix, self.interpolation)
        side = width if name == "shift_x" else height
        shift = -int(limits.shift * (side if limits.shift < 1 else 1) * strength)
        return Box(*((0, shift) if name == "shift_x" else (shift, 0)), height, width, self._fill)

    def _recolor(self, name: str, strength: float) -> Callable[[Array], Array]:
        if name in _ENHANCERS:
            return with_pillow(lambda image: _ENHANCERS[name](image).enhance(1 + self.limits.enhancement * strength))
        if name == "posterize":
            bits = round(8 - self.limits.dropped_bits * abs(strength))
            return lambda pixels: pixels & np.uint8(256 - 2 ** (8 - bits))
        if name == "solarize":
            return lambda pixels: solarized(pixels, 255 * (1 - abs(strength)))
        return with_pillow(ImageOps.autocontrast if name == "autocontrast" else ImageOps.equalize)


class RandAugment(AutoAugment, kw_only=True):
    limits: ClassVar[Limits] = Limits(shear=0.3, shift=150 / 331, degrees=30, enhancement=0.9, dropped_bits=4)
    num_ops: Annotated[int, msgspec.Meta(ge=0, le=100)] = 2
    magnitude: Annotated[int, msgspec.Meta(ge=0)] = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.magnitude >= self.num_magnitude_bins:
            raise ConfigError(
                f"magnitude is {self.magnitude}; it must be below num_magnitude_bins, which is "
                f"{self.num_magnitude_bins}."
            )

    def magnitudes(self, draws: Draws) -> list[int]:
        return [self.magnitude] * self.num_ops


class TrivialAugment(AutoAugment, kw_only=True):
    limits: ClassVar[Limits] = Limits(shear=0.99, shift=32, degrees=135, enhancement=0.99, dropped_bits=6)

    def magnitudes(self, draws: Draws) -> list[int]:
        return [draws.integer(0, self.num_magnitude_bins - 1)]
