"""A stream as the service knows it: its plan, its counters and its bad samples."""

import asyncio
import contextlib
import functools
import importlib.util
import logging
import math
import time
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from batchwell._wire.address import Address, Position, Series, no_batch_size
from batchwell._wire.history import HISTORY_HEADER, show
from batchwell.errors import Error, RequestError, SampleError, StreamChanged, counted
from batchwell_service.metrics.contents import ServedContents
from batchwell_service.metrics.meter import Meter
from batchwell_service.metrics.rate import Rate
from batchwell_service.metrics.trainers import Trainers
from batchwell_service.scheduling.jobs import JobKey
from batchwell_service.streams.bad_samples import BadSamples, from_error
from batchwell_service.streams.partial_validation import RankWatch
from batchwell_service.streams.readers import Readers
from batchwell_service.streams.trouble import LastStop
from batchwell_workers.protocol.excluded import read_exclusions
from batchwell_workers.protocol.messages import Built, Purpose, Wire
from batchwell_workers.protocol.plan import Plan

log = logging.getLogger("batchwell")

_REFUSE_FOR = 60.0  # seconds until a sample that killed workers is tried again; the cause may be transient
_MAX_LOGGED = 100


def _why_no_ids(plan: Plan) -> str | None:
    """Return the reason why a trainer cannot choose the stream's samples, or None if it can."""
    if plan.is_generator:
        reason = "it is a generator, whose samples have no ids. Serve data that has an index as a dataset"
    elif plan.spec.kind == "mix":
        reason = "it is a mix, whose children each have their own ids. Give the sampler to a loader of one child"
    elif plan.is_bucketed:
        reason = "its buckets choose each batch's samples. Remove either the sampler or `buckets`"
    elif any(definition.spec.weights for definition in plan.all_definitions):
        reason = "its weights choose the samples. Remove either the sampler or `weights`"
    else:
        return None
    return f"stream {plan.name!r} takes no sampler and no ids: {reason}."


def _beyond_ids(plan: Plan) -> list[str]:
    """Name what a batch of given ids may take from the stream's other samples."""
    ops = [op for each in plan.all_definitions for op in each.spec.ops if isinstance(op, dict)]
    ops += [choice for op in ops if op["op"] == "one_of" for choice in op["ops"]]
    kinds = {
        "the other samples of a mosaic": any(op["op"] == "mosaic" for op in ops),
        "the replacement for a bad sample": plan.spec.on_error == "skip",
        "the replacement for an excluded sample": plan.exclusions and plan.exclusions.arrays,
    }
    return [kind for kind, is_taken in kinds.items() if is_taken]


