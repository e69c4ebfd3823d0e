"""A stream over the course of a run: its definitions, its exclusions, and the fingerprints of its periods.

A definition is the stream with one set of keys. Nothing below this module knows about changes, apart from the
exclusions that it hands to each definition.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec

from batchwell._wire.address import Address, Position, Series
from batchwell._wire.frame import MAX_FRAME
from batchwell._wire.history import Period, show
from batchwell.errors import ConfigError, Error, counted, suggest
from batchwell_workers.batches.batch import Batch
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.phases import Phases
from batchwell_workers.pipeline.contents import ContentCounter
from batchwell_workers.pipeline.exclusion_scan import excluded_ids
from batchwell_workers.pipeline.exclusions import Exclusions
from batchwell_workers.pipeline.given_stream import GivenStream
from batchwell_workers.pipeline.mix_stream import MixStreamSetup, Traits, mix_params
from batchwell_workers.pipeline.packed_reader import PackedReader
from batchwell_workers.pipeline.protocols import BuildHooks
from batchwell_workers.pipeline.source_stream import SourceStreamSetup
from batchwell_workers.pipeline.stream import Stream
from batchwell_workers.protocol.changes import Change, read_changes
from batchwell_workers.protocol.excluded import Exclusion, read_exclusions
from batchwell_workers.protocol.messages import Contents
from batchwell_workers.protocol.plan import ChangeStart, Growth, Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.status import NO_SAMPLE, unmark
from batchwell_workers.snapshots.source_scan import SnapshotScan
from batchwell_workers.storage.index import IndexBuilder, to_fingerprint
from batchwell_workers.usercode.library import Library

Setup = SourceStreamSetup | MixStreamSetup
START = Position(0, 0)


class Definition(NamedTuple):
    start: Position
    setup: Setup
    is_change: bool = True  # False if only a new child of a mix made it necessary


class Timeline:
    """An open stream. It builds each batch with the definition at the last position of its step."""

    def __init__(
        self, plan: Plan, starts: list[Position], streams: list[Stream], counters: list[ContentCounter], is_costly: bool
    ) -> None:
        """`is_costly` says that samples are slow enough to read that a little work for each does not matter."""
        self._starts, self.streams, self._counters, self.is_costly = starts, streams, counters, is_costly
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        self.plan, self.history = plan, plan.history
        for stream in self.streams:
            stream.adopt(plan)

    def number_at(self, position: Position) -> int:
        """Return the number of the definition that holds at a position."""
        return bisect.bisect_right(self._starts, position) - 1

    def _number_for(self, address: Address) -> int:
        return self.number_at(self.history.periods[self.history.number_of_step(address)].start)

    def count_contents(self, address: Address, batch: Batch) -> Contents | None:
        """Count with the batch's own definition, since each generation packs its rows anew."""
        return self._counters[self._number_for(address)].count(batch)

    def stream_for(self, address: Address, members: Ids | None = None) -> Stream:
        """Return what builds the batch at an address. Its rows are `members`, if the trainer has given them."""
        stream = self.streams[self._number_for(address)]
        return stream if members is None else GivenStream(stream, members)

    def build(self, address: Address, hooks: BuildHooks, members: Ids | None = None) -> Batch:
        return self.stream_for(address, members).build(address, hooks)

    def file_of(self, mark: int) -> str | None:
        """Return the file of the sample with this `status.mark`."""
        origin, id = unmark(mark)
        return None if mark == NO_SAMPLE else self.streams[-1].reader.origins[origin].locate(id)

    def probe(self) -> None:
        """Build a row of each definition, and raise ConfigError if its ops do not fit its samples."""
        series = Series(self.plan.samples, None if self.plan.is_bucketed else 1, 0, 1, 0, False, "keep")
        for start in self._starts:
            try:
                self.build(self.history.address(series, start), BuildHooks(MAX_FRAME, lambda _: None, lambda _: None))
            except ConfigError as error:
                raise ConfigError(f"streams.{self.plan.name}, from {show(start)} on: {error}") from None
            except Error:
                continue  # a bad sample is reported when a batch needs it


def _excluded_by(setup: SourceStreamSetup, plan: Plan) -> Literal["path", "id", None]:
    """A path stays right when other files come and go, but it stands for all samples of its file."""
    if setup.spec.pack or setup.source.is_synthetic:
        return None
    return "path" if plan.scan_result.is_named_by_file else "id"


