"""The setup and the sample reader of a mix, which is a stream that takes its rows from other streams."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from batchwell.errors import ConfigError, counted
from batchwell_workers.order.mix import BatchMix, Mix, MixParams, Quotas, Schedule
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.phases import Phases
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.budget import Budget
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.collator import Collator
from batchwell_workers.pipeline.fingerprint import fingerprint
from batchwell_workers.pipeline.protocols import Origin, Pick, SampleReader
from batchwell_workers.pipeline.source_stream import SourceStreamSetup
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.pipeline.stream import BucketedStream, Stream
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.plan import MixPlan, Plan
from batchwell_workers.protocol.spec import PACKED_FIELDS, StreamSpec
from batchwell_workers.sources.base import UNREAD
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library


class MixReader:
    """Reads a sample with its child's reader, and then runs the mix's own ops."""

    def __init__(self, name: str, children: Mapping[str, SampleReader], steps: Steps, skips: bool) -> None:
        self._readers, self._steps, nothing = list(children.values()), steps, np.zeros(0, np.int64)
        self._has_packed_child = any(reader.documents(nothing, nothing) is not None for reader in self._readers)
        self.origins: Sequence[Origin] = [
            own._replace(label=f"{name}/{child}", child=child, skips=skips or own.skips)
            for child, reader in children.items()
            for own in reader.origins
        ]
        self._stream_keys = [name_key(origin.label) for origin in self.origins]

    def set_frame_limit(self, limit: int) -> None:
        for reader in self._readers:
            reader.set_frame_limit(limit)

    def documents(self, origins: Ids, ids: Ids) -> list[list[int]] | None:
        """Return each row's documents if any child is packed. A row of another child is one document."""
        if not self._has_packed_child:
            return None
        by_child = {}
        for at in set(origins.tolist()):
            own = ids[origins == at]
            by_child[at] = iter(self._readers[at].documents(np.zeros_like(own), own) or own[:, None].tolist())
        return [next(by_child[origin]) for origin in origins.tolist()]

    def read_columns(self, ids: Ids) -> None:
        return None

    def prefetch(self, origins: Ids, ids: Ids) -> Iterator[Any]:
        by_child = {
            at: self._readers[at].prefetch(origins[origins == at], ids[origins == at]) for at in set(origins.tolist())
        }
        return (next(by_child[origin]) for origin in origins.tolist())

    def read(self, pick: Pick, prefetched: Any, trace: SampleTrace) -> Any:
        child_key = pick.key._replace(stream=self._stream_keys[pick.origin])
        sample = self._readers[pick.origin].read(pick._replace(origin=0, key=child_key), prefetched, trace)
        return self._steps.apply(sample, pick.key, pick.id, trace)


class Traits(NamedTuple):
    """What a mix takes from its children as a whole, and what therefore shapes all of its batches."""

    ragged: frozenset[str]
    always_ragged: frozenset[str]
    has_packed: bool
    has_audio: bool

    @classmethod
    def of(cls, children: Sequence[SourceStreamSetup]) -> "Traits":
        return cls(
            frozenset(name for child in children for name in child.steps.ragged),
            frozenset(name for child in children for name in child.steps.ragged - child.steps.may_stack),
            any(child.spec.pack for child in children),
            any(child.stream.plan.scan_result.audio_rate for child in children),
        )


def mix_params(name: str, spec: StreamSpec) -> MixParams:
    return parse(spec.source, MixParams, f"streams.{name}.source", also=["type", "phases"])


