"""The `pad` op, which brings rows of varying length to one length and adds their true lengths as a field."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Padding, Unpadded
from batchwell_workers.batches.empty_boxes import no_boxes
from batchwell_workers.ops.base import Op, array_at
from batchwell_workers.order.rng import Draws
from batchwell_workers.usercode.context import Context

Length = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]


class Pad(Op, kw_only=True):
    """Pads a field's first axis to `length`, or to the batch's longest row if `length` is not set."""

    ends_measuring: ClassVar[bool] = True
    field: str = "tokens"
    length: Length | None = None
    multiple: Length = 1
    value: int | float = 0
    side: Literal["right", "left"] = "right"
    truncate: bool = False
    lengths: str | None = None
    mask: str | None = None

    def __post_init__(self) -> None:
        self._is_boxes = False
        if self.length is None and self.truncate:
            raise ConfigError("truncate needs a length.")
        if self.length and self.length % self.multiple:
            raise ConfigError(f"length is {self.length}, which is no multiple of {self.multiple}.")

    def open(self, context: Context) -> None:
        super().open(context)
        self._is_boxes = context.annotations.get(self.field) == "boxes"

    @property
    def waits_for_batch(self) -> bool:
        return not self.length

    def renamed(self, name: str) -> str | None:
        return None if name == self.field else name

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path = tree.path_to(sample, self.field)
        if isinstance(leaf := tree.get(sample, path), str):
            raise ConfigError(f"field {self.field!r} is text. Turn it into numbers first, with a `call` op.")
        row = np.zeros(0, np.int64) if isinstance(leaf, list) and not leaf else self._row(sample, leaf)
        if self._is_boxes and row.shape == (0,):
            row = row.reshape(0, 4) if isinstance(leaf, np.ndarray) else no_boxes()
        if self.length and len(row) > self.length and not self.truncate:
            raise ValueError(
                f"field {self.field!r} has {len(row)} items, over length = {self.length}; set truncate = true"
            )
        row = row[: self.length]
        added: dict[str, Any] = {self.lengths or f"{self.field.replace('/', '_')}_length": len(row)}
        if self.mask:
            added[self.mask] = self._padded(np.ones(len(row), np.bool_), 0)
        sample = tree.put(sample, path, self._padded(row, self.value))
        if isinstance(sample, list | tuple):
            return (*sample, *added.values())
        sample = sample if isinstance(sample, Mapping) else {tree.LONE: sample}
        if taken := sample.keys() & added.keys():
            raise ConfigError(f"the sample has a field {taken.pop()!r} already. Name another with `lengths` or `mask`.")
        return {**sample, **added}

    def _row(self, sample: Any, leaf: Any) -> Array:
        row = tree.to_array(list(leaf), self.field) if isinstance(leaf, list) else array_at(sample, self.field)[1]
        if not row.ndim:
            raise ConfigError(f"field {self.field!r} is one number, so it has no length to pad.")
        return row

    def _padded(self, row: Array, value: float) -> Array | Unpadded:
        if row.dtype.kind in "biu" and row.size and np.array(value).astype(row.dtype) != value:
            raise ConfigError(
                f"value is {value}, which field {self.field!r}, of {row.dtype}, cannot hold. Cast it first."
            )
        padding = Padding(value, self.multiple, self.side == "left")
        return padding.stack([row], self.length)[0] if self.length else Unpadded(row, padding)
