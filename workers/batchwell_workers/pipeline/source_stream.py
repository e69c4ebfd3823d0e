"""Setting up a stream over one source."""

import bisect
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, some
from batchwell_workers.measuring import stream_pass
from batchwell_workers.measuring.stream_pass import StreamPass
from batchwell_workers.measuring.tokens import fields_read
from batchwell_workers.ops import usual_ops
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.selection import Selection
from batchwell_workers.pipeline import selection_scan
from batchwell_workers.pipeline.bucket_scan import BucketScan, load_buckets, load_budget
from batchwell_workers.pipeline.collator import Collator
from batchwell_workers.pipeline.fingerprint import fingerprint
from batchwell_workers.pipeline.packed_reader import PackedReader
from batchwell_workers.pipeline.packing_scan import note_dropped_fields, scan_packing
from batchwell_workers.pipeline.protocols import SampleReader
from batchwell_workers.pipeline.selection_scan import Generations
from batchwell_workers.pipeline.source_reader import SourceReader, read_raw
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.pipeline.stream import BucketedStream, Stream
from batchwell_workers.protocol.plan import Growth, Plan
from batchwell_workers.protocol.spec import PackSpec, StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.snapshots.gaps import with_gaps
from batchwell_workers.snapshots.source_scan import SnapshotScan
from batchwell_workers.sources import make_source, with_type
from batchwell_workers.sources.base import Source
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.token_store import TokenStore
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library