def _shares(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(map(Fraction, weights.values()))  # exact, since a sum of floats may overflow
    return {name: float(Fraction(weight) / total) for name, weight in weights.items()}


class MixStreamSetup:
    """Sets up one definition of a mix, over the open setups of its children, with its `phases` if it has any."""

    def __init__(
        self,
        name: str,
        spec: StreamSpec,
        library: Library,
        children: Sequence[SourceStreamSetup],
        phases: Phases | None = None,
        where: str = "",
    ) -> None:
        self.name, self.spec, self.where, self.context = name, spec, where or f"streams.{name}", Context(library, spec)
        self.children, self._phases = children, phases
        if phases:
            self._params: MixParams = MixParams({"": 1}, phases.samples)  # the phases enter the fingerprints one by one
            self._schedule: Schedule = phases
        else:
            self._params = params = mix_params(name, spec)
            samples = params.samples or sum(child.stream.order.samples for child in children)
            self._schedule = self._quotas = Quotas(list(params.streams.values()), samples)
        if odd := [child.name for child in self.children if child.spec.collate not in (None, spec.collate)]:
            raise ConfigError(
                f"{self.where}: its child {odd[0]!r} has a collate, but a mix collates its rows itself. Set it here."
            )
        if odd := [child.name for child in self.children if child.spec.batch_ops not in ([], spec.batch_ops)]:
            raise ConfigError(
                f"{self.where}: its child {odd[0]!r} has batch_ops, but a mix makes its batches itself. Set them here."
            )
        self._check_packed_alike()
        self._is_bucketed = self._has_buckets()
        self._mix: Mix[Any] = (
            BatchMix([child.buckets for child in self.children], self._schedule)
            if self._is_bucketed
            else Mix([child.stream.order for child in self.children], self._schedule)
        )
        self.context.window = self.children[0].context.window
        if spec.annotations is None:  # COCO's masks follow by default, as its boxes do
            kinds = (entry for child in children for entry in child.steps.annotations.items())
            self.context.annotations = spec.followers | {name: kind for name, kind in kinds if kind == "instances"}
        self.steps = Steps(name, spec, self.context, self.children[0].steps.display_hints, self.where)
        self.steps.decoders = self.children[0].steps.decoders | self.steps.decoders
        traits = Traits.of(children)
        self.steps.inherit(traits.ragged, may_stack=traits.ragged - traits.always_ragged)

    def _has_buckets(self) -> bool:
        kinds = {child.spec.buckets is not None: child.name for child in self.children}
        if len(kinds) > 1:
            raise ConfigError(
                f"{self.where}: its child {kinds[True]!r} has buckets, and {kinds[False]!r} has none. A mix takes "
                "either whole batches or single rows, so give buckets to all of its children, or to none."
            )
        return True in kinds

    def _budgets(self) -> list[Budget | None]:
        """Return the children's budgets, as they are after the mix's own ops."""
        ops = [op for _, op in self.steps.staged_ops]
        return [child.budget and child.budget.followed_by(ops) for child in self.children]

    def _check_budgets(self) -> None:
        for child, budget in zip(self.children, self._budgets(), strict=True):
            if not (budget and child.budget):
                continue
            for bucket in child.stream.plan.scan_result.buckets or ():
                edge, rows = bucket["edge"], bucket["rows"]
                if child.budget.fits(edge, rows) and not budget.fits(edge, rows):
                    raise ConfigError(
                        f"{self.where}: its ops stretch or pad the rows of {child.name!r} past that stream's budget. "
                        "Give those ops to the children, which then count their rows with them."
                    )

    def _audio_rate(self) -> int | None:
        rates = {rate: child.name for child in self.children if (rate := child.stream.plan.scan_result.audio_rate)}
        if len(rates) > 1:
            (one, first), (other, second), *_ = rates.items()
            raise ConfigError(
                f"{self.where}: the audio of {first!r} has {one} Hz, and that of {second!r} {other} Hz. Give their "
                "sources the same `rate`."
            )
        return next(iter(rates), None)

    def _check_packed_alike(self) -> None:
        shapes = {
            (p.length, p.segment_ids, *sorted(p.carry)): child.name for child in self.children if (p := child.spec.pack)
        }
        if len(shapes) > 1 and not (self.spec.ops or self.spec.collate or self.spec.ragged):
            one, other, *_ = shapes.values()
            raise ConfigError(
                f"{self.where}: the rows of {one!r} and {other!r} cannot share a batch. Give their pack the same "
                "length, carry and segment_ids."
            )

    def _check_unpacked_children(self) -> None:
        """Refuse a child that lacks a packed row's fields. In a later phase it would fail only when that starts."""
        packed = next((child for child in self.children if child.spec.pack), None)
        if not packed or self.spec.ops or self.spec.collate:
            return
        for child in (child for child in self.children if not child.spec.pack):
            pick = Pick(0, int(child.selection.ids_of(np.zeros(1, np.int64))[0]), Key(0, 0, 0, 0))
            try:
                sample = child.stream.reader.read(pick, UNREAD, SampleTrace())
            except (Exception, SystemExit):
                continue  # a bad sample is reported when a batch needs it
            if lacking := [name for name in PACKED_FIELDS[:3] if not isinstance(sample, Mapping) or name not in sample]:
                raise ConfigError(
                    f"{self.where}: the rows of {packed.name!r} and {child.name!r} cannot share a batch, since only "
                    f"the packed ones have {lacking[0]!r}. Give both the same `pack`."
                )

    def scan(self, index: IndexBuilder) -> Plan:
        self._check_unpacked_children()
        self.steps.scan(index)
        plans = [child.stream.plan for child in self.children]
        index.add_to_fingerprint(*(plan.fingerprint for plan in plans if not self._phases))
        index.scan_result.samples = samples = self._mix.samples
        index.scan_result.audio_rate = self._audio_rate()
        if self._is_bucketed:
            self.steps.attach(index.opened())
            self._check_budgets()
        classes = {tuple(plan.scan_result.classes) for plan in plans if plan.scan_result.classes}
        if len(classes) > 1:
            index.note("its children have different classes, so one label may mean two. Give them the same `classes`.")
        index.scan_result.classes = list(classes.pop()) if len(classes) == 1 else None
        quotas = self._report_shares(index)
        first = self.children[0].stream
        self.steps.probe_torchvision(
            lambda id, key, trace: first.reader.read(Pick(0, id, key), UNREAD, trace), first.plan.samples
        )
        digest = fingerprint(self.name, self.spec, self._params, self.steps, self.context.code, index)
        has_user_code = bool(self.context.code) or any(plan.has_user_code for plan in plans)
        rows = sum(quota * plan.bucketed_rows / plan.samples for plan, quota in zip(plans, quotas, strict=True))
        names = [child.name for child in self.children]
        return Plan(self.name, self.spec, digest, index.scan_result, has_user_code, samples, 0, names, math.ceil(rows))

    def mix_plan(self) -> MixPlan:
        sizes = [child.stream.order.samples for child in self.children]
        if not self._phases:
            return MixPlan(sizes, [0], [_shares(self._params.streams)], list(self._quotas.quotas))
        phases = self._phases.phases
        weights = [_shares(dict(zip(phase.names, phase.weights, strict=True))) for phase in phases]
        return MixPlan(sizes, [phase.at for phase in phases], weights)

    def _report_shares(self, index: IndexBuilder) -> Sequence[int]:
        """Report how many of the first epoch's positions each child gets, and return those numbers."""
        samples = self._schedule.samples
        if self._phases:
            quotas: Sequence[int] = self._phases.drawn_before(samples)[: len(self.children)].tolist()
            if self.spec.last == "drop":
                index.note(
                    'with last = "drop", the draws in each epoch\'s tail are lost: no later step makes up for them.'
                )
        else:
            quotas = self._quotas.quotas
            for (name, weight), quota in zip(self._params.streams.items(), quotas, strict=True):
                if weight and not quota:
                    index.note(f"{name!r} gets none of its {samples} samples. Raise its weight, or `samples`.")
        for child, quota in zip(self.children, quotas, strict=True):
            own, unit, which = child.stream.order.samples, child.stream.plan.unit, "the first" if self._phases else "an"
            repeats = f"so it repeats its {counted(own, unit)} {quota / own:.2f} times"
            if quota <= own:
                repeats = f"which is {quota / own:.1%} of its {counted(own, unit)}"
            index.scan_result.summary.append(f"{child.name}: {quota:,} of {which} epoch, {repeats}")
        return quotas

    def open(self, plan: Plan, index_descriptor: int) -> Stream:
        self.steps.attach(Index(index_descriptor, plan.scan_result))
        self.steps.names = self.children[0].steps.names
        self.steps.warm_up()
        readers = {child.name: child.stream.reader for child in self.children}
        reader = MixReader(self.name, readers, self.steps, self.context.skips)
        collator = Collator(self.name, self.spec, self.steps)
        if self._is_bucketed:
            return BucketedStream(plan, self._mix, reader, collator, self._budgets())
        return Stream(plan, self._mix, reader, collator)
