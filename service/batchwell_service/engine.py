"""The engine, which opens, holds and closes a service's streams, generator feeds, graphs and worker pool."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from batchwell._wire.frame import ALIGNMENT
from batchwell.errors import Error, RequestError, Unavailable, suggest
from batchwell_service.config.settings import Config
from batchwell_service.graphs.graph import Graph
from batchwell_service.memory.arena import Arena, Lease, nameless_file
from batchwell_service.memory.sample_cache_file import Cache
from batchwell_service.pool.launcher import WorkerSetup
from batchwell_service.pool.worker import Worker, start_workers
from batchwell_service.pool.worker_pool import Pool
from batchwell_service.runtime.console import Bars
from batchwell_service.runtime.progress import TaskProgress
from batchwell_service.runtime.tasks import gather_all
from batchwell_service.scheduling.dispatcher import Dispatcher
from batchwell_service.scheduling.scheduler import Scheduler
from batchwell_service.streams.generator_feed import FeedSetup, GeneratorFeed
from batchwell_service.streams.served_stream import ServedStream
from batchwell_workers.protocol import messages
from batchwell_workers.protocol.messages import Open
from batchwell_workers.storage.cache_usage import Usage

MAX_RELOADS = 100


class Engine:
    def __init__(self, config: Config, bars: Bars) -> None:
        self.starting, progress = bars.progress, bars.update
        self.reloading: TaskProgress | None = None
        self.config, server = config, config.server
        self.streams: dict[str, ServedStream] = {}
        self.by_fingerprint: dict[str, ServedStream] = {}
        self.feeds: dict[str, GeneratorFeed] = {}
        generators = sum(spec.kind == "generator" for spec in config.streams.values())
        # A generator's batches cannot be evicted, so each generator gets its own equal share of the arena.
        self._feed_size = server.memory_bytes // max(len(config.streams), 1) // ALIGNMENT * ALIGNMENT
        self.scheduler = Scheduler(server.memory_bytes - generators * self._feed_size)
        self.arena = Arena(server.memory_bytes)
        self.frame_limit = messages.frame_limit(self.scheduler.store.allocator.size)
        self.refusal: Error | None = Unavailable("the service is still opening its streams.", "starting")
        self.connections_reset = 0
        self.reloads: deque[dict[str, Any]] = deque(maxlen=MAX_RELOADS)  # as the status lists them
        self.cache = Cache(server)
        self._index, self._usage = nameless_file("index"), Usage()
        self.worker_setup = worker_setup = WorkerSetup(
            config.root, self.arena.descriptor, self._index, config.pickled_objects, self.cache.descriptor, config.calls
        )
        self.dispatcher = Dispatcher(
            self, server, (server.worker_count if config.streams else 0), worker_setup, progress
        )
        self.dispatch = self.dispatcher.dispatch
        self.graphs = {name: Graph(name, spec, worker_setup) for name, spec in config.graphs.items()}
        self._spawn_for: Callable[[GeneratorFeed], Worker] = lambda feed: start_workers(
            worker_setup, [0], 1, server.timeout_seconds, feed, progress
        )[0]

    @property
    def pool(self) -> Pool:
        """The workers of all streams but generators. A reload replaces the pool."""
        return self.dispatcher.pool

    def spawn(self) -> None:
        self.pool.spawn()
        for graph in self.graphs.values():
            graph.spawn()

    async def scan(self, returns_snapshots: bool = False) -> Open:
        """Have one worker scan the streams, so that an index is built, or a data set downloaded, only once."""
        request = messages.Scan(self.config.streams, self._usage.name, self.config.lock, returns_snapshots)
        scanned = await self.pool.ask_first(request) if self.config.streams else Open([], {})
        self._usage.hold()
        assert isinstance(scanned, Open)
        return scanned

    async def open(self) -> None:
        server, scanned = self.config.server, await self.scan()
        await gather_all(graph.open(scanned) for graph in self.graphs.values())
        for plan in scanned.plans:
            if plan.spec.graph:
                plan.pass_through(self.graphs[plan.spec.graph].fingerprint)
        indexed = [plan for plan in scanned.plans if not plan.is_generator]
        await self.pool.open(replace(scanned, plans=indexed).for_workers())
        self.streams = {plan.name: ServedStream(plan) for plan in scanned.plans}
        for stream in self.streams.values():
            stream.note_exclusions(self._index)
        self.by_fingerprint = {stream.plan.fingerprint: stream for stream in self.streams.values()}
        for at, plan in enumerate(plan for plan in scanned.plans if plan.is_generator):
            part = Lease(self.scheduler.store.allocator.size + at * self._feed_size, self._feed_size)
            limits = (self.pool.size, server.most_queue, self.pool.time_to_open)
            setup = FeedSetup(
                replace(scanned, plans=[plan]), self.arena, part, *limits, self._spawn_for, self.check_serving
            )
            self.feeds[plan.name] = GeneratorFeed(self.streams[plan.name], setup)
        self.refusal = None

    async def stop_workers(self) -> None:
        await asyncio.gather(self.pool.stop(), *(feed.stop() for feed in self.feeds.values()))

    async def close(self) -> None:
        self.refuse_all()
        await asyncio.gather(self.stop_workers(), *(graph.close() for graph in self.graphs.values()))
        self._usage.release()
        os.close(self._index)
        self.cache.close()
        os.close(self.arena.descriptor)

    def refuse_all(self) -> None:
        """Refuse new work, and wake every subscription so that it tells its trainer about the shutdown."""
        self.refusal = Unavailable("the service is shutting down.", "shutting_down")
        self.wake_all()
        for graph in self.graphs.values():
            graph.drain()

    def wake_all(self) -> None:
        for accounts in self.scheduler.accounts.values():
            for account in accounts:
                account.wake()
        for feed in self.feeds.values():
            feed.wake_all()

    def check_open(self) -> None:
        """Raise Unavailable if the service is still starting or is shutting down."""
        if self.refusal:
            doing = f" It is {self.starting}." if self.refusal.code == "starting" and str(self.starting) else ""
            raise Unavailable(f"{self.refusal}{doing}", self.refusal.code)

    def check_serving(self) -> None:
        """Raise Unavailable as `check_open` does, and also if no worker can be started."""
        self.check_open()
        if reason := self.pool.broken:
            raise Unavailable(f"no worker can be started: {reason}", "no_workers")

    def stream(self, name: str) -> ServedStream:
        """Return the named stream.

        If no stream is named "default", that name means the only stream, or else "train".
        """
        if name == "default" and name not in self.streams:
            name = next(iter(self.streams)) if len(self.streams) == 1 else "train" if "train" in self.streams else name
        if name not in self.streams:
            raise RequestError(f"there is no stream {name!r:.130}. {suggest(name, self.streams)}", "not_found")
        return self.streams[name]

    def roles(self) -> Iterator[tuple[Worker, str]]:
        """Yield every worker with a label that says what it works on."""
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
