"""Batches that the service builds for itself, to find a stream's fields and the digest that replicas compare."""

import asyncio
import json
import logging
from hashlib import blake2b
from typing import Any

from batchwell._wire.address import Address
from batchwell.errors import ConfigError, Error
from batchwell_service.engine import Engine
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange, Subscription
from batchwell_workers.protocol.changes import read_changes
from batchwell_workers.protocol.messages import Purpose

log = logging.getLogger("batchwell")

_PROBED_SAMPLES = 8
_MANY_FIELDS = 32


async def build_one(
    engine: Engine,
    stream: ServedStream,
    address: Address,
    format: str,
    copy: int = 0,
    purpose: Purpose = "probe",
    ids: bytes = b"",
) -> bytes:
    """Build one batch for the service's own use, and return a copy of its bytes."""
    with Subscription(engine, stream, AddressRange(*address, steps=1, ids=ids), format, purpose, copy) as subscription:
        subscription.finished()
        while not await subscription.ready():
            pass
        return bytes(subscription.pin())


async def probe_fields(engine: Engine, stream: ServedStream) -> dict[str, Any]:
    """Return a stream's fields. They are found once, by trying the first few samples until one can be built."""
    if stream.plan.is_generator or stream.fields is not None:
        return stream.fields or {}
    series = stream.small_series(1, shuffle=False)
    for offset in range(min(stream.first_address(series).series.samples, _PROBED_SAMPLES)):
        try:
            stream.fields = json.loads(await build_one(engine, stream, stream.first_address(series, offset), "fields"))
            if len(stream.fields) > _MANY_FIELDS and any(name.endswith(f"/{_MANY_FIELDS}") for name in stream.fields):
                log.warning("stream %s: each item of a list is a field, which is slow. Return an array.", stream.name)
            break
        except ConfigError:
            raise
        except Error as error:
            if error.code != "sample_failed":
                break
    return stream.fields or {}


async def probe_changes(engine: Engine, stream: ServedStream) -> None:
    """Build a row of each later definition, so that a wrong op is found now and not when the run gets there."""
    series = stream.small_series(1, shuffle=False)
    for change in read_changes(stream.name, stream.plan.spec)[1:]:
        try:
            if change.spec:
                await build_one(engine, stream, stream.history.address(series, change.start), "fields")
        except ConfigError as error:
            raise ConfigError(f"{change.where}: {error}") from None
        except Error:
            continue  # a bad sample is reported when a batch needs it


async def sample_digest(engine: Engine, stream: ServedStream) -> str:
    """Return a digest of a few samples, which is computed once.

    Replicas compare it as well as the fingerprint, because the fingerprint cannot include data that user code reads.
    """

    async def make() -> str:
        series = stream.small_series(_PROBED_SAMPLES, seed=0, shuffle=True)
        try:
            return blake2b(
                await build_one(engine, stream, stream.first_address(series), "digests"), digest_size=8
            ).hexdigest()
        except Error as error:
            if error.code in ("sample_failed", "collate_failed"):
                return f"{error.code} {error.id}"
            stream.sample_digest = None
            raise

    # A stream with a graph has no digest, since a model's rounding depends on the hardware.
    if not stream.plan.has_user_code or stream.plan.is_generator or stream.plan.spec.graph:
        return ""
    if not stream.sample_digest:
        stream.sample_digest = asyncio.create_task(make())
        stream.sample_digest.add_done_callback(lambda task: task.cancelled() or task.exception())  # if all have left
    return await asyncio.shield(stream.sample_digest)
