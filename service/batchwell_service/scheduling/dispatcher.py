"""Sends the scheduler's jobs to the pool's workers, and reports their outcomes back. It knows nothing of HTTP."""

import asyncio
import logging
import time
import weakref
from typing import Protocol

from msgspec.structs import replace

from batchwell.errors import Error, SampleError, ServiceError, Unavailable, from_wire
from batchwell_service.config.settings import Server
from batchwell_service.graphs.flow import Delivery, Request
from batchwell_service.graphs.graph import Answer, Graph
from batchwell_service.memory.arena import Arena
from batchwell_service.pool.launcher import WorkerSetup
from batchwell_service.pool.worker import Death, Worker
from batchwell_service.pool.worker_pool import Pool
from batchwell_service.scheduling.crash_diagnosis import blame
from batchwell_service.scheduling.jobs import Job, State
from batchwell_service.scheduling.scheduler import Scheduler
from batchwell_service.scheduling.shared_build import SharedBuild, count_parts
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.trouble import Stall
from batchwell_workers.order.rng import Key, for_rank, name_key
from batchwell_workers.protocol.messages import (
    Ask,
    Build,
    Built,
    Burst,
    Done,
    Failed,
    NeedSpace,
    Outcome,
    Outcomes,
    Payload,
    Space,
)
from batchwell_workers.storage.index import Progress

log = logging.getLogger("batchwell")

_RETRY = 0.25  # seconds between polls; no event fires when a socket or a worker has been stuck for too long


class Parts(Protocol):
    """What the dispatcher needs of its engine."""

    arena: Arena
    scheduler: Scheduler
    frame_limit: int
    refusal: Error | None
    by_fingerprint: dict[str, ServedStream]
    graphs: dict[str, Graph]

    def wake_all(self) -> None: ...


