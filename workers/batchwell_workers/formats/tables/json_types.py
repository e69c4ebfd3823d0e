"""Choosing a form for each column of a JSON table, from all of its values.

Numbers, text and regular lists get an Arrow type, and an object whose rows share their keys gets a field for each
member. Everything else is served whole, exactly as it was parsed: an Arrow type would add keys and turn 1 into 1.0.
"""

import heapq
import itertools
from collections import defaultdict
from typing import Any

import msgpack
import msgspec
import pyarrow as pa

from batchwell_workers.batches.tree import MAX_FIELD_DEPTH
from batchwell_workers.formats.tables.cells import EXACT

MAX_KEYS = 256  # an object with more keys than this is treated as a mapping, not a record
WHOLE = pa.large_binary()  # values as MessagePack. JSON has no bytes, so nothing else gets this type

_SCALARS = {(): pa.null(), ("str",): pa.large_string(), ("bool",): pa.bool_()}


class JsonType(msgspec.Struct):
    """A summary of the values seen in one column, or at one path inside a column."""

    depth: int = 0
    kinds: set[str] = set()  # the names of their Python types
    largest: int = 0
    has_null: bool = False
    items: "JsonType | None" = None
    lengths: set[int] = set()  # two at most
    members: "dict[str, JsonType]" = {}
    further: "JsonType | None" = None  # for all members past MAX_KEYS
    key_orders: set[tuple[str, ...]] = set()  # two at most
    most_keys: int = 0
    fewest_keys: int = MAX_KEYS

    def see(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        self.has_null |= type(None) in kinds
        self.kinds |= {kind.__name__ for kind in kinds - {type(None)}}
        if self.depth >= MAX_FIELD_DEPTH:
            return
        if int in kinds:
            numbers = values if len(kinds) == 1 else [value for value in values if type(value) is int]
            self.largest = min(max(self.largest, max(numbers), -min(numbers)), 2**63)
        if list in kinds:
            lists = [value for value in values if type(value) is list]
            self.lengths = two_of(self.lengths.union(map(len, lists)))
            self.items = self.items or JsonType(self.depth + 1)
            self.items.see(list(itertools.chain.from_iterable(lists)))
        if dict in kinds:
            self._see_objects([value for value in values if type(value) is dict])

    def _see_objects(self, objects: list[dict[str, Any]]) -> None:
        self.most_keys = max(self.most_keys, *map(len, objects))
        self.fewest_keys = min(self.fewest_keys, *map(len, objects))
        if len(self.key_orders) < 2:
            self.key_orders = two_of(self.key_orders.union(map(tuple, objects)))
        by_key = defaultdict(list)
        for each in objects:
            for key, value in each.items():
                by_key[key].append(value)
        for key, values in by_key.items():
            self._member(key).see(values)

    def _member(self, key: str | None) -> "JsonType":
        if key is not None and (key in self.members or len(self.members) < MAX_KEYS):
            return self.members.setdefault(key, JsonType(self.depth + 1))
        self.further = self.further or JsonType(self.depth + 1)
        return self.further

    def merge(self, other: "JsonType") -> None:
        """Add the summary of a later file, with the same result as if its values had been seen."""
        self.kinds |= other.kinds
        self.has_null |= other.has_null
        self.largest = max(self.largest, other.largest)
        self.lengths = two_of(self.lengths | other.lengths)
        self.key_orders = two_of(self.key_orders | other.key_orders)
        self.most_keys = max(self.most_keys, other.most_keys)
        self.fewest_keys = min(self.fewest_keys, other.fewest_keys)
        if other.items:
            self.items = self.items or JsonType(self.depth + 1)
            self.items.merge(other.items)
        for key, member in other.members.items():
            self._member(key).merge(member)
        if other.further:
            self._member(None).merge(other.further)

    def _inner(self) -> list["JsonType"]:
        return [*self.members.values(), *filter(None, [self.further, self.items])]

    @property
    def can_be_sent(self) -> bool:
        """Whether a batch's frame can hold every value. It cannot hold very deep nesting or very large integers."""
        fits = self.depth < MAX_FIELD_DEPTH and self.largest < 2**63
        return fits and all(inner.can_be_sent for inner in self._inner())

    @property
    def is_nested(self) -> bool:
        return not self.kinds.isdisjoint({"list", "dict"})

    def arrow_type(self, split: bool = False) -> Any:
        """Return the Arrow type to store the values in, or WHOLE if no other type holds them unchanged.

        An object is split into fields if some row has all of its keys, or with `split` in any case.
        """
        if self.kinds == {"dict"} and self.members and not self.further:
            if split or self.most_keys == len(self.members):
                return pa.struct({key: member.arrow_type(split) for key, member in self.members.items()})
        elif (kind := self._leaf_type()) is not None:
            return kind
        return WHOLE

    def _leaf_type(self, lists_above: int = 0, is_regular: bool = True) -> Any:
        """Return the Arrow type of a scalar or of nested lists of scalars, or None if there is none."""
        if self.kinds == {"list"} and self.items:
            if lists_above:  # an array's inner axes have one length
                is_regular &= len(self.lengths) == 1 and 0 not in self.lengths and not self.has_null
            inner = self.items._leaf_type(lists_above + 1, is_regular)
            return None if inner is None else pa.large_list(inner)
        if self.kinds == {"int"}:
            return pa.int64()
        if self.kinds == {"float"} or (self.kinds == {"int", "float"} and is_regular and self.largest <= EXACT):
            return pa.float64()
        return _SCALARS.get(tuple(self.kinds))

    @property
    def is_uniform(self) -> bool:
        """Whether one Arrow type holds the values unchanged. If so, release 0.1.0 served them correctly too."""
        is_record = len(self.key_orders) < 2 and self.key_orders != {()} and not self.further
        return len(self.kinds) < 2 and is_record and self.depth < 16 and all(i.is_uniform for i in self._inner())

    def lacks_keys(self, kind: Any) -> bool:
        """Whether an object that `kind` splits into fields lacks one of them in some row."""
        if not pa.types.is_struct(kind):
            return False
        members = (self.members[field.name].lacks_keys(field.type) for field in kind)
        return self.fewest_keys < len(self.members) or any(members)

    def is_corrected(self, kind: Any) -> bool:
        """Whether release 0.1.0 served different values for a part that `kind` keeps whole."""
        if pa.types.is_struct(kind):
            return any(self.members[field.name].is_corrected(field.type) for field in kind)
        return bool(kind == WHOLE) and not self.is_uniform


def two_of(values: set[Any]) -> set[Any]:
    """Keep the least two values, which is enough to tell whether they are all equal."""
    return set(heapq.nsmallest(2, values))


def to_arrow(values: list[Any], kind: Any) -> Any:
    """Convert `values` to an Arrow array of a type from `JsonType.arrow_type`."""
    if kind == WHOLE:
        return pa.array([None if value is None else msgpack.packb(value) for value in values], kind)
    if not pa.types.is_struct(kind):
        return pa.array(values, kind)
    members = [to_arrow([value.get(field.name) if value else None for value in values], field.type) for field in kind]
    return pa.StructArray.from_arrays(members, fields=list(kind))
