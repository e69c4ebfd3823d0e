"""JSON Lines, and a JSON file that is one array of objects."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.storage.folders import Item
from batchwell_workers.tables.cells import EXACT
from batchwell_workers.tables.params import MAX_COLUMNS
from batchwell_workers.tables.reader import BLOCK, MAX_LINE, Reader

MAX_KEYS = 256  # of an object in a column; one with more is a mapping, not a record
_MAX_DEPTH = 16
_ROWS = 4096  # of an array, converted at a time

Rows = list[dict[str, Any]]


class _Kind:
    """The kinds of value that one column, or one place within it, has held."""

    def __init__(self, depth: int = 0) -> None:
        self.kinds: set[type] = set()
        self.largest, self._depth = 0, depth
        self._items: _Kind | None = None
        self._members: dict[str, _Kind] = {}

    def see(self, values: list[Any]) -> None:
        kinds = set(map(type, values)) - {type(None)}
        self.kinds |= kinds if self._depth < _MAX_DEPTH else {object}
        if int in kinds:
            self.largest = max(self.largest, max(abs(value) for value in values if type(value) is int))
        if self.kinds == {list}:
            self._items = self._items or _Kind(self._depth + 1)
            self._items.see([item for value in values if value for item in value])
        elif self.kinds == {dict} and len(self._members) <= MAX_KEYS:
            for key in list(dict.fromkeys(key for value in values if value for key in value))[: MAX_KEYS + 1]:
                self._members.setdefault(key, _Kind(self._depth + 1)).see([value.get(key) for value in values if value])

    def arrow_type(self) -> Any:
        """None where no one type holds every value unharmed."""
        if self.kinds == {list} and self._items:
            return None if (inner := self._items.arrow_type()) is None else pa.large_list(inner)
        if self.kinds == {dict}:
            members = {key: kind.arrow_type() for key, kind in self._members.items()}
            return (
                pa.struct(members)
                if 0 < len(members) <= MAX_KEYS and all(kind is not None for kind in members.values())
                else None
            )
        if self.kinds == {int}:
            return pa.int64() if self.largest < 2**63 else None
        if self.kinds in ({float}, {int, float}):
            return pa.float64() if self.largest <= EXACT else None
        return {(): pa.null(), (str,): pa.large_string(), (bool,): pa.bool_()}.get(tuple(self.kinds))


class JsonReader(Reader):
    def schema(self) -> pa.Schema:
        kinds: dict[str, _Kind] = {}
        for item in self.items:
            for rows in self._rows(item):
                for name in dict.fromkeys(name for row in rows for name in row):
                    kinds.setdefault(name, _Kind()).see([row.get(name) for row in rows])
                if len(kinds) > MAX_COLUMNS:
                    break
        if not kinds:
            raise ConfigError(f"{self.items[0]} has no rows.")
        self._types = {name: kinds[name].arrow_type() for name in self.wanted(list(kinds))}
        for name, kind in self._types.items():
            forced, held = self.params.types.get(name), " and ".join(sorted(k.__name__ for k in kinds[name].kinds))
            if forced == "number" and not kinds[name].kinds <= {int, float}:
                raise ConfigError(f"column {name!r} of {self.items[0]} is to be a number, but holds {held}.")
            if forced == "text":
                self._types[name] = None
            elif kind is None:
                self.note(f"column {name!r} is text, with JSON for what is not: no one type holds its {held} values.")
        return pa.schema({name: _or_text(kind) for name, kind in self._types.items()})

    def tables(self, item: Item, columns: list[str]) -> Iterator[pa.Table]:
        for rows in self._rows(item):
            yield pa.table({name: self._column(item, name, [row.get(name) for row in rows]) for name in columns})

    def _column(self, item: Item, name: str, values: list[Any]) -> Any:
        if self._types[name] is None:
            values = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
        try:
            return pa.array(values, _or_text(self._types[name]))
        except UnicodeError as error:
            raise ConfigError(f"column {name!r} of {item} holds half of an escaped character: {error}.") from None

    def _rows(self, item: Item) -> Iterator[Rows]:
        rows: Rows = []
        size, is_first, lines = 0, True, self.lines(item)
        for number, line in enumerate(lines, 1):
            if not (text := line.strip()):
                continue
            if is_first and text.startswith("["):
                yield from _array(item, "\n" * (number - 1) + line, lines)
                return
            is_first = False
            row = _parsed(text, item, number)
            if type(row) is not dict:
                raise ConfigError(f"line {number} of {item} is {text!r:.60}; each line must be one JSON object.")
            rows.append(row)
            if (size := size + len(line)) > BLOCK:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows


def _or_text(kind: Any) -> Any:
    return pa.large_string() if kind is None else kind


def _parsed(text: str, item: Item, number: int) -> Any:
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            return json.loads(text)  # it takes NaN, which Python's own writer writes, and it names the column
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"line {number + error.lineno - 1} of {item} is not JSON: {error.msg} at column {error.colno}. Write one "
            "whole object a line, or one array of objects."
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(
            f"line {number} of {item} is nested too deeply, or holds a number too long, to read."
        ) from None


def _array(item: Item, first: str, lines: Iterator[str]) -> Iterator[Rows]:
    parts, size = [first], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > MAX_LINE:
            raise ConfigError(f"{item} is one JSON array of over {MAX_LINE} characters. Write it as JSON Lines.")
    rows = _parsed("".join(parts), item, 1)
    if odd := [at for at, row in enumerate(rows) if type(row) is not dict]:
        raise ConfigError(f"item {odd[0]} of {item} is {rows[odd[0]]!r:.60}; each must be a JSON object.")
    yield from (rows[at : at + _ROWS] for at in range(0, len(rows), _ROWS))
