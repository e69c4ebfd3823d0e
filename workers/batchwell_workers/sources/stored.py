"""Gathers the rows of a stored array, which may lie in several shards."""

import ast
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from batchwell._wire.frame import DTYPE_NAMES, Array
from batchwell_workers.batches.columns import Column, Values
from batchwell_workers.order.permutation import Ids
from batchwell_workers.storage.mapped import JoinedParts


def dtype_to_text(dtype: np.dtype[Any]) -> str:
    return repr(np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype)))


def dtype_from_text(text: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))


class Part(Protocol):
    """Consecutive rows of a stored array, such as the rows in one shard."""

    rows: int

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None: ...


class Stored:
    """One array, joined over all shards. Each shard has its own dtype, since widths and byte orders may differ."""

    def __init__(
        self, parts: Sequence[tuple[Part, str]], row_shape: Iterable[int], dtype: np.dtype[Any] | None = None
    ) -> None:
        dtypes = {text: dtype_from_text(text) for text in {text for _, text in parts}}
        self._parts, self.row_shape = [(part, dtypes[text]) for part, text in parts], tuple(row_shape)
        self.shards = JoinedParts(part.rows for part, _ in parts)
        widest = max(dtypes.values(), key=lambda dtype: (dtype.hasobject, dtype.itemsize))
        self.dtype = widest.newbyteorder("<") if dtype is None else dtype

    def take(self, ids: Ids, out: Array) -> None:
        self.shards.take(lambda at, own, rows: self._parts[at][0].take(self._parts[at][1], own, rows), ids, out)

    def gather(self, ids: Ids, text: Callable[[bytes], Any] = bytes) -> Any:
        """Return the rows `ids` as a column. `text` converts each byte string."""
        column = _Gather(self, ids)
        return column if self.dtype in DTYPE_NAMES else _converted(np.asarray(column), text)


class _Gather(Column):
    """Rows that are copied directly from their file into the batch's frame."""

    def __init__(self, stored: Stored, ids: Ids) -> None:
        self._stored, self._ids = stored, ids
        self.dtype, self.shape = stored.dtype, (len(ids), *stored.row_shape)

    def write(self, out: Array) -> None:
        self._stored.take(self._ids, out)


def _converted(rows: Array, text: Callable[[bytes], Any]) -> Any:
    if rows.dtype.names:
        return {name: _converted(rows[name], text) for name in rows.dtype.names}
    if rows.dtype.kind in "OSU":
        return Values(rows.tolist() if rows.dtype.kind == "U" else np.frompyfunc(text, 1, 1)(rows).tolist())
    return rows.astype(np.int64) if rows.dtype.kind in "mM" else rows
