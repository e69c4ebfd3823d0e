"""A stream whose rows are those of other streams."""

from collections.abc import Callable

from batchwell.errors import ConfigError
from batchwell_workers.order.mix import Mix, MixParams
from batchwell_workers.order.permutation import Ids
from batchwell_workers.pipeline.base import Stream
from batchwell_workers.pipeline.fingerprint import fingerprint
from batchwell_workers.pipeline.source import SourceStream
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.sources.base import UNREAD
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.usercode.library import Library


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
        self.steps = Steps(name, spec, self.context, self.children[0].steps.display_hints)
        ragged = {name for child in self.children for name in child.steps.ragged}
        always = {name for child in self.children for name in child.steps.ragged - child.steps.may_stack}
        self.steps.inherit(ragged, may_stack=ragged - always)

    def scan(self, index: IndexBuilder) -> Plan:
        plans = [child.plan for child in self.children]
        index.add_to_fingerprint(*(plan.fingerprint for plan in plans))
        index.scan_result.samples = samples = self._mix.samples
        classes = {tuple(plan.scan_result.classes) for plan in plans if plan.scan_result.classes}
        if len(classes) > 1:
            index.note("its children have different classes, so one label may mean two. Give them the same `classes`.")
        index.scan_result.classes = list(classes.pop()) if len(classes) == 1 else None
        for (name, weight), quota in zip(self._params.streams.items(), self._mix.quotas, strict=True):
            if weight and not quota:
                index.note(f"{name!r} gets none of its {samples} samples. Raise its weight, or `samples`.")
        first = self.children[0]
        self.steps.probe_torchvision(lambda id, key, trace: first.sample(id, key, UNREAD, trace), first.plan.samples)
        digest = fingerprint(self.name, self.spec, self._params, self.steps, self.context.code, index)
        has_user_code = bool(self.context.code) or any(plan.has_user_code for plan in plans)
        return Plan(
            self.name, self.spec, digest, index.scan_result, has_user_code, samples, 0, list(self._params.streams)
        )

    def open(self, plan: Plan, index_descriptor: int) -> None:
        self.plan = plan

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        return self._mix.picks(seed, shuffle, epoch, offsets)
