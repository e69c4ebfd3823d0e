"""The `pad` op, which brings rows of varying length to one length and adds their true lengths as a field."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.batches.columns import Padding, Unpadded
from batchwell_workers.batches.empty_boxes import no_boxes
from batchwell_workers.ops.base import LengthLimit, Op, array_at, with_fields
from batchwell_workers.order.rng import Draws
from batchwell_workers.usercode.context import Context

Length = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]


class Pad(Op, kw_only=True):
    """Pads the first axis of one or more fields to `length`, or to the batch's longest row if `length` is not set."""

    ends_measuring: ClassVar[bool] = True
    field: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=64)] = "tokens"
    length: Length | None = None
    multiple: Length = 1
    value: int | float = 0
    side: Literal["right", "left"] = "right"
    truncate: bool = False
    lengths: str | None = None
    mask: str | None = None

    def __post_init__(self) -> None:
        self._fields = list(dict.fromkeys(self.field)) if isinstance(self.field, list) else [self.field]
        self._boxes: list[str] = []
        if len(self._fields) > 1 and (self.lengths or self.mask):
            raise ConfigError("lengths and mask each name one field. Give that field a `pad` of its own.")
        if self.length is None and self.truncate:
            raise ConfigError("truncate needs a length.")
        if self.length and self.length % self.multiple:
            raise ConfigError(f"length is {self.length}, which is no multiple of {self.multiple}.")

    def open(self, context: Context) -> None:
        super().open(context)
        self._boxes = [field for field in self._fields if context.annotations.get(field) == "boxes"]

    @property
    def waits_for_batch(self) -> bool:
        return not self.length

    @property
    def length_fields(self) -> dict[str, str]:
        """For each padded field, the name of the field that holds its true lengths."""
        return {field: self.lengths or length_field(field) for field in self._fields}

    def renamed(self, name: str) -> str | None:
        return None if name in self._fields else name

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        for field in self._fields:
            if (hints := display_hints.get(field, DisplayHints())).is_time_last:
                raise ConfigError(f"it pads the first axis, and {field!r} has the time last. Give log_mel `seconds`.")
            is_left = hints.is_padded_left or self.side == "left"
            display_hints[field] = hints._replace(is_padded_left=is_left, lengths=self.lengths or length_field(field))

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        items = self.length or -(-limit.items // self.multiple) * self.multiple
        return limit._replace(items=items) if limit.field in self._fields else limit

    def __call__(self, sample: Any, draws: Draws) -> Any:
        for field in self._fields:
            sample = self._pad_field(sample, field)
        return sample

    def _pad_field(self, sample: Any, field: str) -> Any:
        path = tree.path_to(sample, field)
        if isinstance(leaf := tree.get(sample, path), str):
            raise ConfigError(f"field {field!r} is text. Turn it into numbers first, with `tokenize` or a `call` op.")
        row = np.zeros(0, np.int64) if isinstance(leaf, list) and not leaf else _row(sample, field, leaf)
        if field in self._boxes and row.shape == (0,):
            row = row.reshape(0, 4) if isinstance(leaf, np.ndarray) else no_boxes()
        if self.length and len(row) > self.length and not self.truncate:
            raise ValueError(f"field {field!r} has {len(row)} items, over length = {self.length}; set truncate = true")
        row = row[: self.length]
        added: dict[str, Any] = {self.lengths or length_field(field): len(row)}
        if self.mask:
            added[self.mask] = self._padded(field, np.ones(len(row), np.bool_), 0)
        sample = tree.put(sample, path, self._padded(field, row, self.value))
        return with_fields(sample, added, "Name another with `lengths` or `mask`.")

    def _padded(self, field: str, row: Array, value: float) -> Array | Unpadded:
        if row.dtype.kind in "biu" and row.size and np.array(value).astype(row.dtype) != value:
            raise ConfigError(f"value is {value}, which field {field!r}, of {row.dtype}, cannot hold. Cast it first.")
        padding = Padding(value, self.multiple, self.side == "left")
        return padding.stack([row], self.length)[0] if self.length else Unpadded(row, padding)


def length_field(field: str) -> str:
    """Return the name of the field that holds the true length of a padded one."""
    return f"{field.replace('/', '_')}_length"


def _row(sample: Any, field: str, leaf: Any) -> Array:
    row = tree.to_array(list(leaf), field) if isinstance(leaf, list) else array_at(sample, field)[1]
    if not row.ndim:
        raise ConfigError(f"field {field!r} is one number, so it has no length to pad.")
    return row
