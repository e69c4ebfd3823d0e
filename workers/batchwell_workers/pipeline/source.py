"""A stream over one source, with its subset, its weights and its part of the sample cache."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from batchwell_workers.batches import tree
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.ops import usual_ops
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import SOURCE_STAGE, Key
from batchwell_workers.order.selection import Selection
from batchwell_workers.pipeline.base import Stream
from batchwell_workers.pipeline.chain import SampleTrace, draws_for
from batchwell_workers.pipeline.fingerprint import fingerprint
from batchwell_workers.pipeline.steps import PartialSample, Steps
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.sample_cache import CacheSection
from batchwell_workers.sources import make_source, with_type
from batchwell_workers.sources.base import UNREAD, ColumnSource
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.library import Library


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
            index.scan_result.samples = self.source.scan(index)
            self.source.open(index.opened())
        index.add_to_fingerprint(str(index.scan_result.samples))
        if isinstance(self.spec.ops, str):
            self._choose_ops(self.spec.ops, index)
        if self.steps.boxes.fields and index.scan_result.meta.get("yolo"):
            index.note("box_format is ignored, since the source has made x1, y1, x2, y2 of its YOLO labels already.")
            self.spec = msgspec.structs.replace(self.spec, box_format="xyxy")
            self.steps.boxes.fields = []
        if self.steps.has_stopped_shrinking(self.source.decoded):
            index.add_to_fingerprint("whole photos")
        with failures.at(self.where):
            selection = Selection.scan(self.spec, self.source, self.context, index)
        self.steps.probe_torchvision(lambda id, key, trace: self._read(id, key, None), index.scan_result.samples)
        digest = fingerprint(self.name, self.spec, self.source.params, self.steps, self.context.code, index)
        return Plan(
            self.name,
            self.spec,
            digest,
            index.scan_result,
            bool(self.context.code),
            selection.samples,
            selection.members,
        )

    def _choose_ops(self, purpose: str, index: IndexBuilder) -> None:
        field = index.scan_result.uneven_image
        if field and self.spec.kind not in ("images", "frames"):
            index.note(
                f"the images of {field!r} differ in size, and are brought to 224×224. A config can set other ops."
            )
        self.spec = msgspec.structs.replace(self.spec, ops=usual_ops(purpose, field) if field else [])
        self.steps = Steps(self.name, self.spec, self.context)

    def open(self, plan: Plan, index_descriptor: int) -> None:
        self.plan, index = plan, Index(index_descriptor, plan.scan_result)
        with failures.at(f"{self.where}.source"):
            self.source.open(index)
        self.selection = Selection(index)
        self.steps.inherit(self.source.ragged)
        self._shrink, self._fixed_ops = self.steps.shrink(self.source.decoded), self.steps.fixed_ops
        is_fixed = not self.source.random and (self.source.costly or self._fixed_ops > 0)
        keeps_parts = self.source.keep_parts(self.name, is_fixed and self._fixed_ops > 0)
        self._cache_section = CacheSection(self.name) if is_fixed and not keeps_parts else None

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        return np.zeros(len(offsets), np.int64), self.selection.ids_at(seed, shuffle, epoch, offsets)

    def columns(self, ids: Ids) -> Any:
        if not (isinstance(self.source, ColumnSource) and self.steps.takes_columns and self.source.can_gather(ids)):
            return None
        columns = self.source.gather(ids)
        self.context.check_size(tree.weigh(columns))
        return columns

    def read_many(self, ids: Ids) -> Iterator[Any]:
        """As the source's, with a Begun for each that the cache has. The source is asked only for the others."""
        kept = list(map(self._cache_section.get, ids.tolist())) if self._cache_section else [None] * len(ids)
        given = self.source.read_many(ids[[partial_sample is None for partial_sample in kept]] if any(kept) else ids)
        return (partial_sample or next(given) for partial_sample in kept)

    def sample(self, id: int, key: Key, given: Any, trace: SampleTrace) -> Any:
        """After all its ops and outputs."""
        if type(given) is not PartialSample:
            keeps = self._cache_section is not None and self._cache_section.has_room
            if given is UNREAD and keeps and not self._fixed_ops and self.steps.lines(key, id):
                try:
                    given = self._read(id, key, None)  # whole, for the crops of other epochs
                except ValueError:  # the damage may lie below this crop, and the cache must change nothing
                    keeps = False
            given = self._read(id, key, self._shrink or self.steps.lines(key, id)) if given is UNREAD else given
            given = self.steps.begin(given, key, id, trace, self._fixed_ops)
            if self._cache_section and keeps:
                clock.switch("cache")
                self._cache_section.put(id, given)
        return self.steps.finish(given, key, id, trace)

    def _read(self, id: int, key: Key, hint: Hint | None) -> Any:
        return self.source.read(id, draws_for(self.source.random, key, id, SOURCE_STAGE), hint)
