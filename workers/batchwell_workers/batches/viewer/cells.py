"""One field of one row, and the choice of how to show it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire.frame import BFLOAT16, Array
from batchwell_workers.batches import overlays
from batchwell_workers.batches.batch import Batch, DisplayHints
from batchwell_workers.batches.columns import Column, Ragged, Stack
from batchwell_workers.batches.sheet import as_frames
from batchwell_workers.protocol.view import Kind

View = dict[str, Any]

_FEW = 16  # so many numbers are read more easily than their plot
_PICTURE_NAME = re.compile(r"(image|img|mask|depth|pixel_value)s?$")
_TOKENS_NAME = re.compile(r"(input_ids|token_ids|tokens)$")
_RATE_NAMES = ("sampling_rate", "sample_rate")
_RATES = range(3000, 768_001)  # what browsers play


def span(unit: str, start: int, page: int, total: int) -> View:
    """Return the keys by which every view says how much of the whole it holds."""
    return {"unit": unit, "start": min(start, total), "stop": min(start + page, total), "total": total, "page": page}


class Cells:
    """A batch's fields by row. A column is gathered only when it is first needed."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.count = batch, len(batch.header["ids"])
        self._rows: dict[str, Sequence[Any] | Array] = {}

    def is_by_row(self, name: str) -> bool:
        """Return False for a field that a `collate` has made for the batch as a whole."""
        field = self.batch.fields[name]
        return field.shape[:1] == (self.count,) if isinstance(field, Column) else len(field.rows) == self.count

    def rows(self, name: str) -> Sequence[Any] | Array:
        if name not in self._rows:
            field = self.batch.fields[name]
            is_gathered = isinstance(field, Column) and not isinstance(field, Stack)
            self._rows[name] = np.asarray(field) if is_gathered else field.rows  # type: ignore[union-attr]
        return self._rows[name]

    def at(self, name: str, row: int) -> "Cell":
        field, rows = self.batch.fields[name], self.rows(name)
        value: Any = rows[row] if self.is_by_row(name) else rows
        if isinstance(field, Ragged) and not self.is_by_row(name):
            value = np.concatenate([each.ravel() for each in field.rows])
        if isinstance(field, Ragged | Column):
            value = np.asarray(value, field.dtype)
        return Cell(self, name, row, value, self.batch.legend.display_hints.get(name, DisplayHints()))


class Cell(NamedTuple):
    cells: Cells
    name: str
    row: int
    value: Any  # an array, or else text, bytes, None, or a list or map of such
    hints: DisplayHints

    def other(self, name: str | None, shape: tuple[int, ...]) -> Array | None:
        """Return another field of this row, if it is an array of whole numbers with this shape."""
        value = self.cells.at(name, self.row).value if name and name in self.cells.batch.fields else None
        return value if isinstance(value, np.ndarray) and value.shape == shape and value.dtype.kind in "biu" else None

    def beside(self, leaf: str) -> str:
        """Return the name of a field in the same branch."""
        return self.name[: self.name.rfind("/") + 1] + leaf

    @property
    def real(self) -> range:
        """The places along the first axis that `pad` has not added."""
        size, length = len(self.value), self.other(self.hints.lengths, ())
        if length is None or not 0 <= length <= size:
            return range(size)
        return range(size - int(length), size) if self.hints.is_padded_left else range(int(length))

    @property
    def rate(self) -> int | None:
        """The sample rate if this is audio, and None if it is not or if the rate is not known."""
        value, hints = self.value, self.hints
        if not (isinstance(value, np.ndarray) and value.ndim in (1, 2) and value.size and value.dtype.kind in "fi"):
            return None
        stated = [int(own) for leaf in _RATE_NAMES if (own := self.other(self.beside(leaf), ())) is not None]
        if hints.is_audio or self.name.rpartition("/")[2] in ("audio", "waveform") or self.name.endswith("audio/array"):
            rate = stated[0] if stated else hints.rate or self.cells.batch.legend.audio_rate
            return rate if rate and rate in _RATES else None
        return None

    @property
    def time_axis(self) -> int:
        """Time comes first, unless the second axis is much the longer, as in 12 leads × 5,000 readings."""
        shape = self.value.shape
        return int(len(shape) == 2 and (self.hints.is_time_last or shape[1] >= 4 * shape[0]) and not self.hints.lengths)

    @property
    def kinds(self) -> list[Kind]:
        """The ways in which this cell can be shown, the likeliest first."""
        value = self.value
        if not isinstance(value, np.ndarray):
            return ["text"]
        if not value.size or not value.ndim or value.dtype.kind == "c" or self.hints.kind in overlays.KINDS:
            return ["values"]
        if value.ndim > 2:
            return ["values"] if as_frames(value, self.hints.kind) is None else ["pictures", "values"]
        if value.ndim == 2:
            kinds: list[Kind] = [self._kind_of_matrix(), "pictures", "signal", "values"]
            return list(dict.fromkeys(kinds))
        if value.dtype.kind in "iu" and (
            self.name in self.cells.batch.legend.decoders or _TOKENS_NAME.search(self.name)
        ):
            return ["tokens", "values"]
        is_measured = value.dtype.kind == "f" or value.dtype in (np.int16, BFLOAT16)
        is_signal = self.rate or (is_measured and len(value) > _FEW and self.name != "label")
        return ["signal", "values"] if is_signal else ["values", "signal"]

    def _kind_of_matrix(self) -> Kind:
        value, hints = self.value, self.hints
        if self.rate:
            return "signal"
        if hints.is_spectrogram or hints.kind == "mask" or _PICTURE_NAME.search(self.name):
            return "pictures"
        length, channels = value.shape[self.time_axis], value.shape[1 - self.time_axis]
        if length < 8:
            return "values"
        if channels >= 8 and (value.dtype in (np.uint8, np.bool_) or length == channels):
            return "pictures"
        return "signal" if channels <= _FEW or length >= 4 * channels else "pictures"
