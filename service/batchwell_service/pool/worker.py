"""One worker: its requests, the watchdog that detects a hang, and the cause of its death."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from batchwell_service.pool.launcher import Launcher, WorkerSetup
from batchwell_service.pool.process import WorkerProcess, describe_exit, kill_all
from batchwell_workers.protocol import messages
from batchwell_workers.protocol.messages import Outcome
from batchwell_workers.runtime.status import DUMP_STACK, NO_SAMPLE
from batchwell_workers.storage.index import Progress

_STACK_TIME = 0.1
_EXIT_TIME = 0.3


class Death(NamedTuple):
    sample: int  # the id of the sample that the worker was on, or NO_SAMPLE
    hung: bool
    how: str
    stack: str
    preempted: bool = False
    file: str | None = None  # of the sample

    @property
    def trace(self) -> str:
        """The worker's stack, formatted to be appended to an error message."""
        return f"\n\nIn the worker:\n{self.stack}" if self.stack else ""


class WorkerOwner(Protocol):
    def worker_said(self, worker: "Worker", message: Outcome) -> None: ...


class Worker:
    """A worker process with a watchdog, which kills it after `timeout` seconds without progress."""

    def __init__(self, launcher: Launcher, number: int, timeout: float, owner: WorkerOwner, progress: Progress) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout, self._owner = timeout, owner
        self._progress = self._usual_progress = progress
        self._timeout_key = "timeout" if launcher.setup.indexes is None else "sample_timeout"
        self._reply: asyncio.Future[messages.FromWorker] | None = None
        self._busy_since: float | None = None
        self._kill_reason: Death | None = None
        self.has_built = self._is_open = False
        self.process = WorkerProcess(launcher, number, self._receive)
        self._timer: asyncio.TimerHandle | None = None

    async def ask(
        self, message: messages.Opening, timeout: float | None = None, progress: Progress | None = None
    ) -> messages.FromWorker | None:
        """Send `message` and return the answer, or None if the worker dies first or is killed for being late.

        `progress` takes the progress reports until then, in place of the worker's usual receiver.
        """
        self._progress = progress or self._usual_progress
        reply = self._reply = self._loop.create_future()
        self.process.send(message)
        self._timer = self._timer or self._loop.call_later(self._timeout, self._check)
        done, _ = await asyncio.wait([reply, self.process.gone], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        self._reply = None
        if not done:
            self.kill(f"did not answer in {timeout:.0f} s")
        return reply.result() if reply.done() else None

    def send(self, message: messages.Work) -> None:
        self._busy_since = time.monotonic()
        self.process.send(message)
        self._timer = self._timer or self._loop.call_later(self._timeout, self._check)

    def rest(self) -> None:
        self._busy_since = None

    def has_worked_since(self, moment: float) -> bool:
        """Return whether the work that it has now was sent before `moment`."""
        return self._busy_since is not None and self._busy_since <= moment

    def time_on_sample(self) -> float:
        return time.monotonic() - max(self.process.status.current()[0], self._busy_since or time.monotonic())

    @property
    def is_idle(self) -> bool:
        return self._busy_since is None and self._is_open

    @property
    def is_being_killed(self) -> bool:
        return self._kill_reason is not None

    def kill(self, how: str) -> None:
        self._kill(Death(NO_SAMPLE, False, how, ""))

    def preempt(self) -> None:
        how = "was killed for another stream, which had waited while it was stuck"
        self._kill(Death(self.process.status.current()[1], False, how, "", preempted=True))

    async def death(self) -> Death:
        code = await asyncio.shield(self.process.gone)
        status = self.process.status
        death = self._kill_reason or Death(status.current()[1], False, describe_exit(code), status.stack())
        return death._replace(file=status.file_of(death.sample))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.process.close()

    def _receive(self, message: messages.FromWorker) -> None:
        if self._kill_reason:
            return  # the worker is being killed, and its job goes to another worker
        if isinstance(message, messages.Progress):
            self._progress(message.what, message.done, message.total)
        elif self._reply and not self._reply.done():
            self._is_open = isinstance(message, messages.Opened | messages.NodeOpened)
            self._reply.set_result(message)
        elif isinstance(message, Outcome):
            self.has_built = True
            self._owner.worker_said(self, message)

    def _check(self, dumped: float | None = None) -> None:
        """Kill the worker if it hangs. This runs once per `timeout`, not once per batch.

        On finding a hang, it asks for a stack dump and runs again with `dumped` set to the time at which the hang
        started. That second run kills the worker.
        """
        self._timer = None
        if not (self._busy_since or self._reply):
            return
        since, sample = self.process.status.current()
        if self._busy_since:
            since = max(since, self._busy_since)
        elif sample == NO_SAMPLE:  # a start has no time limit, except for each sample that a pass reads
            since = time.monotonic()
        left = since + self._timeout - time.monotonic()
        if (left <= 0 or self._reply) and self.process.is_stopped():
            self.kill("was stopped by a signal, and so killed")
        elif left > 0:
            self._timer = self._loop.call_later(max(left, 0.005), self._check)
        elif dumped != since:
            self.process.signal(DUMP_STACK)
            self._timer = self._loop.call_later(min(_STACK_TIME, 0.01 + self._timeout / 10), self._check, since)
        else:
            how = f"made no progress in {self._timeout:g} s ({self._timeout_key})"
            self._kill(Death(sample, True, how, self.process.status.stack()))

    def _kill(self, reason: Death) -> None:
        self._kill_reason = self._kill_reason or reason
        self.process.kill()


def start_workers(
    setup: WorkerSetup, numbers: Sequence[int], pool_size: int, timeout: float, owner: WorkerOwner, progress: Progress
) -> list[Worker]:
    """Start the workers that have these numbers in their pool, with one launcher. Raises OSError if that fails."""
    with contextlib.closing(Launcher(setup, pool_size)) as launcher, contextlib.ExitStack() as on_failure:
        workers = [
            on_failure.enter_context(contextlib.closing(Worker(launcher, number, timeout, owner, progress)))
            for number in numbers
        ]
        launcher.start()
        on_failure.pop_all()
    return workers


async def stop_all(workers: list[Worker]) -> None:
    """Stop the workers. Idle ones exit by themselves and run the user's exit handlers. The rest are killed."""
    descendants = [process for worker in workers for process in worker.process.descendants()]
    for worker in workers:
        worker.process.hang_up() if worker.is_idle else worker.process.kill()
    if workers:
        await asyncio.wait([worker.process.gone for worker in workers], timeout=_EXIT_TIME)
        kill_all(descendants)
        for worker in workers:
            worker.process.kill()
        await asyncio.wait([worker.process.gone for worker in workers], timeout=_EXIT_TIME)
    for worker in workers:
        worker.close()
