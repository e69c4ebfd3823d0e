"""Shares the jobs of a pass over the data among a pool's workers, while a scan waits for them."""

from collections.abc import Sequence
from functools import partial

from batchwell.errors import ConfigError
from batchwell_service.pool.worker import Death, Worker
from batchwell_service.runtime.tasks import gather_all
from batchwell_workers.protocol.jobs import JobQueue
from batchwell_workers.protocol.messages import DoJob, JobEnded, PassEnded, StartPass
from batchwell_workers.runtime.status import NO_SAMPLE
from batchwell_workers.storage.index import Progress

_STEPS = 10_000


async def run_pass(start: StartPass, workers: Sequence[Worker], progress: Progress) -> PassEnded:
    """Run the jobs until all are done or one has failed. Raise ConfigError if a worker crashes or hangs."""
    queue, notes = JobQueue(start.todo), {}

    def report(number: int, what: str, done: int, total: int | None) -> None:
        queue.report(number, done / total if total else 0)
        progress(start.todo.what, int(queue.share_done * _STEPS), _STEPS)

    async def work(worker: Worker) -> None:
        is_first = True
        while taken := queue.take():
            number, waits = taken
            job = start.todo.jobs[number]
            message = DoJob(job, waits, start.context, start.code) if is_first else DoJob(job, waits)
            answer, is_first = await worker.ask(message, progress=partial(report, number)), False
            if not isinstance(answer, JobEnded):
                raise _lost(start, await worker.death())
            notes.update(dict.fromkeys(answer.notes))
            queue.finish(number, answer.result)
            progress(start.todo.what, int(queue.share_done * _STEPS), _STEPS)

    await gather_all(map(work, workers))
    return PassEnded(queue.result(), list(notes))


def _lost(start: StartPass, death: Death) -> ConfigError:
    name = start.context.stream
    sample = "" if death.sample == NO_SAMPLE else f", sample id {death.sample}"
    return ConfigError(
        f"stream {name!r}{sample}: a worker {death.how} while {start.todo.what}. What is finished is kept, and the "
        f"next start goes on from there. `batchwell check --inline --stream {name}` runs it under a "
        f"debugger.{death.trace}"
    )
