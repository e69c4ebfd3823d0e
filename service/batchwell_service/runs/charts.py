"""Reads a run's two logs into curves, a piece at a time, and answers what the dashboard asks about them.

The methods block, and only one thread may call them at a time. A point's id is the byte at which its entry starts, or
else the complement (~) of the byte at which its line of metrics.jsonl starts.
"""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from batchwell._wire.address import MAX_POSITION
from batchwell._wire.points import MAX_METRICS
from batchwell.errors import RequestError
from batchwell_service.runs import origins
from batchwell_service.runs.curve import Context, Curve
from batchwell_service.runs.formats import Entry, decode_entry
from batchwell_service.runs.run_files import Run

PAGE = 24  # charts in one answer
UNITS = ("step", "epoch", "point")
_READ_AT_ONCE = 8 << 20  # bytes of the logs, for one answer
_KEPT_POINTS = 4_000_000  # of runs other than the one last asked for, at 24 bytes each
_KEPT_RUNS = 8

_Place = Annotated[int, msgspec.Meta(ge=0, lt=MAX_POSITION)] | None


class _Point(msgspec.Struct):
    metric: str
    value: float
    step: _Place = None
    epoch: _Place = None


_decode_point = msgspec.json.Decoder(_Point).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError)


class Zoom(NamedTuple):
    unit: str | None
    low: int | None
    high: int | None


def _lines(path: Path, start: int, end: int) -> Iterator[bytes]:
    """Yield the lines that start from byte `start` and before `end`."""
    if start < end:
        with open(path, "rb") as file:
            file.seek(start)
            while start < end and (line := file.readline(end - start)):
                start += len(line)
                yield line


