"""`batchwell serve`."""

from argparse import Namespace

import uvloop

from batchwell.endpoint import clean_token
from batchwell_service import app
from batchwell_service.config import Config, configure, server_flags
from batchwell_service.target import read_target


def announce(url: str) -> None:
    print(f"batchwell: serving on {url}", flush=True)


async def _serve(config: Config) -> None:
    await app.serve(config, clean_token(None), app.Stop(), announce)


def run(arguments: Namespace) -> int:
    uvloop.run(_serve(configure(read_target(arguments.target), server_flags(arguments))))
    return 0
