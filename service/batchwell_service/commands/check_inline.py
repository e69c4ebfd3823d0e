"""`batchwell check --inline`: the only place where the service's own process runs user code, for debugging."""

import os
import sys
import time
import traceback
from collections.abc import Iterator

import numpy as np

from batchwell._wire.address import whole_number
from batchwell.errors import ConfigError, Error
from batchwell_service.commands.findings import Findings
from batchwell_service.config.settings import Config, within
from batchwell_service.memory.arena import nameless_file
from batchwell_service.runtime.console import Bars
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange
from batchwell_workers.batches.batch import Batch, Legend
from batchwell_workers.batches.encode import describe_fields, encode
from batchwell_workers.batches.token_view import token_view
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.catalog import Catalog
from batchwell_workers.pipeline.generator_stream import GeneratorStream
from batchwell_workers.pipeline.protocols import BuildHooks, Pick
from batchwell_workers.pipeline.timeline import Timeline
from batchwell_workers.protocol.messages import Pull, frame_limit
from batchwell_workers.runtime import notes
from batchwell_workers.snapshots.lock_file import read_lock
from batchwell_workers.sources.base import UNREAD
from batchwell_workers.storage.cache_usage import Usage
from batchwell_workers.usercode import code_snapshot
from batchwell_workers.usercode.library import Library

_BATCHES = 2


def check_inline(config: Config, id: int | None) -> list[Findings]:
    """Check each stream in this process. An exception from user code propagates, so that a debugger can catch it."""
    os.chdir(config.root)
    del sys.argv[1:]  # user code may parse them
    catalog = Catalog(Library(config.root), nameless_file("index"))
    usage = Usage()
    try:
        with Bars() as bars:
            plans = catalog.scan(config.streams, bars.update, usage, snapshots=read_lock(config.lock))
        return [_findings(catalog[plan.name], ServedStream(plan), config, id) for plan in plans]
    except Error as error:
        cause = error.__cause__
        frames = traceback.extract_tb(cause.__traceback__) if cause and not isinstance(cause, Error) else []
        if cause and any(frame.filename in code_snapshot.sources for frame in frames):
            cause.add_note(str(error).partition(" failed ")[0])
            raise cause from cause.__cause__
        raise within(config.origin, ConfigError(str(error))) from None
    finally:
        usage.release()


def _findings(stream: Timeline | GeneratorStream, served: ServedStream, config: Config, id: int | None) -> Findings:
    findings, started, rows = Findings(served), time.monotonic(), 0
    findings.warnings += served.plan.scan_result.notes
    findings.warnings += ["--inline leaves its graph out."] if served.plan.spec.graph else []

    def skipped(error: Error) -> None:
        findings.warnings.append("skipped: " + str(error).partition("\n")[0])

    for batch in _batches(
        stream, served, id, BuildHooks(frame_limit(config.server.memory_bytes), lambda mark: None, skipped)
    ):
        encoded = encode(batch, "frame")
        encoded.write(np.empty(encoded.size, np.uint8))
        findings.tokens = findings.tokens or token_view(batch)
        served.fields, rows = describe_fields(batch), rows + len(batch.header["ids"])
    findings.warnings += notes.take()
    findings.speed = f"{rows / (time.monotonic() - started):,.0f} samples/s in this process, over {rows} samples"
    return findings


def _batches(
    stream: Timeline | GeneratorStream, served: ServedStream, id: int | None, hooks: BuildHooks
) -> Iterator[Batch]:
    spec = served.plan.spec
    if id is not None:
        if isinstance(stream, GeneratorStream) or served.plan.origins:
            raise ConfigError(f"stream {served.name!r} has no ids of its own. Name another with --stream.")
        count = served.samples if spec.pack else served.plan.scan_result.samples
        key = Key(spec.seed, name_key(served.name), 0, whole_number("--id", id, 0, count - 1))
        row = stream.streams[0].rows.read(Pick(0, id, key), UNREAD, hooks)
        yield Batch({"ids": [id]}, *stream.streams[0].builder.from_rows([row], [id], key), Legend())
    elif isinstance(stream, GeneratorStream):
        pull = Pull(served.name, 0, 1, spec.batch_size, spec.last, "", hooks.frame_limit)
        yield from filter(None, (stream.pull(pull, hooks) for _ in range(_BATCHES)))
    else:
        for address in AddressRange(*served.first_address(served.series({})), _BATCHES).addresses(served):
            yield stream.build(address, hooks)
