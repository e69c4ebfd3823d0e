"""Setting up a stream over one source."""

import msgspec

from batchwell_workers.ops import usual_ops
from batchwell_workers.pipeline.collator import Collator
from batchwell_workers.pipeline.fingerprint import fingerprint
from batchwell_workers.pipeline.selection_scan import load_selection, scan_selection
from batchwell_workers.pipeline.source_reader import SourceReader, read_raw
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.pipeline.stream import Stream
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.sources import make_source, with_type
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library


class SourceStreamSetup:
    """Sets up a stream over one source. One worker calls `scan`, and every worker then calls `open` with that plan."""

    def __init__(self, name: str, spec: StreamSpec, library: Library) -> None:
        self.name, self.where, self.context = name, f"streams.{name}", Context(library, spec)
        self.steps = Steps(name, spec, self.context)
        with failures.at(f"{self.where}.source"):
            self.spec = msgspec.structs.replace(spec, source=with_type(spec.source, self.context))
            self.source = make_source(self.spec.source, self.context, f"{self.where}.source")

    def scan(self, index: IndexBuilder) -> Plan:
        with failures.at(f"{self.where}.source"):
            index.scan_result.samples = self.source.scan(index)
            self.source.open(index.opened())
        index.add_to_fingerprint(str(index.scan_result.samples))
        index.scan_result.meta["source digest"] = index.digest.hexdigest()
        if isinstance(self.spec.ops, str):
            self._choose_ops(self.spec.ops, index)
        if self.steps.boxes.fields and index.scan_result.meta.get("yolo"):
            index.note("box_format is ignored, since the source has made x1, y1, x2, y2 of its YOLO labels already.")
            self.spec = msgspec.structs.replace(self.spec, box_format="xyxy")
            self.steps.boxes.fields = []
        if self.steps.has_stopped_shrinking(self.source.decoded):
            index.add_to_fingerprint("whole photos")
        with failures.at(self.where):
            selection = scan_selection(self.spec, self.source, self.context, index)
        self.steps.probe_torchvision(lambda id, key, trace: read_raw(self.source, id, key), index.scan_result.samples)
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

    def open(self, plan: Plan, index_descriptor: int) -> Stream:
        index, spec = Index(index_descriptor, plan.scan_result), self.spec
        with failures.at(f"{self.where}.source"):
            self.source.open(index)
        self.steps.inherit(self.source.ragged)
        # The digest hashes only part of the data, so the key also needs the source's config, including its path.
        source_key = repr((spec.source, index.meta["source digest"], spec.version, spec.deterministic, spec.on_error))
        reader = SourceReader(self.name, self.source, self.steps, source_key)
        self.selection = load_selection(index)
        self.stream = Stream(plan, self.selection, reader, Collator(self.name, spec, self.steps))
        return self.stream
