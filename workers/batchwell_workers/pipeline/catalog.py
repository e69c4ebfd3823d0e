"""The streams of one worker process. One worker scans them, and then every worker opens them."""

from collections.abc import Callable, Mapping

from batchwell_workers.pipeline.generator_stream import GeneratorStream
from batchwell_workers.pipeline.mix_stream import MixStreamSetup
from batchwell_workers.pipeline.source_stream import SourceStreamSetup
from batchwell_workers.pipeline.stream import Stream
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.storage.index import IndexBuilder, Progress
from batchwell_workers.usercode.library import Library

Setup = SourceStreamSetup | MixStreamSetup | GeneratorStream


class Catalog:
    def __init__(self, library: Library, index_descriptor: int) -> None:
        self._library, self._index = library, index_descriptor
        self.plans: dict[str, Plan] = {}
        self._setups: dict[str, Setup] = {}
        self._streams: dict[str, Stream | GeneratorStream] = {}

    def scan(
        self, specs: Mapping[str, StreamSpec], progress: Progress, take_notes: Callable[[], list[str]] = list
    ) -> list[Plan]:
        """Scan and open the streams, and return their plans.

        `take_notes` returns the warnings that arose outside the index while the latest stream was set up.
        """
        for name in sorted(specs, key=lambda name: specs[name].kind == "mix"):
            setup = self._make_setup(name, specs[name])
            self.plans[name] = setup.scan(IndexBuilder(self._index, progress))
            self._open(name, setup)
            known = self.plans[name].scan_result.notes
            known += [text for text in take_notes() if text not in known]
        return [self.plans[name] for name in specs]

    def open(self, plans: list[Plan]) -> None:
        self.plans = {plan.name: plan for plan in plans}
        for plan in plans:
            self[plan.name].plan = plan  # the scanning worker's own plan lacks the graph's fingerprint

    def __getitem__(self, name: str) -> Stream | GeneratorStream:
        """Return the open stream. If it failed to open before, try again, so that the caller gets the reason."""
        if name not in self._streams:
            self._open(name, self._make_setup(name, self.plans[name].spec))
        return self._streams[name]

    def source_setup(self, name: str) -> SourceStreamSetup:
        """Open a stream over one source, and return its setup."""
        self[name]
        setup = self._setups[name]
        assert isinstance(setup, SourceStreamSetup)
        return setup

    def _open(self, name: str, setup: Setup) -> None:
        self._streams[name], self._setups[name] = setup.open(self.plans[name], self._index), setup

    def _make_setup(self, name: str, spec: StreamSpec) -> Setup:
        if spec.kind == "mix":
            return MixStreamSetup(name, spec, self._library, self.source_setup)
        return (GeneratorStream if spec.kind == "generator" else SourceStreamSetup)(name, spec, self._library)
