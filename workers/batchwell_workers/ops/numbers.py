"""Ops on an array's scale, dtype and layout."""

import numpy as np

from batchwell._wire.frame import BFLOAT16, DTYPES, Array, widen_bfloat16
from batchwell._wire.normalization import Normalization
from batchwell.errors import ConfigError, suggest
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import ArrayOp
from batchwell_workers.ops.image_axes import check_channels_last


class Normalize(ArrayOp, kw_only=True):
    """Converts to float32 and normalizes.

    uint8 and uint16 are first scaled to [0, 1], the scale of `mean` and `std`.
    """

    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        self._normalization = Normalization(self.field, self.mean, self.std, self.range)

    def change(self, rows: Array) -> Array:
        rows = widen_bfloat16(rows)
        scale, shift = (factor.astype(np.float32) for factor in self._normalization.factors(rows.dtype))
        if rows.dtype.kind == "f":
            self._check_scale(rows)
        out = flat = rows.astype(np.float32, order="C")
        if len(shape := self._normalization.shape_for(rows.shape)) > 1:
            scale, shift = scale.reshape(shape), shift.reshape(shape)
        elif scale.size > 1 and rows.ndim > 2:  # merge the last two axes: an axis of 3 is slow
            flat = out.reshape(*rows.shape[:-2], rows.shape[-2] * scale.size)
            scale, shift = np.tile(scale, rows.shape[-2]), np.tile(shift, rows.shape[-2])
        flat *= scale
        flat += shift
        return out

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        display_hints[self.field] = display_hints.get(self.field, DisplayHints()).undone_by(self._undo)

    def _undo(self, pixels: Array) -> Array:
        """Undo the normalization of channels-last values. Values that were uint8 come back in [0, 1]."""
        scale, shift = self._normalization.scale, self._normalization.shift
        restored: Array = (pixels - shift) / scale if scale.size in (1, pixels.shape[-1]) else pixels
        return restored

    def _check_scale(self, rows: Array) -> None:
        """Reject floats that look like pixels in [0, 255].

        Floats are not rescaled, so pixels that were cast to float first would come out 255 times too large.
        """
        expects_unit = np.max(np.abs(self.mean or 0)) <= 1 and np.max(self.std or 1) <= 1
        is_image = rows.ndim > 2 and rows.size > 0
        if expects_unit and is_image and 32 < (high := rows.max()) <= 255 and rows.min() >= 0:
            raise ConfigError(
                f"field {self.field!r} is {rows.dtype} and reaches {high:g}, but only uint8 and uint16 are scaled to "
                "[0, 1]. Put normalize before any cast, or give mean and std on the field's own scale."
            )


class Cast(ArrayOp, kw_only=True):
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ConfigError(f"dtype {self.dtype!r} is unknown. {suggest(self.dtype, DTYPES)}")

    def change(self, rows: Array) -> Array:
        rows, dtype = widen_bfloat16(rows), DTYPES[self.dtype]
        if rows.dtype.kind == "c" and dtype.kind != "c":
            raise ConfigError(f"field {self.field!r} is complex, and {self.dtype} would drop its imaginary part.")
        if dtype == BFLOAT16:
            return _to_bfloat16(rows)
        if dtype.kind in "iu" and rows.size and not np.can_cast(rows.dtype, dtype):
            low, high, limits = rows.min().item(), rows.max().item(), np.iinfo(dtype)
            if not (limits.min - 1 < low and high < limits.max + 1):
                raise ConfigError(
                    f"field {self.field!r} runs from {low} to {high}, which {self.dtype} cannot hold. Use a wider one."
                )
        try:
            with np.errstate(over="raise"):
                return rows.astype(dtype, copy=False)
        except FloatingPointError:
            raise ConfigError(
                f"field {self.field!r} has values that {self.dtype} cannot hold. Use a wider one."
            ) from None


def _to_bfloat16(rows: Array) -> Array:
    """Round to the nearest bfloat16, with ties to even, as torch does."""
    values = rows.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16).view(BFLOAT16)


class ChannelsFirst(ArrayOp, kw_only=True):
    """Transposes H×W×C to C×H×W, a window to T×C×H×W, and H×W to 1×H×W."""

    def change(self, rows: Array) -> Array:
        if rows.ndim not in (3, 4, 5):
            raise ConfigError(f"field {self.field!r} has shape {rows.shape[1:]}; an image is H×W, H×W×C or T×H×W×C.")
        rows = rows[..., None] if self.lacks_channels(rows.shape[1:]) else rows
        check_channels_last(rows.shape[1:], self.field)
        return rows[:, None] if rows.ndim == 3 else np.moveaxis(rows, -1, -3)
