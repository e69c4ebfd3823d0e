"""Decides whether a sample is at fault when workers keep dying on one batch."""

from batchwell.errors import Error, SampleError, ServiceError
from batchwell_service.pool.worker import Death
from batchwell_service.scheduling.jobs import Job
from batchwell_service.streams.served_stream import ServedStream
from batchwell_workers.runtime.status import NO_SAMPLE, unmark

DEATHS_PER_SAMPLE = 3
DEATHS_PER_BATCH = 10


def blame(stream: ServedStream, job: Job, death: Death) -> Error | None:
    """Return the error that ends a job whose workers keep dying, or None if the job should be tried again."""
    epoch, offset = job.key.address.position
    if death.sample != NO_SAMPLE and job.deaths.count(death.sample) >= DEATHS_PER_SAMPLE:
        origin, id = unmark(death.sample)
        name = (stream.plan.origins or [stream.name])[origin]
        file = f" ({death.file})" if death.file else ""
        error = SampleError(
            f"stream {name!r}, sample id {id}{file}: {DEATHS_PER_SAMPLE} workers were lost on it; the "
            f"last {death.how}. `batchwell check --inline --stream {name} --id {id}` runs it "
            f"under a debugger.{death.trace}",
            "sample_timeout" if death.hung else "sample_crashed",
            id=id,
            file=death.file,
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
