"""The `fit_bucket` op, which brings an image to the shape of its aspect bucket."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.images.hints import Shrink
from batchwell_workers.formats.images.resample import Interpolation
from batchwell_workers.measuring.sizes import MEASURES, unpack_size
from batchwell_workers.ops.base import array_at, is_drawn, with_fields
from batchwell_workers.ops.crop import Box
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.ops.image_axes import size_of
from batchwell_workers.ops.resize import Scale, ScaleAndCrop, check_pixels, shrink_hint
from batchwell_workers.order.bucket_edges import Shapes
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context


class FitBucket(GeometricOp, kw_only=True):
    """Resizes and crops an image, and adds the two fields that SDXL takes as conditions."""

    ends_measuring: ClassVar[bool] = True
    applies_p: ClassVar[bool] = True
    crop: Literal["center", "random"] = "center"
    p: Probability = 1.0  # of a random crop in place of a centred one, since every image must get the bucket's shape
    interpolation: Interpolation = "bilinear"

    @property
    def random(self) -> bool:
        return self.crop == "random"

    @property
    def new_fields(self) -> Collection[str]:
        return ("original_size", "crop_top_left")

    def open(self, context: Context) -> None:
        super().open(context)
        if not (context.buckets and context.buckets.size):
            raise ConfigError('it needs buckets = { by = "aspect", size = 1024, rows = 8 } on the same stream.')
        self._shapes = Shapes(context.buckets.size, context.buckets.multiple)
        self._measures: Array | None = None  # stays None in a graph, whose requests have no ids

    def scan(self, index: IndexBuilder | None, place: str) -> str:
        return repr(self._shapes.listed)

    def attach(self, index: Index, place: str) -> None:
        self._measures = index.get(MEASURES)

    def turn_to(self, id: int) -> None:
        if self._measures is not None:
            self._original = unpack_size(int(self._measures[id]))

    def shrink(self) -> Shrink | None:
        if self._measures is None:
            return None
        return shrink_hint(self.field, lambda *size: _covering(size, self._shape_for(size)), self.interpolation)

    def _shape_for(self, size: tuple[int, ...]) -> tuple[int, int]:
        return self._shapes.listed[int(self._shapes.nearest(*size))]

    def lines(self, draws: Draws) -> None:
        return None

    def draw(self, draws: Draws, height: int, width: int) -> ScaleAndCrop:
        # The measured size decides, since an earlier op may have changed this image's shape but not its bucket.
        shape = self._shape_for(self._original)
        covering = _covering((height, width), shape)
        spare = (have - want for have, want in zip(covering, shape, strict=True))
        is_random = self.random and is_drawn(self.p, draws)
        top, left = self._corner = [draws.integer(0, each) if is_random else each // 2 for each in spare]
        return ScaleAndCrop(Scale(Box(0, 0, height, width), *covering, self.interpolation), Box(top, left, *shape))

    def __call__(self, sample: Any, draws: Draws) -> Any:
        if self._measures is None:
            self._original = size_of(array_at(sample, self.field)[1])
        sample = super().__call__(sample, draws)
        added = {"original_size": np.array(self._original, np.int64), "crop_top_left": np.array(self._corner, np.int64)}
        return with_fields(sample, added, "Rename it or drop it first.")


def _covering(size: tuple[int, ...], shape: tuple[int, int]) -> tuple[int, int]:
    """Return the smallest size that has the proportions of `size`, and that covers `shape`."""
    (height, width), (rows, columns) = size, shape
    covering = max(rows, round(height * columns / width)), max(columns, round(width * rows / height))
    check_pixels(height, width, *covering)
    return covering
