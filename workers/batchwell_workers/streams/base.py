"""A stream in a worker, from an address to a batch: order, then source, then steps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwell.address import Address
from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers import failures
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import Batch
from batchwell_workers.cache import Shelf
from batchwell_workers.clock import clock
from batchwell_workers.context import Context
from batchwell_workers.images.hints import Hint
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.messages import Plan
from batchwell_workers.ops import usual_ops
from batchwell_workers.order.mix import Mix, MixParams
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.selection import Selection
from batchwell_workers.params import parse
from batchwell_workers.rng import SOURCE_STAGE, Key, name_key
from batchwell_workers.sources import make_source, with_type
from batchwell_workers.sources.base import UNREAD, ColumnSource
from batchwell_workers.spec import StreamSpec
from batchwell_workers.status import NO_SAMPLE, mark
from batchwell_workers.storage import mapped
from batchwell_workers.streams.chain import Trail, draws_for
from batchwell_workers.streams.fingerprint import fingerprint
from batchwell_workers.streams.steps import Begun, Steps
from batchwell_workers.usercode.library import Library

_REPLACEMENTS = 32  # tried for one bad sample
_ROWS_TO_JUDGE = 256  # before a batch is refused for its likely size


class Watch(NamedTuple):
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

    def build(self, address: Address, watch: Watch) -> Batch:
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
            child.context.frame_limit = watch.frame_limit
        legend = self.steps.legend(
            self.plan.survey.classes, lambda at: self.children[origins[at]].source.locate(header["ids"][at])
        )
        clock.switch("read")
        if (columns := self.columns(ids)) is not None:
            return Batch(header, *self.steps.from_columns(columns, header["ids"]), legend)
        first = Key(series.seed, name_key(self.name), position.epoch, offsets.start % series.samples)
        keys = (Key(*first[:3], offset % series.samples) for offset in offsets)
        rows = self._rows(header, map(Pick, origins.tolist(), ids.tolist(), keys), self._given(origins, ids), watch)
        watch.begin(NO_SAMPLE)
        return Batch(header, *self.steps.from_rows(rows, header["ids"], first), legend)

    def columns(self, ids: Ids) -> Any:
        """All the rows at once, where nothing has to be done row by row."""
        return None

    def _given(self, origins: Ids, ids: Ids) -> list[Iterator[Any]]:
        return [child.read_many(ids[origins == at]) for at, child in enumerate(self.children)]

    def _rows(
        self, header: dict[str, Any], picks: Iterator[Pick], given: list[Iterator[Any]], watch: Watch
    ) -> list[Any]:
        rows, size = [], 0
        for at, pick in enumerate(picks):
            watch.begin(NO_SAMPLE)  # reading many at once is no one sample's doing
            clock.switch("read")
            try:
                row = self.row(pick, next(given[pick.origin]), watch)
            except SampleError as error:
                skips = "skip" in (self.spec.on_error, self.children[pick.origin].spec.on_error)
                if not skips or error.code != "sample_failed":
                    raise
                watch.bad(error)
                header["ids"][at], row = self._replace(error, pick, watch)
                header["valid"][at] = False
                header["replaced"].append(at)
            rows.append(row)
            size += self.steps.weigh(row)  # refused before the worker has filled its own memory with it
            likely = size * len(header["ids"]) // len(rows)
            if size > watch.frame_limit or (len(rows) >= _ROWS_TO_JUDGE and likely > 8 * watch.frame_limit):
                raise failures.too_large(likely, watch.frame_limit)
        return rows

    def _replace(self, error: SampleError, bad: Pick, watch: Watch) -> tuple[int, Any]:
        for attempt in range(_REPLACEMENTS):
            id = self.children[bad.origin].selection.replacement(bad.key.seed, bad.id, attempt)
            try:
                return id, self.row(bad._replace(id=id), UNREAD, watch)
            except SampleError as other:
                if other.code != "sample_failed":
                    raise
                watch.bad(other)
        message = f"{_REPLACEMENTS} replacements for a bad sample were bad too. The first: {error}"
        raise SampleError(message, "too_many_bad_samples", id=error.id, file=error.file)

    def row(self, pick: Pick, given: Any, watch: Watch) -> Any:
        (origin, id, key), pauses = pick, iter(failures.PAUSES)
        child = self.children[origin]
        own = key if child is self else key._replace(stream=name_key(f"{self.name}/{child.name}"))
        while True:
            watch.begin(mark(origin, id))
            trail = Trail()
            try:
                first_try, given = given, UNREAD
                sample = child.sample(id, own, first_try, trail)
                return self.steps.to_row(sample if child is self else self.steps.apply(sample, key, id, trail), trail)
            except (Exception, SystemExit) as error:
                pause = next(pauses, None) if failures.may_pass(error) and not isinstance(error, Error) else None
                if pause is None:
                    named = self.name if child is self else f"{self.name}/{child.name}"
                    explained = failures.explain(error, named, id, child.source.locate(id), trail.stage)
                    explained.origin = None if child is self else child.name
                    raise explained from error
            clock.switch("read")
            time.sleep(pause)


class SourceStream(Stream):
    def __init__(self, name: str, spec: StreamSpec, library: Library) -> None:
        super().__init__(name, spec, library)
        self.children = [self]
        self.steps = Steps(name, spec, self.context)
        with failures.at(f"{self.where}.source"):
            self.spec = msgspec.structs.replace(spec, source=with_type(spec.source, self.context))
            self.source = make_source(self.spec.source, self.context, f"{self.where}.source")

    def scan(self, index: IndexBuilder) -> Plan:
        with failures.at(f"{self.where}.source"):
            index.survey.samples = self.source.scan(index)
            self.source.open(index.opened())
        index.cover(str(index.survey.samples))
        if isinstance(self.spec.ops, str):
            self._choose_ops(self.spec.ops, index)
        with failures.at(self.where):
            selection = Selection.scan(self.spec, self.source, self.context, index)
        digest = fingerprint(self.name, self.spec, self.source.params, self.steps, self.context.code, index)
        return Plan(
            self.name, self.spec, digest, index.survey, bool(self.context.code), selection.samples, selection.members
        )

    def _choose_ops(self, purpose: str, index: IndexBuilder) -> None:
        field = index.survey.uneven_image
        if field and self.spec.kind not in ("images", "frames"):
            index.note(
                f"the images of {field!r} differ in size, and are brought to 224×224. A config can set other ops."
            )
        self.spec = msgspec.structs.replace(self.spec, ops=usual_ops(purpose, field) if field else [])
        self.steps = Steps(self.name, self.spec, self.context)

    def open(self, plan: Plan, index_descriptor: int) -> None:
        self.plan, index = plan, Index(index_descriptor, plan.survey)
        with failures.at(f"{self.where}.source"):
            self.source.open(index)
        self.selection = Selection(index)
        self.steps.inherit(self.source.ragged)
        self._shrink, self._fixed_ops = self.steps.shrink(self.source.decoded), self.steps.fixed_ops
        is_fixed = not self.source.random and (self.source.costly or self._fixed_ops > 0)
        keeps_parts = self.source.keep_parts(self.name, is_fixed and self._fixed_ops > 0)
        self._shelf = Shelf(self.name) if is_fixed and not keeps_parts else None

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        return np.zeros(len(offsets), np.int64), self.selection.ids_at(seed, shuffle, epoch, offsets)

    def columns(self, ids: Ids) -> Any:
        if not (isinstance(self.source, ColumnSource) and self.source.gathers_samples and self.steps.takes_columns):
            return None
        columns = self.source.gather(ids)
        self.context.check_size(tree.weigh(columns))
        return columns

    def read_many(self, ids: Ids) -> Iterator[Any]:
        """As the source's, with a Begun for each that the cache has. The source is asked only for the others."""
        kept = list(map(self._shelf.get, ids.tolist())) if self._shelf else [None] * len(ids)
        given = self.source.read_many(ids[[begun is None for begun in kept]] if any(kept) else ids)
        return (begun or next(given) for begun in kept)

    def sample(self, id: int, key: Key, given: Any, trail: Trail) -> Any:
        """After all its ops and outputs."""
        if type(given) is not Begun:
            keeps = self._shelf is not None and self._shelf.has_room
            if given is UNREAD and keeps and not self._fixed_ops and self.steps.lines(key, id):
                try:
                    given = self._read(id, key, None)  # whole, for the crops of other epochs
                except ValueError:  # the damage may lie below this crop, and the cache must change nothing
                    keeps = False
            given = self._read(id, key, self._shrink or self.steps.lines(key, id)) if given is UNREAD else given
            given = self.steps.begin(given, key, id, trail, self._fixed_ops)
            if self._shelf and keeps:
                clock.switch("cache")
                self._shelf.put(id, given)
        return self.steps.finish(given, key, id, trail)

    def _read(self, id: int, key: Key, hint: Hint | None) -> Any:
        return self.source.read(id, draws_for(self.source.random, key, id, SOURCE_STAGE), hint)


