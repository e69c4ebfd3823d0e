"""A batch's fields before they are written. Each field knows its size, and is copied only once, into the frame."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError


class Column:
    """A field whose rows all have one shape. `shape` includes the batch axis.

    This class is not an ABC, because isinstance checks on an ABC are slow.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def write(self, out: Array) -> None:
        """Fill `out`, which has this dtype and shape."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return out


class Stack(Column):
    def __init__(self, rows: Sequence[Array]) -> None:
        self.rows = rows
        self.dtype, self.shape = rows[0].dtype, (len(rows), *rows[0].shape)

    def write(self, out: Array) -> None:
        for at, row in enumerate(self.rows):
            out[at] = row


class Whole(Column):
    def __init__(self, array: Array) -> None:
        self._array = array
        self.dtype, self.shape = array.dtype, array.shape

    def write(self, out: Array) -> None:
        out[...] = self._array


class Ragged:
    """Rows that keep their own shapes."""

    def __init__(self, rows: Sequence[Array], dtype: np.dtype[Any]) -> None:
        self.rows, self.dtype = rows, dtype
        self.nbytes = sum(row.size for row in rows) * dtype.itemsize

    def write(self, out: Array) -> None:
        """Fill the flat array `out`."""
        at = 0
        for row in self.rows:
            if row.size:
                out[at : at + row.size].reshape(row.shape)[...] = row
                at += row.size


class Values:
    """Text, bytes and None, which travel in the header."""

    def __init__(self, rows: list[Any], is_lone: bool = False) -> None:
        self.rows, self.is_lone = rows, is_lone  # a lone value is repeated for each row, but the trainer gets it once


class Padding(NamedTuple):
    value: float
    multiple: int
    left: bool

    def stack(self, rows: Sequence[Array], length: int | None = None) -> Array:
        return np.asarray(Padded(rows, self, length))


class Padded(Column):
    """Rows that are padded as they are written: to `length`, or else to the longest row."""

    def __init__(self, rows: Sequence[Array], padding: Padding, length: int | None = None) -> None:
        self._rows, self._padding, longest = rows, padding, max(rows, key=len)
        length = length or -(-len(longest) // padding.multiple) * padding.multiple
        self.dtype, self.shape = longest.dtype, (len(rows), length, *longest.shape[1:])
        self._value = np.full((), padding.value, self.dtype)

    @property
    def items(self) -> int:
        """The sum of the rows' lengths before padding."""
        return sum(map(len, self._rows))

    def write(self, out: Array) -> None:
        for place, row in zip(out, self._rows, strict=True):
            start = len(place) - len(row) if self._padding.left else 0
            place[:start] = place[start + len(row) :] = self._value
            if len(row):
                place[start : start + len(row)] = row


class Unpadded:
    """A row that will be padded once the batch's longest row is known."""

    def __init__(self, row: Array, padding: Padding) -> None:
        self.row, self.padding, self.nbytes = row, padding, row.nbytes

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise ConfigError("a `pad` without `length` must be the last op on its field. Move it, or give it a length.")


Field = Column | Ragged | Values


def rows_of(field: Field | Array) -> Sequence[Any] | Array:
    return field.rows if isinstance(field, Ragged | Values) else np.asarray(field)
