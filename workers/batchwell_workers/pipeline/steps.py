"""What a stream does to each sample: `box_format`, then its ops, then its outputs."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from batchwell.errors import ConfigError, some
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import Decode, DisplayHints
from batchwell_workers.formats.images.hints import Lines, Shrink
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.box_visibility import without_visibility
from batchwell_workers.ops.call import Call
from batchwell_workers.ops.drop_boxes import DropBoxes
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.ops.mosaic import Mosaic
from batchwell_workers.order.rng import Key
from batchwell_workers.pipeline.batch_ops import BatchOps
from batchwell_workers.pipeline.box_format import BoxConversion
from batchwell_workers.pipeline.chain import Chain, SampleTrace
from batchwell_workers.pipeline.outputs import Output
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures, notes
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context, Needed

_PROBED = 8  # the most samples that `probe_torchvision` tries in order to find a good one
_CLASS_NAMES = {"boxes": "box", "mask": "mask"}  # a source stores them in its index, as "box classes" and so on


class PartialSample(NamedTuple):
    """A sample after its first few ops, as the cache keeps it."""

    sample: Any
    ops: int  # how many ops have been applied
    unseen: list[str]  # the annotations that the source did not provide
    resized: frozenset[str]  # `resized` and `has_corners` are saved from the sample's SampleTrace
    has_corners: bool


def _audio_hints(spec: StreamSpec) -> dict[str, DisplayHints]:
    """Return hints for the fields that the source decodes as audio. The source checks its own keys later."""
    named = ["audio"] if spec.kind == "audio" else spec.source.get("audio")
    return {
        str(field): DisplayHints(is_audio=True) for field in (named if isinstance(named, list) else [named]) if field
    }


class Steps:
    def __init__(
        self,
        name: str,
        spec: StreamSpec,
        context: Context,
        display_hints: Mapping[str, DisplayHints] = {},
        where: str = "",
    ) -> None:
        self._spec, where = spec, where or f"streams.{name}"
        self._chain = Chain([] if isinstance(spec.ops, str) else spec.ops, where)
        self._outputs = [Output(output, tables, where) for output, tables in spec.outputs.items()]
        self.batch_ops = BatchOps(spec.batch_ops, where)
        self._chains = (self._chain, *self._outputs, self.batch_ops)
        self.named = [entry for chain in self._chains for entry in chain.named]
        mosaics = [op for op in self._chain.ops if any(isinstance(each, Mosaic) for each in op.alternatives)]
        self.has_mosaic = bool(mosaics)
        if mosaics[1:]:
            raise ConfigError(
                f"{where}.ops has {len(mosaics)} mosaics, each of which would read the others'. Keep one."
            )
        self._tracks_visibility = any(isinstance(op, DropBoxes) and op.min_visible for _, op in self.named)
        context.tracks_visibility = self._tracks_visibility
        self.names: Mapping[str, Mapping[int, str]] = {}
        moved = [op.field for _, op in self.named if isinstance(op, GeometricOp)]
        self.annotated = context.annotated = "image" if "image" in moved or not moved else moved[0]
        self.audio_rate: int | None = None
        followers = {field: DisplayHints(kind) for field, kind in spec.followers.items()}
        self._chain.open(context, {**_audio_hints(spec), **followers, **display_hints})
        self.display_hints = dict(self._chain.display_hints)
        for output in self._outputs:
            output.open(self._chain.context, self._chain.display_hints)
            self.display_hints |= {
                field: output.display_hints.get(own, DisplayHints()) for field, own in output.made_of().items()
            }
        self.batch_ops.open(self._chain.context, self.display_hints)
        self.display_hints = self.batch_ops.display_hints
        with failures.at(f"{where}.collate"):
            self.collate = context.function(spec.collate, {}, 1) if spec.collate else None
            if self.collate and any(op.waits_for_batch for _, op in self.named):
                raise ConfigError("it replaces the stacking that a `pad` without `length` is part of. Pad in it.")
        # The op whose needs the decoder may rely on. One that is left out for some samples needs the whole image.
        self._first = self._chain.ops[0] if self._chain.ops and self._chain.ops[0].chance == 1 else None
        self._named_by_ops = {field for _, op in self.named for field in op.new_fields}
        self.ragged = set(spec.ragged)
        self.may_stack: set[str] = set()  # the ragged fields that user code receives and might pad to one length
        self.boxes = BoxConversion(spec, self.annotated)
        self.annotations = self._chain.context.annotations  # under their names after the ops
        self.array_fields = {*spec.ragged}  # fields in which a list is one array, not a branch of the sample
        self.decoders: dict[str, Decode] = {
            field: decode for _, op in self.named for field, decode in op.decoders.items()
        }
        self._torchvision = [op.torchvision for _, op in self.named if isinstance(op, Call) and op.torchvision]
        self.converts_for_torchvision = bool(self._torchvision)

    def scan(self, index: IndexBuilder | None) -> None:
        """Let the ops find the files that they need, such as a tokenizer. See `Op.scan`."""
        for chain in self._chains:
            chain.scan(index)

    def attach(self, index: Index) -> None:
        """Give the ops what `scan` has found, in any worker."""
        for chain in self._chains:
            chain.attach(index)
        self.audio_rate = index.audio_rate
        self.names = {kind: dict(index.meta.get(f"{key} classes", ())) for kind, key in _CLASS_NAMES.items()}

    def warm_up(self, leading_only: bool = False) -> None:
        self._chain.warm_up(self.leading_ops if leading_only else None)
        for chain in () if leading_only else self._chains[1:]:
            chain.warm_up()

    def contents(self) -> list[str]:
        """Return the digests of the files that the ops have loaded."""
        return [digest for chain in self._chains for digest in chain.contents if digest]

    @property
    def leading_ops(self) -> int:
        """How many ops the measuring pass runs: those at the start that draw nothing and leave sizes uneven."""
        return len(list(itertools.takewhile(lambda op: not (op.random or op.ends_measuring), self._chain.ops)))

    @property
    def staged_ops(self) -> list[tuple[str, Op]]:
        """The ops, without those of the outputs, and with their names in messages."""
        return list(zip(self._chain.stages, self._chain.ops, strict=True))

    @property
    def bucketed_field(self) -> str:
        """The field that `buckets` measures."""
        assert self._spec.buckets
        return self.annotated if self._spec.buckets.is_aspect else self._spec.buckets.by

    @property
    def measured_ops(self) -> int:
        """How many ops run before a sample is measured for `filter`, `pack` or `buckets`."""
        return self.ops_that_make(self.bucketed_field) if self._spec.buckets else self.leading_ops

    def ops_that_make(self, field: str) -> int:
        """Return how many of the leading ops must run before a field has its value."""
        leading = self._chain.ops[: self.leading_ops]
        return max((at + 1 for at, op in enumerate(leading) if op.changes(field)), default=0)

    def code_of_first(self, count: int) -> list[str]:
        return [call for calls in self._chain.calls[:count] for call in calls]

    def describe_first(self, count: int, is_shrunk: bool) -> Any:
        """Describe what the result of the first ops depends on, apart from their keys and their code."""
        boxes = self.boxes.fields and self._spec.box_format
        versions = [op.library_versions for op in self._chain.ops[:count]]
        return self._chain.contents[:count], versions, is_shrunk and count > 0, self._spec.annotations, boxes

    def fields_read(self, afterwards: Needed) -> Needed | None:
        """Return the fields that the ops need of the source if only these are needed of them, or None if unknown."""
        required, optional = afterwards
        for op in reversed(self._chain.ops):
            if op.reads is None:
                return None
            required = (*op.reads.required, *(name for name in required if name not in op.new_fields))
            optional = (*op.reads.optional, *optional)
        return Needed(required, optional)

    def probe_torchvision(self, read: Callable[[int, Key, SampleTrace], Any], samples: int) -> None:
        """Run one sample to find out whether torchvision's transforms need any field converted.

        Release 0.1.0 converted nothing. A stream that needs conversion therefore gets a new fingerprint, and the other
        streams keep their old one. `read` returns the sample with a given id, before any of these ops.
        """
        for id in range(min(samples, _PROBED) if self._torchvision else 0):
            key, trace = Key(0, 0, 0, id), SampleTrace()
            try:
                self.apply(read(id, key, trace), key, id, trace)
            except (Exception, SystemExit):  # a bad sample is reported when a batch needs it
                continue
            self.converts_for_torchvision = any(call.has_converted for call in self._torchvision)
            return

    def inherit(self, ragged: Collection[str], may_stack: Collection[str] = ()) -> None:
        """Record that these incoming fields are ragged. They stay ragged under the names that the ops give them."""
        shared, unsure = self._chain.inherit(ragged, may_stack)
        self.ragged |= shared
        self.may_stack |= unsure
        for output in self._outputs:
            own_ragged, own_unsure = output.inherit(shared | {*self._spec.ragged}, unsure)
            self.ragged |= {field for field, own in output.made_of().items() if own in own_ragged}
            self.may_stack |= {field for field, own in output.made_of().items() if own in own_unsure}
        self.may_stack -= set(self._spec.ragged)
        annotations = {*self.annotations, "box_labels"}
        self.array_fields = self.ragged - (self.may_stack - annotations)

    @property
    def takes_columns(self) -> bool:
        if self.collate or self._outputs or self.boxes.fields or self.batch_ops.ops:
            return False
        return all(op.batched and op.chance == 1 for op in self._chain.ops)

    @property
    def cacheable_ops(self) -> int:
        """How many leading ops have their result cached: the deterministic ones, minus cheap ones at their end."""
        fixed = list(itertools.takewhile(lambda op: not op.random, self._chain.ops))
        return max((at + 1 for at, op in enumerate(fixed) if op.costly), default=0)

    def shrink(self, fields: Collection[str] | None) -> Shrink | None:
        """Return the hint for decoding JPEGs at a reduced size, if samples with these fields allow that.

        Annotations use the pixel coordinates of the full photo, so a sample that has any is decoded at full size.
        """
        holders = {name.partition("/")[0] for name in self._spec.followers}  # such as a shard's `json` member
        return self._shrink_unless({*holders, *self._spec.followers}, fields)

    def has_stopped_shrinking(self, fields: Collection[str] | None) -> bool:
        """Return whether release 0.1.0 decoded these photos at a reduced size and this release does not.

        That release overlooked annotations that are nested inside a field.
        """
        return bool(self._shrink_unless(set(self._spec.followers), fields)) and not self.shrink(fields)

    def _shrink_unless(self, annotations: set[str], fields: Collection[str] | None) -> Shrink | None:
        may_scale = self._spec.scale_jpeg and fields is not None and annotations.isdisjoint(fields)
        return self._first.shrink() if may_scale and self._first else None

    def lines(self, key: Key, id: int) -> Lines | None:
        """Return the hint that says how many lines of the image the first op needs for this sample."""
        return self._first.lines(self._chain.draws(0, key, id)) if self._first else None

    def apply(self, sample: Any, key: Key, id: int, trace: SampleTrace) -> Any:
        return self.finish(self.begin(sample, key, id, trace, 0), key, id, trace)

    def begin(self, sample: Any, key: Key, id: int, trace: SampleTrace, ops: int) -> PartialSample:
        """Run the first `ops` ops on a sample. `finish` runs the rest."""
        unseen = [name for name in self._spec.annotations or () if tree.find(sample, name) is None]
        sample = self.apply_ops(self.boxes.convert(sample, trace), key, id, trace, range(ops))
        return PartialSample(sample, ops, unseen, trace.resized, trace.has_corners)

    def apply_ops(self, sample: Any, key: Key, id: int, trace: SampleTrace, ops: range) -> Any:
        """Run a range of ops. If an op adds boxes by renaming or parsing a field, convert them right after that op."""
        if not self.boxes.is_due(trace):
            return self._chain.apply(sample, key, id, trace, ops.start, ops.stop) if ops else sample
        for at in ops:
            sample = self.boxes.convert(self._chain.apply(sample, key, id, trace, at, at + 1), trace)
        return sample

    def finish(self, partial_sample: PartialSample, key: Key, id: int, trace: SampleTrace) -> Any:
        """Run the ops that `begin` left, and then make the outputs."""
        trace.resized, trace.has_corners = partial_sample.resized, partial_sample.has_corners
        sample = self.apply_ops(partial_sample.sample, key, id, trace, range(partial_sample.ops, len(self._chain.ops)))
        self.boxes.check_found(sample, trace)
        for name in partial_sample.unseen:  # a misspelled name would silently leave the real field unmoved
            if name not in self._named_by_ops:
                trace.stage = "annotations"
                tree.path_to(sample, name)  # raises if the ops have not made it either
        sample = self._make_outputs(sample, key, id, trace) if self._outputs else sample
        return without_visibility(sample) if self._tracks_visibility else sample

    def _make_outputs(self, sample: Any, key: Key, id: int, trace: SampleTrace) -> Any:
        trace.stage = "outputs"
        if not isinstance(sample, Mapping) or "image" not in sample:
            raise ConfigError("they are made from the field `image`, which the sample lacks. Name it with `rename`.")
        made = {output.name: output.make(sample, key, id, trace) for output in self._outputs}
        for output in self._outputs if trace.resized else ():
            trace.resized |= {field for field, own in output.made_of().items() if own in trace.resized}
        if taken := [name for name in made if name in sample and name != "image" and name not in self._spec.followers]:
            raise ConfigError(f"the sample has a field {taken[0]!r} already. Give the output another name.")
        self._warn_of_stranded(sample)
        return made | {name: leaf for name, leaf in sample.items() if name != "image" and name not in made}

    def _warn_of_stranded(self, sample: Mapping[str, Any]) -> None:
        """Warn of annotations that fit none of the outputs, since each of those has moved the image without them."""
        taken = {field for output in self._outputs for field in output.made_of().values()}
        stranded = [name for name in self.annotations if name in sample and name not in taken]
        if stranded and all(output.moves for output in self._outputs):
            fields = ", ".join(f'"{name}"' for name in ("image", *stranded))
            notes.add(
                f"every output moves the image, and {some(stranded)} stays as it was before. To move it too, end a "
                f'branch with {{ op = "select", fields = [{fields}] }}.'
            )

    def apply_to_columns(self, columns: Any) -> Any:
        return self._chain.apply_batch(columns)

    def describe_cached(self, is_shrunk: bool) -> str:
        """Describe everything that a PartialSample depends on, apart from its source.

        `is_shrunk` says whether JPEGs are decoded at a reduced size.
        """
        spec, count = self._spec, max(self.cacheable_ops, is_shrunk)
        tables = [] if isinstance(spec.ops, str) else spec.ops[:count]
        keys = (
            spec.annotations,
            spec.ragged,
            self.boxes.fields and spec.box_format,
            self.annotated,
            self._tracks_visibility,
        )
        return repr((tables, self.cacheable_ops, is_shrunk, keys, self._chain.contents[:count]))
