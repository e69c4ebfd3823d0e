"""`batchwell check`: find out before training what would go wrong during it."""

import asyncio
import io
import os
import sys
import time
import traceback
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import uvloop

from batchwell.address import Address, Position, whole_number
from batchwell.errors import ConfigError, Error, suggest
from batchwell.frame import read_frame
from batchwell_service import app
from batchwell_service.arena import nameless_file
from batchwell_service.config import Config, configure, server_flags, within
from batchwell_service.console import Bars, plain
from batchwell_service.engine import Engine
from batchwell_service.streams import ServedStream
from batchwell_service.subscription import Span, Subscription, build_one, probe_fields
from batchwell_service.target import read_target
from batchwell_workers import files
from batchwell_workers.messages import frame_limit
from batchwell_workers.params import show_size

_SECONDS, _BATCHES, _INLINE_BATCHES = 1.5, 200, 2  # of each stream, at most


class Report(NamedTuple):
    stream: ServedStream
    speed: str
    problems: list[str]
    warnings: list[str]


def run(arguments: Namespace) -> int:
    config = configure(read_target(arguments.target), server_flags(arguments) | {"workers": 2})
    if name := arguments.stream:
        if name not in config.streams:
            raise ConfigError(f"there is no stream {name!r}. {suggest(name, config.streams)}")
        config = config._replace(streams={name: config.streams[name]})
    if arguments.id is not None and not arguments.inline:
        raise ConfigError("--id goes with --inline.")
    reports = _check_inline(config, arguments.id) if arguments.inline else uvloop.run(_check(config))
    for report in reports:
        print(plain(_show(report)))
    problems = sum(len(report.problems) for report in reports)
    print(f"{problems} problem{'s' * (problems != 1)}." if problems else "No problems.")
    return 2 if problems else 0


async def _check(config: Config) -> list[Report]:
    bars = Bars()
    async with app.spawned(config, bars) as engine:
        await app.open_streams(engine, bars)
        return [await _check_stream(engine, stream) for stream in engine.streams.values()]


async def _check_stream(engine: Engine, stream: ServedStream) -> Report:
    speed, problems, warnings = "", [], []
    try:
        await probe_fields(engine, stream)
        series = stream.series({})
        first = Address(series, Position(0, 0))
        # Both workers are idle, so each builds one. The third finds what depends on the batches before it.
        copies = list(await asyncio.gather(*(build_one(engine, stream, first, "frame", copy) for copy in (1, 2))))
        speed = await _measure(engine, stream, Span(series, series.after(first.position), _BATCHES))
        copies.append(await build_one(engine, stream, first, "frame", 3))
        if differing := _differences(copies):
            problems.append(
                f"not reproducible: the same batch, built again, differed in {differing}. User code reads a clock, "
                "a counter or a generator of its own. Draw from its `rng` argument, from random or from "
                "numpy.random, or give the object a reseed(seed) method."
            )
    except Error as error:
        problems.append(str(error))
    if stream.plan.spec.on_error == "skip":
        warnings += ["skipped: " + bad["message"].partition("\n")[0] for bad in stream.bad_listed]
    return Report(stream, speed, problems, warnings)


async def _measure(engine: Engine, stream: ServedStream, span: Span) -> str:
    started = time.monotonic()
    with Subscription(engine, stream, span) as subscription, Bars() as bars:
        while not subscription.finished() and (time.monotonic() < started + _SECONDS or not stream.batches_served):
            if await subscription.ready():
                subscription.pin()
                subscription.advance()
                bars.update(f"building {stream.name}", stream.batches_served, None)
    rate, size = (
        stream.samples_served / (time.monotonic() - started),
        stream.bytes_served / stream.batches_served,
    )
    return f"{rate:,.0f} samples/s with 2 workers, {show_size(size)} a batch"


def _differences(copies: list[bytes]) -> str:
    if len(set(copies)) == 1:
        return ""
    frames = [read_frame(io.BytesIO(copy).readinto).fields for copy in copies]  # type: ignore[arg-type]

    def content(field: Any) -> list[Any]:
        rows = field if isinstance(field, list) else [field]
        return [row.tobytes() if isinstance(row, np.ndarray) else row for row in rows]

    names = [name for name in frames[0] if any(content(f.get(name)) != content(frames[0][name]) for f in frames)]
    return f"field {files.some(names)}" if names else "its header"


def _check_inline(config: Config, id: int | None) -> list[Report]:
    """The one place where the service's process runs user code. An exception in it is left to the debugger."""
    from batchwell_workers import snapshot
    from batchwell_workers.encode import describe_fields, encode
    from batchwell_workers.index import IndexBuilder
    from batchwell_workers.stream import Stream, Watch
    from batchwell_workers.usercode import Library

    os.chdir(config.root)
    del sys.argv[1:]  # user code may parse them
    library, index, reports = Library(config.root), nameless_file("index"), []
    for name, spec in config.streams.items():
        skipped: list[Error] = []
        try:
            stream = Stream(name, spec, library)
            with Bars() as bars:
                served = ServedStream(stream.scan(IndexBuilder(index, bars.update)))
            stream.open(served.plan, index)
            watch = Watch(frame_limit(config.server.memory_bytes), lambda id: None, skipped.append)
            started, rows = time.monotonic(), 0
            span = Span(served.series({}), Position(0, 0), _INLINE_BATCHES)
            if id is not None:
                start = Position(0, whole_number("--id", id, 0, served.samples - 1))
                span = Span(served.series({"batch_size": 1, "shuffle": False}), start, 1)
            for address in span.addresses():
                batch = stream.build(address, watch)
                encoded = encode(batch, "frame")
                encoded.write(np.empty(encoded.size, np.uint8))
                served.fields, rows = describe_fields(batch), rows + len(batch.header["ids"])
        except Error as error:
            cause = error.__cause__
            frames = traceback.extract_tb(cause.__traceback__) if cause and not isinstance(cause, Error) else []
            if cause and any(frame.filename in snapshot.sources for frame in frames):
                cause.add_note(str(error).partition(" failed ")[0])
                raise cause from cause.__cause__
            raise within(config.origin, ConfigError(str(error))) from None
        speed = f"{rows / (time.monotonic() - started):,.0f} samples/s in this process, over {rows} samples"
        warnings = [
            *served.plan.survey.notes,
            *("skipped: " + str(error).partition("\n")[0] for error in skipped),
        ]
        reports.append(Report(served, speed, [], warnings))
    return reports


def _show(report: Report) -> str:
    stream, classes = report.stream, report.stream.plan.survey.classes
    lines = [f"stream {stream.name}: {stream.samples:,} samples, fingerprint {stream.plan.fingerprint}"]
    width = max(map(len, stream.fields or [""]))
    for name, field in (stream.fields or {}).items():
        shape = "×".join("?" if side is None else str(side) for side in field["shape"])
        lines.append(f"  {name:{width}}  {field['dtype']:8} {shape}".rstrip())
    lines += [f"  classes: {files.some(classes, 10)}"] if classes else []
    lines += [f"  speed: {report.speed}"] if report.speed else []
    lines += [f"  warning: {warning}" for warning in report.warnings]
    lines += ["  problem: " + problem.replace("\n", "\n    ") for problem in report.problems]
    return "\n".join(lines)
