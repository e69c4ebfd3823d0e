"""The service as `batchwell.serve()` and `local()` start it: a JSON line in, a JSON line out."""

import asyncio
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import uvloop

from batchwell.endpoint import clean_token
from batchwell.errors import Error
from batchwell_service import app
from batchwell_service.config import Document, configure
from batchwell_service.console import log_to_stderr
from batchwell_service.target import read_target


def _reply(**answer: Any) -> None:
    print(json.dumps(answer), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads on, so `log_metrics` goes with the logs


async def _serve(request: dict[str, Any]) -> None:
    loop, stop = asyncio.get_running_loop(), app.Stop()

    def parent_ended() -> None:
        loop.remove_reader(sys.stdin)
        stop.asked.set()

    loop.add_reader(sys.stdin, parent_ended)  # nothing more is written, so readable means closed
    document = (
        read_target(request["target"])
        if "target" in request
        else Document(request["config"], Path(request.get("root") or Path.cwd()), "")
    )
    config = configure(document, request["server"], {"port": 0})._replace(parcel=request["parcel"])
    await app.serve(config, clean_token(request.get("token")), stop, lambda url: _reply(url=url), is_child=True)


def main() -> None:
    log_to_stderr(logging.WARNING)
    if line := sys.stdin.readline():
        try:
            uvloop.run(_serve(json.loads(line)))
        except Error as error:
            _reply(error=error.to_wire())


if __name__ == "__main__":
    main()
