"""CSV and TSV.

Python's csv module defines how rows are split. Blocks of regular rows take a faster way, through `regular_rows`.
"""

import codecs
import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted, printable
from batchwell_workers.formats.tables import regular_rows
from batchwell_workers.formats.tables.cells import CellCounts, Cells
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.dialect import LINES_LOOKED_AT, Dialect, sniff
from batchwell_workers.formats.tables.params import MAX_COLUMNS
from batchwell_workers.formats.tables.reader import BLOCK, MAX_LINE, Lines, Reader, Skip
from batchwell_workers.formats.tables.survey import Survey
from batchwell_workers.storage.folders import Item, LocalFolder

_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)


class _Details(msgspec.Struct):
    dialect: Dialect
    columns: dict[str, CellCounts]


class _Block(NamedTuple):
    columns: list[Any]
    lines: Array  # the line that each row starts on


_Row = tuple[list[str], int, int]  # its cells, its first line's number, and its length in characters


class DelimitedReader(Reader):
    def inspect(self) -> _Details:
        csv.field_size_limit(MAX_LINE)
        self._dialect = self._sniff()
        if len(self._dialect.names) > MAX_COLUMNS:  # refused when the files are unified
            return _Details(self._dialect, {})
        columns = {name: Cells(name, self.params) for name in self.among_fields(self._dialect.names)}
        for cells, lines in self._blocks(columns):
            for column, own in zip(columns.values(), cells, strict=True):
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
        for cells, lines in self._blocks(schema.names):
            if not skip(len(lines)):
                split = zip(columns, cells, strict=True)
                yield pa.table({field.name: column.convert(own, field) for (field, column), own in split})

    @property
    def _block_size(self) -> int:
        return BLOCK * min(1 + len(self._dialect.names) // 32, 16)

    def _blocks(self, names: Iterable[str]) -> Iterator[_Block]:
        """Yield these columns of the good rows, in blocks.

        For a file on disk, a thread splits the next block while the caller works on this one. Most of either's time is
        spent in pyarrow, without the GIL. Progress is reported from the caller's thread only.
        """
        shares = deque([0.0], maxlen=1)
        blocks = self._split(names, shares.append)
        is_large = isinstance(self.item.folder, LocalFolder) and self.item.stamp.size > self._block_size
        for block in _made_ahead(blocks) if is_large else blocks:
            self.report(shares[-1])
            yield block

    def _split(self, names: Iterable[str], report: Callable[[float], None]) -> Iterator[_Block]:
        places = {name: at for at, name in enumerate(self._dialect.names)}
        chosen, width, size, most = [places[name] for name in names], len(self._dialect.names), 0, self._block_size
        cells: list[str] = []
        lines: list[int] = []
        place = 0
        for found in self._rows(report):
            if isinstance(found, _Block):
                self.count_lines(found.lines)
                place += len(found.lines)
                before = _columns(cells, width, chosen)
                joined = [
                    pa.concat_arrays([own, *found.columns[at].chunks]) for at, own in zip(chosen, before, strict=True)
                ]
                yield _Block(joined, np.concatenate([np.array(lines, np.int64), found.lines]))
                cells, lines, size = [], [], 0
                continue
            row, line, length = found
            self.count_line(line)
            place += 1
            try:
                cells += row if len(row) == width else _fitted(row, width, f"line {line} of {self.item}")
            except ConfigError as error:
                self.reject(place - 1, str(error))
                continue
            lines.append(line)
            if (size := size + length + width) > most:
                yield _Block(_columns(cells, width, chosen), np.array(lines))
                cells, lines, size = [], [], 0
        if cells:
            yield _Block(_columns(cells, width, chosen), np.array(lines))

    def _rows(self, report: Callable[[float], None]) -> Iterator[_Row | _Block]:
        """Yield the rows of data in order: singly, or in blocks where they are regular."""
        item, dialect, footer = self.item, self._dialect, self.params.footer or 0
        is_narrow, checks_swallowing = len(dialect.names) == 1, dialect.separator == "\t" and self.params.quotes is None
        held: deque[_Row] = deque()  # the rows that may turn out to be the last one, or the footer
        empty = headers = 0
        with self.text() as file:
            lines, done = Lines(file, item, report), dialect.skip
            # UTF-16 and UTF-32 raise on damage as they are read, so reading ahead would hide an earlier error.
            takes_blocks = not codecs.lookup(file.encoding).name.startswith(("utf-16", "utf-32"))
            try:
                for row in dialect.rows(itertools.islice(lines, dialect.skip, None)):
                    line, done, text = done + 1, lines.count, "".join(row)
                    if checks_swallowing and done > line:
                        _check_unswallowed(row, line, item)
                    if not text.strip():
                        empty += len(row) > 1 or is_narrow
                    elif row == dialect.header and not is_narrow:
                        headers += 1
                    else:
                        held.append((row, line, len(text)))
                        if len(held) > footer + 1:
                            yield held.popleft()
                    if takes_blocks and not lines.unread and (block := self._take(lines, not checks_swallowing)):
                        yield from held
                        yield block
                        held, done = deque(), lines.count
            except csv.Error as error:
                raise ConfigError(
                    f"the row that starts on line {done + 1} of {item} has a quote that is not closed where a cell "
                    f"ends ({error}). Fix it, or set `escape`, or if quotes are plain text, quotes = false."
                ) from None
        if len(held) > footer:
            if self.params.footer is None:
                _check_last(*held[0][:2], item)
            yield held[0]
        for count, what in ((empty, "empty rows"), (headers, "repeats of the header")):
            if count:
                self.note(f"skipped {count} {what} in {item.name}.")

    def _take(self, lines: Lines, may_span_lines: bool) -> _Block | None:
        """Take the next block of rows if they are regular. Enough are left to be the last row and the footer."""
        first, text, leave = lines.count + 1, lines.take(self._block_size), (self.params.footer or 0) + 1
        if len(text) >= MAX_LINE or not (found := regular_rows.split(text, self._dialect, leave, may_span_lines)):
            lines.give_back(text, 0)
            return None
        lines.give_back(found.rest, found.line_count)
        return _Block(found.columns, first + found.lines)


def _made_ahead(blocks: Iterator[_Block]) -> Iterator[_Block]:
    thread = ThreadPoolExecutor(1)  # it ends when it is collected, so a caller that stops early does not wait for it
    coming = thread.submit(next, blocks, None)
    while block := coming.result():
        coming = thread.submit(next, blocks, None)
        yield block


def _columns(cells: list[str], width: int, chosen: list[int]) -> list[Any]:
    """Return the chosen columns of rows whose cells are in one flat list."""
    flat, starts = pa.array(cells, pa.large_string()), np.arange(0, len(cells), width)
    return [flat.take(starts + at) for at in chosen]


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
        f"{where} has {counted(len(row), 'cell')}, and the table has {counted(width, 'column')}: {row!s:.150}. "
        f"Perhaps {cause}."
    )