class MixStream(Stream):
    """Its children are open before it is made."""

    def __init__(self, name: str, spec: StreamSpec, library: Library, child: Callable[[str], SourceStream]) -> None:
        super().__init__(name, spec, library)
        self._params = params = parse(spec.source, MixParams, f"{self.where}.source", also=["type"])
        self.children = [child(name) for name in params.streams]
        if odd := [child.name for child in self.children if child.spec.collate not in (None, spec.collate)]:
            raise ConfigError(
                f"{self.where}: its child {odd[0]!r} has a collate, but a mix collates its rows itself. Set it here."
            )
        self._mix = Mix([child.selection for child in self.children], list(params.streams.values()), params.samples)
        self.context.window = self.children[0].context.window
        self.steps = Steps(name, spec, self.context, self.children[0].steps.looks)
        self.steps.inherit({name for child in self.children for name in child.steps.ragged})

    def scan(self, index: IndexBuilder) -> Plan:
        plans = [child.plan for child in self.children]
        index.cover(*(plan.fingerprint for plan in plans))
        index.survey.samples = samples = self._mix.samples
        classes = {tuple(plan.survey.classes) for plan in plans if plan.survey.classes}
        if len(classes) > 1:
            index.note("its children have different classes, so one label may mean two. Give them the same `classes`.")
        index.survey.classes = list(classes.pop()) if len(classes) == 1 else None
        for (name, weight), quota in zip(self._params.streams.items(), self._mix.quotas, strict=True):
            if weight and not quota:
                index.note(f"{name!r} gets none of its {samples} samples. Raise its weight, or `samples`.")
        digest = fingerprint(self.name, self.spec, self._params, self.steps, self.context.code, index)
        has_user_code = bool(self.context.code) or any(plan.has_user_code for plan in plans)
        return Plan(self.name, self.spec, digest, index.survey, has_user_code, samples, 0, list(self._params.streams))

    def open(self, plan: Plan, index_descriptor: int) -> None:
        self.plan = plan

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        return self._mix.picks(seed, shuffle, epoch, offsets)
