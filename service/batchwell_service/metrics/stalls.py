"""Finds out whether a stream has stopped or is stalled."""

import math
import time
from collections.abc import Iterator

from batchwell.errors import ServiceError
from batchwell_service.engine import Engine
from batchwell_service.scheduling.jobs import State
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.trouble import STALLED_AFTER, Stall, Trouble
from batchwell_workers.runtime.status import NO_SAMPLE

_TIMES_USUAL = 5


def find_trouble(engine: Engine, stream: ServedStream) -> Trouble | None:
    if engine.pool.broken and not stream.plan.is_generator:
        return Trouble.of_error(ServiceError(f"no worker can be started: {engine.pool.broken}", "no_workers"))
    # A loader may be waiting for the stream's description, for which the service builds a sample itself.
    accounts = engine.scheduler.accounts.get(stream.plan.fingerprint, {})
    is_awaited = stream.meter.starved.is_open or any(account.waiting for account in accounts)
    if is_awaited and (stalls := list(_stalls(engine, stream))):
        # A later try may know the file that the first did not.
        first = min(stalls, key=lambda stall: stall.since)
        file = next((stall.file for stall in stalls if stall.sample == first.sample and stall.file), None)
        return Trouble.of_stall(first._replace(file=file), stream.plan.origins, engine.config.server.timeout_seconds)
    return stream.last_stop.trouble


def _stalls(engine: Engine, stream: ServedStream) -> Iterator[Stall]:
    for job, stall in engine.dispatcher.hangs.items():
        if job.key.fingerprint == stream.plan.fingerprint and job.claims and job.state is not State.FAILED:
            yield stall
    feed, usual = engine.feeds.get(stream.name), stream.row_seconds if math.isfinite(stream.row_seconds) else 0
    usual_batch = stream.meter.building / max(stream.batches_built, 1)
    for worker in feed.workers if feed else engine.dispatcher.workers_on(stream):
        seconds, status = worker.time_on_sample(), worker.process.status
        sample = NO_SAMPLE if feed else status.current()[1]  # a generator's samples have no ids
        if seconds > max(STALLED_AFTER, _TIMES_USUAL * (usual_batch if sample == NO_SAMPLE else usual)):
            yield Stall(time.monotonic() - seconds, sample, status.file_of(sample))
