"""A stream worker process. It answers the service's messages, one at a time, until its channel closes."""

import ctypes
import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from batchwell._wire.address import MAX_POSITION
from batchwell._wire.given_ids import ID_TYPE
from batchwell._wire.message import unpack_message
from batchwell.errors import Error, ServiceError, from_wire
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.encode import Encoded, describe_fields, encode
from batchwell_workers.graphs import teacher
from batchwell_workers.pipeline.audit import audit
from batchwell_workers.pipeline.catalog import Catalog
from batchwell_workers.pipeline.generator_stream import GeneratorStream
from batchwell_workers.pipeline.parts import pack_part, unpack_parts
from batchwell_workers.pipeline.protocols import BuildHooks
from batchwell_workers.pipeline.sample_lookup import look_up
from batchwell_workers.pipeline.timeline import Timeline
from batchwell_workers.protocol import messages
from batchwell_workers.protocol.jobs import JobResult, Pass
from batchwell_workers.protocol.messages import (
    Ask,
    Build,
    Built,
    Burst,
    DoJob,
    Done,
    Failed,
    Finished,
    JobEnded,
    NeedSpace,
    Open,
    Opened,
    Outcomes,
    PassContext,
    PassEnded,
    Pull,
    Scan,
    Space,
    StartPass,
)
from batchwell_workers.runtime import notes, sample_cache
from batchwell_workers.runtime.channel import WorkerResources
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.failures import describe_failure, too_large
from batchwell_workers.runtime.status import NO_SAMPLE
from batchwell_workers.snapshots.lock_file import read_lock, write_lock
from batchwell_workers.storage import mapped
from batchwell_workers.storage.cache_usage import Usage
from batchwell_workers.usercode import code_snapshot
from batchwell_workers.usercode.worker_init import WorkerLibrary

_PROGRESS_INTERVAL = 0.1


