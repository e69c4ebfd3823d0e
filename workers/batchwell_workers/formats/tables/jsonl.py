"""JSON Lines, and a JSON file that is one array of objects or holds one."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from batchwell.errors import ConfigError, printable, some, suggest
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.json_types import WHOLE, JsonType, to_arrow
from batchwell_workers.formats.tables.params import MAX_COLUMNS
from batchwell_workers.formats.tables.reader import BLOCK, MAX_LINE, Reader, Skip, undecodable
from batchwell_workers.formats.tables.survey import Survey
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item

_ROWS = 4096  # rows of a JSON array that are converted at a time
_HALF_CHARACTER = "holds half of an escaped character (a lone surrogate, such as \\ud83d), which is not text"

_AS_TEXT = {b"json": b"as text"}  # the metadata of a text column that may hold other JSON values

Rows = list[dict[str, Any]]
_Line = tuple[int, int, str]  # a row's number, its line's number, and its text


class _Details(msgspec.Struct):
    columns: dict[str, JsonType | None] = {}  # None for a column that `fields` leaves out
    is_document: bool = False  # whether the file is one JSON value, and not JSON Lines
    wrapped: list[str] | None = None  # the arrays of objects in a file that is one object, and may be their wrapper


class JsonReader(Reader):
    binary_is_packed = True

    def inspect(self) -> _Details:
        self._details = details = _Details(is_document=self._is_one_document())
        for rows in self._document_rows() if details.is_document else map(self._parsed, self._counted_blocks()):
            names = dict.fromkeys(name for row in rows for name in row)
            served = set(self.among_fields(names))
            for name in map(printable, names):
                if seen := details.columns.setdefault(name, JsonType() if name in served else None):
                    seen.see([row.get(name) for row in rows])
            if len(details.columns) > MAX_COLUMNS:
                break
        return details

    @classmethod
    def unify(cls, table: Columns) -> pa.Schema:
        seen: dict[str, JsonType] = {}
        for item, details in table.details(_Details):
            if details.wrapped is not None:
                _check_single_object(table, item, details.wrapped)
            for name, own in details.columns.items():
                seen.setdefault(name, JsonType()).merge(own or JsonType())
        if not seen:
            raise ConfigError(f"{table.items[0]} has no rows.")
        kinds = {name: _choose_type(table, name, seen[name]) for name in table.wanted(list(seen))}
        return pa.schema(
            pa.field(name, pa.large_string(), metadata=_AS_TEXT) if kind is None else pa.field(name, kind)
            for name, kind in kinds.items()
        )

    def tables(self, survey: Survey, schema: pa.Schema, skip: Skip) -> Iterator[pa.Table]:
        self._details = msgspec.msgpack.decode(survey.details, type=_Details)
        blocks = self._document_rows() if self._details.is_document else self._unskipped_rows(survey, skip)
        for rows in blocks:
            yield pa.table({field.name: _column(field, [row.get(field.name) for row in rows]) for field in schema})

    def _unskipped_rows(self, survey: Survey, skip: Skip) -> Iterator[Rows]:
        for lines in self._line_blocks():
            if not skip(sum(row not in survey.bad_rows for row, _, _ in lines)):
                yield self._parsed(lines)

    def _is_one_document(self) -> bool:
        first_lines = list(itertools.islice(filter(None, map(str.strip, self.lines(check_encoding=False))), 2))
        if not first_lines:
            return False
        if self.params.records is not None or first_lines[0].startswith("["):
            return True
        if layout.suffix(self.item.plain_name) != ".json":
            return False
        return len(first_lines) == 1 or not first_lines[0].endswith("}")  # many .json files are JSON Lines

    def _line_blocks(self) -> Iterator[list[_Line]]:
        block: list[_Line] = []
        size = row = 0
        for number, line in enumerate(self.lines(check_encoding=False), 1):
            if text := line.strip():
                block.append((row, number, text))
                row += 1
                if (size := size + len(line)) > BLOCK:
                    yield block
                    block, size = [], 0
        if block:
            yield block

    def _counted_blocks(self) -> Iterator[list[_Line]]:
        for lines in self._line_blocks():
            for _, number, _ in lines:
                self.count_line(number)
            yield lines

    def _parsed(self, lines: list[_Line]) -> Rows:
        """Return the rows that can be parsed."""
        rows, item = [], self.item
        for place, number, text in lines:
            try:
                row, may_have_surrogates = _parse(text, item, number)
                if type(row) is not dict:
                    raise ConfigError(f"line {number} of {item} is {text!r:.60}; each line must be one JSON object.")
                if may_have_surrogates and not self._is_text(row):
                    raise ConfigError(f"line {number} of {item} {_HALF_CHARACTER}.")
                rows.append(row)
            except ConfigError as error:
                self.reject(place, str(error))
        return rows

    def _document_rows(self) -> Iterator[Rows]:
        parts, size, item = [], 0, self.item
        for line in self.lines():
            parts.append(line)
            if (size := size + len(line)) > MAX_LINE:
                raise ConfigError(f"{item} is one JSON value of over {MAX_LINE} characters. Write it as JSON Lines.")
        document, may_have_surrogates = _parse("".join(parts), item, 1)
        rows = []
        self.count(len(records := self._records_of(document)))
        for at, row in enumerate(records):
            if type(row) is not dict:
                self.reject(at, f"item {at} of {item} is {row!r:.60}; each must be a JSON object.")
            elif may_have_surrogates and not self._is_text(row):
                self.reject(at, f"item {at} of {item} {_HALF_CHARACTER}.")
            else:
                rows.append(row)
        yield from (rows[at : at + _ROWS] for at in range(0, len(rows), _ROWS))

    def _records_of(self, document: Any) -> list[Any]:
        """Return the rows of a file that is one JSON value."""
        key, arrays = self.params.records, dict(_arrays_of_objects(document))
        if isinstance(key, str):
            if key not in arrays:
                raise ConfigError(f"{self.item} has no array of objects at records = {key!r}. {suggest(key, arrays)}")
            return arrays[key]
        if type(document) is list:
            return document
        if key is None and type(document) is dict and any(type(each) in (list, dict) for each in document.values()):
            likely_first = sorted(arrays, key=lambda name: (not arrays[name], name.count("/")))
            self._details.wrapped = list(map(printable, likely_first))
        return [document]

    def _is_text(self, row: dict[str, Any]) -> bool:
        """Whether the columns that are served can be written as UTF-8."""
        try:
            json.dumps({name: row[name] for name in self.among_fields(row)}, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return False
        return True


def _choose_type(table: Columns, name: str, seen: JsonType) -> Any:
    """Return a column's Arrow type, or None to serve it as text, with its other values encoded as JSON."""
    forced, held = table.params.types.get(name), " and ".join(sorted(seen.kinds))
    if forced == "text":
        return None
    if forced == "number" and not seen.kinds <= {"int", "float"}:
        raise ConfigError(f"column {name!r} of {table.items[0]} is to be a number, but holds {held}.")
    if not seen.can_be_sent:
        table.note(f"column {name!r} is text, in JSON: it is nested too deeply, or holds a number above 2^63.")
        return None
    kind = WHOLE if forced == "json" else seen.arrow_type(split=forced == "fields")
    if kind == WHOLE and not (seen.is_nested or forced == "json"):
        table.note(f"column {name!r} is text, with JSON for what is not: no one type holds its {held} values.")
        return None
    if seen.is_corrected(kind):
        table.is_corrected = True
    if not forced and kind == WHOLE and seen.kinds == {"dict"}:
        table.note(
            f"the objects in column {name!r} differ in their keys, so each is served whole. "
            f'types = {{ "{name}" = "fields" }} makes a field of each key instead.'
        )
    if not forced and pa.types.is_struct(kind) and seen.lacks_keys(kind):
        table.note(
            f"column {name!r} has a field for each key of its objects, with a missing value where a row lacks "
            f'one. types = {{ "{name}" = "json" }} serves each object whole instead.'
        )
    return kind


def _column(field: Any, values: list[Any]) -> Any:
    if field.metadata != _AS_TEXT:
        return to_arrow(values, field.type)
    texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    return pa.array(texts, pa.large_string())


def _check_single_object(table: Columns, item: Item, arrays: list[str]) -> None:
    """Refuse or warn of a file that is one object, since it may be one sample or a wrapper around the samples."""
    if arrays:
        fix = f"If the samples are in {some(arrays)}, name the array, as in records = {json.dumps(arrays[0])}."
    else:
        fix = 'If it is a whole table, write it by rows, as pandas does with orient="records".'
    advice = f"{fix} If a file is one sample, set records = false."
    if len(table.items) == 1:
        raise ConfigError(f"{item} is one JSON object, so it would be a single sample. {advice}")
    if arrays and item == table.items[0]:
        table.note(f"{item.name} is one JSON object, and is served as one sample. {advice}")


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
