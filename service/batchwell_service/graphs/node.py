"""A graph's node: sends the flow's items to the node's workers as calls, and reports the results to the flow."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from batchwell.errors import Error, NodeError, RequestError, Unavailable, from_wire
from batchwell_service.graphs.flow import Channel, Flow, Item
from batchwell_service.graphs.load import Load
from batchwell_service.pool.launcher import WorkerSetup
from batchwell_service.pool.worker import Death, Worker
from batchwell_service.pool.worker_pool import Pool
from batchwell_workers.protocol.messages import NodeOpened, OpenNode, Outcome, Ran, Run, Task

_FAST_CALL = 0.0005  # seconds; if calls are faster, a node's only worker is sent more while it runs one
_AHEAD = 16
_STREAM_RETRIES = 2  # retries of a stream's batch whose worker died, so that the stream does not lose it


class _Call(NamedTuple):
    number: int
    items: list[Item]
    tasks: list[Task]


class Node:
    def __init__(
        self, graph: str, channel: Channel, flow: Flow, inherit: WorkerSetup, move: Callable[[], None]
    ) -> None:
        self.channel, self.spec, self._flow, self._move = channel, channel.spec, flow, move
        self._label = f"graph {graph!r}, node {channel.name!r}"
        self.pool = Pool(self.spec.workers, self.spec.timeout_seconds, inherit, self, node=self._label)
        self.load = Load()
        self._calls: dict[Worker, deque[_Call]] = {}
        self._numbers = itertools.count()
        self._output_size = 0
        self._seconds = _FAST_CALL
        self._flush: asyncio.TimerHandle | None = None

    async def open(self, opening: OpenNode) -> None:
        """Open one worker first, and then require the others to load the same code and model."""
        opened = await self.pool.ask_first(opening)
        assert isinstance(opened, NodeOpened)
        self.opened = opened
        opening.code, opening.digest = opened.code, opened.digest
        await self.pool.open(opening, skip_first=True)

    @property
    def running(self) -> int:
        return sum(len(calls[0].items) for calls in self._calls.values())

    @property
    def depth(self) -> int:
        ahead = sum(len(call.items) for calls in self._calls.values() for call in calls) - self.running
        return len(self.channel.ready) + ahead

    def start(self, now: float) -> None:
        """Send ready requests to the workers that can take them."""
        while self.channel.ready and (worker := self.pool.idle[-1] if self.pool.idle else self._worker_to_send_ahead()):
            items = self._flow.take(self.channel, now)
            if not isinstance(items, list):
                loop = asyncio.get_running_loop()
                self._flush = self._flush or loop.call_later(max(items - now, 0.001), self._flush_now)
                return
            if not items:
                return
            call = _Call(next(self._numbers), items, [self._task(item) for item in items])
            if calls := self._calls.get(worker):
                calls.append(call)
                worker.process.send(Run(call.number, call.tasks))
            else:
                self._calls[self.pool.idle.pop()] = deque([call])
                self._begin(call, now)
                worker.send(Run(call.number, call.tasks))

    def _worker_to_send_ahead(self) -> Worker | None:
        """Return the node's only worker if its calls are so fast that it should be sent another while it is busy."""
        if self._seconds < _FAST_CALL and self.spec.workers == self.spec.max_batch == 1:
            for worker, calls in self._calls.items():
                return worker if len(calls) < _AHEAD else None
        return None

    def _flush_now(self) -> None:
        self._flush = None
        self._move()

    def _task(self, item: Item) -> Task:
        form, detail, place = item.request.delivery
        inputs = [item.inputs[source] for source in self.channel.sources]
        form, detail = ("", None) if self.channel.followers else (form, detail)
        envelope = item.request.envelope if form else None
        return Task(inputs, form, detail, place, *self._flow.memory.lease(self._output_size), envelope)

    def _begin(self, call: _Call, now: float) -> None:
        for item in call.items:
            self._flow.begin(self.channel, item)
            self.load.waits.append(now - item.since)

    def worker_said(self, worker: Worker, message: Outcome) -> None:
        assert isinstance(message, Ran)
        calls, now, flow = self._calls[worker], time.monotonic(), self._flow
        call = calls.popleft()
        if calls:
            self._begin(calls[0], now)
        else:
            del self._calls[worker]
            self.pool.rest(worker)
        self._seconds = max(message.seconds, self._seconds * 0.9)
        self.load.count(len(call.items), message.seconds, now)
        if not message.each:
            self._put_back(call, True)
        for item, task, done in zip(call.items, call.tasks, message.each, strict=False):
            if not (done.output and done.output.room):
                flow.memory.free(task.offset, task.room)
            if done.output:
                item.request.envelope = item.request.envelope or done.envelope
                self._output_size = max(done.output.size + 256, self._output_size * 15 // 16)
                self.load.latencies.append(now - item.since)
                flow.succeed(self.channel, item, flow.memory.hold(done.output), now)
            else:
                error = from_wire(done.error or {})
                self._fail(item, error, 0 if isinstance(error, RequestError) else self.spec.retries)
        self._move()

    def worker_died(self, worker: Worker, death: Death) -> None:
        for call in self._calls.pop(worker, ()):
            if call.number != death.sample:
                self._put_back(call, False)  # the worker was not running this call
            elif len(call.items) > 1:
                self._put_back(call, True)
            else:
                self._flow.memory.free(call.tasks[0].offset, call.tasks[0].room)
                how = (
                    f"it took over its timeout of {self.spec.timeout_seconds:g} s"
                    if death.hung
                    else f"its worker {death.how}"
                )
                error = NodeError(f"{how}.{death.trace}", "node_timeout" if death.hung else "node_crashed")
                is_batch = call.tasks[0].place and not death.hung
                self._fail(call.items[0], error, max(self.spec.retries, _STREAM_RETRIES if is_batch else 0))
        self.pool_changed()

    def pool_changed(self) -> None:
        if self.pool.broken:
            for request in list(self._flow.requests.values()):
                if self.channel in request.items:
                    self._flow.end(request, self.absence())
        self._move()

    def absence(self) -> Error:
        """Return the error for requests that cannot run because no worker can be started."""
        return self._named(Unavailable(f"no worker can be started: {self.pool.broken}", "no_workers"))

    def _put_back(self, call: _Call, alone: bool) -> None:
        """Return a call's requests to the channel. With `alone`, each runs by itself, to find the one at fault."""
        for item, task in zip(call.items, call.tasks, strict=True):
            self._flow.memory.free(task.offset, task.room)
            self._flow.put_back(self.channel, item, alone)

    def _fail(self, item: Item, error: Error, retries: int) -> None:
        self.load.failures += 1
        self.load.last_error = str(error).partition("\n")[0][:500]
        self._flow.fail(self.channel, item, self._named(error), retries)

    def _named(self, error: Error) -> Error:
        error.args, error.node = (f"{self._label}: {error}",), self.channel.name
        return error
