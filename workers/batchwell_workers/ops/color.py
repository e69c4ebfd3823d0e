"""Ops on an image's colours."""

import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import ArrayOp, Op, Spread, array_at, ends
from batchwell_workers.ops.image_axes import check_channels_last, each_image, image_size
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability

_LUMA = (19595, 38470, 7471)  # Pillow's weights for red, green and blue, in 65536ths
_USUAL = {"hue": 0.03, "saturation": 0.2, "value": 0.1}
_TINY = np.float32(1e-12)
_PEAKS = np.array([0, 2, 4], np.float32)[:, None, None]  # the hues of red, green and blue, in sixths of a turn
_BLOCK = 24_000  # pixels that are jittered at a time, so that the planes stay in the CPU's cache


def _with_channels(rows: Array, op: "ArrayOp | ColorJitter", counts: tuple[int, ...]) -> Array:
    rows, field = rows[..., None] if op.lacks_channels(rows.shape[1:]) else rows, op.field
    check_channels_last(rows.shape[1:], field)
    rows = rows[..., None] if rows.ndim == 3 else rows
    if rows.ndim not in (4, 5) or rows.shape[-1] not in counts or rows.dtype.kind not in "uf":
        raise ConfigError(f"field {field!r} is {rows.dtype} {rows.shape[1:]}; this op needs RGB, as H×W×3 or T×H×W×3.")
    return rows


def refuse_bgr(hints: DisplayHints | None) -> None:
    if hints and hints.is_bgr:
        raise ConfigError("it expects RGB. Put bgr after it.")


class Gray(ArrayOp, kw_only=True):
    takes_picture: ClassVar[bool] = True
    channels: Literal[1, 3] = 1
    p: Probability = 1.0

    def __post_init__(self) -> None:
        if self.p < 1 and self.channels == 1:
            raise ConfigError(f"p is {self.p}, so grey images must stack with the others. Set channels = 3.")

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        refuse_bgr(display_hints.get(self.field))

    def change(self, rows: Array) -> Array:
        rows = _with_channels(rows, self, (1, 3))
        if rows.shape[-1] == 1:
            luma: Any = rows[..., 0]
        elif rows.dtype.kind == "f":
            luma = sum(rows[..., at] * np.float32(weight / 65536) for at, weight in enumerate(_LUMA))
        else:
            wide: Any = np.uint32 if rows.itemsize <= 2 else np.uint64  # with room for the weights' 16 bits
            luma = sum((rows[..., at].astype(wide) * weight for at, weight in enumerate(_LUMA)), wide(0x8000)) >> 16
        return np.stack([np.asarray(luma).astype(rows.dtype)] * self.channels, -1)


class Bgr(ArrayOp, kw_only=True):
    takes_picture: ClassVar[bool] = True

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        hints = display_hints.get(self.field, DisplayHints()).undone_by(lambda pixels: pixels[..., ::-1])
        display_hints[self.field] = hints._replace(is_bgr=not hints.is_bgr)

    def change(self, rows: Array) -> Array:
        rows = _with_channels(rows, self, (3,))
        return np.stack([rows[..., at] for at in (2, 1, 0)], -1)


class Solarize(ArrayOp, kw_only=True):
    """Inverts the values from `threshold` up, which by default is the middle of the scale."""

    takes_picture: ClassVar[bool] = True
    threshold: Annotated[float, msgspec.Meta(ge=0)] | None = None
    p: Probability = 0.5

    def change(self, rows: Array) -> Array:
        full = full_scale(rows, self.field, "solarize")
        if self.threshold is not None and (self.threshold > full or (full > 1 and 0 < self.threshold < 1)):
            raise ConfigError(f"threshold is {self.threshold:g}, and the pixels run from 0 to {full}. Use that scale.")
        return solarized(rows, full / 2 if self.threshold is None else self.threshold)


def solarized(pixels: Array, threshold: float) -> Array:
    if pixels.dtype.kind == "f":
        return np.where(pixels >= threshold, 1 - pixels, pixels)
    inverted: Array = pixels ^ -(pixels >= math.ceil(threshold)).astype(pixels.dtype)  # -1 has all bits set
    return inverted


