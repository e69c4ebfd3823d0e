"""The base class of sources that serve rows. A sample is one row, or with `window` several consecutive rows."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Column, Ragged, Values, Whole, rows_of
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import ColumnSource, split_rows
from batchwell_workers.sources.windows import Windowed, Windows
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.passes import SourceFile

_BLOCK = 1 << 16
_USUAL_LABELS = ("label", "labels", "y", "target", "class")


class RowParams(Windowed, frozen=True, kw_only=True):
    fields: list[str] | dict[str, str] | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.window and (self.key, self.stride, self.gap) != (None, 1, 1):
            raise ConfigError("key, stride and gap say how windows are made, and need a window.")


P = TypeVar("P", bound=RowParams)


class RowSource(ColumnSource[P]):
    @abstractmethod
    def scan_rows(self, index: IndexBuilder) -> Sequence[int]:
        """Build the index, and return the number of rows in each file."""

    @abstractmethod
    def open_rows(self, index: Index) -> None: ...

    @abstractmethod
    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        """Like `gather`, but takes row numbers. If `only` names a field, the other fields may be left out."""

    @abstractmethod
    def describe_shard(self, shard: int, rows: range, samples: int) -> SourceFile:
        """Describe one of the shards whose rows `scan_rows` has counted, which has these rows and this many samples."""

    def files(self) -> list[SourceFile]:
        edges = starts(self._lengths)
        ids = np.searchsorted(self.first_rows(np.arange(self._samples)), edges) if self._windows else edges
        rows = itertools.starmap(range, itertools.pairwise(edges.tolist()))
        return list(map(self.describe_shard, itertools.count(), rows, np.diff(ids).tolist()))

    def types(self) -> dict[str, str]:
        fields = tree.leaves_of(self.gather_rows(np.zeros(1, np.int64)))
        return {name: _type_of(field) for name, field in fields.items()}

    def scan(self, index: IndexBuilder) -> int:
        self._lengths = lengths = np.array(self.scan_rows(index), np.int64)
        if not lengths.any():
            raise ConfigError(f"{self.params.path} has no rows.")
        index.add_to_fingerprint(lengths)
        if not self.params.window:
            return int(lengths.sum())
        self.open_rows(index.opened())
        runs = self._runs(lengths[lengths > 0], index)
        return Windows.save(index, *runs, self.params.reach, self.params.stride, "rows")

    def _runs(self, lengths: Array, index: IndexBuilder) -> tuple[Array, Array]:
        """Return the length and the clip of each run. A run ends at the end of a file, and wherever the key changes."""
        if not self.params.key:
            return lengths, np.arange(len(lengths))
        edges, firsts, clips = starts(lengths), [], []
        numbers: dict[Any, int] = {}
        for start in range(0, int(edges[-1]), _BLOCK):
            index.progress(f"reading the key {self.params.key}", start, int(edges[-1]))
            rows = np.arange(max(start - 1, 0), min(start + _BLOCK, edges[-1]))
            keys = self._keys(rows)
            is_first = np.isin(rows, edges) | np.concatenate([[False], keys[1:] != keys[:-1]])
            is_first &= rows >= start
            firsts += rows[is_first].tolist()
            clips += [numbers.setdefault(key, len(numbers)) for key in keys[is_first].tolist()]
        if len(numbers) * 2 < len(firsts):
            values = counted(len(numbers), "value")
            index.note(f"{self.params.key} has {values} in {len(firsts)} runs. Is the data sorted by it?")
        return np.diff([*firsts, edges[-1]]), np.array(clips)

    def _keys(self, rows: Ids) -> Array:
        name = self.params.key or ""
        values = self.field(rows, name)
        keys = values if isinstance(values, np.ndarray) else np.fromiter(values, object, len(values))
        if keys.size != len(rows) or isinstance(keys[0] if keys.dtype == object else 0, list | dict | np.ndarray):
            raise ConfigError(f"the key {name!r} must be one number or one text a row.")
        if (missing := np.flatnonzero((keys != keys) | np.equal(keys, np.array(None)))).size:
            raise ConfigError(f"the key {name!r} is missing in row {rows[missing[0]]}, counted from 0.")
        return keys.reshape(-1)

    def field(self, rows: Ids, name: str) -> Sequence[Any] | Array:
        if tree.find(columns := self.gather_rows(rows[:1]), name) is None:
            missing = tree.missing_field(name, tree.leaves_of(columns))
            raise ConfigError(f"{missing} If it is stored, add it to `fields`.") if self.params.fields else missing
        columns = self.gather_rows(rows, name)
        if isinstance(leaf := tree.get(columns, tree.path_to(columns, name)), dict | tuple):
            raise ConfigError(f"{name!r} holds several fields. Name one of them.")
        return rows_of(leaf)

    def open(self, index: Index) -> None:
        self.open_rows(index)
        self._samples = index.samples
        self._windows = Windows(index) if self.params.window else None
        self.random = self.params.gaps[0] != self.params.gaps[1]
        if self._windows and self.ragged:
            raise ConfigError(
                f"the rows of {min(self.ragged)!r} differ in length, so they make no window. Set `fields`."
            )

    def can_gather(self, ids: Ids) -> bool:
        return not self.random

    def first_rows(self, ids: Ids) -> Ids:
        return self._windows.first_rows(ids) if self._windows else ids

    def rows_at(self, ids: Ids, draws: Draws | None) -> Ids:
        return (self.first_rows(ids)[:, None] + self.params.steps(draws)).reshape(-1) if self._windows else ids

    def gather(self, ids: Ids) -> Any:
        return self.folded(self.gather_rows(self.rows_at(ids, None)))

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        return split_rows(self.folded(self.gather_rows(self.rows_at(np.array([id]), draws))), 1)[0]

    def folded(self, columns: Any) -> Any:
        """Reshape columns of rows into columns of windows, if the source has a `window`."""
        window = self.params.window
        return tree.map_leaves(columns, lambda leaf: _fold(leaf, window)) if window else columns

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        rows = self.first_rows(ids)
        usual = (name for name in _USUAL_LABELS if tree.find(self.gather_rows(rows[:1]), name))
        if not (field := field or next(usual, "")):
            raise ConfigError('no field is called label. Name the one to balance by, as in "balanced:species".')
        return self.field(rows, field)

    def share(self, low: Fraction, high: Fraction) -> Ids | range | None:
        return self._windows.share(low, high) if self._windows else None


def _type_of(field: Any) -> str:
    if isinstance(field, Values):
        return "text or other values"
    return f"lists of {field.dtype}" if isinstance(field, Ragged) else f"{field.dtype}{list(field.shape[1:]) or ''}"


def _fold(field: Any, window: int) -> Column | Values:
    if isinstance(field, Values):
        return Values([field.rows[at : at + window] for at in range(0, len(field.rows), window)])
    assert not isinstance(field, Ragged)
    return _Folded(field if isinstance(field, Column) else Whole(field), window)


class _Folded(Column):
    def __init__(self, rows: Column, window: int) -> None:
        self._rows = rows
        self.dtype, self.shape = rows.dtype, (rows.shape[0] // window, window, *rows.shape[1:])

    def write(self, out: Array) -> None:
        self._rows.write(out.reshape(self._rows.shape))