class Charts:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._forget()

    def _forget(self) -> None:
        self.points = self._unreadable = 0
        self._points_at = self._entries_at = 0  # the bytes read of each log
        self._curves: dict[tuple[str, str], Curve] = {}
        self._loaders: dict[tuple[str, int | None], origins.RecordedLoader] = {}
        self._numbers: dict[str, int] = {}  # of each reporter's last entry
        self._reload: float | None = None

    def read_on(self) -> float:
        """Read the next piece of the logs, and return the share of them that has been read."""
        size, entry_size = self._run.sizes()
        if size < self._points_at or entry_size < self._entries_at:  # someone has shortened a file
            self._forget()
        self._run.refresh_series()
        stop = self._points_at + self._entries_at + _READ_AT_ONCE
        for line in _lines(self._run.entry_log, self._entries_at, entry_size):
            try:
                entry = decode_entry(line)
            except _UNREADABLE:
                if not line.endswith(b"\n"):  # its writer was killed, and has acknowledged nothing
                    break
                self._unreadable += bool(line.strip())
            else:
                if not self._read_points(min(entry.covers[0], size), stop):
                    return (self._points_at + self._entries_at) / (size + entry_size)
                self._add_entry(entry)
                self._points_at = max(self._points_at, min(entry.covers[1], size))
            self._entries_at += len(line)
        return 1 if self._read_points(size, stop) else (self._points_at + self._entries_at) / (size + entry_size)

    def _read_points(self, end: int, stop: int) -> bool:
        """Read plain points up to the byte `end`. Return False if both logs together have been read up to `stop`."""
        context, context_end = Context("", {}, None), 0
        for line in _lines(self._run.log, self._points_at, end):
            if (at := self._points_at) + self._entries_at >= stop:
                return False
            if not line.endswith(b"\n"):
                return True
            if at >= context_end:
                series, context_end = self._series_at(at)
                context = Context("", origins.parameters_of_series(series), self._reload)
            self._points_at += len(line)
            try:
                point = _decode_point(line)
            except _UNREADABLE:
                self._unreadable += bool(line.strip())
            else:
                self._add(point.metric, point.value, point, ~at, context)
        return self._points_at + self._entries_at < stop

    def _series_at(self, byte: int) -> tuple[dict[str, Any], int]:
        """Return the series that holds at a byte of metrics.jsonl, and the byte at which the next one starts."""
        known = self._run.series
        at = bisect.bisect_right(known, byte, key=lambda series: series["from_byte"])
        return known[at - 1]["loader"] if at else {}, known[at]["from_byte"] if at < len(known) else MAX_POSITION

    def _add_entry(self, entry: Entry) -> None:
        self._reload = entry.reload or self._reload
        if entry.number is not None and entry.reporter:
            if entry.number <= self._numbers.get(entry.reporter, -1):
                return
            self._numbers[entry.reporter] = entry.number
        if entry.loader:
            self._loaders[entry.reporter, entry.number] = origins.RecordedLoader(entry.loader)
        if loader := self._loader_of(entry):
            step, period = origins.last_step(entry), loader.period_of(entry)
            context = Context(entry.reporter, loader.parameters, self._reload, step, loader, period, entry)
        else:
            context = Context(entry.reporter, {}, self._reload)
        for metric, value in entry.values.items():
            self._add(metric, float(value), entry, self._entries_at, context)

    def _loader_of(self, entry: Entry) -> origins.RecordedLoader | None:
        return self._loaders.get((entry.reporter, entry.loader_in))

    def _add(self, metric: str, value: float, place: _Point | Entry, id: int, context: Context) -> None:
        unit, x = ("step", place.step) if place.step is not None else ("epoch", place.epoch)
        if (curve := self._curves.get(key := (metric, "point" if x is None else unit))) is None:
            if len(self._curves) >= len(UNITS) * MAX_METRICS:  # only names that never had a finite value get here
                self._unreadable += 1
                return
            curve = self._curves[key] = Curve(*key)
        curve.add(curve.count if x is None else x, value, id, context)
        self.points += 1

    def page(self, text: str, start: int, zoom: Zoom) -> dict[str, Any]:
        """Return a page of the charts that have `text` in a metric's name. `val_X` shares the chart of `X`."""
        charts: dict[tuple[str, str], list[Curve]] = {}
        for (metric, unit), curve in self._curves.items():
            charts.setdefault((metric.removeprefix("val_"), unit), []).append(curve)
        found = [key for key, curves in charts.items() if any(text.casefold() in c.metric.casefold() for c in curves)]
        found.sort(key=lambda key: (key[0] != "loss", "loss" not in key[0]))
        start = min(start, max(0, len(found) - 1) // PAGE * PAGE)
        return {
            "total": len(charts),
            "matching": len(found),
            "start": start,
            "page_size": PAGE,
            "unreadable": self._unreadable,
            "charts": [_draw(*key, charts[key], zoom) for key in found[start : start + PAGE]],
        }

    def origin(self, metric: str, id: int, before: int) -> dict[str, Any]:
        """Return the batches that a point came from, or the reason why there are none."""
        while (id >= self._entries_at if id >= 0 else ~id >= self._points_at) and self.read_on() < 1:
            pass  # the service has restarted, or dropped these charts, since it drew the point
        try:
            if id >= 0:
                entry = decode_entry(next(_lines(self._run.entry_log, id, self._entries_at), b""))
                if metric in entry.values:
                    return origins.origin_of_entry(metric, entry, self._loader_of(entry), before)
            elif (point := _decode_point(next(_lines(self._run.log, ~id, self._points_at), b""))).metric == metric:
                return origins.origin_of_point(metric, point.step, point.epoch, self._series_at(~id)[0])
        except _UNREADABLE:
            pass
        raise RequestError(f"run {self._run.name!r} has no point {id} of {metric!r:.140}.", "not_found")


def _draw(title: str, unit: str, curves: list[Curve], zoom: Zoom) -> dict[str, Any]:
    whole = low, high = min(curve.low for curve in curves), max(curve.high for curve in curves)
    if zoom.unit == unit:
        low, high = low if zoom.low is None else zoom.low, high if zoom.high is None else zoom.high
    drawn = [curve.draw(low, high) for curve in sorted(curves, key=lambda curve: curve.metric != title)]
    return {"title": title, "unit": unit, "whole": whole, "range": (low, high), "curves": drawn}


class ChartCache:
    """Keeps the charts of the runs that were looked at last."""

    def __init__(self) -> None:
        self._kept: dict[str, Charts] = {}

    def of(self, run: Run) -> Charts:
        charts = self._kept.pop(run.name, None) or Charts(run)
        while len(self._kept) >= _KEPT_RUNS or sum(each.points for each in self._kept.values()) > _KEPT_POINTS:
            del self._kept[next(iter(self._kept))]
        self._kept[run.name] = charts
        return charts