def full_scale(pixels: Array, field: str, op: str) -> int:
    """Return the value of white."""
    if pixels.dtype.kind not in "uf":
        raise ConfigError(f"field {field!r} is {pixels.dtype}; {op} needs uint8, uint16 or floats in [0, 1].")
    if pixels.dtype.kind == "f" and not -1e-3 <= pixels.min() <= pixels.max() <= 1.001:
        raise ConfigError(f"field {field!r} has floats outside [0, 1]. Put {op} before normalize.")
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


class ColorJitter(Op, kw_only=True):
    takes_picture: ClassVar[bool] = True
    field: str = "image"
    hue: Spread | None = None
    saturation: Spread | None = None
    value: Spread | None = None
    brightness: Spread | None = None
    contrast: Spread | None = None
    p: Probability = 1.0

    def __post_init__(self) -> None:
        centres = {"hue": 0, "saturation": 1, "value": 0, "brightness": 1, "contrast": 1}
        given = {name: getattr(self, name) for name in centres if getattr(self, name) is not None} or _USUAL
        least = {"hue": -0.5, "value": -1}
        self._ranges = [
            ends(name, given.get(name, 0.0), centre, least.get(name, 0)) for name, centre in centres.items()
        ]

    @property
    def random(self) -> bool:
        return super().random or any(low < high for low, high in self._ranges)

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        refuse_bgr(display_hints.get(self.field))

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, pixels = array_at(sample, self.field)
        shape, pixels = pixels.shape, _with_channels(pixels[None], self, (1, 3))[0]
        image_size(pixels, self.field)
        full = full_scale(pixels, self.field, "color_jitter")
        hue, saturation, value, brightness, contrast = (draws.uniform(*limits) for limits in self._ranges)
        # Contrast scales around the mean of the whole window, so that a colour changes alike in all frames.
        offset = (1 - contrast) * brightness * float(pixels.mean()) if contrast != 1 else 0.0

        def change(image: Array) -> Array:
            out, lines = np.empty(image.shape, image.dtype), max(_BLOCK // image.shape[1], 1)
            for top in range(0, len(image), lines):
                planes = np.moveaxis(image[top : top + lines], -1, 0)
                planes = planes.astype(np.int16 if image.dtype == np.uint8 else np.float32, order="C")
                if len(planes) == 3 and (hue, saturation, value) != (0, 1, 0):
                    planes = _shift_hsv(planes, hue, saturation, value * full, full)
                else:
                    planes = planes.astype(np.float32, copy=False) + value * full
                planes *= brightness * contrast
                planes += offset + (0.5 if full > 1 else 0)
                for channel, plane in enumerate(planes.clip(0, full, out=planes).astype(image.dtype, copy=False)):
                    out[top : top + lines, :, channel] = plane
            return out

        return tree.put(sample, path, each_image(pixels, change).reshape(shape))


def _shift_hsv(planes: Array, hue: float, saturation: float, value: float, full: float) -> Array:
    """Shift the hue and the value, and scale the saturation, of red, green and blue planes. Return float32 planes."""
    red, green, blue = planes
    high = np.maximum(np.maximum(red, green), blue)
    chroma = high - np.minimum(np.minimum(red, green), blue)
    sixths = _choose(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = _choose(high == red, green - blue, sixths).astype(np.float32, copy=False)
    high, chroma = high.astype(np.float32, copy=False), chroma.astype(np.float32, copy=False)
    sixths /= chroma + _TINY  # the hue, in sixths of a turn from red
    sixths += 6 * hue
    depth = chroma * saturation
    depth /= high + _TINY
    depth.clip(-np.inf, 1, out=depth)
    if value or full == 1:
        high = np.clip(high + value, 0, full)
    depth *= high
    away: Array = sixths - _PEAKS
    if abs(hue) < 1 / 8:  # then no hue is a whole turn from a peak, and none is over 4 from green's
        np.abs(away, out=away)
        for plane in away[::2]:
            np.minimum(plane, 6 - plane, out=plane)
    else:
        away -= 6 * np.rint(away / 6)
        np.abs(away, out=away)
    away -= 1
    away.clip(0, 1, out=away)
    away *= depth
    np.subtract(high, away, out=away)
    return away


def _choose(condition: Array, chosen: Array, other: Array) -> Array:
    """Compute np.where, whose branches are slow on a photo. For whole numbers, arithmetic gives the same result."""
    if chosen.dtype.kind == "f":
        return np.where(condition, chosen, other)
    chosen -= other
    chosen *= condition
    chosen += other
    return chosen