class Worker:
    def __init__(self, resources: WorkerResources) -> None:
        self._channel, self._status = resources.channel, resources.status
        self._arena = np.frombuffer(resources.arena, np.uint8)
        assert resources.descriptors.index is not None
        library = WorkerLibrary(
            Path.cwd(), resources.descriptors.pickled_objects, resources.number, resources.pool_size
        )
        self._catalog = Catalog(library, resources.descriptors.index)
        sample_cache.attach(resources.descriptors.cache)
        self._bad: list[messages.Wire] = []
        self._reported = 0.0
        self._usage: Usage | None = None
        self._has_done_jobs = False

    def run(self) -> None:
        while True:
            message = self._channel.receive()
            if isinstance(message, Burst):
                reply = Outcomes([self._caught(partial(self._build, build, False)) for build in message.builds])
            else:
                reply = self._caught(partial(self._answer, message))
            if reply:
                self._channel.send(reply)

    def _caught(self, work: Callable[[], Any]) -> Any:
        """Return the result of `work`, or a Failed message if it raises an Exception.

        Any other BaseException ends the worker. The status page then still names the sample, so the service can blame
        the exit on that sample.
        """
        self._bad = []
        try:
            outcome = work()
        except Error as error:
            outcome = Failed(error.to_wire(), self._bad, notes.take())
        except Exception as error:
            outcome = Failed(ServiceError(f"a worker failed with {describe_failure(error)}").to_wire())
        self._status.begin(NO_SAMPLE)  # not in a `finally`: see the docstring
        return outcome

    def _answer(self, message: messages.ToWorker) -> messages.FromWorker | None:
        if isinstance(message, Build):
            return self._build(message, True)
        if isinstance(message, Pull):
            return self._pull(message)
        if isinstance(message, DoJob):
            return self._do_job(message)
        if isinstance(message, Scan):
            return self._scan(message)
        assert isinstance(message, Open)
        return self._open(message)

    def _scan(self, message: Scan) -> Open:
        self._usage, snapshots = Usage(message.usage), read_lock(message.lock)
        plans = self._catalog.scan(message.specs, self._progress, self._usage, notes.take, self._run_pass, snapshots)
        for plan in plans:
            if message.probes and not plan.has_user_code and isinstance(stream := self._catalog[plan.name], Timeline):
                stream.probe()
            if message.returns_snapshots and plan.name in snapshots:
                plan.snapshot = write_lock({plan.name: snapshots[plan.name]})
        return Open(plans, code_snapshot.sources, time.time())

    def _open(self, message: Open) -> Opened:
        code_snapshot.sources.update(message.code)
        code_snapshot.taken_at = message.code_time
        self._catalog.open(message.plans)
        # The scanning worker already reported these notes. Do not attach them to another stream's batch.
        notes.discard(text for plan in message.plans for text in plan.scan_result.notes)
        if self._usage or self._has_done_jobs:
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)  # otherwise glibc keeps the memory that was used for a large index or a job
        return Opened()

    def _run_pass(self, context: PassContext, todo: Pass) -> JobResult:
        """Have the service share a pass among the workers, and do jobs for it until it has ended."""
        own_notes = notes.take()
        self._channel.send(StartPass(context, todo, code_snapshot.sources))
        while isinstance(message := self._channel.receive(), DoJob):
            self._channel.send(self._do_job(message))
        assert isinstance(message, PassEnded)
        for text in [*own_notes, *message.notes]:
            notes.add(text)
        return message.result

    def _do_job(self, message: DoJob) -> JobEnded:
        def work() -> JobResult:
            if message.context:
                code_snapshot.sources.update(message.code)
                self._catalog.begin_pass(message.context)
            return self._catalog.do_job(
                message.job, message.waits, lambda share: self._progress("", int(share * 1000), 1000)
            )

        self._has_done_jobs = True
        outcome = self._caught(work)
        if isinstance(outcome, Failed):
            return JobEnded(JobResult(error=outcome.error), outcome.notes)
        return JobEnded(outcome, notes.take())

    def _progress(self, what: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._reported > _PROGRESS_INTERVAL:
            self._reported = time.monotonic()
            self._channel.send(messages.Progress(what, done, total))

    def _build(self, build: Build, may_ask: bool) -> Built | NeedSpace | None:
        """Build a batch and write it into the arena. Return None if the service drops the batch.

        If the batch needs more space, the worker asks for it when `may_ask` is true, and otherwise returns NeedSpace.
        """

        def begin(mark: int) -> None:
            assert isinstance(stream, Timeline)
            if mark in build.refused:
                raise from_wire(build.refused[mark])
            self._status.begin(mark)
            if publishes_files and mark != NO_SAMPLE:
                self._status.set_file(mark, stream.file_of(mark))

        clock.start(build.stream, started := time.monotonic())
        # A probe bypasses the cache, so that it can detect code that is wrongly marked deterministic.
        sample_cache.use(build.purpose == "serve")
        hooks = BuildHooks(build.frame_limit, begin, lambda error: self._bad.append(error.to_wire()))
        stream = self._catalog[build.stream]
        assert isinstance(stream, Timeline)
        # Finding a file takes microseconds, which only rows that are cheap and never hang would notice.
        publishes_files, contents = stream.is_costly or stream.plan.has_user_code or build.is_suspect, None
        self._status.set_file(NO_SAMPLE, None)
        members = np.frombuffer(build.ids, ID_TYPE).astype(np.int64) if build.ids else None
        if build.parts:
            hooks = hooks._replace(done=unpack_parts(self._arena[at : at + size] for at, size in build.parts))
        if build.part:
            part = stream.stream_for(build.address, members).read_part(build.address, hooks, *build.part)
            clock.switch("collate")
            encoded, rows = Encoded.of(pack_part(part) if part else b""), len(part)
        elif build.purpose == "audit":
            setup = self._catalog.source_setup(build.stream, self._catalog.plans[build.stream].audited)
            encoded, rows = Encoded.of(audit(setup, build.address, hooks)), 0
        elif build.purpose == "lookup":
            answer = look_up(self._catalog.setup(build.stream), stream, build.address, build.format)
            encoded, rows = Encoded.of(answer), 0
        else:
            batch: Batch | None = stream.build(build.address, hooks, members)
            if batch and stream.plan.spec.graph:
                batch = self._through_graph(batch, build)
            if batch is None:
                return None
            encoded, rows = encode(batch, build.format, build.frame_limit), len(batch.header["ids"])
            contents = stream.count_contents(build.address, batch)
        if build.capacity < encoded.size <= build.frame_limit and not may_ask:
            return NeedSpace(encoded.size)
        if not self._make_room(build, encoded.size):
            return None
        encoded.write(self._arena[build.offset : build.offset + encoded.size])
        mapped.check_unchanged()
        timing, seconds = clock.stop(build.stream, started), time.monotonic() - started
        cache = sample_cache.take_counts()
        return Built(encoded.size, rows, self._bad, seconds, None, timing, cache, notes.take(), contents)

    def _make_room(self, build: Build, size: int) -> bool:
        """Make sure that the build has `size` bytes of the arena. Return False if the service drops the batch."""
        if size > build.frame_limit:
            raise too_large(size, build.frame_limit)
        if size > build.capacity:
            if (offset := self._space(NeedSpace(size)).offset) is None:
                return False
            build.offset, build.capacity = offset, size
        return True

    def _through_graph(self, batch: Batch, build: Build) -> Batch | None:
        """Send the batch through its stream's graph, and return it with the answer's fields (None if dropped)."""
        request = teacher.request_for(batch)
        if not self._make_room(build, request.size):
            return None
        request.write(self._arena.data, build.offset)
        clock.switch("graph")
        self._channel.send(Ask(request.size))
        done = self._channel.receive()
        clock.switch("collate")
        assert isinstance(done, Done)
        if done.error:
            raise from_wire(done.error)
        assert done.output and done.output.data
        return teacher.with_answer(batch, unpack_message(done.output.data))

    def _pull(self, pull: Pull) -> Built | Finished:
        """Build a generator stream's next batch and write it into the arena."""
        stream = self._catalog[pull.stream]
        assert isinstance(stream, GeneratorStream)
        clock.start(pull.stream, started := time.monotonic())
        batch = stream.pull(pull, BuildHooks(pull.frame_limit, self._status.begin, lambda error: None))
        if batch is None:
            return Finished()
        batch.header.update(messages.generator_place(MAX_POSITION, MAX_POSITION, 0))  # the largest possible header
        if (size := encode(batch, "frame").size) > pull.frame_limit:
            raise too_large(size, pull.frame_limit)
        seconds, timing = time.monotonic() - started, clock.stop(pull.stream, started)  # excludes the wait for space
        space = self._space(NeedSpace(size, rows := sum(batch.header["valid"])))
        assert space.offset is not None
        batch.header.update(space.place)
        encoded = encode(batch, "frame")
        encoded.write(self._arena[space.offset : space.offset + encoded.size])
        return Built(encoded.size, rows, [], seconds, describe_fields(batch), timing, notes=notes.take())

    def _space(self, need: NeedSpace) -> Space:
        self._channel.send(need)
        space = self._channel.receive()
        assert isinstance(space, Space)
        return space


if __name__ == "__main__":
    Worker(WorkerResources()).run()
