"""`batchwell prepare`: do every pass over the data now, and print what each stream will serve."""

import contextlib
import sys
import time
from argparse import Namespace

import uvloop

from batchwell_service import app
from batchwell_service.config.settings import Config, Document, configure, server_flags
from batchwell_service.config.target import read_target
from batchwell_service.engine import Engine
from batchwell_service.runtime.console import Bars, plain
from batchwell_service.streams.bad_samples import FIRST
from batchwell_workers.storage.cache_folder import cache_folder


def run(arguments: Namespace) -> int:
    started, document = time.monotonic(), read_target(arguments.target)
    config = configure(document, server_flags(arguments) | {"cache": "0"})
    lines = uvloop.run(_prepare(config) if arguments.ray is None else _prepare_on_ray(document, config, arguments.ray))
    print(
        *map(plain, lines), f"Prepared in {time.monotonic() - started:.1f} s. The cache is {cache_folder()}.", sep="\n"
    )
    return 0


async def _prepare(config: Config) -> list[str]:
    bars = Bars()
    async with app.spawned(config, bars) as engine:
        await app.open_streams(engine, bars)
        return _summary(engine)


async def _prepare_on_ray(document: Document, config: Config, address: str) -> list[str]:
    from batchwell_service.cluster.preparing import nodes_preparing

    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its events, and stdout is for the summary
        async with nodes_preparing(document, config, address) as (own, have_finished):
            lines = await _prepare(own)
            await have_finished()
            return lines


def _summary(engine: Engine) -> list[str]:
    lines = []
    for stream in engine.streams.values():
        spec = stream.plan.spec
        lines += [stream.headline(), *(f"  {line}" for line in stream.plan.scan_result.summary)]
        lines += [f"  left out: {bad.message.partition(', ')[2]}" for bad in stream.bad.listed[:FIRST]]
        if spec.is_measured and not spec.has_lasting_results:
            lines.append("  not kept: set `version` on the stream to store what is measured of a data set in code")
    return lines
