"""Infers one type for each column of a CSV or TSV table, from all of the column's cells."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.params import TableParams

MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "null", "NULL", "None", "#N/A", "<NA>"]
EXACT = 2**53  # the largest whole number that a float64 is sure to hold

Where = Callable[[int], str]  # maps a cell's index to a description of its line, for messages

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


class Cells:
    """Infers one column's type. Call `see` with all of its cells, then `decide`, and then `convert`."""

    def __init__(self, name: str, params: TableParams) -> None:
        self.name, self._forced, self._is_missing_given = name, params.types.get(name), params.missing is not None
        self._missing = pa.array(
            MISSING if params.missing is None else ["", *_spellings(params.missing)], pa.large_string()
        )
        self._patterns = _FORCED_FORMS if self._forced == "number" else _FORMS
        self._misfits: dict[str, str] = {}  # for each number format, the first cell that does not match it
        self._filled = self._blank = self._numeric = self._largest = 0
        self._mark, self._is_empty = ".", True
        self.type = pa.large_string()

    def _trimmed(self, cells: Any) -> Any:
        cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "−", "-")
        return pc.if_else(pc.is_in(cells, self._missing), None, cells)

    def see(self, cells: Any, where: Where) -> None:
        if self._forced == "text" or (
            len(self._misfits) == len(_FORMS) and self._filled > max(1000, 4 * self._numeric)
        ):
            return
        self._is_empty = self._is_empty and not pc.max(pc.binary_length(pc.utf8_trim_whitespace(cells))).as_py()
        cells = self._trimmed(cells)
        filled = len(cells) - cells.null_count
        self._filled, self._blank = self._filled + filled, self._blank + cells.null_count
        are_whole = False
        for form, pattern in self._patterns.items():
            if form not in self._misfits and not (are_whole and form != "flag"):
                at = pc.index(pc.match_substring_regex(cells, pattern), False).as_py()
                are_whole = form == "whole" and at < 0
                if at >= 0:
                    self._misfits[form] = f"{cells[at].as_py()!r:.60} in {where(at)}"
        fits = "plain" not in self._misfits
        self._numeric += filled if fits else _count_numeric(cells)
        if filled and pc.max(pc.binary_length(cells)).as_py() > 15 and len(self._misfits) < len(_FORMS):
            long = cells.filter(pc.match_substring_regex(cells, r"^[-+]?\d{16,}$")).to_pylist()
            self._largest = max([self._largest, *(abs(int(cell[:40])) for cell in long)])

    def _fits(self, form: str) -> bool:
        return bool(self._filled) and form not in self._misfits

    @property
    def evidence(self) -> str | None:
        """The decimal mark that this column proves its file to use, or None if the column does not settle it."""
        marks = [mark for mark in ".," if self._fits(mark)]
        return marks[0] if len(marks) == 1 else None

    def decide(self, decimal: str | None, marks: set[str], separator: str, note: Callable[[str], None]) -> None:
        """Choose the column's type. `decimal` is the config key, and `marks` holds the `evidence` of all columns."""
        if self._fits("flag"):
            self.type = pa.bool_()
        elif self._fits(decimal or ".") or self._fits(decimal or ","):
            self._mark = decimal or self._choose_mark(marks, separator)
            is_whole = self._fits("whole") and not self._blank
            if self._largest > (2**63 - 1 if is_whole else EXACT):
                note(f"column {self.name!r} is text: its numbers are too long to be held exactly.")
                return
            self.type = pa.int64() if is_whole else pa.float64()
            if self._fits("whole") and self._blank:
                note(f"column {self.name!r} is float64, with NaN for its {self._blank} missing values.")
            if not decimal and (self._mark == "," or not self._fits("plain")):
                note(f"column {self.name!r} is read with {self._mark!r} as its decimal mark: {self._misfits['whole']}.")
        elif self._forced == "number" and self._filled:
            raise ConfigError(f"column {self.name!r} is to be a number, but has {self._misfits[decimal or '.']}.")
        elif self._forced == "number":
            self.type = pa.float64()
        elif self._is_empty and self._forced is None:
            self.type = pa.float64()
            note(f"column {self.name!r} is empty in every row, and is served as NaN. `fields` can leave it out.")
        elif self._numeric * 2 > self._filled:
            misfit = self._misfits[decimal or next(iter(marks - {"."}), ".")]
            note(f"column {self.name!r} is text, because of {misfit}. `missing` and `types` can change that.")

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
            f'column {self.name!r} is ambiguous: {self._misfits["whole"]}. Set decimal = "," if a comma is its decimal '
            f'mark, decimal = "." if a point is, or types = {{ "{self.name}" = "text" }}.'
        )

    @property
    def is_nullable(self) -> bool:
        return bool(self._blank) and self.type == pa.bool_()

    def convert(self, cells: Any) -> Any:
        if self.type == pa.large_string():
            return pc.if_else(pc.is_in(cells, self._missing[1:]), None, cells) if self._is_missing_given else cells
        cells = self._trimmed(cells)
        if self.type == pa.bool_():
            return pc.equal(pc.utf8_lower(cells), "true")
        if not (self._fits("whole") or (self._fits("plain") and self._mark == ".")):
            cells = pc.replace_substring_regex(cells, f"[{'.' if self._mark == ',' else ','}{_SPACES}]", "")
            cells = pc.replace_substring(cells, ",", ".")
        return pc.utf8_ltrim(cells, "+").cast(self.type)
