"""Numbers the windows over runs of consecutive rows or frames, and divides them into subsets by clip."""

from fractions import Fraction
from typing import Annotated

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.order import permutation
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listing import Located

MAX_WINDOW = 1 << 24

Step = Annotated[int, msgspec.Meta(ge=1, le=MAX_WINDOW)]


class Windowed(Located, frozen=True, kw_only=True):
    window: Step | None = None
    stride: Step = 1
    gap: Step | Annotated[list[Step], msgspec.Meta(min_length=2, max_length=2)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gaps[0] > self.gaps[1]:
            raise ConfigError(f"gap is {self.gap}; the smaller number comes first.")

    @property
    def gaps(self) -> tuple[int, int]:
        return (self.gap, self.gap) if isinstance(self.gap, int) else (self.gap[0], self.gap[1])

    @property
    def reach(self) -> int:
        """The number of rows that a window spans.

        With a random gap, every window has room for the widest gap, so that all gaps are equally likely.
        """
        return ((self.window or 1) - 1) * self.gaps[1] + 1

    def steps(self, draws: Draws | None) -> Ids:
        """Return the offsets of a window's rows from its first row."""
        gap = draws.integer(*self.gaps) if draws else self.gaps[0]
        return np.arange(self.window or 1, dtype=np.int64) * gap


class Windows:
    """Maps window ids to rows.

    A run is a stretch of consecutive rows, and rows are numbered through all runs in order. A clip is one or more runs.
    A `subset` takes whole clips, unless there is only one.
    """

    def __init__(self, index: Index) -> None:
        self._reach, self._stride = index.meta["windows"]
        self._rows, self._ids, self._clips = (index[f"windows/{name}"] for name in ("rows", "ids", "clips"))

    @staticmethod
    def save(index: IndexBuilder, lengths: Array, clips: Array, reach: int, stride: int, unit: str) -> int:
        """Add the windows to the index, and return their number.

        `lengths` and `clips` give each run's length and clip number. `unit` is the word for rows in messages.
        """
        counts = np.maximum(lengths - reach + stride, 0) // stride
        if not counts.any():
            raise ConfigError(
                f"a window needs {reach} {unit} in a row, and the longest run has {lengths.max(initial=0)}. "
                "Use a smaller window or gap."
            )
        if short := np.count_nonzero(counts == 0):
            index.note(f"a window needs {reach} {unit} in a row, so there is none in {short} of {len(lengths)} runs.")
        index.scan_result.meta["windows"] = [reach, stride]
        for name, array in (("rows", starts(lengths)), ("ids", starts(counts)), ("clips", clips)):
            index.add(f"windows/{name}", array)
        return int(counts.sum())

    def first_rows(self, ids: Ids) -> Ids:
        runs = np.searchsorted(self._ids, ids, "right") - 1
        rows: Ids = self._rows[runs] + (ids - self._ids[runs]) * self._stride
        return rows

    def share(self, low: Fraction, high: Fraction) -> Ids | range:
        """Return the ids of the windows in the share of the clips from `low` to `high`.

        If there is only one clip, return the windows that lie wholly within that share of its length.
        """
        clips = int(self._clips.max()) + 1
        if clips == 1:
            return self.between(low, high)
        chosen = np.isin(self._clips, permutation.subset_ids(clips, np.arange(round(low * clips), round(high * clips))))
        return np.flatnonzero(np.repeat(chosen, np.diff(self._ids)))

    def between(self, low: Fraction, high: Fraction) -> range:
        """Return the ids of the windows that lie wholly within the share of all rows from `low` to `high`."""
        total = int(self._rows[-1])
        return range(
            self._starting_before(round(low * total)), self._starting_before(round(high * total) - self._reach + 1)
        )

    def _starting_before(self, row: int) -> int:
        return int(np.clip(-((self._rows[:-1] - row) // self._stride), 0, np.diff(self._ids)).sum())
