"""CSV and TSV.

Python's csv module splits the rows, since pyarrow's reader lets a stray quote swallow the lines after it.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from batchwell.errors import ConfigError, printable
from batchwell_workers.formats.tables.cells import CellCounts, Cells
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.dialect import LINES_LOOKED_AT, Dialect, sniff
from batchwell_workers.formats.tables.params import MAX_COLUMNS
from batchwell_workers.formats.tables.reader import BLOCK, MAX_LINE, Reader, Skip
from batchwell_workers.formats.tables.survey import Survey
from batchwell_workers.storage.folders import Item

_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)


class _Details(msgspec.Struct):
    dialect: Dialect
    columns: dict[str, CellCounts]


class DelimitedReader(Reader):
    def inspect(self) -> _Details:
        csv.field_size_limit(MAX_LINE)
        self._dialect = self._sniff()
        if len(self._dialect.names) > MAX_COLUMNS:  # refused when the files are unified
            return _Details(self._dialect, {})
        columns = {name: Cells(name, self.params) for name in self.among_fields(self._dialect.names)}
        for cells, lines in self._cells():
            for column, own in zip(columns.values(), self._split(cells, columns), strict=True):
                column.see(own, lambda at: f"line {lines[at]} of {printable(self.item.name)}")  # noqa: B023
        return _Details(self._dialect, {name: column.seen for name, column in columns.items()})

    @classmethod
    def unify(cls, table: Columns) -> pa.Schema:
        _, first = next(table.details(_Details))
        wanted = table.wanted(first.dialect.names)
        columns = {name: Cells(name, table.params) for name in first.columns}
        for item, details in table.details(_Details):
            table.check_same(first.dialect.names, item, details.dialect.names, wanted)
            for name in columns.keys() & details.columns.keys():
                columns[name].seen.merge(details.columns[name])
        marks = {cells.evidence for cells in columns.values() if cells.evidence}
        separator = first.dialect.separator
        return pa.schema([columns[name].decide(table.params.decimal, marks, separator, table.note) for name in wanted])

    def _sniff(self) -> Dialect:
        head, size = [], 0
        for line in itertools.islice(self.lines(), LINES_LOOKED_AT + (self.params.skip_rows or 0)):
            head.append(line)
            if (size := size + len(line)) > 8 * BLOCK and len(head) > (self.params.skip_rows or 0) + 8:
                break
        return sniff(head, self.item, self.params, self.note)

    def tables(self, survey: Survey, schema: pa.Schema, skip: Skip) -> Iterator[pa.Table]:
        csv.field_size_limit(MAX_LINE)
        self._dialect = msgspec.msgpack.decode(survey.details, type=_Details).dialect
        columns = [(field, Cells(field.name, self.params)) for field in schema]
        for cells, lines in self._cells():
            if not skip(len(lines)):
                split = zip(columns, self._split(cells, schema.names), strict=True)
                yield pa.table({field.name: column.convert(own, field) for (field, column), own in split})

    def _split(self, cells: list[str], columns: Iterable[str]) -> list[Any]:
        """Return these columns of a block of rows."""
        places = {name: at for at, name in enumerate(self._dialect.names)}
        flat, starts = pa.array(cells, pa.large_string()), np.arange(0, len(cells), len(self._dialect.names))
        return [flat.take(starts + places[name]) for name in columns]

    def _cells(self) -> Iterator[tuple[list[str], list[int]]]:
        """Yield blocks of rows: their cells as one flat list, and the line that each row starts on."""
        width, size = len(self._dialect.names), 0
        cells: list[str] = []
        lines: list[int] = []
        for place, (row, line, length) in enumerate(self._rows()):
            self.count_line(line)
            try:
                cells += row if len(row) == width else _fitted(row, width, f"line {line} of {self.item}")
            except ConfigError as error:
                self.reject(place, str(error))
                continue
            lines.append(line)
            if (size := size + length + width) > BLOCK * min(1 + width // 32, 16):
                yield cells, lines
                cells, lines, size = [], [], 0
        if cells:
            yield cells, lines

    def _rows(self) -> Iterator[tuple[list[str], int, int]]:
        """Yield each row of data, with its first line's number and its length in characters."""
        item, dialect, footer = self.item, self._dialect, self.params.footer or 0
        reader, is_narrow = (
            dialect.rows(itertools.islice(self.lines(), dialect.skip, None)),
            len(dialect.names) == 1,
        )
        held: deque[tuple[list[str], int, int]] = deque()
        empty = headers = done = 0
        try:
            for row in reader:
                line, done, text = dialect.skip + done + 1, reader.line_num, "".join(row)
                if dialect.separator == "\t" and dialect.skip + done > line and self.params.quotes is None:
                    _check_unswallowed(row, line, item)
                if not text.strip():
                    empty += len(row) > 1 or is_narrow
                elif row == dialect.header and not is_narrow:
                    headers += 1
                else:
                    held.append((row, line, len(text)))
                    if len(held) > footer + 1:
                        yield held.popleft()
        except csv.Error as error:
            raise ConfigError(
                f"the row that starts on line {dialect.skip + done + 1} of {item} has a quote that is not closed "
                f"where a cell ends ({error}). Fix it, or set `escape`, or if quotes are plain text, quotes = false."
            ) from None
        if len(held) > footer:
            if self.params.footer is None:
                _check_last(*held[0][:2], item)
            yield held[0]
        for count, what in ((empty, "empty rows"), (headers, "repeats of the header")):
            if count:
                self.note(f"skipped {count} {what} in {item.name}.")


def _check_unswallowed(row: list[str], line: int, item: Item) -> None:
    """Refuse a quoted cell that seems to contain whole rows.

    Many TSV files use no quoting. Two quote characters in their text would merge the rows between them into one cell.
    """
    lines = [part for part in "\t".join(row).splitlines() if part.strip()]
    if len(row) > 1 and len(lines) > 1 and all(part.count("\t") == len(row) - 1 for part in lines):
        raise ConfigError(
            f"line {line} of {item} starts a quoted cell that holds what look like whole rows. If quotes are plain "
            "text in this file, set quotes = false; if they enclose cells, quotes = true."
        )


def _check_last(row: list[str], line: int, item: Item) -> None:
    first, *rest = (cell.strip() for cell in row if cell.strip())
    if _TOTAL.fullmatch(first) and rest and not any(cell[0].isalpha() for cell in rest):
        raise ConfigError(
            f"line {line} of {item} looks like a row of totals: {row!s:.100}. Set footer = 1 to leave it out, or "
            "footer = 0 if it is data."
        )


def _fitted(row: list[str], width: int, where: str) -> list[str]:
    if len(row) > width and not "".join(row[width:]).strip():
        return row[:width]
    cause = (
        "a cell lacks its quotes, or the header lacks a name for the row names"
        if len(row) > width
        else "it is cut short, or needs footer = 1"
    )
    raise ConfigError(
        f"{where} has {len(row)} cells, and the table has {width} columns: {row!s:.150}. Perhaps {cause}."
    )
