"""What the sources of named arrays share: choosing fields, joining shards, and gathering rows."""

import ast
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchwell.errors import ConfigError, suggest
from batchwell.frame import DTYPE_NAMES, Array
from batchwell_workers import files
from batchwell_workers.columns import Column, Values
from batchwell_workers.index import IndexBuilder
from batchwell_workers.mapped import Shards
from batchwell_workers.order import Ids

MAX_ARRAYS = 1024  # fields of one source

Fields = list[str] | dict[str, str] | None


class Outline(NamedTuple):
    """One array of one file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OSUT"


def named_fields(fields: Fields, known: Iterable[str], where: str) -> dict[str, str]:
    """The `fields` key as a map of new name to stored name."""
    known = list(known)
    chosen = fields if isinstance(fields, dict) else {name: name for name in (known if fields is None else fields)}
    if not chosen:
        raise ConfigError(f"{where} has no fields to serve." if fields is None else "fields is empty.")
    if missing := [name for name in chosen.values() if name not in set(known)]:
        raise ConfigError(f"{where} has no {missing[0]!r}. {suggest(missing[0], known)}")
    return chosen


def choose_arrays(found: Mapping[str, Outline], fields: Fields, where: str, index: IndexBuilder) -> dict[str, str]:
    """The arrays that have a row for each sample, by field name. Short ones beside them are only mentioned."""
    chosen = named_fields(fields, found, where)
    by_length: dict[int | None, list[str]] = defaultdict(list)
    for name in chosen.values():
        by_length[found[name].shape[0] if found[name].shape else None].append(name)
    rows = max((length for length in by_length if length is not None), default=0)

    def is_aside(length: int | None, names: list[str]) -> bool:
        outnumbered = len(names) < len(by_length[rows]) or all(found[name].is_text for name in names)
        return fields is None and (length is None or (length * 2 <= rows and outnumbered))

    others = {length: names for length, names in by_length.items() if length != rows}
    if rows not in by_length or not all(is_aside(*other) for other in others.items()):
        lengths = "; ".join(f"{files.some(names)}: {length or 'no'} rows" for length, names in by_length.items())
        raise ConfigError(f"the arrays of {where} differ in length ({lengths}). Name those of one length in `fields`.")
    if aside := [f"{name} (shape {found[name].shape})" for names in others.values() for name in names]:
        index.note(f"left out {files.some(aside, 5)}: the other arrays of {where} have {rows} rows.")
    if len(by_length[rows]) > MAX_ARRAYS:
        raise ConfigError(
            f"{where} has {len(by_length[rows])} arrays, and each would be a field; the limit is {MAX_ARRAYS}. "
            'If each is one sample, read them with type = "dataset".'
        )
    return {new: name for new, name in chosen.items() if name in by_length[rows]}


def check_shard(first: Mapping[str, Outline], other: Mapping[str, Outline], names: list[str], pair: str) -> int:
    """The rows of a further shard, which must hold the same arrays as the first. `pair` names the two."""
    for name in names:
        if name not in other:
            raise ConfigError(f"{pair} differ: only the first has {name!r}. Serve them apart, or set `fields`.")
        kinds = [(one.dtype.kind if one.is_text else one.dtype, one.shape[1:]) for one in (first[name], other[name])]
        if kinds[0] != kinds[1] or not other[name].shape:
            a, b = (f"{one.dtype} {one.shape}" for one in (first[name], other[name]))
            raise ConfigError(f"{pair} differ in {name!r}: {a} and {b}. Shards need one dtype and one row shape.")
    lengths = Counter(other[name].shape[0] for name in names)
    if len(lengths) > 1:
        listed = ", ".join(f"{name}: {other[name].shape[0]}" for name in names)
        raise ConfigError(f"of {pair}, the second has arrays that differ in length ({listed}).")
    return next(iter(lengths))


def check_dtype(dtype: np.dtype[Any], name: str, index: IndexBuilder) -> None:
    if dtype.names:
        for part in dtype.names:
            check_dtype(dtype[part].base, f"{name}/{part}", index)
    elif dtype.kind in "mM":
        index.note(f"{name} is {dtype}, and is served as int64 in that unit.")
    elif dtype.kind not in "SU" and dtype.newbyteorder("<") not in DTYPE_NAMES:
        raise ConfigError(f"{name} is {dtype}, which a batch cannot hold. Leave it out with `fields`.")


def dtype_to_text(dtype: np.dtype[Any]) -> str:
    return repr(np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype)))


def dtype_from_text(text: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))


class Part(Protocol):
    """Some of a stored array's rows."""

    rows: int

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None: ...


class Stored:
    """One array, over all shards. Each part has its own dtype only in that texts differ in width."""

    def __init__(self, parts: list[tuple[Part, np.dtype[Any]]], row_shape: Iterable[int]) -> None:
        self._parts, self.row_shape = parts, tuple(row_shape)
        self.shards = Shards([part.rows for part, _ in parts])
        self.dtype = max((dtype for _, dtype in parts), key=lambda dtype: dtype.itemsize).newbyteorder("<")

    def take(self, ids: Ids, out: Array) -> None:
        self.shards.take(lambda at, own, rows: self._parts[at][0].take(self._parts[at][1], own, rows), ids, out)

    def gather(self, ids: Ids, text: Callable[[bytes], Any] = bytes) -> Any:
        """`text` is what a byte string becomes."""
        column = _Gather(self, ids)
        return column if self.dtype in DTYPE_NAMES else _converted(np.asarray(column), text)


class _Gather(Column):
    """Rows that go from their file into the frame in one copy."""

    def __init__(self, stored: Stored, ids: Ids) -> None:
        self._stored, self._ids = stored, ids
        self.dtype, self.shape = stored.dtype, (len(ids), *stored.row_shape)

    def write(self, out: Array) -> None:
        self._stored.take(self._ids, out)


def _converted(rows: Array, text: Callable[[bytes], Any]) -> Any:
    if rows.dtype.names:
        return {name: _converted(rows[name], text) for name in rows.dtype.names}
    if rows.dtype.kind in "SU":
        if rows.ndim > 1:  # several texts a row are a tuple of fields
            return tuple(_converted(rows[:, at], text) for at in range(rows.shape[1]))
        return Values(rows.tolist() if rows.dtype.kind == "U" else [text(row) for row in rows.tolist()])
    return rows.astype(np.int64) if rows.dtype.kind in "mM" else rows