class SourceStreamSetup:
    """Sets up a stream over one source. One worker calls `scan`, and every worker then calls `open` with that plan.

    While the scan waits for a pass over the data, any worker may be asked to `do_job`.
    """

    def __init__(
        self,
        name: str,
        spec: StreamSpec,
        library: Library,
        where: str,
        first: "SourceStreamSetup | None",
        growth: Growth,
        epoch: int,
    ) -> None:
        """For a stream's later definition, `where` names its change, `first` is the first, and `epoch` its start."""
        self._growth, self._epoch, self._generation = growth, epoch, bisect.bisect_right(growth.epochs, epoch) - 1
        self.name, self.where, self.context = name, where, Context(library, spec)
        self.steps = Steps(name, spec, self.context, where=self.where)
        if spec.pack and spec.filter is None:
            self.context.needed = self.steps.fields_read(fields_read(spec.pack, spec.subset_by))
        # The source is scanned and held only once, unless these ops need other fields of it.
        is_alike = first and (first.context.needed, first.context.annotated) == (
            self.context.needed,
            self.context.annotated,
        )
        self._source_owner = first if is_alike else None
        if self._source_owner:
            self.spec: StreamSpec = msgspec.structs.replace(spec, source=self._source_owner.spec.source)
            self.source: Source[Any] = self._source_owner.source
        else:
            with failures.at(f"streams.{name}.source"), self.context.recording() as source_code:
                self.spec = msgspec.structs.replace(spec, source=with_type(spec.source, self.context))
                self.source = make_source(self.spec.source, self.context, f"streams.{name}.source")
            self.source.code = source_code
            self._plain_source = self.source
            self.source = with_gaps(self.source) if growth.has_removals else self.source
        self._opened_for: Index | None = None
        self._passes: dict[str, StreamPass] = {}

    def _scan_source(self, index: IndexBuilder, snapshot: SnapshotScan | None) -> None:
        if self._source_owner:
            index.continue_from(self._source_owner._after_source)
            self.steps.scan(index)
            return
        self.steps.scan(index)  # first, since a mistyped tokenizer should not wait for the data
        with failures.at(f"streams.{self.name}.source"):
            if snapshot:
                snapshot.scan(self._plain_source, index)
            else:
                index.scan_result.samples = self.source.scan(index)
                index.add_to_fingerprint(str(index.scan_result.samples))
                index.scan_result.meta["source digest"] = index.digest.hexdigest()
            self.source.open(index.opened())
        self._after_source: IndexBuilder = index.copy()

    def scan(self, index: IndexBuilder, snapshot: SnapshotScan | None, edges: list[float] | None) -> Plan:
        """`edges` are those of the buckets of an earlier generation."""
        self._scan_source(index, snapshot)
        if isinstance(self.spec.ops, str):
            self._choose_ops(self.spec.ops, index)
        if self.steps.boxes.fields and index.scan_result.meta.get("yolo"):
            index.note("box_format is ignored, since the source has made x1, y1, x2, y2 of its annotations already.")
            self.spec = msgspec.structs.replace(self.spec, box_format="xyxy")
            self.steps.boxes.fields = []
        if self.steps.has_stopped_shrinking(self.source.decoded):
            index.add_to_fingerprint("whole photos")
        self._edges = edges
        return self._plan_generation(index, snapshot) if snapshot else self._plan(index, None)

    def _plan_generation(self, index: IndexBuilder, snapshot: SnapshotScan) -> Plan:
        if self.steps.batch_ops.counts_classes and (added := snapshot.classes_added_after(self._generation)):
            raise ConfigError(
                f"{self.where}: these files add to the classes ({some(added)}), and a mixup or cutmix without "
                "num_classes has a column for each, so the labels of earlier epochs would change. Set num_classes, "
                "with room for later classes. That gives the stream a new fingerprint."
            )
        snapshot.identify(self._generation, index)
        inputs, file = index.copy(), snapshot.gone_file(self._generation)
        inputs.add_to_fingerprint(f"{self._epoch} {self.spec.weights}")
        if file and (self.spec.is_measured or (self.spec.weights or "").partition(":")[0] == "balanced"):
            if self.spec.is_filtered_or_arranged:
                self._pass(stream_pass.MEASURING)  # loads the filter, whose code is in the fingerprint
            self._probe_torchvision(index)
            with failures.at(self.where):
                known = snapshot.recorded(self._fingerprint(inputs), file)
            index.note(f"no batch of this generation of the snapshot can be served, since {file} is gone.")
            index.scan_result.buckets, rows = known.buckets, known.members if known.buckets else 0
            has_user_code, sizes = bool(self.context.code), (known.samples, known.members)
            plan = Plan(self.name, self.spec, known.fingerprint, index.scan_result, has_user_code, *sizes, [], rows)
            plan.gone_file = file
        else:
            plan = self._plan(index, snapshot.generations(self._generation))
            snapshot.record(self._fingerprint(inputs), self._epoch, plan)
        plan.growth, plan.whole_from = self._growth, self._growth.epochs[self._generation + 1] if file else 0
        return plan

    def _probe_torchvision(self, index: IndexBuilder) -> None:
        self.steps.probe_torchvision(lambda id, key, trace: read_raw(self.source, id, key), index.scan_result.samples)

    def _fingerprint(self, index: IndexBuilder) -> str:
        return fingerprint(self.name, self.spec, self.source.params, self.steps, self.context.code, index)

    def _plan(self, index: IndexBuilder, generations: Generations | None) -> Plan:
        with failures.at(self.where):
            selection = self._scan_order(index, generations or Generations.only(index.scan_result.samples))
        self._probe_torchvision(index)
        digest, has_user_code = self._fingerprint(index), bool(self.context.code)
        plan = Plan(
            self.name, self.spec, digest, index.scan_result, has_user_code, selection.samples, selection.members
        )
        if self.spec.buckets:
            plan.samples, plan.bucketed_rows = load_buckets(index.opened(), index.scan_result).samples, plan.members
        return plan

    def _scan_order(self, index: IndexBuilder, generations: Generations) -> Selection:
        """Choose the stream's samples: first by `subset`, then by the measuring pass. Then pack, sort or weigh them."""
        spec = self.spec
        if spec.subset_by is None:
            selection_scan.scan_subset(spec, self.source, self.context, index, generations)
        else:
            self._scan_subset_by(index, generations.ids())
        if spec.is_filtered_or_arranged:
            self._scan_measures(index, generations.ends)
        if spec.weights:
            selection_scan.scan_weights(spec, self.source, self.context, index, generations)
        return selection_scan.load_selection(index.opened())

    def _pass(self, kind: str) -> StreamPass:
        if kind not in self._passes:
            self._passes[kind] = StreamPass(kind, self.name, self.spec, self.source, self.steps, self.context)
        return self._passes[kind]

    def _scan_subset_by(self, index: IndexBuilder, everyone: Ids) -> None:
        hashing = self._pass(stream_pass.HASHING)
        hashing.check(index)
        found = hashing.run(index, everyone)
        selection_scan.keep_share(self.spec, hashing.kept(index, everyone, found), found.sizes(), index)

    def _scan_measures(self, index: IndexBuilder, ends: list[int]) -> None:
        measuring = self._pass(stream_pass.MEASURING)
        measuring.check(index)
        selection = selection_scan.load_selection(index.opened())
        members = selection.ids_of(np.arange(selection.members))
        found = measuring.run(index, members) if measuring.is_needed else None
        kept = measuring.kept(index, members, found)
        if found and self.spec.buckets:
            if self.spec.batch_size != StreamSpec(source={}).batch_size:
                index.note("batch_size is ignored, since `budget` and `rows` in buckets decide the size of a batch.")
            self.steps.attach(index.opened())  # an op may need the audio's rate to know how long a row can get
            buckets = msgspec.structs.replace(self.spec.buckets, edges=self.spec.buckets.edges or self._edges or None)
            kept = BucketScan(buckets, self.steps, index, measuring.name_of).run(kept, found.sizes())
        if not (pack := self.spec.pack):
            selection_scan.keep_only(kept, index)
            return
        if found and not measuring.packs_in_place:
            TokenStore.save(index, *found.tokens())
            tokenized = [name for _, op in self.steps.staged_ops if op.reads for names in op.reads for name in names]
            note_dropped_fields(pack, index, found.fields, tokenized)
            lengths = found.sizes()
        else:
            lengths = index.opened()["token lengths"]
        rows = scan_packing(pack, index, kept, lengths[kept], measuring.root(index), measuring.name_of, ends)
        selection_scan.count_rows(rows, index)

    def _choose_ops(self, purpose: str, index: IndexBuilder) -> None:
        field = index.scan_result.uneven_image
        if field and self.spec.kind not in ("images", "frames"):
            index.note(
                f"the images of {field!r} differ in size, and are brought to 224×224. A config can set other ops."
            )
        self.settle(msgspec.structs.replace(self.spec, ops=usual_ops(purpose, field) if field else []))

    def settle(self, spec: StreamSpec) -> None:
        """Take what a scan has decided about the keys: the usual ops, and whether `box_format` applies."""
        if (isinstance(self.spec.ops, str), self.spec.box_format) != (isinstance(spec.ops, str), spec.box_format):
            self.spec = msgspec.structs.replace(self.spec, ops=spec.ops, box_format=spec.box_format)
            self.steps, self._passes = Steps(self.name, self.spec, self.context, where=self.where), {}
            self._opened_for = None

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        """Do one job of a pass that the scan has started, and return its summary. `index` is the same for a pass."""
        if kind not in (stream_pass.MEASURING, stream_pass.HASHING):
            return self.source.do_job(kind, index, report, pieces, out)
        if self._opened_for is not index:
            self.source.open(index)
            self.steps.attach(index)
            self._opened_for = index
        return self._pass(kind).do_job(index, report, pieces, out)

    def open(self, plan: Plan, index_descriptor: int) -> Stream:
        self.settle(plan.spec)
        index, self._opened_for = Index(index_descriptor, plan.scan_result), None
        if not self._source_owner:
            with failures.at(f"streams.{self.name}.source"):
                self.source.open(index)
        self.steps.attach(index)
        self.selection = selection_scan.load_selection(index)
        pack = None if plan.gone_file else self.spec.pack
        reader = self._packed_reader(pack, index) if pack else self._source_reader(index)
        collator = Collator(self.name, self.served, self.steps)
        if self.spec.buckets and not plan.gone_file:
            self.buckets = load_buckets(index, plan.scan_result)
            self.budget = load_budget(self.spec.buckets, self.steps, index)
            self.stream: Stream = BucketedStream(plan, self.buckets, reader, collator, [self.budget])
        else:
            self.stream = Stream(plan, self.selection, reader, collator)
        return self.stream

    def _source_reader(self, index: Index) -> SampleReader:
        spec = self.served = self.spec
        self.steps.warm_up()
        self.steps.inherit(self.source.ragged)
        # The digest hashes only part of the data, so the key also needs the source's config, including its path.
        source_key = repr((spec.source, index.meta["source digest"], spec.version, spec.deterministic, spec.on_error))
        return SourceReader(self.name, self.source, self.steps, source_key, self.selection)

    def _packed_reader(self, pack: PackSpec, index: Index) -> SampleReader:
        """Return the reader of the rows. The ops have done their work, so `steps` now describes only those rows."""
        decode = self.steps.decoders.get(pack.field)
        self.served = msgspec.structs.replace(self.spec, ops=[], ragged=[], annotations={}, box_format="xyxy")
        self.steps = Steps(self.name, self.served, self.context)
        self.steps.attach(index)
        self.steps.decoders = {"input_ids": decode} if decode else {}
        return PackedReader(
            self.name, pack, index, bool(self.spec.collate or self.spec.batch_ops), self.source.describe
        )
