"""`batchwell serve`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable

import uvloop

from batchwell._transport.endpoint import clean_token
from batchwell._transport.remote_stream import MAX_REPLICAS
from batchwell.errors import ConfigError
from batchwell_service import app
from batchwell_service.config.settings import Config, Document, configure, server_flags
from batchwell_service.config.target import read_target


def announce(url: str) -> None:
    print(f"batchwell: serving on {url}", file=sys.__stdout__, flush=True)


async def _serve(config: Config, read_config: Callable[[], Config]) -> None:
    await app.serve(config, read_config, clean_token(None), app.Stop(), announce)


def run(arguments: Namespace) -> int:
    def read() -> tuple[Document, Config]:
        document = read_target(arguments.target)
        return document, configure(document, server_flags(arguments))

    document, config = read()
    if arguments.ray is None and arguments.replicas:
        raise ConfigError("--replicas goes with --ray. Without Ray, start each replica and give trainers the list.")
    if (arguments.replicas or 1) > MAX_REPLICAS:
        raise ConfigError(f"--replicas is {arguments.replicas}; the limit is {MAX_REPLICAS}.")
    if arguments.ray is None:
        uvloop.run(_serve(config, lambda: read()[1]))
    else:
        from batchwell_service.cluster import head

        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its events, and programs read our stdout
            uvloop.run(
                head.serve(document, config, read, clean_token(None), arguments.ray, arguments.replicas or 1, announce)
            )
    return 0
