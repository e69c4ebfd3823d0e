"""Choosing a form for each column of a JSON table, from all of its values.

Numbers, text and regular lists get an Arrow type, and an object whose rows share their keys gets a field for each
member. Everything else is served whole, exactly as it was parsed: an Arrow type would add keys and turn 1 into 1.0.
"""

from collections import defaultdict
from typing import Any

import msgpack
import pyarrow as pa

from batchwell._wire.batch import MAX_DEPTH
from batchwell_workers.formats.tables.cells import EXACT

MAX_KEYS = 256  # an object with more keys than this is treated as a mapping, not a record
WHOLE = pa.large_binary()  # values as MessagePack. JSON has no bytes, so nothing else gets this type

_MAX_DEPTH = MAX_DEPTH - 2  # a sample and a batch add a level each
_SCALARS = {(): pa.null(), (str,): pa.large_string(), (bool,): pa.bool_()}


class JsonType:
    """A summary of the values seen in one column, or at one path inside a column."""

    def __init__(self, depth: int = 0) -> None:
        self.kinds: set[type] = set()
        self._depth, self._largest, self._has_null = depth, 0, False
        self._items: JsonType | None = None
        self._lengths: set[int] = set()  # two at most
        self._members: dict[str | None, JsonType] = {}  # None stands for all keys past MAX_KEYS
        self._key_orders: set[tuple[str, ...]] = set()  # two at most
        self._most_keys, self._fewest_keys = 0, MAX_KEYS

    def see(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        self._has_null |= type(None) in kinds
        self.kinds |= kinds - {type(None)}
        if self._depth >= _MAX_DEPTH:
            return
        if int in kinds:
            self._largest = max(self._largest, max(abs(value) for value in values if type(value) is int))
        if list in kinds:
            lists = [value for value in values if type(value) is list]
            self._lengths = set(list(self._lengths.union(map(len, lists)))[:2])
            self._items = self._items or JsonType(self._depth + 1)
            self._items.see([item for value in lists for item in value])
        if dict in kinds:
            self._see_objects([value for value in values if type(value) is dict])

    def _see_objects(self, objects: list[dict[str, Any]]) -> None:
        self._most_keys = max(self._most_keys, *map(len, objects))
        self._fewest_keys = min(self._fewest_keys, *map(len, objects))
        if len(self._key_orders) < 2:
            self._key_orders = set(list(self._key_orders.union(map(tuple, objects)))[:2])
        by_key = defaultdict(list)
        for each in objects:
            for key, value in each.items():
                by_key[key].append(value)
        for key, values in by_key.items():
            name = key if key in self._members or len(self._members) < MAX_KEYS else None
            if name not in self._members:
                self._members[name] = JsonType(self._depth + 1)
            self._members[name].see(values)

    def _inner(self) -> list["JsonType"]:
        return [*self._members.values(), *([self._items] if self._items else [])]

    @property
    def can_be_sent(self) -> bool:
        """Whether a batch's frame can hold every value. It cannot hold very deep nesting or very large integers."""
        fits = self._depth < _MAX_DEPTH and self._largest < 2**63
        return fits and all(inner.can_be_sent for inner in self._inner())

    @property
    def is_nested(self) -> bool:
        return not self.kinds.isdisjoint({list, dict})

    def arrow_type(self, split: bool = False) -> Any:
        """Return the Arrow type to store the values in, or WHOLE if no other type holds them unchanged.

        An object is split into fields if some row has all of its keys, or with `split` in any case.
        """
        if self.kinds == {dict} and self._members and None not in self._members:
            if split or self._most_keys == len(self._members):
                return pa.struct({key: member.arrow_type(split) for key, member in self._members.items()})
        elif (kind := self._leaf_type()) is not None:
            return kind
        return WHOLE

    def _leaf_type(self, lists_above: int = 0, is_regular: bool = True) -> Any:
        """Return the Arrow type of a scalar or of nested lists of scalars, or None if there is none."""
        if self.kinds == {list} and self._items:
            if lists_above:  # an array's inner axes have one length
                is_regular &= len(self._lengths) == 1 and 0 not in self._lengths and not self._has_null
            inner = self._items._leaf_type(lists_above + 1, is_regular)
            return None if inner is None else pa.large_list(inner)
        if self.kinds == {int}:
            return pa.int64()
        if self.kinds == {float} or (self.kinds == {int, float} and is_regular and self._largest <= EXACT):
            return pa.float64()
        return _SCALARS.get(tuple(self.kinds))

    @property
    def is_uniform(self) -> bool:
        """Whether one Arrow type holds the values unchanged. If so, release 0.1.0 served them correctly too."""
        is_record = len(self._key_orders) < 2 and self._key_orders != {()} and None not in self._members
        return len(self.kinds) < 2 and is_record and self._depth < 16 and all(i.is_uniform for i in self._inner())

    def lacks_keys(self, kind: Any) -> bool:
        """Whether an object that `kind` splits into fields lacks one of them in some row."""
        if not pa.types.is_struct(kind):
            return False
        members = (self._members[field.name].lacks_keys(field.type) for field in kind)
        return self._fewest_keys < len(self._members) or any(members)

    def is_corrected(self, kind: Any) -> bool:
        """Whether release 0.1.0 served different values for a part that `kind` keeps whole."""
        if pa.types.is_struct(kind):
            return any(self._members[field.name].is_corrected(field.type) for field in kind)
        return bool(kind == WHOLE) and not self.is_uniform


def to_arrow(values: list[Any], kind: Any) -> Any:
    """Convert `values` to an Arrow array of a type from `JsonType.arrow_type`."""
    if kind == WHOLE:
        return pa.array([None if value is None else msgpack.packb(value) for value in values], kind)
    if not pa.types.is_struct(kind):
        return pa.array(values, kind)
    members = [to_arrow([value.get(field.name) if value else None for value in values], field.type) for field in kind]
    return pa.StructArray.from_arrays(members, fields=list(kind))
