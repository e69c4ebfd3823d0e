"""The base class of table readers, with the code that opens text files."""

import contextlib
import io
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

import pyarrow as pa

from batchwell.errors import ConfigError, printable, suggest
from batchwell_workers.formats.tables.params import MAX_COLUMNS, TableParams
from batchwell_workers.formats.tables.slots import bad_row_error
from batchwell_workers.sources.stored import named_fields
from batchwell_workers.storage import compressed
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Progress
from batchwell_workers.storage.text import encoding_of

MAX_BAD_ROWS = 100_000
MAX_LINE = 256 << 20  # characters
BLOCK = 1 << 20  # characters of text that are parsed at a time

_NOT_TEXT = {b"PK\x03\x04": "a zip file or an Excel workbook", b"\xd0\xcf\x11\xe0": "an Excel workbook"}


def undecodable(item: Item, number: int, line: str, at: int, encoding: str) -> ConfigError:
    """Return the error for a line whose byte at index `at` is invalid in its encoding."""
    shown = line[max(at - 20, 0) : at + 20].strip().encode(errors="surrogateescape")
    return ConfigError(
        f"line {number} of {item} is not {encoding.removesuffix('-sig').upper()}: {shown!r}. Save the file as UTF-8, "
        'or name its encoding, as in encoding = "cp1252".'
    )


class Reader(ABC):
    """Reads the files of one table format. Each column has one type over all files, so `schema` may read them all."""

    binary_is_packed = False  # whether a binary column holds values as MessagePack

    def __init__(
        self, items: Sequence[Item], params: TableParams, note: Callable[[str], None], progress: Progress, skips: bool
    ) -> None:
        """With `skips`, a row that cannot be parsed is recorded in `bad_rows`. Otherwise it is an error."""
        self._skips = skips
        self.bad_rows: dict[tuple[Item, int], str] = {}  # the reason, by file and row
        self.is_corrected = False  # whether release 0.1.0 gave other values in the same fields
        self.items, self.params, self.note, self._progress = items, params, note, progress
        self._ends = dict(zip(items, itertools.accumulate(item.stamp.size for item in items), strict=True))
        self.doing = "reading"
        self.classes: dict[str, list[str]] = {}  # by column
        self.shapes: dict[str, list[int]] = {}  # of the columns whose rows are stored flat

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Return the schema of the columns that `fields` names. A column that is not nullable holds no null."""

    @abstractmethod
    def tables(self, item: Item, columns: list[str]) -> Iterator[pa.Table]:
        """Yield the rows of a file that can be parsed, in tables of bounded size."""

    def reject(self, item: Item, row: int, reason: str) -> None:
        """Record that a row cannot be parsed. `row` counts the file's good and bad rows, from 0."""
        if not self._skips:
            raise bad_row_error(reason)
        self.bad_rows[item, row] = printable(reason)
        if len(self.bad_rows) > MAX_BAD_ROWS:
            self.check_some_are_good(0)

    def check_some_are_good(self, good_rows: int) -> None:
        """Refuse files in which most rows are bad. They are probably in another format, or need a config key."""
        if len(self.bad_rows) > good_rows:
            first = next(iter(self.bad_rows.values()))
            raise ConfigError(
                f"{len(self.bad_rows)} rows cannot be read, which is too many to skip. The first: {first}"
            )

    def wanted(self, names: list[str]) -> list[str]:
        where = str(self.items[0])
        if len(names) > MAX_COLUMNS:
            raise ConfigError(f"{where} has {len(names)} columns; the limit is {MAX_COLUMNS}.")
        if unknown := [name for name in self.params.types if name not in names]:
            raise ConfigError(f"types names {unknown[0]!r}, which {where} lacks. {suggest(unknown[0], names)}")
        wanted, counts = list(dict.fromkeys(named_fields(self.params.fields, names, where).values())), Counter(names)
        if twice := [name for name in wanted if counts[name] > 1]:
            raise ConfigError(
                f"{where} has two columns named {twice[0]!r}. Rename one, or leave both out with `fields`."
            )
        return wanted

    def check_columns(self, first: Sequence[str], item: Item, names: Sequence[str], wanted: Sequence[str]) -> None:
        odd = set(wanted) - set(names) if self.params.fields else set(first) ^ set(names)
        if odd or any(count > 1 and name in wanted for name, count in Counter(names).items()):
            raise ConfigError(
                f"{self.items[0]} and {item} differ in their columns{f': only one has {min(odd)!r}' if odd else ''}. "
                "Serve them apart, or name the columns that they share in `fields`."
            )

    def reached(self, item: Item, share: float) -> None:
        """Report progress: the fraction `share` of this file has been read."""
        done = self._ends[item] - int(item.stamp.size * (1 - min(share, 1)))
        self._progress(f"{self.doing} {len(self.items)} table files", done, self._ends[self.items[-1]] or None)

    def lines(self, item: Item, check_encoding: bool = True) -> Iterator[str]:
        """Yield a file's lines, with their line endings unchanged.

        Bytes that are invalid in the encoding raise an error that names the line. If `check_encoding` is false, they
        become surrogates instead.
        """
        with self._text(item) as text:
            for number in itertools.count(1):
                if not (line := text.readline(MAX_LINE)):
                    return
                if not line.isascii() or number % 4096 == 1 or len(line) == MAX_LINE:
                    line = self._checked(item, text, line, number, check_encoding)
                yield line.rstrip("\x1a") if line[-1:] == "\x1a" else line

    def _checked(self, item: Item, text: TextIO, line: str, number: int, check_encoding: bool) -> str:
        if number % 4096 == 1:
            self.reached(item, text.buffer.tell() / item.stamp.size)
        if len(line) == MAX_LINE:
            raise ConfigError(f"line {number} of {item} is longer than the limit of {MAX_LINE} characters.")
        try:
            line.encode()
        except UnicodeEncodeError as error:
            if check_encoding:
                raise undecodable(item, number, line, error.start, text.encoding) from None
        return line.lstrip("\ufeff")  # concatenated files have byte-order marks in the middle too

    @contextlib.contextmanager
    def _text(self, item: Item) -> Iterator[io.TextIOWrapper]:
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
