"""Detects the dialect of a CSV or TSV file from its first lines: separator, quotes, title rows and header."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.cells import MISSING
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item

LINES_LOOKED_AT = 500

_SEPARATORS = ",;\t|"
# Cells that cannot be column names: a date, a file name (perhaps with a label), a sentence, or a list of numbers.
_DATUM = re.compile(
    r"\d{4}-\d\d-\d\d.*|\S+\.(jpe?g|png|wav|mp4|npy)\b.*|[A-Z].* [.!?]|[A-Z].*\w!|[-+\d.e]+( [-+\d.e]+)+"
)
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s*")


class Dialect(NamedTuple):
    separator: str
    quotes: bool
    escape: str | None
    spaced: bool = False  # a space follows each separator
    skip: int = 0  # lines before the first row of data
    header: list[str] | None = None  # as written
    names: list[str] = []  # noqa: RUF012

    def rows(self, lines: Iterable[str], strict: bool = True) -> Any:
        options: dict[str, Any] = {"escapechar": self.escape, "skipinitialspace": self.spaced, "strict": strict}
        options["quoting"] = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, **options)


class _Row(NamedTuple):
    end: int  # its last line's number
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def sniff(head: list[str], item: Item, params: TableParams, note: Callable[[str], None]) -> Dialect:
    skip, separator = params.skip_rows or 0, params.separator
    if declared := re.fullmatch(r'"?sep=(.)"?\W*', "".join(head[skip : skip + 1]), re.IGNORECASE):  # as Excel reads it
        skip, separator = skip + 1, separator or declared[1]
    usual = "," if layout.suffix(item.name) == ".csv" else "\t"
    candidates = [Dialect(one, params.quotes is not False, params.escape) for one in separator or usual + _SEPARATORS]
    dialect = max(candidates, key=lambda dialect: _regularity(_rows(dialect, head, skip)))
    if params.quotes is None and dialect.separator == "\t" and _has_stray_quotes(dialect, head[skip:]):
        note(f"the quotes in {item.name} do not enclose cells, and are kept as text.")
        dialect = dialect._replace(quotes=False)
    rows = _rows(dialect, head, skip)
    if not rows:
        raise ConfigError(f"{item} has no rows.")
    if params.skip_rows is None:
        rows, skip = _below_titles(rows, item, params, note) or (rows, skip)
    first = rows[0].cells
    if dialect.separator != " " and len(first) > 1 and all(cell.startswith(" ") for cell in first[1:]):
        dialect = dialect._replace(spaced=True)
        first = next((row.cells for row in _rows(dialect, head, skip) if row.end >= rows[0].end), first)
    if params.header is False or isinstance(params.header, list):
        return dialect._replace(skip=skip, names=params.header or [f"column_{at}" for at in range(len(first))])
    names = [cell.strip() for cell in first]
    if params.header is None:
        _check_header(names, rows, item)
    if params.subheader is None:
        _check_subheader(rows, item)
    while not names[-1] and _is_empty_column(rows[1:], len(names) - 1):  # left by a separator that ends each line
        names.pop()
    return dialect._replace(
        skip=rows[: (params.subheader or 0) + 1][-1].end,
        header=first,
        names=[name or f"column_{at}" for at, name in enumerate(names)],
    )


def _rows(dialect: Dialect, head: list[str], skip: int) -> list[_Row]:
    reader, rows = dialect.rows(head[skip:], strict=False), []
    with contextlib.suppress(csv.Error):
        for cells in reader:
            rows.append(_Row(skip + reader.line_num, cells))
    return [row for row in rows if row.filled]


def _is_empty_column(rows: list[_Row], at: int) -> bool:
    return not any(row.cells[at] for row in rows if at < len(row.cells))


def _usual(counts: Iterable[int]) -> tuple[int, int]:
    """Return the commonest count and its frequency. The larger count wins a tie, since title rows are narrow."""
    return max(Counter(counts).items(), key=lambda entry: entry[::-1], default=(0, 0))


def _regularity(rows: list[_Row]) -> float:
    """Return the fraction of rows that have the usual number of cells, or 0 if that is one cell or is too rare."""
    width, count = _usual(len(row.cells) for row in rows)
    return count / len(rows) if width > 1 and count * 2 > len(rows) - 5 else 0


def _has_stray_quotes(dialect: Dialect, lines: list[str]) -> bool:
    try:
        list(dialect.rows(lines))
    except csv.Error as error:
        return "end of data" not in str(error)
    return False


def _below_titles(
    rows: list[_Row], item: Item, params: TableParams, note: Callable[[str], None]
) -> tuple[list[_Row], int] | None:
    """Skip title rows. Returns the rows from the header on and the number of lines skipped, or None without titles."""
    width, most = _usual(len(row.cells) for row in rows)[0], max(row.filled for row in rows)

    def is_title(row: _Row) -> bool:
        is_alone = row.filled == 1 and bool(row.cells[0].strip()) and most > 1 and width > 1
        is_narrow = len(row.cells) != width and (row.filled * 2 <= most or row.cells[0].startswith("#"))
        return is_narrow or (is_alone and params.header in (None, True))

    count = next((at for at, row in enumerate(rows) if not is_title(row)), 0)
    if not count:
        return None
    header, below = rows[count], rows[count + 1 :]
    has_numbers = any(_NUMBER.fullmatch(cell) for row in below for cell in row.cells)
    if params.header in (None, True) and has_numbers and not any(map(_NUMBER.fullmatch, header.cells)):
        note(f"skipped the title above the header of {item.name}: {rows[0].cells[0]!r:.60}.")
        return rows[count:], rows[count - 1].end
    raise ConfigError(
        f"line {rows[0].end} of {item} fills {rows[0].filled} cells, and the rows below have {width}. "
        f"If it is a title, set skip_rows = {rows[count - 1].end}. If not, set skip_rows = 0, and check `separator`."
    )


def _check_subheader(rows: list[_Row], item: Item) -> None:
    """Refuse a row of units or a second row of names, which would turn every numeric column into text."""
    if len(rows) < 4:
        return
    second = [cell.strip() for cell in rows[1].cells]
    below = ([row.cells[at].strip() for row in rows[2:] if at < len(row.cells)] for at in range(len(second)))
    filled = ([cell for cell in cells if cell not in MISSING] for cells in below)
    tops = [top for top, cells in zip(second, filled, strict=True) if cells and all(map(_NUMBER.fullmatch, cells))]
    words = [top for top in tops if top not in MISSING]
    if (len(words) > 1 or len(words) == rows[1].filled < len(second)) and not any(map(_NUMBER.fullmatch, words)):
        raise ConfigError(
            f"line {rows[1].end} of {item} has words above columns of numbers: {words!s:.80}. If they are units, set "
            f"subheader = 1; if they are the header, skip_rows = {rows[0].end}; if they are data, subheader = 0."
        )


def _check_header(names: list[str], rows: list[_Row], item: Item) -> None:
    """Refuse a first row that looks like data, since it would be lost as the header."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    is_counting = len(numbers) > 3 and numbers == [str(at) for at in range(len(numbers))]  # as pandas names columns
    columns = [[row.cells[at].strip() for row in rows[1:] if at < len(row.cells)] for at in range(len(names))]
    of_numbers = [name for name, cells in zip(names, columns, strict=True) if any(map(_NUMBER.fullmatch, cells[:20]))]
    looks_like_data = bool(numbers) and all(_NUMBER.fullmatch(name) or not name for name in of_numbers)
    repeats = not of_numbers and any(name and cells.count(name) > 2 for name, cells in zip(names, columns, strict=True))
    if (looks_like_data and not is_counting) or repeats or (not of_numbers and any(map(_DATUM.fullmatch, names))):
        raise ConfigError(
            f"line {rows[0].end} of {item} looks like data rather than a header: {names!s:.100}. If it is data, set "
            'header = false or header = ["name", ...]. If it is the header, set header = true.'
        )
