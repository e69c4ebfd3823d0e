"""One metric's points, divided into attempts, with its marks. It is thinned for drawing. This does no I/O."""

import math
from array import array
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell_service.runs.formats import Entry
from batchwell_service.runs.origins import RecordedLoader

BUCKETS = 250  # across a chart. Each keeps its lowest and its highest value, and its first that is not finite
MAX_LINES = 8  # the attempts before these are drawn as one line
MAX_MARKS = 2000  # the latest of a curve


class Context(NamedTuple):
    """What is known of the moment at which a value was reported."""

    reporter: str
    parameters: dict[str, Any]  # the stream and its batch parameters, or none if they are unknown
    reload: float | None  # the time of the latest reload
    loader_step: int | None = None
    loader: RecordedLoader | None = None
    period: int = 0
    entry: Entry | None = None


class Line:
    """The points of one attempt. `ids` tell where each is stored."""

    def __init__(self, attempt: int, context: Context) -> None:
        self.xs, self.ys, self.ids = array("d"), array("d"), array("q")
        self.first_attempt = self.attempt = attempt
        self.context = context  # of its last point
        self.has_loader_steps = True

    def absorb(self, later: "Line") -> None:
        self.xs += later.xs
        self.ys += later.ys
        self.ids += later.ids
        self.attempt, self.has_loader_steps = later.attempt, self.has_loader_steps and later.has_loader_steps

    def draw(self, low: float, high: float) -> dict[str, Any]:
        xs, ys = np.array(self.xs), np.array(self.ys)
        shown, is_finite = (low <= xs) & (xs <= high), np.isfinite(ys)
        kept, others = np.flatnonzero(shown & is_finite), np.flatnonzero(shown & ~is_finite)
        counts = {"count": len(kept) + len(others), "not_finite": len(others)}

        def buckets(indices: Array) -> Array:
            return np.asarray((xs[indices] - low) * (BUCKETS / (high - low or 1)), np.intp)

        if len(kept) > 2 * BUCKETS:
            where, values = buckets(kept), ys[kept]
            kept = kept[np.concatenate([_lowest(values, where), _lowest(-values, where), [0, len(kept) - 1]])]
        if len(others) > BUCKETS:
            others = others[_lowest(xs[others], buckets(others))]
        indices = np.union1d(kept, others)
        points = [self.point(at) for at in indices[np.argsort(xs[indices], kind="stable")].tolist()]
        about = {"attempts": [self.first_attempt, self.attempt], "has_loader_steps": self.has_loader_steps}
        return {**about, **counts, "points": points}

    def point(self, at: int) -> tuple[int, float | str, int]:
        return int(self.xs[at]), y if math.isfinite(y := self.ys[at]) else repr(y), self.ids[at]


def _lowest(values: Array, buckets: Array) -> Array:
    """Return the index of the first lowest value in each bucket."""
    lowest, first = np.full(BUCKETS + 1, np.inf), np.full(BUCKETS + 1, len(values))
    np.minimum.at(lowest, buckets, values)
    matches = np.flatnonzero(values == lowest[buckets])
    np.minimum.at(first, buckets[matches], matches)
    found: Array = first[first < len(values)]
    return found


class Curve:
    def __init__(self, metric: str, unit: str) -> None:
        self.metric, self.unit, self.count = metric, unit, 0
        self.low, self.high = math.inf, -math.inf
        self.marks: deque[dict[str, Any]] = deque(maxlen=MAX_MARKS)
        self._lines: list[Line] = []
        self._continued: dict[str, Line] = {}  # by reporter, since several may report at once

    def add(self, x: int, y: float, id: int, context: Context) -> None:
        line = self._continued.get(context.reporter)
        if line is None or x < line.xs[-1] or _differences(line.context, context):
            line = self._restart(x, line, context)
        line.has_loader_steps &= x == context.loader_step
        if context.reload != line.context.reload:
            self.marks.append({"x": x, "kind": "reload", "time": context.reload})
        if context.period > line.context.period and line.context.loader:
            self._mark_changes(x, line, context)
        line.xs.append(x)
        line.ys.append(y)
        line.ids.append(id)
        line.context, self.count = context, self.count + 1
        if not self.low <= x <= self.high:
            self.low, self.high = min(self.low, x), max(self.high, x)

    def _restart(self, x: int, own: Line | None, context: Context) -> Line:
        """Return the line on which a reporter goes on. It is the last one, if the reporter just continues that."""
        line = own or (self._lines[-1] if self._lines else None)
        if line:
            differences = _differences(line.context, context)
            # Plain points have no reporter's id, so steps that go back may well be a restart.
            kind = "rewind" if own and context.reporter and not differences else "restart"
            mark = {"x": x, "kind": kind, "after": int(line.xs[-1]), "differences": differences}
            self.marks.append(mark | {"reporter": context.reporter})
        if not line or differences or x <= line.xs[-1]:
            # A change that starts just where a run resumes is marked too.
            is_same_stream = line and line.context.loader and "stream" not in differences
            start = context._replace(period=line.context.period) if line and is_same_stream else context
            self._lines.append(line := Line(self._lines[-1].attempt + 1 if self._lines else 1, start))
        if len(self._lines) > MAX_LINES + 1:
            self._lines[0].absorb(self._lines.pop(1))
            self._continued = {key: each for key, each in self._continued.items() if each in self._lines[1:]}
        self._continued[context.reporter] = line
        return line

    def _mark_changes(self, x: int, line: Line, context: Context) -> None:
        """Mark the periods that have started: at their own steps, or else at the first value that follows them."""
        assert context.loader and context.entry
        record = context.loader.record
        is_exact = self.unit == "step" and line.has_loader_steps and not record.no_address
        for period in context.loader.history.periods[line.context.period + 1 : context.period + 1]:
            self.marks.append(
                {
                    "x": min(x, context.loader.first_step_of(period, context.entry)) if is_exact else x,
                    "kind": "change",
                    "what": context.loader.kinds.get(period.start, []),
                    "stream": record.stream,
                    **period.start._asdict(),
                }
            )

    def draw(self, low: float, high: float) -> dict[str, Any]:
        lines = [line.draw(low, high) for line in self._lines]
        marks = [mark for mark in self.marks if low <= mark["x"] <= high]
        about = {"metric": self.metric, "last": self._lines[-1].point(-1), "lines": lines}
        return about | {"marks": marks, "has_all_marks": len(self.marks) < MAX_MARKS}


def _differences(old: Context, new: Context) -> dict[str, list[Any]]:
    """Return the batch parameters that differ, each with its old and its new value."""
    ours, theirs = old.parameters, new.parameters
    if ours is theirs or not (ours and theirs):
        return {}
    return {key: [ours.get(key), theirs.get(key)] for key in ours | theirs if ours.get(key) != theirs.get(key)}
