"""A running graph, which admits requests and gives its nodes work. It knows nothing of HTTP."""

import asyncio
import contextlib
import math
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

from batchwell.errors import Error, RequestError, Unavailable
from batchwell_service.graphs.flow import Delivery, Flow, Request
from batchwell_service.graphs.load import RECENT
from batchwell_service.graphs.node import Node
from batchwell_service.memory.arena import Arena
from batchwell_service.metrics.rate import Rate
from batchwell_service.pool.launcher import WorkerSetup
from batchwell_service.runtime.tasks import gather_all
from batchwell_workers.graphs.spec import GraphSpec
from batchwell_workers.protocol.messages import Open, OpenNode, Payload
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.protocol.units import show_size
from batchwell_workers.storage.index import to_fingerprint


class Answer(NamedTuple):
    """A graph's answer. `body` may be a view of the graph's arena, which is valid only while `payload` is held."""

    body: bytes | memoryview
    detail: Any
    payload: Payload


class Graph:
    def __init__(self, name: str, spec: GraphSpec, worker_setup: WorkerSetup) -> None:
        self.name, self.spec, self.request_limit = name, spec, spec.request_limit
        self.flow, self.arena = Flow(spec), Arena(spec.memory_bytes, writable=True)
        worker_setup = worker_setup._replace(arena=self.arena.descriptor, indexes=None, cache=None)
        self.nodes = {
            key: Node(name, each, self.flow, worker_setup, self.move) for key, each in self.flow.channels.items()
        }
        self._last_first = list(reversed(self.nodes.values()))  # in this order, one pass refills every freed place
        self.fingerprint, self._last_full = "", -math.inf
        self.answered = self.failed = self.refused = 0
        self.rate, self.latencies = Rate(), deque[float](maxlen=RECENT)

    def spawn(self) -> None:
        for node in self.nodes.values():
            node.pool.spawn()

    async def open(self, scanned: Open) -> None:
        streams: Mapping[str | None, StreamSpec] = {plan.name: plan.spec for plan in scanned.plans}
        await gather_all(
            node.open(
                OpenNode(
                    self.name, name, node.spec, streams.get(node.spec.stream), self.spec.message_limit, scanned.code
                )
            )
            for name, node in self.nodes.items()
        )
        digests = sorted((name, node.opened.digest) for name, node in self.nodes.items())
        self.fingerprint = to_fingerprint(repr(digests).encode())

    def drain(self) -> None:
        self.flow.is_draining = True
        self.move()

    async def close(self) -> None:
        for request in list(self.flow.requests.values()):
            self.flow.end(request, Unavailable("the service is shutting down.", "shutting_down"))
        await asyncio.gather(*(node.pool.stop() for node in self.nodes.values()))
        os.close(self.arena.descriptor)

    def check_ready(self) -> None:
        for node in self._last_first:
            if not node.pool.ready and node.pool.broken:
                raise node.absence()

    def check_room(self, size: int) -> None:
        """Refuse a request, or `size` more bytes of one, that the graph cannot hold now."""
        if channel := self.flow.full_entry():
            reason = f"{channel.spec.queue} requests wait for node {channel.name!r}, which fills its `queue`"
        elif self.flow.memory.held + size > self.flow.memory.size:
            self._last_full = time.monotonic()
            reason = f"its requests fill its `memory` of {show_size(self.flow.memory.size)}"
        else:
            return
        self.refused += 1
        raise Unavailable(f"graph {self.name!r} is overloaded: {reason}. Ask again shortly.", "overloaded")

    def too_large(self, size: str) -> Error:
        return RequestError(
            f"the request has {size} bytes, and graph {self.name!r} takes {self.request_limit}. Send less, or raise "
            "its `max_request`.",
            "body_too_large",
        )

    def hold(self, form: str, data: bytes | memoryview) -> Payload:
        """Copy `data` into a new payload, which counts towards the graph's memory."""
        offset, room = self.flow.memory.lease(len(data))
        if room:
            self.arena.view(offset, len(data))[:] = data
        return self.flow.memory.hold(Payload(form, len(data), None if room else bytes(data), offset, room))

    def discard(self, payload: Payload) -> None:
        self.flow.memory.release(payload)
        self.move()

    def read(self, payload: Payload) -> bytes | memoryview:
        return self.arena.view(payload.offset, payload.size) if payload.data is None else payload.data

    def submit(self, payload: Payload, delivery: Delivery, finish: Callable[[Answer | Error], None]) -> Request:
        """Admit a request. `payload` must already count towards the graph's memory, and the graph will release it."""
        started = time.monotonic()

        def finished(outcome: Payload | Error) -> None:
            if isinstance(outcome, Error):
                self.failed += 1
                return finish(outcome)
            now = time.monotonic()
            self.answered += 1
            self.rate.add(1, now)
            self.latencies.append(now - started)
            return finish(Answer(self.read(outcome), outcome.detail, outcome))

        request = self.flow.admit(payload, delivery, finished, started)
        for node in self._last_first:
            if not node.pool.ready:
                node.pool_changed()  # fails the request if no worker can be started
        self.move()
        return request

    @contextlib.asynccontextmanager
    async def ask(self, payload: Payload, delivery: Delivery) -> AsyncIterator[Answer]:
        """Submit a request and yield its answer.

        The answer is valid, and counts towards the graph's memory, until the block ends. Cancelling frees the request's
        places in the channels.
        """
        future: asyncio.Future[Answer | Error] = asyncio.get_running_loop().create_future()
        memory, kept = self.flow.memory, []

        def finish(outcome: Answer | Error) -> None:
            if not future.done():
                future.set_result(outcome)
                if isinstance(outcome, Answer):
                    outcome.payload.holders += 1
                    memory.unsent += outcome.payload.size
                    kept.append(outcome.payload)

        request = self.submit(payload, delivery, finish)
        try:
            if isinstance(outcome := await future, Error):
                raise outcome
            yield outcome
        finally:
            self.leave(request)
            for answer in kept:
                memory.unsent -= answer.size
                self.discard(answer)

    def is_short_of_memory(self) -> bool:
        """Whether the memory limit is delaying requests, or caused a refusal within the last second."""
        return self.flow.memory.is_over or time.monotonic() - self._last_full < 1.0

    def leave(self, request: Request) -> None:
        if not request.has_ended:
            self.flow.leave(request)
            self.move()

    def move(self) -> None:
        """Start all the work that the nodes can take now."""
        now = time.monotonic()
        for node in self._last_first:
            if node.channel.ready:
                node.start(now)

    def headline(self) -> str:
        return f"graph {self.name}: nodes {', '.join(self.nodes)}"

    def describe(self) -> dict[str, Any]:
        """Describe the graph as JSON. Paths, URLs and arguments are left out, because they may hold secrets."""
        nodes = [
            {
                "name": name,
                "kind": "+".join(node.spec.kinds),
                **{key: getattr(node.spec, key) for key in ("after", "workers", "max_batch", "retries", "queue")},
                "max_wait": node.spec.wait_seconds,
                "timeout": node.spec.timeout_seconds,
                "inputs": node.opened.inputs,
                "outputs": node.opened.outputs,
                "last_error": node.load.last_error,
            }
            for name, node in self.nodes.items()
        ]
        return {
            "name": self.name,
            "fingerprint": self.fingerprint,
            "max_request": self.request_limit,
            "nodes": nodes,
            "edges": [[source, name] for name, node in self.nodes.items() for source in node.spec.after],
            "answer": self._last_first[0].channel.name,
        }
