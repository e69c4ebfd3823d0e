"""Infers one type for each column of a CSV or TSV table, from all of the column's cells."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.params import TableParams

MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "null", "NULL", "None", "#N/A", "<NA>"]
EXACT = 2**53  # the largest whole number that a float64 is sure to hold

Where = Callable[[int], str]  # maps a cell's index to a description of its line, for messages

_MARK = b"decimal"  # the metadata key of a column whose numbers have a decimal comma or thousands marks
_NEWLINE = pa.scalar("\n", pa.large_string())
_SPACES = " \u00a0\u202f\u2009'’"


def _number(whole: str, point: str, groups: str) -> str:
    grouped = rf"|[1-9]\d{{0,2}}([{groups}]\d{{3}})+" if groups else ""
    return rf"^[-+]?((({whole}{grouped})([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"


def _forms(whole: str) -> dict[str, str]:
    return {
        "whole": rf"^[-+]?({whole})$",
        "plain": _number(whole, ".", ""),
        ".": _number(whole, ".", f",{_SPACES}"),
        ",": _number(whole, ",", f".{_SPACES}"),
        "flag": "^(?i:true|false)$",
    }


_FORMS = _forms(r"0|[1-9]\d*")  # a cell with a leading zero is a code, not a number
_FORCED_FORMS = _forms(r"\d+")
_NUMBER_WITH_MORE = r"^[-+(]?[$€£¥]? ?[-+]?\d[\d.,' ]*.{0,3}$"
_FILE_NAME = r"\.[A-Za-z]\w+$"  # such as 1.png, which must not count as a number with a unit


def _spellings(missing: list[str]) -> list[str]:
    """Return every spelling of the missing-value markers. For example, a column of floats writes -999 as -999.0."""
    zeros = ["", *(mark + "0" * count for mark in ".," for count in range(1, 7))]
    return [cell + tail for cell in missing for tail in (zeros if cell.lstrip("-").isdecimal() else [""])]


def _count_numeric(cells: Any) -> int:
    """Count the cells that are numbers, with or without a currency or a unit."""
    numeric = pc.match_substring_regex(cells, _NUMBER_WITH_MORE)
    return pc.sum(pc.and_not(numeric, pc.match_substring_regex(cells, _FILE_NAME))).as_py() or 0


def _are_bare(cells: Any) -> bool:
    """Whether the cells have only ASCII characters, and no white space."""
    return bool(_codes(cells).min(initial=127) > ord(" "))


def _edges(cells: Any) -> Array:
    return np.frombuffer(cells.buffers()[1], np.int64, len(cells) + 1, cells.offset * 8)


def _codes(cells: Any) -> Array:
    """Return the bytes of all cells. Those beyond ASCII are negative."""
    edges = _edges(cells)
    return np.frombuffer(cells.buffers()[2] or b"", np.int8)[edges[0] : edges[-1]]


def _first_misfit(cells: Any, pattern: str) -> int:
    """Return the index of the first cell that does not match a pattern of `_forms`, or -1."""
    if _are_bare(cells):  # one match over all cells, a line each, is several times faster than a match for each
        filled = cells.drop_null()
        lines = pc.binary_join(pa.LargeListArray.from_arrays([0, len(filled)], filled), _NEWLINE)
        if pc.match_substring_regex(lines, rf"^({pattern[1:-1]})(\n({pattern[1:-1]}))*$")[0].as_py():
            return -1
    return int(pc.index(pc.match_substring_regex(cells, pattern), False).as_py())


class CellCounts(msgspec.Struct):
    """A summary of the cells seen in one column."""

    misfits: dict[str, str] = {}  # for each number format, the first cell that does not match it
    filled: int = 0
    blank: int = 0
    numeric: int = 0
    largest: int = 0
    is_empty: bool = True

    def merge(self, later: "CellCounts") -> None:
        self.misfits = later.misfits | self.misfits
        self.filled, self.blank = self.filled + later.filled, self.blank + later.blank
        self.numeric, self.largest = self.numeric + later.numeric, max(self.largest, later.largest)
        self.is_empty &= later.is_empty


class Cells:
    """One column. `see` counts its cells, `decide` chooses its Arrow field, and `convert` applies that."""

    def __init__(self, name: str, params: TableParams) -> None:
        self.name, self._forced, self._is_missing_given = name, params.types.get(name), params.missing is not None
        self._missing = pa.array(
            MISSING if params.missing is None else ["", *_spellings(params.missing)], pa.large_string()
        )
        self._patterns = _FORCED_FORMS if self._forced == "number" else _FORMS
        self.seen = CellCounts()

    def _trimmed(self, cells: Any) -> Any:
        if not _are_bare(cells):
            cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "−", "-")
        elif not self._is_missing_given and _codes(cells).max(initial=0) < ord("A") and np.diff(_edges(cells)).all():
            return cells  # each of the usual markers is empty or has a letter
        return pc.if_else(pc.is_in(cells, self._missing), None, cells)

    def see(self, cells: Any, where: Where) -> None:
        if self._forced == "text" or (
            len(self.seen.misfits) == len(_FORMS) and self.seen.filled > max(1000, 4 * self.seen.numeric)
        ):
            return
        self.seen.is_empty = self.seen.is_empty and not pc.max(pc.binary_length(pc.utf8_trim_whitespace(cells))).as_py()
        cells = self._trimmed(cells)
        filled = len(cells) - cells.null_count
        self.seen.filled, self.seen.blank = self.seen.filled + filled, self.seen.blank + cells.null_count
        are_whole = are_plain = False  # whole numbers fit every form of number, and plain ones fit the form "."
        for form, pattern in self._patterns.items():
            if form not in self.seen.misfits and not (are_whole and form != "flag") and not (are_plain and form == "."):
                at = _first_misfit(cells, pattern)
                are_whole, are_plain = form == "whole" and at < 0, form == "plain" and at < 0
                if at >= 0:
                    self.seen.misfits[form] = f"{cells[at].as_py()!r:.60} in {where(at)}"
        fits = "plain" not in self.seen.misfits
        self.seen.numeric += filled if fits else _count_numeric(cells)
        if filled and pc.max(pc.binary_length(cells)).as_py() > 15 and len(self.seen.misfits) < len(_FORMS):
            long = cells.filter(pc.match_substring_regex(cells, r"^[-+]?\d{16,}$")).to_pylist()
            self.seen.largest = max([self.seen.largest, *(min(abs(int(cell[:40])), 2**63) for cell in long)])

    def _fits(self, form: str) -> bool:
        return bool(self.seen.filled) and form not in self.seen.misfits

    @property
    def evidence(self) -> str | None:
        """The decimal mark that this column proves its file to use, or None if the column does not settle it."""
        marks = [mark for mark in ".," if self._fits(mark)]
        return marks[0] if len(marks) == 1 else None

    def decide(self, decimal: str | None, marks: set[str], separator: str, note: Callable[[str], None]) -> Any:
        """Return the column's field. `decimal` is the config key, and `marks` holds the `evidence` of all columns."""
        kind, metadata = pa.large_string(), {}
        if self._fits("flag"):
            kind = pa.bool_()
        elif self._fits(decimal or ".") or self._fits(decimal or ","):
            mark = decimal or self._choose_mark(marks, separator)
            is_whole = self._fits("whole") and not self.seen.blank
            if self.seen.largest > (2**63 - 1 if is_whole else EXACT):
                note(f"column {self.name!r} is text: its numbers are too long to be held exactly.")
                return pa.field(self.name, kind, False)
            kind = pa.int64() if is_whole else pa.float64()
            if not (self._fits("whole") or (self._fits("plain") and mark == ".")):
                metadata = {_MARK: mark}
            if self._fits("whole") and self.seen.blank:
                note(f"column {self.name!r} is float64, with NaN for its {self.seen.blank} missing values.")
            if not decimal and (mark == "," or not self._fits("plain")):
                note(f"column {self.name!r} is read with {mark!r} as its decimal mark: {self.seen.misfits['whole']}.")
        elif self._forced == "number" and self.seen.filled:
            raise ConfigError(f"column {self.name!r} is to be a number, but has {self.seen.misfits[decimal or '.']}.")
        elif self._forced == "number":
            kind = pa.float64()
        elif self.seen.is_empty and self._forced is None:
            kind = pa.float64()
            note(f"column {self.name!r} is empty in every row, and is served as NaN. `fields` can leave it out.")
        elif self.seen.numeric * 2 > self.seen.filled:
            misfit = self.seen.misfits[decimal or next(iter(marks - {"."}), ".")]
            note(f"column {self.name!r} is text, because of {misfit}. `missing` and `types` can change that.")
        return pa.field(self.name, kind, bool(self.seen.blank) and kind == pa.bool_(), metadata or None)

    def _choose_mark(self, marks: set[str], separator: str) -> str:
        if self._fits("whole") or self.evidence == "." or (self.evidence == "," and separator != ","):
            return self.evidence or "."
        if not self.evidence and self._fits("plain") and "," not in marks and (marks or separator != ";"):
            return "."
        # Another column may settle the mark. But 1.234 becomes 1234 only if semicolons suggest a decimal-comma locale.
        allows_comma = separator == ";" or (separator != "," and not self._fits("plain"))
        if not self.evidence and len(marks) == 1 and (marks == {"."} or allows_comma):
            return next(iter(marks))
        raise ConfigError(
            f'column {self.name!r} is ambiguous: {self.seen.misfits["whole"]}. Set decimal = "," if a comma is its '
            f'decimal mark, decimal = "." if a point is, or types = {{ "{self.name}" = "text" }}.'
        )

    def convert(self, cells: Any, field: Any) -> Any:
        if field.type == pa.large_string():
            return pc.if_else(pc.is_in(cells, self._missing[1:]), None, cells) if self._is_missing_given else cells
        cells = self._trimmed(cells)
        if field.type == pa.bool_():
            return pc.equal(pc.utf8_lower(cells), "true")
        if field.metadata:
            cells = pc.replace_substring_regex(cells, f"[{'.' if field.metadata[_MARK] == b',' else ','}{_SPACES}]", "")
            cells = pc.replace_substring(cells, ",", ".")
        return (pc.utf8_ltrim(cells, "+") if (_codes(cells) == ord("+")).any() else cells).cast(field.type)
