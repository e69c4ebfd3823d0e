"""The `letterbox` op, which fits an image into a fixed size without distorting it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from batchwell_workers.formats.images.hints import Shrink
from batchwell_workers.formats.images.resample import Interpolation
from batchwell_workers.ops.base import Size, both_sides, with_fields
from batchwell_workers.ops.crop import Box
from batchwell_workers.ops.fill import Color, PaddingOp
from batchwell_workers.ops.resize import Scale, ScaleAndCrop, shrink_hint
from batchwell_workers.order.rng import Draws


class Letterbox(PaddingOp, kw_only=True):
    """Resizes an image until it just fits `size`, and pads it evenly on both sides, with Ultralytics' rounding."""

    size: Size
    fill: Color | None = None
    scale_up: bool = True
    interpolation: Interpolation = "bilinear"
    original_size: bool = False

    @property
    def new_fields(self) -> Collection[str]:
        return ("original_size",) if self.original_size else ()

    def changes(self, field: str) -> bool:
        return super().changes(field) or field in self.new_fields

    def shrink(self) -> Shrink | None:
        return None if self.original_size else shrink_hint(self.field, self._size_for, self.interpolation)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = both_sides(self.size)
        factor = min(rows / height, columns / width)
        factor = factor if self.scale_up else min(factor, 1)
        return max(round(height * factor), 1), max(round(width * factor), 1)

    def draw(self, draws: Draws, height: int, width: int) -> ScaleAndCrop:
        self._original = height, width
        (rows, columns), inner = both_sides(self.size), self._size_for(height, width)
        frame = Box(-((rows - inner[0]) // 2), -((columns - inner[1]) // 2), rows, columns, self._fill)
        return ScaleAndCrop(Scale(Box(0, 0, height, width), *inner, self.interpolation), frame)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        sample = super().__call__(sample, draws)
        if not self.original_size:
            return sample
        return with_fields(sample, {"original_size": np.array(self._original, np.int64)}, "Rename it or drop it first.")
