"""A stream's measuring pass: what its results depend on, how it is started, and which samples it keeps."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell._local import pickled_objects
from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, Error, counted
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.measuring.field_meter import HashMeter
from batchwell_workers.measuring.job import MeasuringJob, Reading, bad_sample
from batchwell_workers.measuring.measurements import Measurements
from batchwell_workers.measuring.sizes import SizeMeter
from batchwell_workers.measuring.summary import BAD, FILTERED, KEPT, Meter
from batchwell_workers.measuring.tokens import TokenMeter
from batchwell_workers.ops.base import Op
from batchwell_workers.order.permutation import Ids
from batchwell_workers.pipeline.fingerprint import describe_steps, portable
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.params import chosen
from batchwell_workers.protocol.spec import MAX_BAD_NAMED, StreamSpec
from batchwell_workers.protocol.units import parse_size, show_size
from batchwell_workers.runtime import failures
from batchwell_workers.sources.base import Source
from batchwell_workers.storage import results
from batchwell_workers.storage.cache_folder import EntryWriter, NoRoom, OverBudget
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.passes import run_pass
from batchwell_workers.usercode.context import Context

MEASURING, HASHING = "measure", "hash"  # the pass for `filter`, `pack` and `buckets`, and the one for `subset_by`
_VERIFIED = 1 << 30  # bytes of stored tokens that each start reads to check them


def _beyond_fingerprint(steps: Sequence[msgspec.Struct]) -> Iterator[Any]:
    """Yield the keys of a source and its ops that change the samples, and that `describe_steps` leaves out or shortens.

    Two folders named `images` are the same to a fingerprint, but must not share what was measured in them.
    """
    for at, keys in enumerate(map(chosen, steps)):
        yield from ((at, key, keys[key]) for key in ("decode", "orientation") if key in keys)
        if portable(keys.get("args")) != keys.get("args"):
            yield at, "args", keys["args"]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


class StreamPass:
    def __init__(
        self, kind: str, name: str, spec: StreamSpec, source: Source[Any], steps: Steps, context: Context
    ) -> None:
        # The subset is taken first, of all samples and as if the other keys were not there.
        self._hashed = spec.subset_by if kind == HASHING else None
        if self._hashed is not None:
            spec = msgspec.structs.replace(spec, subset_by=None, subset=None, filter=None, pack=None, buckets=None)
        self._kind, self._field = kind, steps.bucketed_field if spec.buckets else self._hashed
        self._measured_ops = steps.measured_ops if self._hashed is None else steps.ops_that_make(self._hashed)
        self._name, self._spec, self._source, self._steps, self._context = name, spec, source, steps, context
        with failures.at(f"streams.{name}.filter"), context.recording() as self._filter_code:
            self._keep = context.function(spec.filter, {}, 1) if spec.filter is not None else None
        # Token files are packed where they lie, unless an op may change the tokens.
        self.packs_in_place = bool(spec.pack and not steps.named and source.mapped_tokens == spec.pack.field)

    @property
    def is_needed(self) -> bool:
        return bool(self._keep or self._meter())

    def _meter(self) -> Meter | None:
        pack, buckets, skips = self._spec.pack, self._spec.buckets, self._context.skips
        if self._field is not None:
            unmarked = [stage for stage, op in self._later_ops if op.runs_user_code]
            fix = ""
            if unmarked:
                fix = f" If {unmarked[0]} makes it, that must be marked deterministic = true, to run first."
            if buckets:
                return SizeMeter(self._field, buckets.is_aspect, skips, fix)
            return HashMeter(self._field, skips, fix)
        return TokenMeter(pack, skips) if pack and not self.packs_in_place else None

    @property
    def _later_ops(self) -> list[tuple[str, Op]]:
        """The ops that the pass cannot run, with their names in messages."""
        return self._steps.staged_ops[self._steps.leading_ops :]

    def check(self, index: IndexBuilder) -> None:
        """Refuse a stream whose measures could differ from one reading to the next."""
        key, later = "pack" if self._spec.pack else "buckets" if self._spec.buckets else "filter", self._later_ops
        key = key if self._hashed is None else "subset_by"
        if self._source.random:
            is_sent = str(self._spec.source.get("call")).startswith(f"{pickled_objects.MODULE}:")
            mark = 'deterministic="dataset"' if is_sent else "deterministic = true in its source"
            fix = f"If its code draws nothing, mark it with {mark}. Random augmentation then belongs in the ops."
            fix = fix if self._spec.kind in ("dataset", "function") else "Give it one gap."
            raise ConfigError(f"{key} reads each sample once, but the source may give another each time. {fix}")
        for stage, op in later:
            if (field := self._field) in op.new_fields:
                first, ender = later[0]
                fix = "Mark that with deterministic = true, or move" if ender.runs_user_code else "Move"
                raise ConfigError(
                    f"{key} measures {field!r}, which {stage} makes, but measuring must stop before {first}. "
                    f"{fix} it to the front, or measure the field that it is made from."
                )
            if self._spec.pack and op.runs_user_code and op.random:
                raise ConfigError(
                    f"{stage} comes before pack, whose tokens are stored once, but it may draw random numbers. If it "
                    "draws nothing, mark it with deterministic = true. If it does, make it an op of a mix "
                    "of this stream."
                )
            if self._spec.pack and (op.random or op.ends_measuring):
                reason = "draws random numbers, and its tokens are stored once" if op.random else "pads rows itself"
                raise ConfigError(f"{stage} cannot come before pack, which {reason}. Remove it.")
        if self._spec.buckets and self._steps.display_hints.get(self._field or "", DisplayHints()).is_time_last:
            raise ConfigError(
                f'buckets measures the first axis, and {self._field!r} has the time last. Use by = "audio".'
            )
        if self._keep and later and later[0][1].runs_user_code:
            index.note(f"the filter gets each sample before {later[0][0]}, which is not marked deterministic = true.")

    def root(self, index: IndexBuilder) -> Path | None:
        """Return the folder for results that must not outlive the service, or None if they may."""
        return None if self._spec.has_lasting_results else index.usage.temporary_folder()

    def run(self, index: IndexBuilder, members: Ids) -> Measurements:
        """Measure all samples of the source, so that streams with other subsets share the results."""
        if self._spec.subset and not self._context.skips:
            index.add("members", np.isin(np.arange(index.scan_result.samples), members), in_fingerprint=False)
        unpack = getattr(self._source.params, "unpack", None)
        budget = sys.maxsize if unpack is None else parse_size("unpack", unpack)
        try:
            folder = results.folder_for(self._definition(), self.root(index))
            self._note_edited_args(index, folder)
            what = f"measuring {self._name}"
            return Measurements(run_pass(index, self._kind, what, folder, self._source.files(), budget, _VERIFIED))
        except OverBudget as error:
            mebibytes = -(-error.needed * 5 // 4 // 2**20)  # with a quarter to spare, rounded up
            enough = f"{mebibytes}MiB" if mebibytes < 1024 else f"{-(-mebibytes // 1024)}GiB"
            raise ConfigError(
                f"its token ids take about {show_size(error.needed)}, and the source has "
                f'unpack = "{show_size(budget)}". Set unpack = "{enough}" there.'
            ) from None
        except NoRoom as reason:
            raise ConfigError(f"the results of measuring its samples must be stored, but {reason}.") from None

    @property
    def _ops_run(self) -> int:
        return self._steps.leading_ops if self._keep else self._measured_ops

    def _note_edited_args(self, index: IndexBuilder, folder: Path) -> None:
        """Warn of a file that user code is given, such as a vocabulary, and that is newer than the stored results.

        The samples are not measured again, since the file may as well be one that the code writes, such as a log.
        """
        given = (self._source.params, *(op for _, op in self._steps.named[: self._ops_run]))
        named = [self._context.locate(text) for keys in given for text in _texts_in(getattr(keys, "args", None))]
        files = [path for path in named if os.path.isfile(path)]
        stored_at = max((entry.file.stamp.modified for entry in results.entries_in(folder)), default=0) if files else 0
        for file in files if stored_at else ():
            if file.stat().st_mtime_ns > stored_at:
                index.note(
                    f"{file}, which is named in args, has changed since the samples were measured, and the stored "
                    "results are still used. If the samples depend on that file, change `version` to measure again."
                )

    def _definition(self) -> Any:
        spec, pack, steps, count = self._spec, self._spec.pack, self._steps, self._ops_run
        return (
            describe_steps([(spec.kind, self._source.params)]),
            describe_steps(steps.named[:count]),
            steps.describe_first(count, bool(steps.shrink(self._source.decoded))),
            [
                self._context.describe_code(call)
                for call in (*self._source.code, *steps.code_of_first(count), *self._filter_code)
            ],
            (pack.field, pack.carry) if pack and not self.packs_in_place else None,
            spec.version,
            (self._kind, self._field, self._measured_ops, spec.buckets and spec.buckets.is_aspect),
            *_beyond_fingerprint([self._source.params, *(op for _, op in steps.named[:count])]),
        )

    def do_job(self, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter) -> bytes:
        members, skips = index.get("members"), self._context.skips
        self._steps.warm_up(leading_only=True)

        def stops_at(id: int) -> bool:
            return not skips and (members is None or bool(members[id]))

        ops = self._measured_ops
        skimmed = None if ops or self._keep else self._field
        reading = Reading(self._name, self._source, self._steps, ops, self._keep, skimmed, stops_at)
        return MeasuringJob(reading, self._meter(), pieces).run(out, report)

    def kept(self, index: IndexBuilder, members: Ids, found: Measurements | None) -> Ids:
        """Return the members that the pass has kept, and report the others. `found` is None if no pass was needed."""
        if found is None:
            index.scan_result.summary.append(f"samples: {len(members):,} kept, 0 left out")
            return members
        states = found.states[members]
        self._report_bad(index, np.unique(members[states == BAD]), len(members), found)
        kept: Ids = members[states == KEPT]
        if not len(kept):
            raise ConfigError(f"none of its {len(members):,} samples is left: the filter drops all that can be read.")
        for remark, ids in found.counted.items():
            if len(own := np.intersect1d(ids, kept)):
                index.note(f"{remark} in {counted(len(own), 'sample')}, first in {self.name_of(int(own[0]))}.")
        filtered, bad = np.count_nonzero(states == FILTERED), np.count_nonzero(states == BAD)
        causes = f" ({filtered:,} by the filter, {bad:,} bad)" if filtered or bad else ""
        index.scan_result.summary.append(f"samples: {len(kept):,} kept, {filtered + bad:,} left out{causes}")
        return kept

    def name_of(self, id: int) -> str:
        return f"sample id {id}" + (f" ({place})" if (place := self._source.describe(id)) else "")

    def _report_bad(self, index: IndexBuilder, bad: Ids, members: int, found: Measurements) -> None:
        if not len(bad):
            return

        def error(id: int) -> Error:
            return bad_sample(self._name, self._source, id, found.reasons.get(id, "it failed when it was measured"))

        first, ceiling = str(error(int(bad[0]))).partition(", ")[2].rstrip(".?"), self._spec.bad_ceiling(members)
        again = "If the cause lay outside the data and the code, change `version` to measure again."
        if not self._context.skips:
            raise ConfigError(f'{first}. To leave such samples out, set on_error = "skip". {again}')
        if len(bad) > ceiling or len(bad) == members:
            limit = (
                "all it has" if len(bad) == members else f"past its max_bad of {ceiling:,}. Fix them, or raise max_bad"
            )
            raise ConfigError(f"it has {counted(len(bad), 'bad sample')}, {limit}. The first is {first}. {again}")
        index.note(f"left out {counted(len(bad), 'bad sample')}. The first is {first}.")
        index.scan_result.left_out += [error(id).to_wire() for id in bad[:MAX_BAD_NAMED].tolist()]
        index.scan_result.left_out += [{"id": id, "code": "sample_failed"} for id in bad[MAX_BAD_NAMED:].tolist()]
