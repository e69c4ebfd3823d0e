"""Which batches a reported value came from, or why that cannot be said."""

import re
from typing import Any

from batchwell._wire.address import Address, Position, Series
from batchwell._wire.history import History, Period
from batchwell_service.runs.formats import Entry, LoaderRecord

MAX_LISTED = 100  # batches in one answer

_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation|test|dev|holdout)(?![a-z])")
_ADDRESS = ("stream", "batch_size", "world_size", "seed", "shuffle", "last")
_REASONS = {
    "validation": "A validation value has no training batch. To find its own batches, report it with "
    "log(..., loader=validation_loader).",
    "epoch": "This value belongs to a whole epoch, not to one batch.",
    "no_loader": "No batch was recorded with this value. That needs a loader that has yielded one, as in "
    "Reporter(name, loader).",
    "no_new_batch": "The loader had yielded no batch since this metric's last value, and the step is not the "
    "loader's, so the batch is unknown.",
    "own_steps": "The trainer counted its own steps, and the loader's position was not recorded. A client of release "
    "0.1.0 does not record it.",
    "generator": "The stream is a generator. Its batches have no address, so they cannot be built again.",
    "sampler": "The trainer's sampler chose this batch. Only the trainer knows its ids, so it has no address.",
    "read_ahead": "Keras takes batches before it trains on them, so the loader's position does not tell the batch.",
}


class RecordedLoader:
    """A loader's record, with the arithmetic of its steps."""

    def __init__(self, record: LoaderRecord) -> None:
        self.record = record
        self.parameters = {key: value for key in _ADDRESS if (value := getattr(record, key)) is not None}
        self.history = History(Period(*period) for period in record.history)
        self.series = Series(0, record.batch_size, 0, record.world_size, 0, record.shuffle, record.last)
        self.kinds: dict[Position, list[str]] = {}
        for epoch, offset, kind in record.changes:
            self.kinds.setdefault(Position(epoch, offset), []).append(kind)

    def period_of(self, entry: Entry) -> int:
        """Return the number of the period that an entry's last batch reaches into."""
        if len(self.history.periods) < 2 or not entry.batches:
            return 0
        _, epoch, offset, steps = entry.batches[-1]
        if self.record.no_address == "sampler":
            return self.history.number_at(Position(epoch, 0))
        return self.history.number_of_step(self._address(epoch, offset + (steps - 1) * self.series.span))

    def first_step_of(self, period: Period, entry: Entry) -> int:
        """Return the step of the batch in which a period starts. The entry's batches give the steps' boundaries."""
        _, epoch, offset, _ = entry.batches[-1]
        shift = offset % self.series.span if epoch == period.epoch else 0  # after a resume with another batch size
        return self.history.step_of(self._address(period.epoch, max(0, period.offset - shift)))

    def batch(self, step: int, epoch: int, offset: int) -> dict[str, Any]:
        """Return a batch's parameters. Its step is enough, unless a resume has left it between two usual steps."""
        batch = {**self.parameters, "step": step, "fingerprint": self.history.before(Position(epoch, offset))}
        return batch | ({"epoch": epoch, "offset": offset} if offset % self.series.span else {})

    def _address(self, epoch: int, offset: int) -> Address:
        return self.history.address(self.series, Position(epoch, offset))


def parameters_of_series(series: dict[str, Any]) -> dict[str, Any]:
    return {key: series[key] for key in _ADDRESS if key in series}


def origin_of_entry(metric: str, entry: Entry, loader: RecordedLoader | None, before: int) -> dict[str, Any]:
    """Return the batches that led up to a value, without the last `before` of them."""
    if not entry.named_loader:
        if _is_validation(metric) and not (loader and _is_validation(loader.record.stream)):
            return _none("validation")
        if entry.step is None and entry.epoch is not None:
            return _none("epoch")
    if loader and loader.record.no_address:
        return _none(loader.record.no_address)
    if not (loader and loader.history.periods and entry.batches):
        return _none("no_loader")
    if not entry.count and entry.step != last_step(entry):
        return _none("no_new_batch")
    batches: list[dict[str, Any]] = []
    for step, epoch, offset, steps in reversed(entry.batches):
        wanted = range(steps)[::-1][before:][: MAX_LISTED - len(batches)]
        batches += [loader.batch(step + at, epoch, offset + at * loader.series.span) for at in wanted]
        before = max(0, before - steps)
    recorded = sum(steps for *_, steps in entry.batches)
    return {"count": max(entry.count, recorded), "recorded": recorded, "batches": batches[::-1]}


def origin_of_point(metric: str, step: int | None, epoch: int | None, series: dict[str, Any]) -> dict[str, Any]:
    """Return the batch of a plain point, which only the run's series can tell."""
    if _is_validation(metric) and not _is_validation(str(series.get("stream"))):
        return _none("validation")
    if step is None:
        return _none("no_loader" if epoch is None else "epoch")
    if "stream" not in series:
        return _none("no_loader")
    if isinstance(excepted := series.get("except"), list) and metric in excepted:
        return _none("own_steps")
    batch = {key: series[key] for key in (*_ADDRESS, "fingerprint") if key in series} | {"step": step}
    return {"count": 1, "recorded": 1, "batches": [batch]}


def last_step(entry: Entry) -> int | None:
    """Return the loader's step at the time of an entry."""
    return entry.batches[-1][0] + entry.batches[-1][3] - 1 if entry.batches else None


def _is_validation(name: str) -> bool:
    return bool(_VALIDATION.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _none(code: str) -> dict[str, Any]:
    return {"count": 0, "recorded": 0, "batches": [], "code": code, "reason": _REASONS[code]}
