"""The `drop_boxes` op, which removes the boxes that a crop has ruined."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import msgspec

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.ops.annotations import checked_boxes
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.box_rows import UnlistedSearch, first_boxes, keep_rows, per_box_fields, ragged_with_boxes
from batchwell_workers.ops.box_visibility import visibility
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability
from batchwell_workers.usercode.context import Context


class DropBoxes(Op, kw_only=True):
    """Drops the boxes that are too small or too much cut away, with their rows in the other per-box fields."""

    costly: ClassVar[bool] = False
    min_size: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    min_visible: Probability = 0.0
    fields: list[str] = []  # noqa: RUF012 (msgspec copies it)

    def __post_init__(self) -> None:
        self._unlisted = UnlistedSearch()

    def open(self, context: Context) -> None:
        self._annotations, self._image = context.annotations, context.annotated

    @property
    def ragged_fields(self) -> Collection[str]:
        return ragged_with_boxes(self._annotations, self.fields)

    def changes(self, field: str) -> bool:
        return field != self._image

    def __call__(self, sample: Any, draws: Draws) -> Any:
        if (name := first_boxes(sample, self._annotations)) is None:
            raise ConfigError('the sample has no boxes. Name them in `annotations`, as in { bbox = "boxes" }.')
        if tree.get(sample, path := tree.path_to(sample, name)) is None:
            return sample
        is_kept = shorter_sides(tree.get(sample, path), name) >= self.min_size
        if self.min_visible:
            is_kept &= visibility(sample, path) >= self.min_visible - 1e-6
        in_step = per_box_fields(sample, name, self._annotations, self.fields)
        self._unlisted.warn(sample, in_step)
        return keep_rows(sample, in_step, is_kept)


def shorter_sides(leaf: Any, name: str) -> Array:
    """Return each box's width or height, whichever is less."""
    boxes = checked_boxes(leaf, name, (0, 0))
    if boxes.ndim != 2:
        raise ConfigError(f"field {name!r} has shape {boxes.shape}; this op needs the N×4 boxes of a single image.")
    sides: Array = (boxes[:, 2:4] - boxes[:, :2]).min(1)
    return sides