class ServedStream:
    def __init__(self, plan: Plan) -> None:
        self.name, self.samples, self.readers = plan.name, plan.samples, Readers()
        self.rank_watch = RankWatch(plan.name)
        self.is_retired = False  # whether a reload has removed it, or has put another stream in its place
        self.bad, self.last_stop, self.contents = BadSamples(), LastStop(), ServedContents(plan)
        self.adopt(plan)
        self.fields: dict[str, Any] | None = None
        self.batches_built = self.batches_served = self.samples_served = self.bytes_served = 0
        self.sample_digest: asyncio.Task[str] | None = None
        self.cache_hits = self.cache_misses = 0
        self.row_seconds = math.inf  # what a row took in the latest batch
        self.rate, self.meter = Rate(), Meter()
        self.trainers = Trainers(self.meter)
        self.on_served: Callable[[Address, bytes], None] = lambda address, ids: None
        self._logged_notes: set[str] = set()
        self._refused: dict[int, tuple[float, Wire]] = {}

    def adopt(self, plan: Plan) -> None:
        """Take a plan, at the start or after a reload that has kept the stream's first fingerprint."""
        self.plan, self.history = plan, plan.history
        self.batch_size = None if plan.is_bucketed else plan.spec.batch_size
        self.mean_rows = plan.bucketed_rows / max(plan.samples, 1)  # of a batch, with buckets
        most_rows = max(period.rows or plan.bucketed_rows or period.samples for period in self.history.periods)
        self.max_bad = plan.spec.bad_ceiling(most_rows)
        self.refuses_ids = _why_no_ids(plan)
        self.contents.adopt(plan)
        for error in plan.scan_result.left_out:
            self.bad.add(from_error(error, plan, left_out=True))
        plan.scan_result.left_out = []

    def note_exclusions(self, index_descriptor: int) -> None:
        """Mark the bad samples that the plan excludes, so that nobody is advised to exclude them again."""
        names, listed = self.plan.origins, read_exclusions(self.plan, index_descriptor)
        self.bad.set_exclusions([(names[each.origin] if names else None, each.ids) for each in listed])

    def is_current(self, key: JobKey) -> bool:
        """Return False if a reload has changed what this job would give, since the job was made."""
        address = self.history.address(*key.address)
        return not self.is_retired and address == key.address and self.history.of_step(address) == key.period

    def series(self, choices: Mapping[str, Any]) -> Series:
        """Return the series that results from overriding the stream's defaults with a trainer's choices."""
        spec = self.plan.spec
        if self.plan.is_bucketed and "batch_size" in choices:
            refusal = no_batch_size(self.name, choices["batch_size"])
            raise RequestError(f"{refusal} A Loader of release 0.1.0 cannot, so upgrade batchwell in its trainer.")
        series = Series(self.samples, self.batch_size, 0, 1, spec.seed, spec.shuffle, spec.last)._replace(**choices)
        self.history.check(series)
        return series

    def job_key(
        self, address: Address, format: str, purpose: Purpose = "serve", copy: int = 0, ids: bytes = b""
    ) -> JobKey:
        digest = ids and blake2b(ids, digest_size=32).digest()
        return JobKey(self.plan.fingerprint, address, format, purpose, copy, self.history.of_step(address), digest)

    def check_unchanged(self, address: Address, expected: str | None) -> None:
        """Raise StreamChanged if a batch has another fingerprint than a client expects that follows no change."""
        if expected is not None and (found := self.history.of_step(address)) != expected:
            start = next(period.start for period in self.history.periods if period.fingerprint == found)
            raise StreamChanged(
                f"stream {self.name!r} has changed at {show(start)}, and this client cannot follow a change. Upgrade "
                f"batchwell in the trainer, or in a client of your own send the header {HISTORY_HEADER}: 1."
            )

    def small_series(self, rows: int, **choices: Any) -> Series:
        """Return a series of one rank for the service's own look at a few rows. Buckets keep their own sizes."""
        size = {} if self.plan.is_bucketed else {"batch_size": min(rows, self.samples)}
        return self.series({"last": "keep", **size, **choices})

    def first_address(self, series: Series, offset: int = 0) -> Address:
        """Return an address for the service's own look at the stream, in an epoch that has all its files."""
        return self.history.address(series, Position(self.plan.whole_from, offset))

    def headline(self) -> str:
        size = "a generator" if self.plan.is_generator else counted(self.samples, self.plan.unit)
        return f"stream {self.name}: {size}, fingerprint {self.plan.fingerprint}"

    @functools.cached_property
    def decoders(self) -> str:
        """The names and versions of the libraries that produce this stream's bytes.

        Another version may give other bytes under the same fingerprint, so replicas must agree on this text too.
        """
        from importlib import metadata

        spec, has_resizer = self.plan.spec, importlib.util.find_spec("cykooz_resizer")
        names = ["cykooz.resizer", "pillow", "simplejpeg"] if has_resizer else ["pillow", "simplejpeg"]
        names += ["av"] if spec.kind in ("frames", "mix") else []
        names += ["soundfile", "soxr"] if self.plan.scan_result.audio_rate else []
        names += ["onnxruntime", "onnxruntime-gpu"] if spec.graph else []
        names += ["tokenizers"] if any(isinstance(op, dict) and "tokenizer" in op for op in spec.ops) else []
        found = [] if has_resizer else ["resized by Pillow"]
        for name in names:
            with contextlib.suppress(metadata.PackageNotFoundError):
                found.append(f"{name} {metadata.version(name)}")
        return ", ".join([*found, "scaled JPEGs"] if spec.scale_jpeg else found)

    def describe(self) -> dict[str, Any]:
        spec, found = self.plan.spec, self.plan.scan_result
        where_known: dict[str, Any] = {
            "rows": self.plan.bucketed_rows,
            "buckets": found.buckets,
            "rate": found.audio_rate,
            "changes": msgspec.to_builtins(self.plan.changes),
            "origins": self.plan.origins,
            "refuses_ids": self.refuses_ids,
            "beyond_ids": None if self.refuses_ids else _beyond_ids(self.plan),
        }
        return {
            "name": self.name,
            "unit": "batch" if self.plan.is_bucketed else "sample",
            "samples": None if self.plan.is_generator else self.samples,
            "batch_size": self.batch_size,
            "shuffle": spec.shuffle,
            "seed": spec.seed,
            "last": spec.last,
            "on_error": spec.on_error,
            "fingerprint": self.plan.fingerprint,
            "history": None if self.plan.is_generator else [period.to_dict() for period in self.history.periods],
            "fields": self.fields,
            "classes": self.plan.scan_result.classes,
            "notes": self.plan.scan_result.notes,
            "decoders": self.decoders,
            **{key: value for key, value in where_known.items() if value},
        }

    def count_work(self, built: Built) -> None:
        """Count the building of a batch, or of one of its parts."""
        self.meter.built(built.seconds, built.timing)
        self.cache_hits += built.cache[0]
        self.cache_misses += built.cache[1]

    def count_served(self, rows: int, size: int) -> None:
        self.batches_served += 1
        self.samples_served += rows
        self.bytes_served += size
        self.rate.add(rows, time.monotonic())

    def note(self, texts: list[str]) -> None:
        """Log each note the first time that it comes, and keep it for the stream's description."""
        for text in texts:
            if text not in self.plan.scan_result.notes:
                self.plan.scan_result.notes.append(text)
            if text not in self._logged_notes:
                self._logged_notes.add(text)
                log.warning("stream %s: %s", self.name, text)

    def record_bad(self, error: Wire) -> None:
        if error.get("id") is None or error["code"] == "too_many_bad_samples":  # which names one that is listed
            return
        if self.bad.add(from_error(error, self.plan)) and self.bad.failed <= _MAX_LOGGED:
            log.warning("%s", error["message"].partition("\n")[0])

    def over_ceiling(self, last: Wire) -> Error | None:
        if self.bad.failed <= self.max_bad:
            return None
        error = SampleError(
            f"stream {self.name!r} has met {self.bad.failed} bad samples, past its max_bad of {self.max_bad}, so "
            f"it skips no more. See /v1/streams/{self.name}/errors, then fix them or raise max_bad. "
            f"The last: {last['message']}",
            "too_many_bad_samples",
            id=last.get("id"),
            file=last.get("file"),
        )
        error.origin = last.get("origin")
        return error

    def refuse(self, mark: int, error: Error) -> None:
        """Refuse a sample for a while, because it has killed several workers."""
        self._refused[mark] = (time.monotonic() + _REFUSE_FOR, error.to_wire())

    def refused(self) -> dict[int, Wire]:
        if not self._refused:
            return {}
        self._refused = {id: entry for id, entry in self._refused.items() if entry[0] > time.monotonic()}
        return {id: error for id, (_, error) in self._refused.items()}
