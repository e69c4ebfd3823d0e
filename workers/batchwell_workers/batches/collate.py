"""Collates samples into the fields of a batch."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import msgpack
import numpy as np

from batchwell._wire.frame import DTYPE_NAMES, Array
from batchwell.errors import ConfigError, SampleError, printable
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Column, Field, Padded, Ragged, Stack, Unpadded, Values, Whole, rows_of

_INT64 = range(-(2**63), 2**63)


class Collated(NamedTuple):
    structure: Any
    fields: dict[str, Field]


class Row(NamedTuple):
    """One flattened sample. Each leaf is an array, a Python number, or a header value (see `tree.is_value`)."""

    structure: Any
    leaves: dict[str, Any]
    resized: frozenset[str] = frozenset()  # ragged fields that user code may have brought to a fixed length


def to_row(sample: Any, ragged: Collection[str]) -> Row:
    structure, leaves = tree.flatten(sample, lambda name, node: name in ragged)
    for name, leaf in leaves.items():
        if isinstance(leaf, str | PurePath):
            leaves[name] = printable(str(leaf) if isinstance(leaf, PurePath) else leaf)
        elif isinstance(leaf, list | dict | tuple) and (tree.is_value(leaf) or _is_words(leaf)):
            leaves[name] = _checked_value(leaf, name)
        elif not (tree.is_value(leaf) or type(leaf) in (float, Unpadded) or (type(leaf) is int and leaf in _INT64)):
            leaves[name] = tree.to_array(leaf, name)
    return Row(structure, leaves)


def _is_words(leaf: Any) -> bool:
    return len(leaf) > 0 and all(tree.is_value(item) for item in leaf)


def _checked_value(leaf: Any, name: str) -> Any:
    try:
        msgpack.packb(leaf)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"field {name!r} travels as plain lists and dicts, but holds something else: {error}"
        ) from None
    return leaf if tree.is_value(leaf) else tree.ListValue(leaf)


def stack(rows: Sequence[Row], ids: Sequence[int], ragged: Collection[str]) -> Collated:
    first = rows[0]
    for id, row in zip(ids, rows, strict=True):
        if row.structure != first.structure:
            odd = sorted(row.leaves.keys() ^ first.leaves.keys())
            raise _unequal(
                f"samples {ids[0]} and {id} differ in structure{f': only one has {odd[0]!r}' if odd else ''}. "
                "Give every sample the same fields. A list of varying length must be named in the stream's `ragged`"
            )
    fields = {name: _field(name, [row.leaves[name] for row in rows], ids, name in ragged) for name in first.leaves}
    return Collated(first.structure, fields)


def _field(name: str, leaves: list[Any], ids: Sequence[int], ragged: bool) -> Field:
    if isinstance(leaves[0], Unpadded):
        return _padded(name, leaves, ids)
    if any(isinstance(leaf, list) for leaf in leaves):  # ragged text: turn empty arrays back into empty lists
        leaves = [tree.ListValue() if getattr(leaf, "size", 1) == 0 else leaf for leaf in leaves]
    values = [tree.is_value(leaf) for leaf in leaves]
    if all(values):
        return Values(leaves)
    if any(values):
        value, number = values.index(True), values.index(False)
        raise _unequal(
            f"field {name!r} is {leaves[value]!r:.40} in sample {ids[value]} but a number or an array in sample "
            f"{ids[number]}. Give it one kind, with NaN or an empty ragged array for what is missing"
        )
    if not ragged and not any(isinstance(leaf, np.ndarray) for leaf in leaves):
        return Whole(_numbers(name, leaves))
    arrays: list[Array] = [np.asarray(leaf) for leaf in leaves]
    # The dtype of `np.array([])` or a bare 0 is only a default, so such rows take the dtype of the other rows.
    typed = [at for at, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray) and leaf.size] or [0]
    dtype = arrays[typed[0]].dtype
    for at, array in enumerate(arrays):
        if array.dtype != dtype and array.size:
            if isinstance(leaves[at], np.ndarray) or np.result_type(dtype, leaves[at]) != dtype:
                raise _unequal(
                    f"field {name!r} is {DTYPE_NAMES[dtype]} in sample {ids[typed[0]]} but "
                    f"{DTYPE_NAMES[array.dtype]} in sample {ids[at]}. Give it one dtype, or add a `cast` op"
                )
            arrays[at] = np.array(leaves[at], dtype)
    if ragged:
        return Ragged(arrays, dtype)
    for at, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise _unequal(
                f"field {name!r} has shape {arrays[0].shape} in sample {ids[0]} but {array.shape} in sample "
                f"{ids[at]}. Give it one shape, with a crop, a pad or a resize to [height, width]; or set "
                f'ragged = ["{name}"] to get a list of arrays, or a collate function'
            )
    return Stack([array.astype(dtype, copy=False) for array in arrays])


def _numbers(name: str, leaves: list[Any]) -> Array:
    array = np.array(leaves)
    if array.dtype.kind == "f" and any(type(leaf) is int and float(leaf) != leaf for leaf in leaves):
        raise _unequal(f"field {name!r} has floats, and whole numbers too long for a float. Give it one kind")
    return array


def _padded(name: str, leaves: list[Unpadded], ids: Sequence[int]) -> Field:
    filled = [(id, leaf.row) for id, leaf in zip(ids, leaves, strict=True) if len(leaf.row)]
    if filled:  # check that the rows' items have the same dtype and shape
        _field(name, [row[:1] for _, row in filled], [id for id, _ in filled], False)
    return Padded([leaf.row for leaf in leaves], leaves[0].padding)


def adopt(batch: Any, ids: Sequence[int], ragged: Collection[str]) -> Collated:
    """Return the fields of data that is already batched: a source's columns, or the result of a user's `collate`."""

    if type(batch) is dict and not ragged and all(type(k) is str and isinstance(v, Field) for k, v in batch.items()):
        return Collated({name: name for name in batch}, batch)  # fast path: such a batch costs microseconds

    kept_apart: list[str] = []  # the branches that hold a separate part for each sample

    def is_leaf(name: str, node: Any) -> bool:
        if len(node) == len(ids) and _are_alike(node):
            kept_apart.append("" if node is batch else f"{name}/")
        return name in ragged or _is_words(node) or _is_numbers(node)

    structure, leaves = tree.flatten(batch, is_leaf)
    fields: dict[str, Field] = {}
    for name, leaf in leaves.items():
        is_lone = tree.is_value(leaf) and name.startswith(tuple(kept_apart))
        if tree.is_value(leaf):
            leaf = [leaf] * len(ids)
        elif name in ragged and isinstance(leaf, Column | np.ndarray):
            leaf = list(rows_of(leaf))
        if isinstance(leaf, list | tuple) and (name in ragged or not _is_numbers(leaf)):
            rows = [to_row({name: item}, [name]).leaves[name] for item in leaf]
            named = ids if len(ids) == len(rows) else range(len(rows))
            fields[name] = Values(rows, True) if is_lone else _field(name, rows, named, name in ragged)
        else:
            fields[name] = leaf if isinstance(leaf, Field) else Whole(tree.to_array(leaf, name))
    return Collated(structure, fields)


def _are_alike(parts: Sequence[Any]) -> bool:
    """Return whether the parts look like one item for each sample.

    That is true of the targets from `tuple(zip(*samples))`, and false of a batch's (inputs, labels) pair.
    """
    if len({type(part) for part in parts}) != 1 or any(map(tree.is_value, parts)):
        return False
    if isinstance(parts[0], Mapping):
        return any(all(key in part for part in parts) for key in parts[0])
    return isinstance(parts[0], list) or (isinstance(parts[0], tuple) and len(set(map(len, parts))) == 1)


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and len(node) > 0 and all(isinstance(item, int | float | np.number) for item in node)


def check_ragged(ragged: Collection[str], leaves: Collection[str]) -> None:
    for name in ragged:
        if name not in leaves:
            raise ConfigError(f"ragged: {tree.missing_field(name, leaves)}")


def _unequal(message: str) -> SampleError:
    return SampleError(f"{message}.", "collate_failed")
