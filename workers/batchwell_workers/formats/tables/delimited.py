"""CSV and TSV.

Python's csv module splits the rows, since pyarrow's reader lets a stray quote swallow the lines after it.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.cells import Cells, Where
from batchwell_workers.formats.tables.dialect import LINES_LOOKED_AT, Dialect, sniff
from batchwell_workers.formats.tables.reader import BLOCK, MAX_LINE, Reader
from batchwell_workers.storage.folders import Item

_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)


class DelimitedReader(Reader):
    def schema(self) -> pa.Schema:
        csv.field_size_limit(MAX_LINE)
        self._dialects = {item: self._sniff(item) for item in self.items}
        first = self._dialects[self.items[0]]
        self._columns = {name: Cells(name, self.params) for name in self.wanted(first.names)}
        for item in self.items:
            self.check_columns(first.names, item, self._dialects[item].names, list(self._columns))
            for columns, where in self._blocks(item, list(self._columns)):
                for cells, column in zip(self._columns.values(), columns, strict=True):
                    cells.see(column, where)
        marks = {cells.evidence for cells in self._columns.values() if cells.evidence}
        for cells in self._columns.values():
            cells.decide(self.params.decimal, marks, first.separator, self.note)
        return pa.schema([pa.field(name, cells.type, cells.is_nullable) for name, cells in self._columns.items()])

    def _sniff(self, item: Item) -> Dialect:
        head, size = [], 0
        for line in itertools.islice(self.lines(item), LINES_LOOKED_AT + (self.params.skip_rows or 0)):
            head.append(line)
            if (size := size + len(line)) > 8 * BLOCK and len(head) > (self.params.skip_rows or 0) + 8:
                break
        return sniff(head, item, self.params, self.note)

    def tables(self, item: Item, columns: list[str]) -> Iterator[pa.Table]:
        for block, _ in self._blocks(item, columns):
            yield pa.table(
                {name: self._columns[name].convert(cells) for name, cells in zip(columns, block, strict=True)}
            )

    def _blocks(self, item: Item, columns: list[str]) -> Iterator[tuple[list[Any], Where]]:
        names = self._dialects[item].names
        places = {name: at for at, name in enumerate(names)}
        for cells, lines in self._cells(item):
            flat, starts = pa.array(cells, pa.large_string()), np.arange(0, len(cells), len(names))
            yield [flat.take(starts + places[name]) for name in columns], lambda at: f"line {lines[at]} of {item.name}"  # noqa: B023

    def _cells(self, item: Item) -> Iterator[tuple[list[str], list[int]]]:
        """Yield blocks of rows: their cells as one flat list, and the line that each row starts on."""
        width, size = len(self._dialects[item].names), 0
        cells: list[str] = []
        lines: list[int] = []
        for place, (row, line, length) in enumerate(self._rows(item)):
            try:
                cells += row if len(row) == width else _fitted(row, width, f"line {line} of {item}")
            except ConfigError as error:
                self.reject(item, place, str(error))
                continue
            lines.append(line)
            if (size := size + length + width) > BLOCK * min(1 + width // 32, 16):
                yield cells, lines
                cells, lines, size = [], [], 0
        if cells:
            yield cells, lines

    def _rows(self, item: Item) -> Iterator[tuple[list[str], int, int]]:
        """Yield each row of data, with its first line's number and its length in characters."""
        dialect, footer = self._dialects[item], self.params.footer or 0
        reader, is_narrow = (
            dialect.rows(itertools.islice(self.lines(item), dialect.skip, None)),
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
