"""Finds and checks the axes of an image: H×W, H×W×C or C×H×W, or a window of such frames."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.ops.base import Op, array_at


def image_size(pixels: Array, field: str) -> tuple[int, int]:
    """Check that `pixels` is a channels-last image or window, and return its height and width."""
    if pixels.ndim not in (2, 3, 4):
        raise ConfigError(f"field {field!r} has shape {pixels.shape}; an image is H×W, H×W×C or T×H×W×C.")
    check_channels_last(pixels.shape, field)
    if not pixels.size:
        raise ValueError(f"field {field!r} is an empty image, of shape {pixels.shape}")
    return size_of(pixels)


def size_of(pixels: Array) -> tuple[int, int]:
    height, width = pixels.shape[-3:-1] if pixels.ndim > 2 else pixels.shape
    return height, width


def _looks_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-3] <= 4 < min(shape[-2:])


def check_channels_last(shape: tuple[int, ...], field: str) -> None:
    if _looks_channels_first(shape):
        raise ConfigError(
            f"field {field!r} has shape {shape}, which looks channels-first. Image ops need the channels "
            "last: put channels_first, or a ToTensor, after them and only once."
        )


def plane_axes(shape: tuple[int, ...], op: Op, field: str) -> tuple[int, int]:
    """Return the axes of the height and the width, counted from the end, for an op that takes either layout."""
    if len(shape) not in (2, 3, 4):
        raise ConfigError(f"field {field!r} has shape {shape}; an image is H×W, H×W×C or C×H×W, or a window of them.")
    is_channels_last = len(shape) > 2 and not (op.lacks_channels(shape) or _looks_channels_first(shape))
    return (-3, -2) if is_channels_last else (-2, -1)


def region(axes: tuple[int, int], rows: slice, columns: slice) -> tuple[Any, ...]:
    """Return the index of a rectangle in an image whose `plane_axes` are `axes`."""
    return (..., rows, columns) if axes[1] == -1 else (..., rows, columns, slice(None))


def each_image(pixels: Array, change: Callable[[Array], Array]) -> Array:
    """Apply a function of one H×W×C image to H×W, H×W×C or a window."""
    if pixels.ndim == 2:
        return change(pixels[..., None])[..., 0]
    return change(pixels) if pixels.ndim == 3 else np.stack([change(image) for image in pixels])


def image_at(sample: Any, op: Op, field: str) -> tuple[list[Any], tuple[int, ...], Array]:
    """Return an image's path, its shape, and its checked pixels, in which a grey window has an axis of channels."""
    path, given = array_at(sample, field)
    pixels = given[..., None] if op.lacks_channels(given.shape) else given
    image_size(pixels, field)
    return path, given.shape, pixels
