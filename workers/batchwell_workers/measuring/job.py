"""One job of the measuring pass: it reads some samples, runs the leading ops and the filter, and measures them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwell._sample_info import current
from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, Error, SampleError, printable
from batchwell_workers.batches import tree
from batchwell_workers.measuring.summary import BAD, FILTERED, KEPT, MAX_REASONS, Meter, Summary
from batchwell_workers.order.packing import joined_ranges
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import FILTER_STAGE, SOURCE_STAGE, Key
from batchwell_workers.pipeline.chain import SampleTrace, draws_for
from batchwell_workers.pipeline.row_reader import with_retries
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.runtime import failures, notes, status
from batchwell_workers.sources.base import UNREAD, ColumnSource, Source
from batchwell_workers.storage import mapped
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.usercode.calling import UserFunction

_BLOCK = 1024
_MAX_FIELDS = 256
_NO_KEY = Key(0, 0, 0, 0)  # only code that draws nothing runs here, and its draws do not depend on a key
_DROPPED = object()


class Reading(NamedTuple):
    """How a stream's samples are read for the pass."""

    stream: str
    source: Source[Any]
    steps: Steps
    measured_ops: int  # how many ops run before a sample is measured
    keep: UserFunction | None  # gets the sample after all the leading ops
    skimmed: str | None  # the only field that is needed, if no op and no filter runs
    stops_at: Callable[[int], bool]  # whether a bad sample with this id ends the pass


def bad_sample(stream: str, source: Source[Any], id: int, reason: str) -> SampleError:
    return SampleError(
        f"{failures.name_sample(stream, id, source.describe(id))}: {reason}", id=id, file=source.locate(id)
    )


class MeasuringJob:
    def __init__(self, reading: Reading, meter: Meter | None, pieces: Array) -> None:
        self._reading, self._meter = reading, meter
        self._source, self._steps, self._ops = reading.source, reading.steps, reading.measured_ops
        self._ids = joined_ranges(pieces["id"], pieces["count"])
        # A sample's id changes when a file is added, so its draws are keyed by its file and its place in there.
        places_in_files = joined_ranges(pieces["start"], pieces["count"]).astype("u8")
        self._draw_ids = np.repeat(pieces["seed"], pieces["count"]) + places_in_files
        runs_ops = self._ops or (reading.keep and self._steps.leading_ops)
        self._hint = self._steps.shrink(self._source.decoded) if runs_ops else None
        self._states = np.full(len(self._ids), KEPT, np.uint8)
        self._reasons: dict[int, str] = {}
        self._counted = defaultdict[str, list[int]](list)
        self._fields: dict[Any, None] = {}

    def run(self, out: EntryWriter, report: Callable[[float], None]) -> bytes:
        mapped.begin()
        with notes.counting() as self._remarks:
            for start in range(0, len(self._ids), _BLOCK):
                report(start / len(self._ids))
                if not self._add_columns(self._ids[start : start + _BLOCK]):
                    self._add_rows(range(start, min(start + _BLOCK, len(self._ids))))
        status.begin(status.NO_SAMPLE)
        mapped.check_unchanged()
        sizes, columns = self._meter.finish(out) if self._meter else (np.zeros(0, np.uint8), {})
        fields = [printable(str(name)) for name in self._fields][:_MAX_FIELDS]
        return msgspec.msgpack.encode(
            Summary(
                self._states.tobytes(), sizes.dtype.str, sizes.tobytes(), self._reasons, self._counted, fields, columns
            )
        )

    def _add_columns(self, ids: Ids) -> bool:
        """Measure these samples with no Python work for each, if that is possible and none is bad."""
        source, meter = self._source, self._meter
        if self._ops or self._reading.keep:
            return False
        if not (meter and isinstance(source, ColumnSource) and source.can_gather(ids)):
            return False
        status.begin(int(ids[0]))
        columns = source.gather(ids)
        with contextlib.suppress(ValueError):
            meter.add(meter.take_columns(columns))
            self._see_fields(columns)
            return True
        return False

    def _add_rows(self, positions: range) -> None:
        taken, prefetched = {}, self._source.read_many(self._ids[positions.start : positions.stop])
        for at, id in zip(positions, self._ids[positions.start : positions.stop].tolist(), strict=True):
            status.begin(id)
            sample, current.sample = next(prefetched), (None, None, id)
            try:
                found = with_retries(self._read, at, sample, self._explain)
            except SampleError as error:
                self._reject(at, error)
                continue
            finally:
                current.sample = None
            if found is _DROPPED:
                self._states[at] = FILTERED
                continue
            taken[at] = found
            for remark in self._remarks:
                self._counted[remark].append(at)
        if self._meter and taken:
            self._add_taken(self._meter, taken)

    def _add_taken(self, meter: Meter, taken: Mapping[int, Any]) -> None:
        with contextlib.suppress(ValueError):
            meter.add(list(taken.values()))
            return
        for at, found in taken.items():  # one by one, to find the bad ones
            try:
                meter.add([found])
            except ValueError as error:
                self._reject(at, self._explain(at, error, "measuring it"))

    def _read(self, at: int, sample: Any, trace: SampleTrace) -> Any:
        id, draw_id, keep = int(self._ids[at]), int(self._draw_ids[at]), self._reading.keep
        self._remarks.clear()
        if self._source.lacks(id):
            return _DROPPED
        if sample is UNREAD and self._reading.skimmed:
            sample = self._source.skim(id, self._reading.skimmed)
        if sample is UNREAD:
            sample = self._source.read(id, draws_for(False, _NO_KEY, draw_id, SOURCE_STAGE), self._hint)
        sample = self._steps.begin(sample, _NO_KEY, draw_id, trace, self._ops).sample
        if keep:
            judged = self._steps.apply_ops(sample, _NO_KEY, draw_id, trace, range(self._ops, self._steps.leading_ops))
            trace.stage = "filter"
            verdict = keep(draws_for(False, _NO_KEY, draw_id, FILTER_STAGE), tree.private_copy(judged))
            if not (isinstance(verdict, bool) or ("bool" in str(getattr(verdict, "dtype", "")) and not verdict.shape)):
                raise ConfigError(f"it returned {verdict!r:.60}; it must return True to keep a sample, or False.")
            if not verdict:
                return _DROPPED
        trace.stage = "measuring it"
        self._see_fields(sample)
        return self._meter.take(sample) if self._meter else None

    def _see_fields(self, sample: Any) -> None:
        if isinstance(sample, Mapping | tuple) and len(self._fields) < _MAX_FIELDS:
            self._fields |= dict.fromkeys(sample if isinstance(sample, Mapping) else range(len(sample)))

    def _explain(self, at: int, error: BaseException, stage: str) -> Error:
        id = int(self._ids[at])
        return failures.explain(
            error, self._reading.stream, id, self._source.locate(id), stage, self._source.describe(id)
        )

    def _reject(self, at: int, error: Error) -> None:
        if error.code != "sample_failed":
            raise error
        id = int(self._ids[at])
        if self._reading.stops_at(id):
            first, _, rest = str(error).partition("\n")
            fix = 'To leave such samples out, set on_error = "skip".'
            raise ConfigError(
                f"{first.rstrip('.')}. {fix}\n{rest}".rstrip(), id=id, file=error.file
            ) from error.__cause__
        self._states[at] = BAD
        if len(self._reasons) < MAX_REASONS:
            named = failures.name_sample(self._reading.stream, id, self._source.describe(id))
            self._reasons[at] = printable(str(error).removeprefix(f"{named}: ").partition("\n")[0][:500])
