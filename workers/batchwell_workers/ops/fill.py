"""The keys `fill` and `mask_fill`, which set the values that ops use for padding outside the image."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.runtime import notes

Color = float | Annotated[list[float], msgspec.Meta(min_length=1)]

_GREY = 114


class Fill(NamedTuple):
    """The padding values for an image and for a mask.

    The methods may warn or raise, so call them only when something really is padded.
    """

    image: Color | None = 0  # None is the grey that Ultralytics pads with, on the scale of the image's dtype
    mask: int | float | None = None

    def for_image(self, pixels: Array) -> Array:
        """Return the padding for an H×W×C image, as one number or one pixel of the image's dtype."""
        if self.image is None:
            full = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
            return np.array(_GREY * full / 255).astype(pixels.dtype)
        if isinstance(self.image, list) and len(self.image) != pixels.shape[2]:
            raise ConfigError(
                f"fill is {self.image}, but an image that it pads has {counted(pixels.shape[2], 'channel')}. "
                "Give one number, or one for each channel."
            )
        return in_dtype("fill", self.image, pixels)

    def for_mask(self, pixels: Array, is_instance: bool = False) -> Array:
        """Return the padding for a mask, in its dtype. Warn if `mask_fill` is not set, since 0 is usually a class."""
        if is_instance:
            return np.zeros((), pixels.dtype)
        if self.mask is None:
            notes.add(
                "an op pads a mask with 0, which a loss takes for class 0. Set mask_fill on each op that pads: to the "
                "index that the loss ignores, such as mask_fill = 255, or mask_fill = 0 if that is meant."
            )
        return in_dtype("mask_fill", self.mask or 0, pixels)


def in_dtype(key: str, value: Color, pixels: Array) -> Array:
    with np.errstate(invalid="ignore"):
        converted = np.array(value).astype(pixels.dtype)
    if pixels.dtype.kind in "biu" and (converted != value).any():
        raise ConfigError(
            f"{key} is {value}, which a field of {pixels.dtype} cannot hold. Choose a value that it can hold, "
            "or put a `cast` of that field first."
        )
    return converted


class PaddingOp(GeometricOp, kw_only=True):
    """A geometric op whose result may reach outside the image."""

    fill: Color | None = 0
    mask_fill: int | float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fill = Fill(self.fill, self.mask_fill)

    @property
    def keys_without_effect(self) -> Collection[str]:
        return ("mask_fill",) if self.mask_fill == 0 else ()  # mask_fill = 0 only silences the warning
