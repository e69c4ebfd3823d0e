"""Tells the user what start-up is waiting for, when their code is slow to import or to construct."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from batchwell_service.pool.process import WorkerProcess
from batchwell_workers.protocol.timers import timer
from batchwell_workers.runtime.status import DUMP_STACK

log = logging.getLogger("batchwell")

NAME_AFTER = timer("slow start", 4.0)  # seconds; importing torch usually takes less
STACK_AFTER = timer("slow start stack", 20.0)
_INTERVAL = 0.25


async def report_slow_start(processes: Callable[[], Iterable[WorkerProcess]]) -> None:
    """Log each slow piece of start-up code once, and later its stack. It runs until it is cancelled."""
    started: dict[tuple[WorkerProcess, str], float] = {}
    named: set[str] = set()
    dumped: set[str] = set()
    while True:
        await asyncio.sleep(_INTERVAL)
        for process in list(processes()):
            if not (task := process.status.task()):
                continue
            waited = time.monotonic() - started.setdefault((process, task), time.monotonic())
            if waited >= NAME_AFTER and task not in named:
                named.add(task)
                log.warning("still waiting for a worker, which is busy with: %s", task)
            if waited >= STACK_AFTER and task not in dumped:
                dumped.add(task)
                process.signal(DUMP_STACK)
                await asyncio.sleep(_INTERVAL)
                if process in processes():
                    log.warning("%s has taken %.0f s so far. It is at:\n%s", task, waited, process.status.stack())
                    process.status.forget_stack()
                break
