"""The streams of one worker process. One worker scans them, and then every worker opens them."""

from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from batchwell.errors import printable
from batchwell_workers.pipeline.generator_stream import GeneratorStream
from batchwell_workers.pipeline.source_stream import SourceStreamSetup
from batchwell_workers.pipeline.timeline import Timeline, TimelineSetup
from batchwell_workers.protocol.jobs import Job, JobQueue, JobResult, Pass
from batchwell_workers.protocol.messages import PassContext
from batchwell_workers.protocol.plan import Growth, Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.snapshots.lock_file import StreamSnapshot, paths_of
from batchwell_workers.snapshots.matching import check_match
from batchwell_workers.snapshots.source_scan import SnapshotScan
from batchwell_workers.storage import results
from batchwell_workers.storage.cache_usage import Usage
from batchwell_workers.storage.index import Index, IndexBuilder, Progress, ScanResult
from batchwell_workers.usercode.library import Library

Setup = TimelineSetup | GeneratorStream
RunPass = Callable[[PassContext, Pass], JobResult]


class Catalog:
    def __init__(self, library: Library, index_descriptor: int) -> None:
        self._library, self._index = library, index_descriptor
        self.plans: dict[str, Plan] = {}
        self._setups: dict[str, Setup] = {}
        self._streams: dict[str, Timeline | GeneratorStream] = {}
        self._pass: tuple[PassContext, Index] | None = None

    def scan(
        self,
        specs: Mapping[str, StreamSpec],
        progress: Progress,
        usage: Usage,
        take_notes: Callable[[], list[str]] = list,
        run_pass: RunPass | None = None,
        snapshots: Mapping[str, StreamSnapshot] = {},
    ) -> list[Plan]:
        """Scan and open the streams, and return their plans.

        `take_notes` returns the warnings that arose outside the index while the latest stream was set up. `run_pass`
        shares the jobs of a pass among the workers. Without it, this process does them all. The scan completes the
        drafts among `snapshots`.
        """

        def start_pass(name: str, number: int, scan_result: ScanResult, todo: Pass) -> JobResult:
            setup = self._setups[name]
            assert isinstance(setup, TimelineSetup)
            spec = msgspec.structs.replace(setup.spec, source=setup.definitions[0].setup.spec.source)  # with its type
            settled = setup.definitions[number].setup.spec
            context = PassContext(name, spec, number, settled, scan_result, todo.kind, todo.budget, setup.growth)
            return (run_pass or partial(self._run_alone, progress))(context, todo)

        def new_index(name: str, number: int | None = None) -> IndexBuilder:
            place = specs[name].source.get("path") or specs[name].source.get("call") or ""
            label = printable(f"stream {name} of {self._library.root}: {place!s:.200}")
            return IndexBuilder(self._index, progress, partial(start_pass, name, number or 0), usage, label)

        check_match(specs, snapshots)
        for name in sorted(specs, key=lambda name: specs[name].kind == "mix"):
            spec, pinned = specs[name], SnapshotScan(snapshots[name]) if name in snapshots else None
            if pinned:  # inferring the type would list the folder
                spec = msgspec.structs.replace(spec, source={"type": snapshots[name].type, **spec.source})
            setup = self._setups[name] = self._make_setup(name, spec, pinned.growth if pinned else Growth())
            self.plans[name] = (
                setup.scan(new_index(name))
                if isinstance(setup, GeneratorStream)
                else setup.scan(partial(new_index, name), pinned)
            )
            self._open(name)
            known = self.plans[name].scan_result.notes
            known += [text for text in take_notes() if text not in known]
            if snapshots and not pinned and paths_of(spec.source):
                known.append("it is not in the snapshot, so it has the files that are there now.")
        return [self.plans[name] for name in specs]

    def begin_pass(self, context: PassContext) -> None:
        """Make the following jobs belong to this pass."""
        self._pass = context, Index(self._index, context.scan_result)

    def do_job(self, job: Job, waits: bool, report: Callable[[float], None]) -> JobResult:
        assert self._pass
        context, index = self._pass
        setup = self._definition_for(context)
        return results.do_job(job, partial(setup.do_job, context.kind, index, report), waits, context.budget)

    def _run_alone(self, progress: Progress, context: PassContext, todo: Pass) -> JobResult:
        queue = JobQueue(todo)
        self.begin_pass(context)
        while taken := queue.take():
            progress(todo.what, round(queue.share_done * 1000), 1000)
            queue.finish(taken[0], self.do_job(todo.jobs[taken[0]], taken[1], lambda share: None))
        return queue.result()

    def open(self, plans: list[Plan]) -> None:
        self.plans, self._pass = {plan.name: plan for plan in plans}, None
        for plan in plans:
            self[plan.name].adopt(plan)  # the scanning worker's own plan lacks the graph's fingerprint

    def __getitem__(self, name: str) -> Timeline | GeneratorStream:
        """Return the open stream. If it failed to open before, try again, so that the caller gets the reason."""
        self._open_once(name)
        return self._streams[name]

    def setup(self, name: str) -> TimelineSetup:
        """Open a stream that is no generator, and return its setup."""
        self._open_once(name)
        setup = self._setups[name]
        assert isinstance(setup, TimelineSetup)
        return setup

    def source_setup(self, name: str, number: int = 0) -> SourceStreamSetup:
        """Open a stream over one source, and return the setup of one of its definitions."""
        setup = self.setup(name).definitions[number].setup
        assert isinstance(setup, SourceStreamSetup)
        return setup

    def _open_once(self, name: str) -> None:
        if name not in self._streams:
            plan = self.plans[name]
            self._setups[name] = self._setups.get(name) or self._make_setup(name, plan.spec, plan.growth)
            self._open(name)

    def _open(self, name: str) -> None:
        setup = self._setups.pop(name)  # after a failure, the next try starts afresh
        self._streams[name], self._setups[name] = setup.open(self.plans[name], self._index), setup

    def _definition_for(self, context: PassContext) -> SourceStreamSetup:
        """Return the setup that does a pass's jobs. It is kept for opening the stream, since user code may be slow."""
        if context.stream not in self._setups:
            self._setups[context.stream] = self._make_setup(context.stream, context.spec, context.growth)
        setup = self._setups[context.stream]
        assert isinstance(setup, TimelineSetup)
        definition = setup.definitions[context.definition].setup
        assert isinstance(definition, SourceStreamSetup)
        definition.settle(context.settled)
        return definition

    def _make_setup(self, name: str, spec: StreamSpec, growth: Growth) -> Setup:
        if spec.kind == "generator":
            return GeneratorStream(name, spec, self._library)
        return TimelineSetup(name, spec, self._library, self.source_setup, growth)
