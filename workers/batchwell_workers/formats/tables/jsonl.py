"""JSON Lines, and a JSON file that is one array of objects or holds one."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError, some, suggest
from batchwell_workers.formats.tables.json_types import WHOLE, JsonType, to_arrow
from batchwell_workers.formats.tables.params import MAX_COLUMNS
from batchwell_workers.formats.tables.reader import BLOCK, MAX_LINE, Reader, undecodable
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item

_ROWS = 4096  # rows of a JSON array that are converted at a time
_HALF_CHARACTER = "holds half of an escaped character (a lone surrogate, such as \\ud83d), which is not text"

Rows = list[dict[str, Any]]


class JsonReader(Reader):
    binary_is_packed = True

    def schema(self) -> pa.Schema:
        seen: dict[str, JsonType] = {}
        for item in self.items:
            for rows in self._rows(item):
                for name in dict.fromkeys(name for row in rows for name in row):
                    seen.setdefault(name, JsonType()).see([row.get(name) for row in rows])
                if len(seen) > MAX_COLUMNS:
                    break
        if not seen:
            self.check_some_are_good(0)
            raise ConfigError(f"{self.items[0]} has no rows.")
        self._types = {name: self._choose_type(name, seen[name]) for name in self.wanted(list(seen))}
        return pa.schema({name: pa.large_string() if kind is None else kind for name, kind in self._types.items()})

    def _choose_type(self, name: str, seen: JsonType) -> Any:
        """Return a column's Arrow type, or None to serve it as text, with its other values encoded as JSON."""
        forced, held = self.params.types.get(name), " and ".join(sorted(kind.__name__ for kind in seen.kinds))
        if forced == "text":
            return None
        if forced == "number" and not seen.kinds <= {int, float}:
            raise ConfigError(f"column {name!r} of {self.items[0]} is to be a number, but holds {held}.")
        if not seen.can_be_sent:
            self.note(f"column {name!r} is text, in JSON: it is nested too deeply, or holds a number above 2^63.")
            return None
        kind = WHOLE if forced == "json" else seen.arrow_type(split=forced == "fields")
        if kind == WHOLE and not (seen.is_nested or forced == "json"):
            self.note(f"column {name!r} is text, with JSON for what is not: no one type holds its {held} values.")
            return None
        if seen.is_corrected(kind):
            self.is_corrected = True
        if not forced and kind == WHOLE and seen.kinds == {dict}:
            self.note(
                f"the objects in column {name!r} differ in their keys, so each is served whole. "
                f'types = {{ "{name}" = "fields" }} makes a field of each key instead.'
            )
        if not forced and pa.types.is_struct(kind) and seen.lacks_keys(kind):
            self.note(
                f"column {name!r} has a field for each key of its objects, with a missing value where a row lacks "
                f'one. types = {{ "{name}" = "json" }} serves each object whole instead.'
            )
        return kind

    def tables(self, item: Item, columns: list[str]) -> Iterator[pa.Table]:
        for rows in self._rows(item):
            yield pa.table({name: self._column(name, [row.get(name) for row in rows]) for name in columns})

    def _column(self, name: str, values: list[Any]) -> Any:
        if self._types[name] is not None:
            return to_arrow(values, self._types[name])
        texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
        return pa.array(texts, pa.large_string())

    def _rows(self, item: Item) -> Iterator[Rows]:
        """Yield the rows that can be parsed, in blocks."""
        lines = enumerate(self.lines(item, check_encoding=False), 1)
        start = list(itertools.islice(((number, line) for number, line in lines if line.strip()), 2))
        if start and self._is_one_document(item, [line.strip() for _, line in start]):
            return self._document_rows(item)
        return self._line_rows(item, itertools.chain(start, lines))

    def _is_one_document(self, item: Item, first_lines: list[str]) -> bool:
        if self.params.records is not None or first_lines[0].startswith("["):
            return True
        if layout.suffix(item.name.partition("?")[0]) != ".json":
            return False
        return len(first_lines) == 1 or not first_lines[0].endswith("}")  # many .json files are JSON Lines

    def _line_rows(self, item: Item, lines: Iterator[tuple[int, str]]) -> Iterator[Rows]:
        rows: Rows = []
        size, place = 0, -1
        for number, line in lines:
            if not (text := line.strip()):
                continue
            place += 1
            try:
                row, may_have_surrogates = _parse(text, item, number)
                if type(row) is not dict:
                    raise ConfigError(f"line {number} of {item} is {text!r:.60}; each line must be one JSON object.")
                if may_have_surrogates and not self._is_text(row):
                    raise ConfigError(f"line {number} of {item} {_HALF_CHARACTER}.")
            except ConfigError as error:
                self.reject(item, place, str(error))
                continue
            rows.append(row)
            if (size := size + len(line)) > BLOCK:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _document_rows(self, item: Item) -> Iterator[Rows]:
        parts, size = [], 0
        for line in self.lines(item):
            parts.append(line)
            if (size := size + len(line)) > MAX_LINE:
                raise ConfigError(f"{item} is one JSON value of over {MAX_LINE} characters. Write it as JSON Lines.")
        document, may_have_surrogates = _parse("".join(parts), item, 1)
        rows = []
        for at, row in enumerate(self._records_of(document, item)):
            if type(row) is not dict:
                self.reject(item, at, f"item {at} of {item} is {row!r:.60}; each must be a JSON object.")
            elif may_have_surrogates and not self._is_text(row):
                self.reject(item, at, f"item {at} of {item} {_HALF_CHARACTER}.")
            else:
                rows.append(row)
        yield from (rows[at : at + _ROWS] for at in range(0, len(rows), _ROWS))

    def _records_of(self, document: Any, item: Item) -> list[Any]:
        """Return the rows of a file that is one JSON value."""
        key, arrays = self.params.records, dict(_arrays_of_objects(document))
        if isinstance(key, str):
            if key not in arrays:
                raise ConfigError(f"{item} has no array of objects at records = {key!r}. {suggest(key, arrays)}")
            return arrays[key]
        if type(document) is list:
            return document
        if key is None and type(document) is dict and any(type(each) in (list, dict) for each in document.values()):
            self._check_single_object(item, sorted(arrays, key=lambda name: (not arrays[name], name.count("/"))))
        return [document]

    def _check_single_object(self, item: Item, arrays: list[str]) -> None:
        """Refuse or warn of a file that is one object, since it may be one sample or a wrapper around the samples."""
        if arrays:
            fix = f"If the samples are in {some(arrays)}, name the array, as in records = {json.dumps(arrays[0])}."
        else:
            fix = 'If it is a whole table, write it by rows, as pandas does with orient="records".'
        advice = f"{fix} If a file is one sample, set records = false."
        if len(self.items) == 1:
            raise ConfigError(f"{item} is one JSON object, so it would be a single sample. {advice}")
        if arrays and item == self.items[0]:
            self.note(f"{item.name} is one JSON object, and is served as one sample. {advice}")

    def _is_text(self, row: dict[str, Any]) -> bool:
        """Whether the columns that are served can be written as UTF-8."""
        fields = self.params.fields
        names = row if fields is None else fields.values() if isinstance(fields, dict) else fields
        try:
            json.dumps({name: row.get(name) for name in names}, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return False
        return True


def _arrays_of_objects(node: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, list[Any]]]:
    for key, value in node.items() if type(node) is dict and depth else ():
        if type(value) is list and (not value or type(value[0]) is dict):
            yield prefix + key, value
        yield from _arrays_of_objects(value, f"{prefix}{key}/", depth - 1)


def _parse(text: str, item: Item, number: int) -> tuple[Any, bool]:
    """Parse JSON that starts on line `number`. Returns the value, and whether it may hold lone surrogates."""
    try:
        try:
            return msgspec.json.decode(text), False
        except msgspec.DecodeError:
            return json.loads(text), True  # json accepts NaN, which Python writes, and its errors give the column
    except UnicodeEncodeError as error:
        raise undecodable(item, number, text, error.start, "utf-8") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"line {number + error.lineno - 1} of {item} is not JSON: {error.msg} at column {error.colno}. Write one "
            "whole object a line, or one array of objects."
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(
            f"line {number} of {item} is nested too deeply, or holds a number too long, to read."
        ) from None
