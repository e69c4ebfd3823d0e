"""A mask from the convex hull of keypoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import Op, array_at
from batchwell_workers.ops.image_axes import image_at, size_of
from batchwell_workers.order.rng import Draws

_SLACK = 1e-3  # in pixels, so that a pixel centre on the outline counts as inside


class HullMask(Op, kw_only=True):
    """Makes a mask from the convex hull of keypoints.

    Keypoints are K×2, or N×K×2 for several hulls. In a window, they may have an axis of frames in front.
    """

    field: str = "image"
    keypoints: str = "keypoints"
    mask: str = "mask"

    @property
    def new_fields(self) -> list[str]:
        return [self.mask]

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        display_hints[self.mask] = DisplayHints("mask")

    def __call__(self, sample: Any, draws: Draws) -> Any:
        pixels, points = image_at(sample, self, self.field)[2], array_at(sample, self.keypoints)[1]
        size = size_of(pixels)
        if not isinstance(sample, Mapping):
            raise ConfigError("the sample is a tuple, which a named mask cannot join. Give it names with `rename`.")
        if points.ndim < 2 or points.shape[-1] < 2:
            raise ConfigError(f"field {self.keypoints!r} has shape {points.shape}; keypoints are K×2.")
        if points.shape[-1] == 3 and points[..., 2].any() and np.isin(points[..., 2], (0, 1, 2)).all():
            points = np.where(points[..., 2:] > 0, points, np.nan)  # COCO marks an unlabelled point with 0
        if pixels.ndim < 4:
            mask = _hulls(points, *size)
        elif points.ndim == 2 or len(points) == len(pixels):
            mask = np.stack([_hulls(points if points.ndim == 2 else points[at], *size) for at in range(len(pixels))])
        else:
            frames = counted(len(points), "frame")
            raise ValueError(f"field {self.keypoints!r} has {frames}, and its window has {len(pixels)}")
        return tree.put(sample, [self.mask], mask)


def _hulls(points: Array, height: int, width: int) -> Array:
    inside, rows, columns = np.zeros((height, width), np.bool_), np.arange(height), np.arange(width)
    for group in points[..., :2].reshape(-1, points.shape[-2], 2).astype(np.float64) if points.size else []:
        known = sorted((y, x) for x, y in group[np.isfinite(group).all(1)].tolist())
        if known:
            left, right = _side(known, rows), -_side(sorted((y, -x) for y, x in known), rows)
            is_spanned = (rows >= known[0][0] - _SLACK) & (rows <= known[-1][0] + _SLACK)
            inside |= is_spanned[:, None] & (columns >= left[:, None] - _SLACK) & (columns <= right[:, None] + _SLACK)
    return inside.view(np.uint8)


def _side(points: list[tuple[float, float]], rows: Array) -> Array:
    """Return the hull's smallest x in each row.

    `points` are (y, x) pairs in ascending order. This is one half of the monotone chain algorithm.
    """
    ys: list[float] = []
    xs: list[float] = []
    for y, x in points:
        if ys and y == ys[-1]:
            continue
        while len(ys) > 1 and (xs[-1] - xs[-2]) * (y - ys[-2]) >= (x - xs[-2]) * (ys[-1] - ys[-2]):
            del ys[-1], xs[-1]
        ys.append(y)
        xs.append(x)
    side: Array = np.interp(rows, ys, xs)
    return side
