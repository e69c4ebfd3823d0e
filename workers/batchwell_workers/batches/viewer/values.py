"""Numbers with all their digits, and text."""

import json

import numpy as np

from batchwell._wire.frame import BFLOAT16, Array, widen_bfloat16
from batchwell_workers.batches.viewer.cells import Cell, View, span

_BRIEF_NUMBERS, _NUMBERS, _BRIEF_TEXT, _TEXT = 8, 1000, 200, 100_000
_MOST_COLUMNS, _USUAL_COLUMNS = 100, 10


def exact(numbers: Array) -> list[str]:
    """Return the shortest text of each number that reads back as the same value of its dtype.

    They are text because a JSON number holds neither every int64 nor NaN.
    """
    if numbers.dtype == BFLOAT16:
        return [_shortest_bfloat16(number) for number in widen_bfloat16(numbers)]
    return [str(number) for number in numbers]


def _shortest_bfloat16(number: np.float32) -> str:
    with np.errstate(over="ignore"):
        for digits in range(1, 5):
            bits = int((rounded := np.float32(f"{number:.{digits}g}")).view(np.uint32))
            if (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 == number.view(np.uint32) >> 16:
                return str(rounded)
    return str(number)


def values(cell: Cell, start: int, is_brief: bool) -> View:
    """Show an array's numbers in C order. A page has whole lines of `columns` numbers."""
    array = cell.value
    columns = array.shape[-1] if array.ndim > 1 and 0 < array.shape[-1] <= _MOST_COLUMNS else _USUAL_COLUMNS
    start, page = start - start % columns, _BRIEF_NUMBERS if is_brief else _NUMBERS - _NUMBERS % columns
    numbers = exact(array.flat[start : start + page])
    return span("value", start, page, array.size) | {"values": numbers, "columns": columns}


def text(cell: Cell, start: int, is_brief: bool) -> View:
    value, page = cell.value, _BRIEF_TEXT if is_brief else _TEXT
    if isinstance(value, bytes):
        return span("byte", start, page // 4, len(value)) | {"text": repr(value[start : start + page // 4])}
    whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    return span("character", start, page, len(whole)) | {"text": whole[start : start + page], "null": value is None}
