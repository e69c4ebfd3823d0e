"""A stream in a worker, from an address to a batch: order, then source, then steps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from batchwell._wire.address import MAX_POSITION, Address
from batchwell.errors import Error, SampleError
from batchwell_workers.batches.batch import Batch
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.status import NO_SAMPLE, mark
from batchwell_workers.sources.base import UNREAD
from batchwell_workers.storage import mapped
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library

if TYPE_CHECKING:
    from batchwell_workers.pipeline.source import SourceStream

_REPLACEMENTS = 32  # tried for one bad sample
_ROWS_TO_JUDGE = 256  # before a batch is refused for its likely size


class BuildHooks(NamedTuple):
    """A build's ties to whoever runs it."""

    frame_limit: int
    begin: Callable[[int], None]  # told each sample's mark before it is touched; may refuse it by raising
    bad: Callable[[Error], None]  # told of each sample that is replaced


class Pick(NamedTuple):
    """One row: which sample of which child, and the key of its draws."""

    origin: int
    id: int
    key: Key


class Stream(ABC):
    """Made in every worker. One of them calls `scan`; all of them then `open` its plan."""

    steps: Steps
    plan: Plan
    children: Sequence["SourceStream"]  # whose samples it draws; but for a mix, itself alone

    def __init__(self, name: str, spec: StreamSpec, library: Library) -> None:
        self.name, self.spec, self.where = name, spec, f"streams.{name}"
        self.context = Context(library, spec)

    @abstractmethod
    def scan(self, index: IndexBuilder) -> Plan: ...

    @abstractmethod
    def open(self, plan: Plan, index_descriptor: int) -> None: ...

    @abstractmethod
    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        """Each offset's child and id."""

    def build(self, address: Address, hooks: BuildHooks) -> Batch:
        mapped.begin()
        series, position = address
        offsets = series.rows(position.offset)
        origins, ids = self.picks(series.seed, series.shuffle, position.epoch, offsets)
        real = max(0, min(len(offsets), series.samples - offsets.start))
        header: dict[str, Any] = {
            "type": "batch",
            "stream": self.name,
            "fingerprint": self.plan.fingerprint,
            "step": series.step_of(position),
            "epoch": position.epoch,
            "offset": position.offset,
            "next": series.after(position)._asdict(),
            "ids": ids.tolist(),
            "valid": [True] * real + [False] * (len(offsets) - real),
            "replaced": [],
        }
        if self.plan.origins:
            header["origins"] = [self.plan.origins[origin] for origin in origins.tolist()]
        for child in self.children:
            child.context.frame_limit = hooks.frame_limit
        legend = self.steps.legend(
            self.plan.scan_result.classes, lambda at: self.children[origins[at]].source.locate(header["ids"][at])
        )
        clock.switch("read")
        if (columns := self.columns(ids)) is not None:
            return Batch(header, *self.steps.from_columns(columns, header["ids"]), legend)
        first = Key(series.seed, name_key(self.name), position.epoch, offsets.start % series.samples)
        keys = (Key(*first[:3], offset % series.samples) for offset in offsets)
        rows = self._rows(header, map(Pick, origins.tolist(), ids.tolist(), keys), self._given(origins, ids), hooks)
        hooks.begin(NO_SAMPLE)
        return Batch(header, *self.steps.from_rows(rows, header["ids"], first), legend)

    def columns(self, ids: Ids) -> Any:
        """All the rows at once, where nothing has to be done row by row."""
        return None

    def _given(self, origins: Ids, ids: Ids) -> list[Iterator[Any]]:
        return [child.read_many(ids[origins == at]) for at, child in enumerate(self.children)]

    def _rows(
        self, header: dict[str, Any], picks: Iterator[Pick], given: list[Iterator[Any]], hooks: BuildHooks
    ) -> list[Any]:
        rows, size = [], 0
        for at, pick in enumerate(picks):
            hooks.begin(NO_SAMPLE)  # reading many at once is no one sample's doing
            clock.switch("read")
            try:
                row = self.row(pick, next(given[pick.origin]), hooks)
            except SampleError as error:
                skips = "skip" in (self.spec.on_error, self.children[pick.origin].spec.on_error)
                if not skips or error.code != "sample_failed":
                    raise
                hooks.bad(error)
                header["ids"][at], row = self._replace(error, pick, hooks)
                header["valid"][at] = False
                header["replaced"].append(at)
            rows.append(row)
            size += self.steps.weigh(row)  # refused before the worker has filled its own memory with it
            likely = size * len(header["ids"]) // len(rows)
            if size > hooks.frame_limit or (len(rows) >= _ROWS_TO_JUDGE and likely > 8 * hooks.frame_limit):
                raise failures.too_large(likely, hooks.frame_limit)
        return rows

    def _replace(self, error: SampleError, bad: Pick, hooks: BuildHooks) -> tuple[int, Any]:
        child, key = self.children[bad.origin], bad.key
        for attempt in range(_REPLACEMENTS):
            id = child.selection.replacement(key.seed, bad.id, attempt)
            if child.source.is_made_up:  # the same draws would make the same bad sample
                key = key._replace(offset=key.offset + MAX_POSITION)
            try:
                return id, self.row(Pick(bad.origin, id, key), UNREAD, hooks)
            except SampleError as other:
                if other.code != "sample_failed":
                    raise
                hooks.bad(other)
        message = f"{_REPLACEMENTS} replacements for a bad sample were bad too. The first: {error}"
        raise SampleError(message, "too_many_bad_samples", id=error.id, file=error.file)

    def row(self, pick: Pick, given: Any, hooks: BuildHooks) -> Any:
        (origin, id, key), pauses = pick, iter(failures.PAUSES)
        child = self.children[origin]
        own = key if child is self else key._replace(stream=name_key(f"{self.name}/{child.name}"))
        while True:
            hooks.begin(mark(origin, id))
            trace = SampleTrace()
            try:
                first_try, given = given, UNREAD
                sample = child.sample(id, own, first_try, trace)
                return self.steps.to_row(sample if child is self else self.steps.apply(sample, key, id, trace), trace)
            except (Exception, SystemExit) as error:
                pause = next(pauses, None) if failures.is_transient(error) and not isinstance(error, Error) else None
                if pause is None:
                    named = self.name if child is self else f"{self.name}/{child.name}"
                    explained = failures.explain(error, named, id, child.source.locate(id), trace.stage)
                    explained.origin = None if child is self else child.name
                    raise explained from error
            clock.switch("read")
            time.sleep(pause)
