"""The streams of one process: scanned by one worker, and then opened by each."""

import ctypes
import gc
from collections.abc import Callable, Mapping

from batchwell_workers.pipeline.base import Stream
from batchwell_workers.pipeline.generator import GeneratorStream
from batchwell_workers.pipeline.mix import MixStream
from batchwell_workers.pipeline.source import SourceStream
from batchwell_workers.protocol.messages import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.storage.index import IndexBuilder, Progress
from batchwell_workers.usercode.library import Library


class Catalog:
    def __init__(self, library: Library, index_descriptor: int) -> None:
        self._library, self._index = library, index_descriptor
        self.plans: dict[str, Plan] = {}
        self._open: dict[str, Stream | GeneratorStream] = {}

    def scan(
        self, specs: Mapping[str, StreamSpec], progress: Progress, take_notes: Callable[[], list[str]] = list
    ) -> list[Plan]:
        """`take_notes` gives the warnings that came up outside the index while the latest stream was set up."""
        for name in sorted(specs, key=lambda name: specs[name].kind == "mix"):
            stream = self._make(name, specs[name])
            self.plans[name] = stream.scan(IndexBuilder(self._index, progress))
            stream.open(self.plans[name], self._index)
            self._open[name] = stream
            known = self.plans[name].scan_result.notes
            known += [text for text in take_notes() if text not in known]
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc would keep what a large index took to build
        return [self.plans[name] for name in specs]

    def open(self, plans: list[Plan]) -> None:
        self.plans = {plan.name: plan for plan in plans}
        for plan in plans:
            self[plan.name].plan = plan  # the worker that scanned has it open, under a fingerprint without its graph

    def __getitem__(self, name: str) -> Stream | GeneratorStream:
        """The open stream. If opening failed before, it is tried again, and fails with its reason."""
        if name not in self._open:
            stream = self._make(name, self.plans[name].spec)
            stream.open(self.plans[name], self._index)
            self._open[name] = stream
        return self._open[name]

    def _make(self, name: str, spec: StreamSpec) -> Stream | GeneratorStream:
        if spec.kind == "mix":
            return MixStream(name, spec, self._library, self.child)
        return (GeneratorStream if spec.kind == "generator" else SourceStream)(name, spec, self._library)

    def child(self, name: str) -> SourceStream:
        stream = self[name]
        assert isinstance(stream, SourceStream)
        return stream