class TimelineSetup:
    """Sets up all definitions of a stream. `child` takes the name of a mix's child, and returns its open setup."""

    def __init__(
        self, name: str, spec: StreamSpec, library: Library, child: Callable[[str], SourceStreamSetup], growth: Growth
    ) -> None:
        self.growth = growth
        self.name, self.spec, self._library, self._changes = name, spec, library, read_changes(name, spec)
        is_phased = spec.kind == "mix" and "phases" in spec.source
        self._phases = Phases.of(spec.source, f"streams.{name}.source") if is_phased else None
        names = self._phases.names if self._phases else mix_params(name, spec).streams if spec.kind == "mix" else ()
        self.children = [child(name) for name in names]
        self.definitions = list(self._mixes() if self.children else self._sources())

    def _sources(self) -> Iterator[Definition]:
        """Yield a definition for each change of keys, and for each generation of the snapshot."""
        changes = {change.start.epoch: change for change in self._changes if change.spec}
        first, change, epochs = None, changes[0], self.growth.epochs
        for epoch in sorted({*changes, *epochs}):
            change = changes.get(epoch, change)
            assert change.spec
            setup = SourceStreamSetup(self.name, change.spec, self._library, change.where, first, self.growth, epoch)
            first = first or setup
            yield Definition(Position(epoch, 0), setup)

    def _mixes(self) -> Iterator[Definition]:
        """Yield a definition for each change of keys, and wherever a new child alters the shape of all batches."""
        entered = {START: len(self.children)}  # how many children there are from a position on
        if phases := self._phases:
            seen: set[str] = set()
            entered = {phases.start_of(phase): len(seen := seen | {*phase.names}) for phase in phases.phases}
        changes = {change.start: change for change in self._changes if change.spec}
        starts: list[tuple[Position, Change]] = []
        counts, count, change, traits = [], 0, self._changes[0], None
        for start in sorted({*entered, *changes}):
            if entered.get(start, count) != count or start in changes:
                count, change = entered.get(start, count), changes.get(start, change)
                if (now := Traits.of(self.children[:count])) != traits or start in changes:
                    starts.append((start, change))
                    counts.append(count)
                traits, counts[-1] = now, count
        for (start, change), count in zip(starts, counts, strict=True):
            assert change.spec
            setup = MixStreamSetup(self.name, change.spec, self._library, self.children[:count], phases, change.where)
            yield Definition(start, setup, start in changes)

    @property
    def _owners(self) -> list[SourceStreamSetup]:
        """The setup of each origin: the children of a mix, or else the stream's own last definition."""
        last = self.definitions[-1].setup
        return self.children if isinstance(last, MixStreamSetup) else [last]

    def scan(self, new_index: Callable[[int | None], IndexBuilder], snapshot: SnapshotScan | None) -> Plan:
        """`new_index` makes the index of the definition with a given number, or with None that of the exclusions."""
        plan, last = self._scan(new_index, snapshot), self.definitions[-1].setup
        plan.mix = last.mix_plan() if isinstance(last, MixStreamSetup) else None
        plan.excluded_by = [_excluded_by(own, own.stream.plan if self.children else plan) for own in self._owners]
        return plan

    def _scan(self, new_index: Callable[[int | None], IndexBuilder], snapshot: SnapshotScan | None) -> Plan:
        plans, edges = [], dict[str, list[float]]()  # the bucket edges of each change, which its generations share
        for at, (_, setup, _) in enumerate(self.definitions):
            if isinstance(setup, MixStreamSetup):
                plans.append(setup.scan(new_index(at)))
                continue
            plans.append(plan := setup.scan(new_index(at), snapshot, edges.get(setup.where)))
            edges.setdefault(setup.where, [each["edge"] for each in plan.scan_result.buckets or () if "edge" in each])
        if not (self._phases or self.spec.changes or self.spec.exclude or plans[1:]):
            return plans[0]
        facts = defaultdict[Position, list[object]](list)  # what starts at each position, for its fingerprint
        for (start, _, is_change), plan in zip(self.definitions, plans, strict=True):
            facts[start] += [plan.fingerprint] if is_change else []
        fingerprints = {child.name: child.stream.plan.fingerprint for child in self.children}
        for phase in self._phases.phases if self._phases else ():
            assert self._phases
            facts[self._phases.start_of(phase)].append(
                (phase.names, phase.weights, [*map(fingerprints.get, phase.names)])
            )
        exclusions = new_index(None)
        for change in self._changes:
            facts[change.start] += self._scan_exclusion(change, plans, exclusions)
        return self._plan(plans, self._periods(facts, plans), exclusions)

    def _plan_at(self, position: Position, plans: list[Plan]) -> Plan:
        return plans[bisect.bisect_right(self.definitions, position, key=lambda definition: definition.start) - 1]

    def _scan_exclusion(self, change: Change, plans: list[Plan], index: IndexBuilder) -> list[object]:
        """Store the ids that a change excludes, and return what stands for them in a fingerprint."""
        if change.start.offset >= (samples := self._plan_at(change.start, plans).samples):
            raise ConfigError(f"{change.where} has the offset {change.start.offset}, and that epoch ends at {samples}.")
        names, facts = [child.name for child in self.children], list[object]()
        by_name = change.exclude if isinstance(change.exclude, dict) else {self.name: change.exclude or []}
        for name, exclude in sorted(by_name.items()) if change.exclude else ():
            if self.children and name not in names:
                raise ConfigError(f"{change.where}: exclude names {name!r}, which is no child. {suggest(name, names)}")
            origin = names.index(name) if names else 0
            owner = self.children[origin] if names else self.definitions[0].setup
            assert isinstance(owner, SourceStreamSetup)
            found = (owner.stream.plan if names else plans[0]).scan_result
            with failures.at(change.where):
                ids = excluded_ids(exclude, owner.source, found.samples, owner.context)
            if len(ids):
                key = f"{change.start.epoch} {change.start.offset} {origin}"
                index.add(key, ids)
                facts.append((name, to_fingerprint(ids.astype("<i8").tobytes())))
                what = counted(len(ids), "document" if owner.spec.pack else "sample") + (f" of {name}" if names else "")
                index.scan_result.summary.append(f"excluded from {show(change.start)} on: {what}")
        return facts

    def _periods(self, facts: Mapping[Position, list[object]], plans: list[Plan]) -> list[Period]:
        periods: list[Period] = []
        for start in sorted(facts):
            if periods or len(facts[start]) > 1:
                before = periods[-1].fingerprint if periods else ""
                fingerprint = to_fingerprint(ascii((before, *start, facts[start])).encode())
            else:
                fingerprint = plans[0].fingerprint  # so that adding a change leaves the past's fingerprint as it was
            plan = self._plan_at(start, plans)
            has_other_rows = not self.children and plan.bucketed_rows != plans[0].bucketed_rows
            periods.append(Period(*start, fingerprint, plan.samples, plan.bucketed_rows if has_other_rows else 0))
        return periods

    def _plan(self, plans: list[Plan], periods: list[Period], exclusions: IndexBuilder) -> Plan:
        first = plans[0].scan_result
        notes = [
            f"from {show(definition.start)} on: {note}"
            for definition, plan in zip(self.definitions, plans, strict=True)
            for note in plan.scan_result.notes
            if note not in first.notes
        ]
        summary = [*first.summary, *exclusions.scan_result.summary]
        summary += [
            f"from {show(each.start)} on: {counted(each.samples, plans[0].unit)}, fingerprint {each.fingerprint}"
            for each in periods[1:]
        ]
        left_out = {bad["id"]: bad for plan in plans for bad in plan.scan_result.left_out}
        for plan in plans:
            plan.scan_result.left_out = []
        return msgspec.structs.replace(
            plans[0],
            spec=msgspec.structs.replace(self.spec, source=plans[0].spec.source),
            fingerprint=periods[0].fingerprint,
            scan_result=msgspec.structs.replace(
                first, notes=[*first.notes, *notes], summary=summary, left_out=list(left_out.values())
            ),
            has_user_code=any(plan.has_user_code for plan in plans),
            origins=plans[-1].origins,
            periods=periods,
            definitions=plans,
            whole_from=max(plan.whole_from for plan in plans),
            exclusions=exclusions.scan_result,
            changes=self._change_starts(),
        )

    def _change_starts(self) -> list[ChangeStart]:
        starts = [ChangeStart(*change.start, "change" if change.spec else "exclusion") for change in self._changes[1:]]
        starts += [ChangeStart(epoch, 0, "snapshot") for epoch in self.growth.epochs[1:]]
        if phases := self._phases:
            starts += [ChangeStart(*phases.start_of(phase), "phase") for phase in phases.phases[1:]]
        return sorted(starts)

    def open(self, plan: Plan, index_descriptor: int) -> Timeline:
        own = zip(self.definitions, plan.all_definitions, strict=True)
        streams = [definition.setup.open(each, index_descriptor) for definition, each in own]
        exclusions = Exclusions(list(self._exclusions(plan, index_descriptor)))
        for stream, each in zip(streams, plan.all_definitions, strict=True):
            stream.exclusions, stream.gone_file = exclusions, each.gone_file
        starts, is_costly = [each.start for each in self.definitions], any(own.source.costly for own in self._owners)
        counters = list(map(self._content_counter, self.definitions, streams))
        return Timeline(plan, starts, streams, counters, is_costly)

    def _content_counter(self, definition: Definition, stream: Stream) -> ContentCounter:
        setups = [*self.children, definition.setup]
        readers = [(None, stream.reader), *((child.name, child.stream.reader) for child in self.children)]
        packed = {name: reader for name, reader in readers if isinstance(reader, PackedReader)}
        return ContentCounter((op for setup in setups for _, op in setup.steps.staged_ops), packed)

    def _exclusions(self, plan: Plan, index_descriptor: int) -> Iterator[Exclusion]:
        for origin, child in enumerate(self.children):
            yield from (each._replace(origin=origin) for each in child.stream.exclusions.listed)
        yield from read_exclusions(plan, index_descriptor)
