"""Chooses which of a file's named arrays become fields, and checks that shards agree on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from batchwell._wire.frame import DTYPE_NAMES
from batchwell.errors import ConfigError, counted, some, suggest
from batchwell_workers.storage import layout
from batchwell_workers.storage.index import IndexBuilder

T = TypeVar("T")

MAX_ARRAYS = 1024  # fields of one source

Fields = list[str] | dict[str, str] | None


class Outline(NamedTuple):
    """The dtype and shape of one array in one file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    items: str | None = None  # the dtype of the numbers, if each row is a variable-length list of numbers

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OSUT" and self.items is None

    @property
    def kind(self) -> tuple[Any, ...]:
        """The properties that must be equal in all shards."""
        return self.dtype.kind == "U" if self.is_text else self.dtype.newbyteorder("<"), self.shape[1:], self.items


def named_fields(fields: Fields, known: Iterable[str], where: str) -> dict[str, str]:
    """Return the `fields` key as a map of new name to stored name."""
    known = list(known)
    chosen = fields if isinstance(fields, dict) else {name: name for name in (known if fields is None else fields)}
    if not chosen:
        raise ConfigError(f"{where} has no fields to serve." if fields is None else "fields is empty.")
    if missing := sorted(set(chosen.values()) - set(known)):
        raise ConfigError(f"{where} has no {missing[0]!r}. {suggest(missing[0], known)}")
    return chosen


def _choose_arrays(found: Mapping[str, Outline], fields: Fields, where: str, index: IndexBuilder) -> dict[str, str]:
    """Choose the arrays that have a row for each sample, and return a map of field name to stored name.

    Much shorter arrays are left out with a note.
    """
    chosen = named_fields(fields, found, where)
    by_length: dict[int | None, list[str]] = defaultdict(list)
    for name in chosen.values():
        by_length[found[name].shape[0] if found[name].shape else None].append(name)
    rows = max((length for length in by_length if length is not None), default=0)

    def outweigh(names: list[str]) -> bool:
        """Whether these short arrays are the real data, as a few images and labels are beside many class names."""
        short, long = (sum(math.prod(found[name].shape) for name in each) for each in (names, by_length[rows]))
        are_names = all(found[name].is_text for name in by_length[rows])
        return len(names) > len(by_length[rows]) and are_names and short > long

    def is_aside(length: int | None, names: list[str]) -> bool:
        """Whether these shorter arrays may be left out, as a scalar or a list of class names may."""
        outnumbered = len(names) < len(by_length[rows]) or all(found[name].is_text for name in names)
        is_tiny = (length or 0) * 20 <= rows and not any(map(layout.split_of, names)) and not outweigh(names)
        return fields is None and (length is None or is_tiny or (length * 2 <= rows and outnumbered))

    others = {length: names for length, names in by_length.items() if length != rows}
    if rows not in by_length or not all(is_aside(*other) for other in others.items()):
        lengths = "; ".join(
            f"{some(names)}: {counted(length, 'row') if length else 'no rows'}" for length, names in by_length.items()
        )
        groups = [name.partition("/")[0] for name in chosen.values() if layout.split_of(name.rpartition("/")[0])]
        groups.sort(key=lambda name: layout.split_of(name) not in layout.TRAIN_NAMES)
        fix = f'group = "{groups[0]}"' if groups else "`fields` to those of one length"
        raise ConfigError(f"the arrays of {where} differ in length ({lengths}). In a .toml config's source, set {fix}.")
    if aside := [f"{name} (shape {found[name].shape})" for names in others.values() for name in names]:
        index.note(f"left out {some(aside, 5)}: the other arrays of {where} have {counted(rows, 'row')}.")
    if len(by_length[rows]) > MAX_ARRAYS:
        raise ConfigError(
            f"{where} has {len(by_length[rows])} arrays, and each would be a field; the limit is {MAX_ARRAYS}. "
            'If each is one sample, read them with type = "dataset"; if each group is an episode, set group = "NAME/*".'
        )
    return {new: name for new, name in chosen.items() if name in by_length[rows]}


def _check_shard(first: Mapping[str, Outline], other: Mapping[str, Outline], names: list[str], pair: str) -> int:
    """Check that a shard has the same arrays as the first shard, and return its number of rows.

    `pair` names the two shards in messages.
    """
    for name in names:
        if name not in other:
            raise ConfigError(f"{pair} differ: only the first has {name!r}. Serve them apart, or set `fields`.")
        if first[name].kind != other[name].kind or not other[name].shape:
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
    elif dtype.kind == "V" and dtype.itemsize <= 2:
        raise ConfigError(
            f"{name} is raw bytes ({dtype}), which is how bfloat16 and float8 are saved: the file does not say which. "
            "Convert it to float32 before saving it, or leave it out with `fields`."
        )
    elif dtype.kind not in "SU" and dtype.newbyteorder("<") not in DTYPE_NAMES:
        raise ConfigError(f"{name} is {dtype}, which a batch cannot hold. Leave it out with `fields`.")


def as_shards(contents: list[dict[str, T]]) -> list[dict[str, T]]:
    """Group files into shards.

    If no two files share an array's name, they form one shard with all their arrays. Otherwise each file is a shard.
    """
    merged = {name: array for content in contents for name, array in content.items()}
    return [merged] if len(merged) == sum(map(len, contents)) else contents


def join_shards(
    shards: list[tuple[str, dict[str, Outline]]], fields: Fields, index: IndexBuilder
) -> tuple[dict[str, str], list[int]]:
    """Check that the named shards agree. Return a map of field name to stored name, and each shard's row count."""
    (first_name, first), *_ = shards
    chosen = _choose_arrays(first, fields, first_name, index)
    if fields is None and len(set(filter(None, map(layout.split_of, chosen)))) > 1:
        index.note(f"{some(list(chosen), 6)} look like splits, but are served side by side. Set `fields` or `group`.")
    lengths = [_check_shard(first, other, list(chosen.values()), f"{first_name} and {name}") for name, other in shards]
    if len(shards) > 1:
        if fields is None and (lone := [name for name, outline in first.items() if not outline.shape]):
            raise ConfigError(
                f"{first_name} holds the single value {lone[0]!r}, so each file may be one sample rather than many "
                'rows. If it is, read them with type = "dataset". If not, name the arrays to join in `fields`.'
            )
        if fields is None and (more := sorted({name for _, other in shards for name in other} - first.keys())):
            index.note(f"left out {some(more)}, which {first_name} lacks.")
        index.note(f"the rows of {some([name for name, _ in shards])} are joined end to end.")
    return chosen, lengths
