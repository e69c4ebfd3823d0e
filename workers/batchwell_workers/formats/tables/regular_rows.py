"""Splits a block of CSV text with pyarrow, if pyarrow is sure to split it as Python's csv module does.

pyarrow is many times faster, but lets a stray quote swallow the lines after it, and cannot say which line is at fault.
So it only gets blocks in which every row is regular. All others are left to the csv module.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchwell._wire.frame import Array
from batchwell_workers.formats.tables.dialect import Dialect

_QUOTE, _CR, _LF = b'"\r\n'
_SPECIAL = "\0\x1a\ufeff"  # the last two are dropped from the ends of lines


class RegularRows(NamedTuple):
    """The rows at the start of a block of text."""

    columns: list[Any]
    lines: Array  # the line that each row starts on, counted from 0
    line_count: int
    rest: str  # the text after these rows


def split(text: str, dialect: Dialect, leave: int, may_span_lines: bool) -> RegularRows | None:
    """Split `text`, which starts with a row, but leave its last `leave` whole rows unsplit.

    Return None if any row is irregular: empty, a repeat of the header, of another width, or oddly quoted or encoded.
    """
    if dialect.spaced or not dialect.separator.isascii() or dialect.separator == '"':
        return None
    if any(character in text for character in _SPECIAL + (dialect.escape or "")):
        return None
    try:
        data = text.encode()
    except UnicodeEncodeError:
        return None
    codes = np.frombuffer(data, np.uint8, data.rfind(b"\n") + 1)
    if b"\r" in data and (codes[np.flatnonzero(codes == _CR) + 1] != _LF).any():
        return None
    line_ends = np.flatnonzero(codes == _LF) + 1
    quotes = np.flatnonzero(codes == _QUOTE) if dialect.quotes and b'"' in data else line_ends[:0]
    if not _enclose_cells(codes, quotes, ord(dialect.separator)):
        return None
    last_lines = np.flatnonzero(np.searchsorted(quotes, line_ends) % 2 == 0)  # those that end outside quotes
    count = len(last_lines) - leave
    if count < 1 or not (may_span_lines or len(last_lines) == len(line_ends)):
        return None
    columns = _parse(pa.py_buffer(data)[: line_ends[last_lines[-1]]], dialect)
    if not columns or len(columns[0]) != len(last_lines) or _has_rows_to_skip(columns, dialect.header):
        return None
    starts = np.concatenate([[0], last_lines[:count] + 1])
    rest = data[line_ends[last_lines[count - 1]] :].decode()
    return RegularRows([column[:count] for column in columns], starts[:-1], int(starts[-1]), rest)


def _enclose_cells(codes: Array, quotes: Array, separator: int) -> bool:
    """Whether each quote starts a cell, ends one, or is doubled inside one. `codes` ends with a line feed."""
    is_edge = np.zeros(256, bool)
    is_edge[[separator, _QUOTE, _CR, _LF]] = True
    return bool(is_edge[codes[quotes[::2] - 1]].all() and is_edge[codes[quotes[1::2] + 1]].all())


def _parse(data: pa.Buffer, dialect: Dialect) -> list[Any] | None:
    names = [str(at) for at in range(len(dialect.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:  # a row has another width
        return None
    return list(table.columns)


def _has_rows_to_skip(columns: list[Any], header: list[str] | None) -> bool:
    """Whether a row is blank, or may repeat the header."""
    is_blank = (pc.equal(pc.utf8_trim_whitespace(column), "") for column in columns)
    is_name = (pc.equal(column, name) for column, name in zip(columns, header or (), strict=False))
    return _holds_in_a_row(is_blank) or (bool(header) and _holds_in_a_row(is_name))


def _holds_in_a_row(masks: Iterable[Any]) -> bool:
    """Whether some row is true in all masks. The first usually settles it, and the others are then not computed."""
    return all(pc.any(mask).as_py() for mask in itertools.accumulate(masks, pc.and_))
