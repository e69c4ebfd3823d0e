"""The scheduler's driver: it carries jobs to the pool and their outcomes back. It knows nothing of HTTP."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator

from batchwell.errors import Error, RequestError, SampleError, ServiceError, Unavailable, from_wire, suggest
from batchwell.frame import ALIGNMENT
from batchwell_service.arena import Arena, Lease, nameless_file
from batchwell_service.cache import Cache
from batchwell_service.config import Config
from batchwell_service.feed import Feed, Setting
from batchwell_service.graphs.flow import Request, Wish
from batchwell_service.graphs.graph import Answer, Graph
from batchwell_service.jobs import Job, State
from batchwell_service.pool import Pool
from batchwell_service.process import Inheritance
from batchwell_service.scheduler import Scheduler
from batchwell_service.streams import ServedStream
from batchwell_service.tasks import gather_all
from batchwell_service.worker import Death, Worker
from batchwell_workers import messages
from batchwell_workers.index import Progress
from batchwell_workers.messages import (
    PROBES,
    Ask,
    Build,
    Built,
    Burst,
    Done,
    Failed,
    NeedSpace,
    Open,
    Outcome,
    Outcomes,
    Payload,
    Space,
)
from batchwell_workers.rng import Key, name_key
from batchwell_workers.status import NO_SAMPLE, unmark

log = logging.getLogger("batchwell")

DEATHS_PER_SAMPLE = 3
DEATHS_PER_BATCH = 10
_RETRY = 0.25  # no event says when a socket has stalled, or a worker has been stuck, for long enough


class Engine:
    def __init__(self, config: Config, progress: Progress) -> None:
        self.config, server = config, config.server
        self.streams: dict[str, ServedStream] = {}
        self.feeds: dict[str, Feed] = {}
        generators = sum(spec.kind == "generator" for spec in config.streams.values())
        # What a generator has made cannot be evicted, so each has a part of its own: a stream's even share.
        self._feed_size = server.memory_bytes // max(len(config.streams), 1) // ALIGNMENT * ALIGNMENT
        self.scheduler = Scheduler(server.memory_bytes - generators * self._feed_size)
        self.arena = Arena(server.memory_bytes)
        self.frame_limit = messages.frame_limit(self.scheduler.store.allocator.size)
        self.refusal: Error | None = Unavailable("the service is still opening its streams.", "starting")
        self.connections_reset = 0
        self.cache = Cache(server)
        self._index = nameless_file("index")
        inheritance = Inheritance(config.root, self.arena.descriptor, self._index, config.parcel, self.cache.descriptor)
        self.pool = Pool(
            server.worker_count * bool(config.streams), server.timeout_seconds, inheritance, self, progress
        )
        self.graphs = {name: Graph(name, spec, inheritance) for name, spec in config.graphs.items()}
        self._asking: dict[Worker, tuple[Graph, Request]] = {}
        self._spawn_for: Callable[[Feed], Worker] = lambda feed: Worker(
            inheritance, server.timeout_seconds, feed, progress
        )
        self._jobs: dict[Worker, list[Job]] = {}
        self._turn: asyncio.Handle | None = None
        self._retry: asyncio.TimerHandle | None = None

    def spawn(self) -> None:
        self.pool.spawn()
        for graph in self.graphs.values():
            graph.spawn()

    async def open(self) -> None:
        server, specs = self.config.server, self.config.streams
        # One worker goes first, so that an index is built once and a data set that downloads itself does so once.
        scanned = await self.pool.ask_first(messages.Scan(specs)) if specs else Open([], {})
        assert isinstance(scanned, Open)
        await gather_all(graph.open(scanned) for graph in self.graphs.values())
        for plan in scanned.plans:
            if plan.spec.graph:
                plan.pass_through(self.graphs[plan.spec.graph].fingerprint)
        await self.pool.open(Open([plan for plan in scanned.plans if plan.samples], scanned.code))  # not generators
        self.streams = {plan.name: ServedStream(plan) for plan in scanned.plans}
        for at, plan in enumerate(plan for plan in scanned.plans if not plan.samples):
            part = Lease(self.scheduler.store.allocator.size + at * self._feed_size, self._feed_size)
            limits = (self.pool.size, server.queue, self.pool.time_to_open)
            setting = Setting(
                Open([plan], scanned.code), self.arena, part, *limits, self._spawn_for, self.check_serving
            )
            self.feeds[plan.name] = Feed(self.streams[plan.name], setting)
        self.refusal = None

    async def stop_workers(self) -> None:
        await asyncio.gather(self.pool.stop(), *(feed.stop() for feed in self.feeds.values()))

    async def close(self) -> None:
        self.refuse_all()
        await asyncio.gather(self.stop_workers(), *(graph.close() for graph in self.graphs.values()))
        os.close(self._index)
        self.cache.close()
        os.close(self.arena.descriptor)

    def refuse_all(self) -> None:
        """Start nothing more, and wake every subscription to tell its trainer."""
        self.refusal = Unavailable("the service is shutting down.", "shutting_down")
        self._wake_all()
        for graph in self.graphs.values():
            graph.drain()

    def _wake_all(self) -> None:
        for accounts in self.scheduler.accounts.values():
            for account in accounts:
                account.wake()
        for feed in self.feeds.values():
            feed.wake_all()

    def check_open(self) -> None:
        if self.refusal:
            raise Unavailable(str(self.refusal), self.refusal.code)

    def check_serving(self) -> None:
        self.check_open()
        if reason := self.pool.broken:
            raise Unavailable(f"no worker can be started: {reason}", "no_workers")

    def stream(self, name: str) -> ServedStream:
        if name == "default" and name not in self.streams:
            name = next(iter(self.streams)) if len(self.streams) == 1 else "train" if "train" in self.streams else name
        if name not in self.streams:
            raise RequestError(f"there is no stream {name!r:.130}. {suggest(name, self.streams)}", "not_found")
        return self.streams[name]

    def roles(self) -> Iterator[tuple[Worker, str]]:
        """Every worker, and what it is for."""
        yield from ((worker, "streams") for worker in self.pool.workers)
        yield from ((worker, f"generator {name}") for name, feed in self.feeds.items() for worker in feed.workers)
        for name, graph in self.graphs.items():
            yield from (
                (worker, f"{name} / {key}") for key, node in graph.nodes.items() for worker in node.pool.workers
            )

    def graph(self, name: str) -> Graph:
        self.check_open()
        if name not in self.graphs:
            raise RequestError(f"there is no graph {name!r:.130}. {suggest(name, self.graphs)}", "not_found")
        return self.graphs[name]

    def dispatch(self) -> None:
        """Give idle workers what they should do next. Call it after every change of demand or space.

        It waits for the loop's next turn, by which time a trainer may have taken several batches.
        """
        if self.pool.idle or not self._retry:
            self._turn = self._turn or asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._turn = None
        while self.pool.idle and not self.refusal:
            job = self.scheduler.next_job(len(self.pool.idle), now := time.monotonic())
            if job is None:
                break
            worker, stream = self.pool.idle.pop(), self.streams[job.key.stream]
            # User code may stall at any sample, and would hold back the finished batches beside it.
            most = 1 if stream.plan.has_user_code else self.config.server.queue // min(self.pool.size, 2)
            jobs = self._jobs[worker] = self.scheduler.burst(job, most, now)
            refused = stream.refused()
            builds = [Build(*job.key[:3], *(job.lease or (0, 0)), self.frame_limit, refused) for job in jobs]
            worker.send(builds[0] if len(builds) == 1 else Burst(builds))
        may_starve = len(self.streams) > 1 and len(self._jobs) > 1 and not self.pool.idle
        if (self.scheduler.short_of_space or may_starve) and not (self._retry or self.refusal):
            self._retry = asyncio.get_running_loop().call_later(_RETRY, self._dispatch_again)

    def _dispatch_again(self) -> None:
        self._retry = None
        if len(self._jobs) == self.pool.size and not any(worker.is_condemned for worker in self._jobs):
            stuck = {jobs[0]: worker.time_on_sample() for worker, jobs in self._jobs.items()}
            if victim := self.scheduler.preempt(stuck, time.monotonic()):
                next(worker for worker, jobs in self._jobs.items() if victim in jobs).preempt()
        self.dispatch()

    def pool_changed(self) -> None:
        if self.pool.broken:
            self._wake_all()
        self.dispatch()

    def worker_said(self, worker: Worker, message: Outcome) -> None:
        jobs = self._jobs.get(worker)
        if jobs is None:
            return
        if isinstance(message, Ask):
            self._ask_graph(worker, jobs[0], message.size)
            return
        if isinstance(message, NeedSpace):
            fits = self.scheduler.resize(jobs[0], message.size, time.monotonic())
            worker.send(Space(jobs[0].lease.offset if jobs[0].lease else None))
            if fits:
                return
        else:
            for job, outcome in zip(jobs, message.each if isinstance(message, Outcomes) else [message], strict=True):
                if isinstance(outcome, NeedSpace):
                    job.size = outcome.size
                    self.scheduler.requeue(job, time.monotonic())
                elif isinstance(outcome, Built | Failed):
                    self._finish(job, outcome)
        del self._jobs[worker]
        self.pool.rest(worker)
        self.dispatch()

    def _ask_graph(self, worker: Worker, job: Job, size: int) -> None:
        """There is at most one such request for each worker, so none is refused for overload."""
        stream, (series, position) = self.streams[job.key.stream], job.key.address
        graph = self.graphs[stream.plan.spec.graph or ""]

        def answer(outcome: Answer | Error) -> None:
            self._asking.pop(worker, None)
            if isinstance(outcome, Error):
                worker.send(Done(error=outcome.to_wire()))
            else:
                worker.send(Done(Payload("own", len(outcome.body), outcome.body)))

        assert job.lease
        worker.rest()  # the nodes have timeouts of their own
        place = Key(series.seed, name_key(stream.name), position.epoch, series.rows(position.offset).start)
        request = graph.submit(graph.hold("own", self.arena.view(job.lease.offset, size)), Wish(place=place), answer)
        if not request.has_ended:
            self._asking[worker] = graph, request

    def _finish(self, job: Job, message: Built | Failed) -> None:
        stream = self.streams[job.key.stream]
        if job.key.format not in PROBES:
            for bad in message.bad:
                stream.record_bad(bad)
        if isinstance(message, Failed):
            self._fail(job, from_wire(message.error))
        elif message.bad and (error := stream.over_ceiling(message.bad[-1])):
            self._fail(job, error)
        else:
            if job.key.format not in PROBES:
                stream.batches_built += 1
                stream.meter.built(message.seconds, message.timing)
                stream.cache_hits += message.cache[0]
                stream.cache_misses += message.cache[1]
            self.scheduler.built(job, message.size, time.monotonic(), message.seconds)

    def _fail(self, job: Job, error: Error) -> None:
        if isinstance(error, SampleError) and job.key.format not in PROBES:
            self.streams[job.key.stream].record_bad(error.to_wire())
        elif isinstance(error, ServiceError):
            log.error("%s", error)
        self.scheduler.fail(job, error, time.monotonic())

    def worker_died(self, worker: Worker, death: Death) -> None:
        if asked := self._asking.pop(worker, None):
            asked[0].leave(asked[1])
        for job in self._jobs.pop(worker, []):
            assert job.state is State.BUILDING
            job.deaths += [] if death.preempted else [death.sample]
            if error := self._blame(job, death):
                self._fail(job, error)
            else:
                self.scheduler.requeue(job, time.monotonic())
        self.pool_changed()

    def _blame(self, job: Job, death: Death) -> Error | None:
        """The error that ends a job whose workers keep dying, or None while it is worth another try."""
        stream, (epoch, offset) = self.streams[job.key.stream], job.key.address.position
        if death.sample != NO_SAMPLE and job.deaths.count(death.sample) >= DEATHS_PER_SAMPLE:
            origin, id = unmark(death.sample)
            name = (stream.plan.origins or [stream.name])[origin]
            error = SampleError(
                f"stream {name!r}, sample id {id}: {DEATHS_PER_SAMPLE} workers were lost on it; the "
                f"last {death.how}. `batchwell check --inline --stream {name} --id {id}` runs it "
                f"under a debugger.{death.trace}",
                "sample_timeout" if death.hung else "sample_crashed",
                id=id,
            )
            error.origin = name if stream.plan.origins else None
            stream.refuse(death.sample, error)
            return error
        if len(job.deaths) >= (DEATHS_PER_SAMPLE if death.hung and death.sample == NO_SAMPLE else DEATHS_PER_BATCH):
            return ServiceError(
                f"stream {stream.name!r}: {len(job.deaths)} workers were lost on the batch at epoch {epoch}, offset "
                f"{offset}, on no one sample; the last {death.how}.{death.trace}",
                "worker_lost",
            )
        return None
