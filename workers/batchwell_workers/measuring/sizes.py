"""Measures samples for `buckets`: a field's length, a number, or an image's height and width."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._wire.leaves import is_instance
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Column, Unpadded, Values
from batchwell_workers.measuring.field_meter import FieldMeter
from batchwell_workers.ops.image_axes import image_size
from batchwell_workers.runtime import notes

MEASURES = "bucket measures"  # the index's array with the measure of each id
_NUMBER = re.compile(r"\s*\d+([.,]\d+)?\s*")


def unpack_size(measure: Any) -> tuple[Any, Any]:
    """Return the height and the width in an image's measure, or in an array of them."""
    return measure >> 32, measure & 0xFFFFFFFF


def length_of(leaf: Any, axis: int = 0) -> int | None:
    """Return the length of a field's axis, or None if it has no axes."""
    leaf = leaf.row if isinstance(leaf, Unpadded) else leaf
    if getattr(leaf, "ndim", 0) > axis:
        return int(leaf.shape[axis])
    return len(leaf) if isinstance(leaf, list | tuple | str | bytes) else None


class SizeMeter(FieldMeter):
    """A length or an image's size is stored as an integer, and a number as a float, which tells them apart later."""

    def __init__(self, field: str, is_aspect: bool, skips: bool, fix: str) -> None:
        super().__init__(field, skips, fix)
        self._is_aspect = is_aspect

    def take_columns(self, columns: Any) -> Sequence[float]:
        if isinstance(leaf := self._leaf(columns), Column | np.ndarray) and len(leaf.shape) > 1:
            return [self._measure(np.broadcast_to(0, leaf.shape[1:]))] * leaf.shape[0]  # one shape, so none is read
        if isinstance(leaf, Values) and any(isinstance(row, str) and _NUMBER.fullmatch(row) for row in leaf.rows):
            raise ValueError("`take` remarks on such samples")
        return super().take_columns(columns)

    def _measure(self, leaf: Any) -> float:
        if self._is_aspect:
            height, width = self._image_size(leaf)
            return height << 32 | width
        if isinstance(leaf, str) and _NUMBER.fullmatch(leaf):
            notes.count(
                f"field {self._field!r} is a number written as text, and is measured by its count of characters"
            )
        if (length := length_of(leaf)) is not None:
            return length
        if isinstance(leaf, dict) and leaf.keys() == {"bytes", "path"}:
            raise ConfigError(f'{self._field!r} is not decoded. Set audio = ["{self._field}"] on the source.')
        if isinstance(leaf, dict):
            raise ConfigError(
                f"{self._field!r} holds several fields. Name one, as in {self._field}/{next(iter(leaf), '')}."
            )
        if not hasattr(leaf, "__float__") or not 0 <= float(leaf) < math.inf:
            raise ValueError(f"field {self._field!r} is {leaf!s:.60}; buckets need a length, or a number from 0 up")
        return float(leaf)

    def _image_size(self, leaf: Any) -> tuple[int, int]:
        if is_instance(leaf, "PIL.Image", "Image"):
            return leaf.height, leaf.width
        if tree.is_value(leaf) or isinstance(leaf, dict):
            raise ValueError(f"field {self._field!r} is {leaf!r:.60}, not an image")
        return image_size(leaf if isinstance(leaf, np.ndarray) else tree.to_array(leaf, self._field), self._field)

    def _dtype(self) -> str:
        return "<f8" if any(isinstance(measure, float) for measure in self._measures) else "<i8"
