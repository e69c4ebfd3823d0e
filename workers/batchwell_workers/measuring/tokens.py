"""Collects the tokens of documents for `pack`, and stores them in the narrowest types that hold them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import counted
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import rows_of
from batchwell_workers.measuring.field_meter import required_field
from batchwell_workers.order.packing import narrowest
from batchwell_workers.protocol.spec import IGNORED, PackSpec, labels_of
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.token_store import Column
from batchwell_workers.usercode.context import Needed

MAX_DOCUMENT = 2**32 - 1  # tokens
LOSS_MASKS = ("completion_mask", "assistant_masks")

# A label is stored as one of these codes, or as its value plus 2. So the usual labels take one byte, or no column.
_OWN_TOKEN, NO_LABEL = 0, 1
_MAX_VALUE = 2**63 - 3  # so that its code fits int64
_ABSENT = np.zeros(0, np.int64)


def fields_read(pack: PackSpec, subset_by: str | None = None) -> Needed:
    """Return the fields of a sample that a packed stream looks at."""
    optional = dict.fromkeys([labels_of(pack.field), "labels", *LOSS_MASKS, "attention_mask"])
    return Needed((pack.field, *pack.carry, *filter(None, [subset_by])), tuple(optional))


def decode_labels(codes: Array, ids: Array) -> Array:
    return np.where(
        codes == _OWN_TOKEN, ids, np.where(codes == NO_LABEL, IGNORED, np.where(codes > 0, codes - 2, codes))
    )


class TokenMeter:
    def __init__(self, pack: PackSpec, skips: bool) -> None:
        self._pack, self._skips = pack, skips
        self._required, self._optional = fields_read(pack)
        self._names = [*self._required, *self._optional]
        self._lengths: list[Array] = []
        self._blocks: dict[str, list[Array]] = {name: [] for name in ("input_ids", "labels", *pack.carry)}

    def take(self, sample: Any) -> list[Array]:
        if self._pack.field == "input_ids" and _is_bare(sample):
            sample = {"input_ids": sample}
        return [self._array(name, self._leaf(sample, name)) for name in self._names]

    def take_columns(self, columns: Any) -> Sequence[Any]:
        if not isinstance(columns, Mapping | tuple):
            columns = {self._pack.field: columns}
        leaves = [self._leaf(columns, name) for name in self._names]
        if any(isinstance(leaf, dict | tuple) for leaf in leaves):
            raise ValueError("a field holds several fields")  # `take` words the error
        rows = [None if leaf is None else rows_of(leaf) for leaf in leaves]
        count = len(next(own for own in rows if own is not None))
        arrays = [
            [_ABSENT] * count if own is None else self._arrays(n, own) for n, own in zip(self._names, rows, strict=True)
        ]
        return list(zip(*arrays, strict=True))

    def _leaf(self, sample: Any, name: str) -> Any:
        if (path := tree.find(sample, name)) is not None:
            return tree.get(sample, path)
        if name not in self._required:
            return None
        fix = " Add a `tokenize` or `chat` op, or name the field of ids in pack." if name == self._pack.field else ""
        return required_field(sample, name, self._skips, fix)

    def _arrays(self, name: str, rows: Sequence[Any] | Array) -> Sequence[Array] | Array:
        is_flat = isinstance(rows[0], np.ndarray) and rows[0].ndim == 1  # a source gives all rows one kind
        return rows if is_flat else [self._array(name, row) for row in rows]

    def _array(self, name: str, leaf: Any) -> Array:
        """Return a field as a flat array. An optional one that is no list, such as a class, counts as absent."""
        if isinstance(leaf, np.ndarray) and leaf.ndim == 1:
            return leaf
        is_list = isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0
        if not is_list and name not in self._required:
            return _ABSENT
        if not is_list:
            fix = ". Add a `tokenize` op" if isinstance(leaf, str) else ""
            raise ValueError(f"field {name!r} is {leaf!r:.60}, not a list of numbers{fix}")
        try:
            array = np.array(leaf) if isinstance(leaf, list | tuple) else tree.to_array(leaf, name)
        except ValueError:
            raise ValueError(f"field {name!r} is {leaf!r:.60}, not a flat list of numbers") from None
        if array.ndim != 1 and array.shape[:-1] != (1,):  # a tokenizer gives one row if it is asked for tensors
            raise ValueError(f"field {name!r} has the shape {array.shape}; it must be a flat list")
        return array.reshape(-1)

    def add(self, taken: Sequence[Any]) -> None:
        rows = dict(zip(self._names, zip(*taken, strict=True), strict=True))
        lengths = _lengths(rows[self._pack.field])
        if lengths.max() > MAX_DOCUMENT:
            raise ValueError(f"the document has {lengths.max():,} tokens; the limit is {MAX_DOCUMENT:,}")
        ids = _whole(self._pack.field, np.concatenate(rows[self._pack.field]))
        if ids.size and ids.min() < 0:
            raise ValueError(f"field {self._pack.field!r} holds {ids.min()}, and a token id cannot be negative")
        masks = [
            mask for mask, length in zip(rows["attention_mask"], lengths.tolist(), strict=True) if len(mask) == length
        ]
        if masks and not np.concatenate(masks).all():
            raise ValueError("its attention_mask has zeros, so it is padded already. Tokenize it without padding")
        block = {"input_ids": ids, "labels": self._label_codes(rows, lengths, ids)}
        for name in self._pack.carry:
            _check_lengths(name, _lengths(rows[name]), lengths, self._pack.field)
            values = np.concatenate([row for row in rows[name] if len(row)] or [_ABSENT])
            block[name] = values.astype("<f4") if values.dtype.kind == "f" else _whole(name, values)
        self._lengths.append(lengths)
        for name, values in block.items():
            self._blocks[name].append(values if values.dtype.kind == "f" else narrowest(values))

    def _label_codes(self, rows: Mapping[str, Sequence[Array]], lengths: Array, ids: Array) -> Array:
        codes = np.zeros(len(ids), np.int64)
        if (own := labels_of(self._pack.field)) != "labels":
            rows = {**rows, "labels": [a if len(a) else b for a, b in zip(rows[own], rows["labels"], strict=True)]}
        for name in ("labels", *LOSS_MASKS):
            if (given := _lengths(rows[name])).any():
                _check_lengths(name, given[given > 0], lengths[given > 0], self._pack.field)
                places, values = np.repeat(given > 0, lengths), _whole(name, np.concatenate(rows[name]))
                if name == "labels":
                    other = np.where(values == IGNORED, NO_LABEL, np.where(values >= 0, values + 2, values))
                    codes[places] = np.where(values == ids[places], _OWN_TOKEN, other)
                else:
                    codes[places] = np.where(values == 0, NO_LABEL, codes[places])
        return codes

    def finish(self, out: EntryWriter) -> tuple[Array, dict[str, Column]]:
        columns = {}
        for name, blocks in self._blocks.items():
            if blocks and (name != "labels" or any(block.any() for block in blocks)):
                is_float = any(block.dtype.kind == "f" for block in blocks)
                values = np.concatenate(blocks, dtype="<f4", casting="unsafe") if is_float else np.concatenate(blocks)
                columns[name] = Column(values.dtype.str, out.write_aligned(values.data))
        return narrowest(np.concatenate([_ABSENT, *self._lengths])), columns


def _is_bare(sample: Any) -> bool:
    """Whether a sample is only its list of ids, as the items of a data set of token lists are."""
    if isinstance(sample, list | tuple):
        return not sample or isinstance(sample[0], int | np.integer)
    return getattr(sample, "ndim", 0) > 0


def _lengths(rows: Sequence[Array]) -> Array:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _check_lengths(name: str, lengths: Array, expected: Array, field: str) -> None:
    if (odd := np.flatnonzero(lengths != expected)).size:
        items, tokens = counted(int(lengths[odd[0]]), "item"), counted(int(expected[odd[0]]), "token")
        raise ValueError(f"field {name!r} has {items}, and {field!r} has {tokens}")


def _whole(name: str, values: Array) -> Array:
    """Return the values as int64. Raise ValueError if one is not a whole number that int64 holds exactly."""
    if values.dtype.kind not in "biuf":
        raise ValueError(f"field {name!r} holds {values[:3].tolist()!s:.60}, and needs whole numbers that fit int64")
    if values.dtype.kind == "f" or values.dtype.itemsize == 8:
        is_float = values.dtype.kind == "f"
        is_odd = (np.abs(values) > 2**53) | (values != np.trunc(values)) if is_float else values > _MAX_VALUE
        if is_odd.any():
            raise ValueError(f"field {name!r} holds {values[is_odd][0]}, and needs whole numbers that fit int64")
    return values.astype(np.int64, copy=False)
