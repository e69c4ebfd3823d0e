"""The worker pool, which keeps `size` workers open and replaces those that die or hang.

It knows nothing of trainers.
"""

import asyncio
import logging
import time
from typing import Protocol

from batchwell.errors import ConfigError, Error, ServiceError, from_wire
from batchwell_service.pool.launcher import WorkerSetup, most_at_once
from batchwell_service.pool.passes import run_pass
from batchwell_service.pool.worker import Death, Worker, WorkerOwner, start_workers, stop_all
from batchwell_service.runtime.tasks import cancel_all, gather_all
from batchwell_workers.protocol import messages
from batchwell_workers.protocol.messages import Failed
from batchwell_workers.protocol.timers import timer
from batchwell_workers.runtime.status import NO_SAMPLE, unmark
from batchwell_workers.storage.index import Progress

log = logging.getLogger("batchwell")

# The pause before a respawn. There is no pause if the dead worker had finished a build.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, timer("respawn", 5.0)
_BROKEN_AFTER = 4  # consecutive failed starts for each worker of the pool
_OPEN_MARGIN = 10  # a new worker gets this multiple of the time that the first workers took to open
# That time leaves out the imports that they did in the background, and the machine may be busier by now.
_LEAST_TIME_TO_OPEN = timer("open", 30.0)


class PoolOwner(WorkerOwner, Protocol):
    def pool_changed(self) -> None: ...
    def worker_died(self, worker: Worker, death: Death) -> None: ...


class Pool:
    def __init__(
        self,
        size: int,
        timeout: float,
        worker_setup: WorkerSetup,
        owner: PoolOwner,
        progress: Progress = lambda *progress: None,
        node: str = "",
    ) -> None:
        """`node` is the label of the graph node that owns the pool, if any."""
        self._node = node
        self.size = size
        self.idle: list[Worker] = []
        self.ready: set[Worker] = set()
        self.restarts = 0
        self._setup, self._timeout = worker_setup, timeout
        self._owner, self._progress = owner, progress
        self._workers: dict[Worker, int] = {}  # with each one's number, which its replacement takes over
        self._keepers: list[asyncio.Task[None]] = []
        self.time_to_open = max(timeout, _LEAST_TIME_TO_OPEN)  # for a replacement; the first workers have no limit
        self._failed_starts = 0
        self._first_took = 0.0
        self._last_failure = ""

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers)

    @property
    def broken(self) -> str | None:
        """The reason why no worker is available, once several in a row have failed to start. Otherwise None."""
        is_broken = not self.ready and self._failed_starts >= _BROKEN_AFTER * self.size > 0
        return self._last_failure if is_broken else None

    def spawn(self) -> None:
        """Start the processes. They import in the background until `open`."""
        try:
            while len(self._workers) < self.size:
                self._spawn(most_at_once(self._setup))
        except OSError as error:
            raise ServiceError(f"cannot start {self.size} workers: {error}. Use fewer.") from None

    def _spawn(self, most: int) -> list[Worker]:
        numbers = sorted(set(range(self.size)) - set(self._workers.values()))[:most]
        workers = start_workers(self._setup, numbers, self.size, self._timeout, self._owner, self._progress)
        self._workers |= zip(workers, numbers, strict=True)
        return workers

    async def ask_first(self, message: messages.Opening) -> messages.FromWorker:
        """Connect to all workers, send `message` to the first one only, and return its answer.

        Until it answers, that worker may have all of them make passes over the data.
        """
        started, first = time.monotonic(), next(iter(self._workers))
        for worker in self._workers:
            await worker.process.connect()
        while isinstance(answer := await self._ask_at_start(first, message), messages.StartPass):
            self._first_took += time.monotonic() - started
            message, started = await run_pass(answer, self.workers, self._progress), time.monotonic()
        self._first_took += time.monotonic() - started
        return answer

    async def open(self, opening: messages.Opening, skip_first: bool = False) -> None:
        """Send `opening` to the workers, now and whenever one is replaced. Call `ask_first` before this."""
        workers, started = list(self._workers), time.monotonic()
        await gather_all(self._ask_at_start(worker, opening) for worker in workers[skip_first:])
        self.time_to_open += _OPEN_MARGIN * (self._first_took + time.monotonic() - started)
        for worker in workers:
            self._enlist(worker)
            self._keepers.append(asyncio.create_task(self._keep(worker, opening)))

    async def stop(self) -> None:
        await cancel_all(self._keepers)
        workers, self._workers = self._workers, {}
        self.idle.clear()
        self.ready.clear()
        await stop_all(list(workers))

    def rest(self, worker: Worker) -> None:
        worker.rest()
        self.idle.append(worker)

    async def _ask_at_start(self, worker: Worker, message: messages.Opening) -> messages.FromWorker:
        answer = await worker.ask(message)
        if answer is None:
            death = await worker.death()
            raise ConfigError(self._died_opening(death))
        if isinstance(answer, Failed):
            error: Error = from_wire(answer.error)
            raise error if isinstance(error, ServiceError) else ConfigError(str(error))
        return answer

    def _died_opening(self, death: Death) -> str:
        return f"a worker {death.how} while it opened {self._node or 'the streams'}.\n{death.stack}".rstrip()

    def _enlist(self, worker: Worker) -> None:
        self._failed_starts = 0
        self.ready.add(worker)
        self.idle.append(worker)

    async def _keep(self, worker: Worker, opening: messages.Opening) -> None:
        """Replace `worker` when it dies, and each of its replacements in turn."""
        pause = 0.0
        while True:
            death = await worker.death()
            on = "" if death.sample == NO_SAMPLE else f" on sample id {unmark(death.sample)[1]}"
            on = f" in {self._node}" if self._node else on
            log.warning("worker %d %s%s; starting another", worker.process.pid, death.how, on)
            if worker not in self.ready:
                self._note_failed_start(self._died_opening(death))
            self.ready.discard(worker)
            self.idle = [other for other in self.idle if other is not worker]
            del self._workers[worker]
            worker.close()
            self._owner.worker_died(worker, death)
            pause = 0.0 if worker.has_built else min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
            worker = await self._respawn(pause)
            await worker.process.connect()
            answer = await worker.ask(opening, self.time_to_open)
            if isinstance(answer, Failed):
                log.error("a new worker could not open %s: %s", self._node or "a stream", answer.error["message"])
                # As a last resort, keep the worker: it serves the other streams, and reports this one's error.
                if self.ready or self._failed_starts < _BROKEN_AFTER - 1:
                    worker.kill("failed")
                    continue
            if answer:
                self._enlist(worker)
                self._owner.pool_changed()

    async def _respawn(self, pause: float) -> Worker:
        while True:
            await asyncio.sleep(pause)
            try:
                (worker,) = self._spawn(1)
            except OSError as error:
                log.error("cannot start a worker: %s", error)
                self._note_failed_start(f"cannot start a worker: {error}.")
                self._owner.pool_changed()
                pause = 1.0
            else:
                self.restarts += 1
                return worker

    def _note_failed_start(self, reason: str) -> None:
        self._failed_starts += 1
        self._last_failure = reason
