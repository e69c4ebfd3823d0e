"""The supervised pool: it keeps `size` workers open, and ends those that hang. It knows nothing of trainers."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from batchwell.errors import ConfigError, Error, ServiceError, from_wire
from batchwell_service.process import Inheritance, WorkerProcess, describe_exit, kill_all
from batchwell_workers import messages
from batchwell_workers.index import Progress
from batchwell_workers.messages import Built, Failed, NeedSpace, Open, Plan
from batchwell_workers.spec import StreamSpec
from batchwell_workers.status import DUMP_STACK, NO_SAMPLE

log = logging.getLogger("batchwell")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # before a respawn; none after a worker that had finished a build
_BROKEN_AFTER = 4  # starts in a row that fail
_OPEN_MARGIN = 10  # times what the first workers took
_STACK_TIME = 0.1
_EXIT_TIME = 0.3


class Death(NamedTuple):
    sample: int  # the id it was on, or NO_SAMPLE
    hung: bool
    how: str
    stack: str
    preempted: bool = False


class Listener(Protocol):
    def pool_changed(self) -> None: ...
    def worker_said(self, worker: "Worker", message: NeedSpace | Built | Failed) -> None: ...
    def worker_died(self, worker: "Worker", death: Death) -> None: ...


class Worker:
    """One process's life, and the watch kept on it."""

    def __init__(self, inheritance: Inheritance, timeout: float, listener: Listener, progress: Progress) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout, self._listener, self._progress = timeout, listener, progress
        self._reply: asyncio.Future[messages.FromWorker] | None = None
        self._busy_since: float | None = None
        self._verdict: Death | None = None
        self.has_built = False
        self.process = WorkerProcess(inheritance, self._receive)
        self._timer = self._loop.call_later(timeout, self._look)

    async def ask(self, message: messages.Scan | Open, timeout: float | None = None) -> messages.FromWorker | None:
        """The answer, or None if the worker dies first or is killed for being late."""
        reply = self._reply = self._loop.create_future()
        self.process.send(message)
        done, _ = await asyncio.wait([reply, self.process.gone], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        self._reply = None
        if not done:
            self.condemn(f"did not answer in {timeout:.0f} s")
        return reply.result() if reply.done() else None

    def send(self, message: messages.Build | messages.Space) -> None:
        self._busy_since = time.monotonic()
        self.process.send(message)

    def rest(self) -> None:
        self._busy_since = None

    def time_on_sample(self) -> float:
        return time.monotonic() - max(self.process.status.current()[0], self._busy_since or time.monotonic())

    @property
    def is_condemned(self) -> bool:
        return self._verdict is not None

    def condemn(self, how: str) -> None:
        self._condemn(Death(NO_SAMPLE, False, how, ""))

    def preempt(self) -> None:
        how = "was killed for another stream, which had waited while it was stuck"
        self._condemn(Death(self.process.status.current()[1], False, how, "", preempted=True))

    async def death(self) -> Death:
        code = await asyncio.shield(self.process.gone)
        status = self.process.status
        return self._verdict or Death(status.current()[1], False, describe_exit(code), status.stack())

    def close(self) -> None:
        self._timer.cancel()
        self.process.close()

    def _receive(self, message: messages.FromWorker) -> None:
        if self._verdict:
            return  # it is being killed, and its job goes to another
        if isinstance(message, messages.Progress):
            self._progress(message.what, message.done, message.total)
        elif self._reply and not self._reply.done():
            self._reply.set_result(message)
        elif isinstance(message, NeedSpace | Built | Failed):
            self.has_built = True
            self._listener.worker_said(self, message)

    def _look(self, dumped: float | None = None) -> None:
        """Runs once per `timeout` rather than once per batch. `dumped` marks the second look at a hang."""
        since, sample = self.process.status.current()
        since = max(since, self._busy_since) if self._busy_since else time.monotonic()
        left = since + self._timeout - time.monotonic()
        if (left <= 0 or self._reply) and self.process.is_stopped():
            self.condemn("was stopped by a signal, and so killed")
        elif left > 0:
            self._timer = self._loop.call_later(max(left, 0.005), self._look)
        elif dumped != since:
            self.process.signal(DUMP_STACK)
            self._timer = self._loop.call_later(_STACK_TIME, self._look, since)
        else:
            how = f"made no progress in {self._timeout:g} s (sample_timeout)"
            self._condemn(Death(sample, True, how, self.process.status.stack()))

    def _condemn(self, verdict: Death) -> None:
        self._verdict = self._verdict or verdict
        self.process.kill()


class Pool:
    def __init__(
        self, size: int, timeout: float, inheritance: Inheritance, listener: Listener, progress: Progress
    ) -> None:
        self.size = size
        self.idle: list[Worker] = []
        self.ready: set[Worker] = set()
        self.restarts = 0
        self._spawn: Callable[[], Worker] = lambda: Worker(inheritance, timeout, listener, progress)
        self._listener = listener
        self._workers: set[Worker] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._time_to_open = timeout  # for a new worker; the first ones may take any time
        self._failed_starts = 0
        self._last_failure = ""

    @property
    def broken(self) -> str | None:
        """Why no worker can be had, once several in a row have failed to start."""
        is_broken = not self.ready and self._failed_starts >= _BROKEN_AFTER * self.size
        return self._last_failure if is_broken else None

    def spawn(self) -> None:
        """Start the processes. They import in the background until `open`."""
        try:
            while len(self._workers) < self.size:
                self._workers.add(self._spawn())
        except OSError as error:
            raise ServiceError(f"cannot start {self.size} workers: {error}. Use fewer.") from None

    async def open(self, specs: dict[str, StreamSpec]) -> list[Plan]:
        workers, started = list(self._workers), time.monotonic()
        for worker in workers:
            await worker.process.connect()
        # One goes first, so that an index is built once and a data set that downloads itself does so once.
        opening = await self._ask_at_start(workers[0], messages.Scan(specs))
        assert isinstance(opening, Open)
        answers = await asyncio.gather(*(self._ask_at_start(w, opening) for w in workers), return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        self._time_to_open += _OPEN_MARGIN * (time.monotonic() - started)
        for worker in workers:
            self._enlist(worker)
            self._keepers.append(asyncio.create_task(self._keep(worker, opening)))
        return opening.plans

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        workers, self._workers = self._workers, set()
        descendants = [process for worker in workers for process in worker.process.descendants()]
        for worker in workers:
            worker.process.hang_up() if worker in self.idle else worker.process.kill()
        self.idle.clear()
        self.ready.clear()
        if workers:
            await asyncio.wait([worker.process.gone for worker in workers], timeout=_EXIT_TIME)
            kill_all(descendants)
            for worker in workers:
                worker.process.kill()
            await asyncio.wait([worker.process.gone for worker in workers], timeout=_EXIT_TIME)
        for worker in workers:
            worker.close()

    def rest(self, worker: Worker) -> None:
        worker.rest()
        self.idle.append(worker)

    async def _ask_at_start(self, worker: Worker, message: messages.Scan | Open) -> messages.FromWorker:
        answer = await worker.ask(message)
        if answer is None:
            death = await worker.death()
            raise ConfigError(f"a worker {death.how} while it opened the streams.\n{death.stack}".rstrip())
        if isinstance(answer, Failed):
            error: Error = from_wire(answer.error)
            raise error if isinstance(error, ServiceError) else ConfigError(str(error))
        return answer

    def _enlist(self, worker: Worker) -> None:
        self._failed_starts = 0
        self.ready.add(worker)
        self.idle.append(worker)

    async def _keep(self, worker: Worker, opening: Open) -> None:
        """Keep one place in the pool filled."""
        pause = 0.0
        while True:
            death = await worker.death()
            on = "" if death.sample == NO_SAMPLE else f" on sample id {death.sample}"
            log.warning("worker %d %s%s; starting another", worker.process.pid, death.how, on)
            if worker not in self.ready:
                self._note_failed_start(f"a worker {death.how} while it opened the streams.\n{death.stack}".rstrip())
            self.ready.discard(worker)
            self.idle = [other for other in self.idle if other is not worker]
            self._workers.discard(worker)
            worker.close()
            self._listener.worker_died(worker, death)
            pause = 0.0 if worker.has_built else min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
            worker = await self._respawn(pause)
            await worker.process.connect()
            answer = await worker.ask(opening, self._time_to_open)
            if isinstance(answer, Failed):
                log.error("a new worker could not open a stream: %s", answer.error["message"])
                # As a last resort it serves the other streams, and tells this one's trainers why it cannot.
                if self.ready or self._failed_starts < _BROKEN_AFTER - 1:
                    worker.condemn("failed")
                    continue
            if answer:
                self._enlist(worker)
                self._listener.pool_changed()

    async def _respawn(self, pause: float) -> Worker:
        while True:
            await asyncio.sleep(pause)
            try:
                worker = self._spawn()
            except OSError as error:
                log.error("cannot start a worker: %s", error)
                self._note_failed_start(f"cannot start a worker: {error}.")
                self._listener.pool_changed()
                pause = 1.0
            else:
                self.restarts += 1
                self._workers.add(worker)
                return worker

    def _note_failed_start(self, reason: str) -> None:
        self._failed_starts += 1
        self._last_failure = reason