class Dispatcher:
    def __init__(
        self, engine: Parts, server: Server, workers: int, worker_setup: WorkerSetup, progress: Progress
    ) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self.pool = Pool(workers, server.timeout_seconds, worker_setup, self, progress)
        self._jobs: dict[Worker, list[Job]] = {}
        self._timeout = server.timeout_seconds
        self.hangs = weakref.WeakKeyDictionary[Job, Stall]()  # of the jobs on which a worker was killed for hanging
        self._shared: dict[Job, SharedBuild] = {}
        self._asking: dict[Worker, tuple[Graph, Request]] = {}
        self._has_switched, self._job_ended = False, asyncio.Event()
        self._turn: asyncio.Handle | None = None
        self._retry: asyncio.TimerHandle | None = None

    def dispatch(self) -> None:
        """Give idle workers their next jobs. Call this after every change in demand or in free space.

        The work is deferred to the event loop's next iteration, by which time a trainer may have taken several batches.
        """
        if self.pool.idle or not self._retry:
            self._turn = self._turn or asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._turn = None
        while self.pool.idle and not self._engine.refusal:
            job = self._scheduler.next_job(len(self.pool.idle), now := time.monotonic())
            if job is None:
                break
            self._start(job, now)
        may_starve = len(self._engine.by_fingerprint) > 1 and len(self._jobs) > 1 and not self.pool.idle
        if (self._scheduler.short_of_space or may_starve) and not (self._retry or self._engine.refusal):
            self._retry = asyncio.get_running_loop().call_later(_RETRY, self._dispatch_again)

    def _start(self, job: Job, now: float) -> None:
        """Send a job to an idle worker, along with the next ones if it is quick, or to several if it is awaited."""
        stream, idle = self._engine.by_fingerprint[job.key.fingerprint], self.pool.idle
        assert job.payer
        # No bursts for user code: it may stall on any sample, which would delay the burst's finished batches.
        most = 1 if stream.plan.has_user_code else job.payer.depth // min(self.pool.size, 2)
        if not (jobs := self._current(stream, self._scheduler.burst(job, most, now))):
            return
        parts = 1
        if len(jobs) == 1 < len(idle):
            spare = self._scheduler.spare_workers(job := jobs[0], len(idle), now)
            parts = count_parts(spare, job.key.address.series.batch_size or stream.mean_rows, stream.row_seconds)
        if parts == 1:
            self._jobs[worker := idle.pop()] = jobs
            worker.send(self._build(jobs[0]) if len(jobs) == 1 else Burst(list(map(self._build, jobs))))
            return
        job.was_shared, job.share, self._shared[job] = True, parts, SharedBuild(self._scheduler.store, parts)
        for number in range(parts):
            self._jobs[worker := idle.pop()] = jobs
            worker.send(replace(self._build(job), capacity=0, part=(number, parts)))

    def _build(self, job: Job) -> Build:
        assert job.payer
        stream, limit = self._engine.by_fingerprint[job.key.fingerprint], self._engine.frame_limit
        build = Build(stream.name, *job.key[1:4], *(job.lease or (0, 0)), limit, stream.refused(), job.payer.ids)
        build.is_suspect = bool(job.deaths)
        return build

    def workers_on(self, stream: ServedStream) -> list[Worker]:
        """Return the workers that build a batch of this stream."""
        return [worker for worker, jobs in self._jobs.items() if jobs[0].key.fingerprint == stream.plan.fingerprint]

    def _current(self, stream: ServedStream, jobs: list[Job]) -> list[Job]:
        """Return the jobs that a reload has not overtaken. The others fail in a way that makes a client ask again."""
        for job in jobs if self._has_switched else ():
            if not stream.is_current(job.key):
                self._fail(job, Unavailable(f"stream {stream.name!r} was reloaded. Ask again.", "reloaded"))
        return [job for job in jobs if job.state is State.BUILDING]

    async def retire(self, pool: Pool) -> None:
        """Stop a pool that `switch` has replaced, once its workers have finished their builds."""
        while any(worker in self._jobs for worker in pool.workers):
            self._job_ended.clear()
            await self._job_ended.wait()
        await pool.stop()

    def switch(self, pool: Pool) -> Pool:
        """Give all further jobs to another pool, and return the one that had them."""
        old, self.pool, self._has_switched = self.pool, pool, True
        pool.restarts += old.restarts
        self.dispatch()
        return old

    def _dispatch_again(self) -> None:
        self._retry = None
        if len(self._jobs) == self.pool.size and not any(worker.is_being_killed for worker in self._jobs):
            stuck = {jobs[0]: worker.time_on_sample() for worker, jobs in self._jobs.items()}
            if victim := self._scheduler.preempt(stuck, time.monotonic()):
                next(worker for worker, jobs in self._jobs.items() if victim in jobs).preempt()
        self.dispatch()

    def pool_changed(self) -> None:
        if self.pool.broken:
            self._engine.wake_all()
        self.dispatch()

    def worker_said(self, worker: Worker, message: Outcome) -> None:
        jobs = self._jobs.get(worker)
        if jobs is None:
            return
        if (shared := self._shared.get(jobs[0])) and shared.unfinished:
            self._part_said(worker, jobs[0], message)
            return
        self._end_sharing(jobs[0])  # the worker has read the parts by now
        if isinstance(message, Ask):
            self._ask_graph(worker, jobs[0], message.size)
            return
        if isinstance(message, NeedSpace):
            fits = self._scheduler.resize(jobs[0], message.size, time.monotonic())
            worker.send(Space(jobs[0].lease.offset if jobs[0].lease else None))
            if fits:
                return
        else:
            for job, outcome in zip(jobs, message.each if isinstance(message, Outcomes) else [message], strict=True):
                if isinstance(outcome, NeedSpace):
                    job.size = outcome.size
                    self._scheduler.requeue(job, time.monotonic())
                elif isinstance(outcome, Built | Failed):
                    self._finish(job, outcome)
        self._rest(worker)

    def _part_said(self, worker: Worker, job: Job, message: Outcome) -> None:
        shared, stream = self._shared[job], self._engine.by_fingerprint[job.key.fingerprint]
        if isinstance(message, NeedSpace):
            worker.send(Space(offset := shared.lease(worker, message.size, time.monotonic())))
            if offset is not None:
                return
        if isinstance(message, Built | Failed):
            stream.note(message.notes)
        if built := message if isinstance(message, Built) else None:
            stream.count_work(built)
            job.part_seconds += built.seconds
        shared.finish(worker, built)
        if shared.unfinished:
            self._rest(worker)
        elif shared.has_lost_a_worker:
            self._retry_job(job)
            self._rest(worker)
        else:
            worker.send(replace(self._build(job), parts=shared.parts))

    def _end_sharing(self, job: Job) -> None:
        if shared := self._shared.pop(job, None):
            shared.release()

    def _retry_job(self, job: Job) -> None:
        self._end_sharing(job)
        self._scheduler.requeue(job, time.monotonic())

    def _rest(self, worker: Worker) -> None:
        del self._jobs[worker]
        if worker in self.pool.ready:
            self.pool.rest(worker)
        else:  # it belongs to a pool that a reload has replaced
            worker.rest()
        self._job_ended.set()
        self.dispatch()

    def _ask_graph(self, worker: Worker, job: Job, size: int) -> None:
        """Send a worker's batch through the stream's graph, and the answer back to the worker.

        Each worker has at most one such request, so these requests are never refused for overload.
        """
        stream, (series, position) = self._engine.by_fingerprint[job.key.fingerprint], job.key.address
        graph = self._engine.graphs[stream.plan.spec.graph or ""]

        def answer(outcome: Answer | Error) -> None:
            self._asking.pop(worker, None)
            if isinstance(outcome, Error):
                worker.send(Done(error=outcome.to_wire()))
            else:
                worker.send(Done(Payload("own", len(outcome.body), bytes(outcome.body))))

        assert job.lease
        worker.rest()  # pauses the worker's watchdog, since the nodes have their own timeouts
        place = Key(series.seed, name_key(stream.name), *position)
        if job.key.ids:
            place = for_rank(place, series.rank)
        else:
            place = place._replace(offset=series.rows(position.offset).start)
        request = graph.submit(
            graph.hold("own", self._engine.arena.view(job.lease.offset, size)), Delivery(place=place), answer
        )
        if not request.has_ended:
            self._asking[worker] = graph, request

    def _finish(self, job: Job, message: Built | Failed) -> None:
        stream = self._engine.by_fingerprint[job.key.fingerprint]
        if job.deaths:
            self.hangs.pop(job, None)
        if job.key.purpose == "serve":
            for bad in message.bad:
                stream.record_bad(bad)
        stream.note(message.notes)
        if isinstance(message, Failed):
            self._fail(job, from_wire(message.error))
        elif message.bad and (error := stream.over_ceiling(message.bad[-1])):
            self._fail(job, error)
        else:
            if job.key.purpose == "serve":
                stream.batches_built += 1
                stream.count_work(message)
            job.rows, seconds = message.rows, message.seconds + job.part_seconds
            job.contents = message.contents
            if job.rows:
                stream.row_seconds = seconds / job.rows
            self._scheduler.built(job, message.size, time.monotonic(), seconds)

    def _fail(self, job: Job, error: Error) -> None:
        if isinstance(error, SampleError) and job.key.purpose == "serve":
            self._engine.by_fingerprint[job.key.fingerprint].record_bad(error.to_wire())
        elif isinstance(error, ServiceError):
            log.error("%s", error)
        self._scheduler.fail(job, error, time.monotonic())

    def worker_died(self, worker: Worker, death: Death) -> None:
        if asked := self._asking.pop(worker, None):
            asked[0].leave(asked[1])
        for job in self._jobs.pop(worker, []):
            assert job.state is State.BUILDING
            job.deaths += [] if death.preempted else [death.sample]
            if death.hung:
                since = self.hangs[job].since if job in self.hangs else time.monotonic() - self._timeout
                self.hangs[job] = Stall(since, death.sample, death.file)
            if (shared := self._shared.get(job)) and shared.unfinished > 1:  # the last of the others requeues it
                shared.finish(worker, None)
                shared.has_lost_a_worker = True
            elif error := blame(self._engine.by_fingerprint[job.key.fingerprint], job, death):
                self._end_sharing(job)
                self._fail(job, error)
            else:
                self._retry_job(job)
        self._job_ended.set()
        self.pool_changed()
