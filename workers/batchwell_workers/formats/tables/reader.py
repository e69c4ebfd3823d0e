"""The base class of table readers, with the code that opens text files."""

import contextlib
import io
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TextIO

import msgspec
import numpy as np
import pyarrow as pa

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.formats.tables.slots import bad_row_error
from batchwell_workers.formats.tables.survey import Survey
from batchwell_workers.storage import compressed
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.text import encoding_of

MAX_BAD_ROWS = 100_000
MAX_LINE = 256 << 20  # characters
BLOCK = 1 << 20  # characters of text that are parsed at a time

Skip = Callable[[int], bool]

_NOT_TEXT = {b"PK\x03\x04": "a zip file or an Excel workbook", b"\xd0\xcf\x11\xe0": "an Excel workbook"}


def undecodable(item: Item, number: int, line: str, at: int, encoding: str) -> ConfigError:
    """Return the error for a line whose byte at index `at` is invalid in its encoding."""
    shown = line[max(at - 20, 0) : at + 20].strip().encode(errors="surrogateescape")
    return ConfigError(
        f"line {number} of {item} is not {encoding.removesuffix('-sig').upper()}: {shown!r}. Save the file as UTF-8, "
        'or name its encoding, as in encoding = "cp1252".'
    )


def check_some_are_good(bad_rows: Mapping[int, str], good_rows: int) -> None:
    """Refuse files in which most rows are bad. They are probably in another format, or need a config key."""
    if len(bad_rows) > min(good_rows, MAX_BAD_ROWS):
        first = next(iter(bad_rows.values()))
        raise ConfigError(f"{len(bad_rows)} rows cannot be read, which is too many to skip. The first: {first}")


class Lines:
    """The lines of an open text file. Between two lines, a block of text may be taken, and its end given back."""

    def __init__(self, text: TextIO, item: Item, report: Callable[[float], None], check_encoding: bool = True) -> None:
        self._text, self._item, self._report, self._check_encoding = text, item, report, check_encoding
        self._given_back = io.StringIO()
        self.count = 0  # of the lines read so far
        self.unread = 0  # characters that were given back, and have not been read again

    def __iter__(self) -> Iterator[str]:
        while line := (self._given_back if self.unread else self._text).readline(MAX_LINE):
            if self.unread:
                self.unread -= len(line)
            self.count += 1
            if not line.isascii() or self.count % 4096 == 1 or len(line) == MAX_LINE:
                line = self._checked(line)
            yield line.rstrip("\x1a") if line[-1:] == "\x1a" else line

    def take(self, size: int) -> str:
        """Return the next `size` characters and the rest of their last line, unchecked. Nothing may be `unread`."""
        self._report_position()
        return self._text.read(size) + self._text.readline(MAX_LINE)

    def give_back(self, rest: str, lines_used: int) -> None:
        """Have the end of a block read again as lines. It follows the `lines_used` lines that the caller has kept."""
        self._given_back, self.unread = io.StringIO(rest, newline=""), len(rest)
        self.count += lines_used

    def _report_position(self) -> None:
        self._report(min(self._text.buffer.tell() / self._item.stamp.size, 1))

    def _checked(self, line: str) -> str:
        if self.count % 4096 == 1:
            self._report_position()
        if len(line) == MAX_LINE:
            raise ConfigError(f"line {self.count} of {self._item} is longer than the limit of {MAX_LINE} characters.")
        try:
            line.encode()
        except UnicodeEncodeError as error:
            if self._check_encoding:
                raise undecodable(self._item, self.count, line, error.start, self._text.encoding) from None
        return line.lstrip("\ufeff")  # concatenated files have byte-order marks in the middle too


class Reader(ABC):
    """Reads one file of a table. `report` takes the fraction of the file that has been read."""

    binary_is_packed = False  # whether a binary column holds values as MessagePack

    def __init__(self, item: Item, params: TableParams, report: Callable[[float], None], skips: bool = True) -> None:
        """With `skips`, a row that cannot be parsed is recorded in the survey. Otherwise it is an error."""
        self.item, self.params, self.report, self._skips = item, params, report, skips
        self._survey = Survey()
        self._lines = array("q")

    def survey(self) -> Survey:
        """Read as much of the file as is needed to choose the types of its columns."""
        details = msgspec.msgpack.encode(self.inspect())
        return msgspec.structs.replace(self._survey, details=details, lines=self._lines.tobytes())

    @abstractmethod
    def inspect(self) -> msgspec.Struct:
        """Return the details of the survey, and count the rows with `count` or `count_line`."""

    @classmethod
    @abstractmethod
    def unify(cls, table: Columns) -> pa.Schema:
        """Return one schema for the served columns of all files. A column that is not nullable has no null."""

    @abstractmethod
    def tables(self, survey: Survey, schema: pa.Schema, skip: Skip) -> Iterator[pa.Table]:
        """Yield the rows that can be parsed, in tables of bounded size, with the columns of `schema`.

        Before it prepares some rows, a reader may ask `skip` with their number whether it can leave them out.
        """

    def note(self, text: str) -> None:
        if printable(text) not in self._survey.notes:
            self._survey.notes.append(printable(text))

    def count(self, rows: int) -> None:
        self._survey.rows += rows

    def count_line(self, line: int) -> None:
        """Count a row that starts on this line."""
        row, lines = self._survey.rows, self._lines
        if not lines or line - row != lines[-1] - lines[-2]:
            lines.extend((row, line))
        self._survey.rows = row + 1

    def count_lines(self, lines: Array) -> None:
        """Count rows that start on these lines."""
        self.count_line(int(lines[0]))
        jumps = np.flatnonzero(np.diff(lines) != 1) + 1
        self._lines.extend(np.stack([self._survey.rows - 1 + jumps, lines[jumps]], 1).ravel().tolist())
        self.count(len(lines) - 1)

    def reject(self, row: int, reason: str) -> None:
        """Record that a row cannot be parsed. `row` counts the file's good and bad rows, from 0."""
        if not self._skips:
            raise bad_row_error(reason)
        self._survey.bad_rows[row] = printable(reason)
        if len(self._survey.bad_rows) > MAX_BAD_ROWS:
            check_some_are_good(self._survey.bad_rows, 0)

    def among_fields(self, names: Iterable[str]) -> list[str]:
        """Return those of a file's columns that `fields` names. `Columns.wanted` checks that none is missing."""
        fields = self.params.fields
        named = set(fields.values() if isinstance(fields, dict) else fields or ())
        return [name for name in dict.fromkeys(names) if fields is None or name in named]

    def lines(self, check_encoding: bool = True) -> Iterator[str]:
        """Yield a file's lines, with their line endings unchanged.

        Bytes that are invalid in the encoding raise an error that names the line. If `check_encoding` is false, they
        become surrogates instead.
        """
        with self.text() as text:
            yield from Lines(text, self.item, self.report, check_encoding)

    @contextlib.contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        item = self.item
        with compressed.opened(item) as file:
            head = file.read(64)
            file.seek(0)
            if what := _NOT_TEXT.get(head[:4]):
                raise ConfigError(f"{item} is {what}, not text. Save it as CSV.")
            encoding = encoding_of(head, self.params.encoding)
            try:
                with io.TextIOWrapper(file, encoding, "surrogateescape", newline="") as text:
                    yield text
            except UnicodeError as error:
                raise ConfigError(f"{item} is truncated, or is not {encoding}: {error}. Set `encoding`.") from None
