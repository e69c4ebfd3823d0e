"""The service as `batchwell.serve()` and `local()` start it.

It reads one JSON line, the request. It writes JSON lines: one with `url` or `error`, and a `log` for each log line.
"""

import asyncio
import contextlib
import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

import uvloop

from batchwell._transport.endpoint import clean_token
from batchwell.errors import Error
from batchwell_service import app
from batchwell_service.config.settings import Document, configure
from batchwell_service.config.target import read_target
from batchwell_service.runtime.console import log_to

_PARENT_INTERVAL = 0.5


class _Parent:
    """Takes over stdout for messages. What is printed afterwards, such as `log_metrics`, goes to stderr."""

    def __init__(self) -> None:
        self.pid = os.getppid()
        self._pipe = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._lock = threading.Lock()

    def send(self, **message: Any) -> None:
        rest = json.dumps(message).encode() + b"\n"
        with self._lock, contextlib.suppress(BrokenPipeError):
            while rest:
                rest = rest[os.write(self._pipe, rest) :]


async def _serve(request: dict[str, Any], parent: _Parent) -> None:
    loop, stop = asyncio.get_running_loop(), app.Stop()

    def parent_ended() -> None:
        loop.remove_reader(sys.stdin)
        stop.asked.set()

    def check_parent() -> None:
        if os.getppid() == parent.pid:
            loop.call_later(_PARENT_INTERVAL, check_parent)
        else:
            stop.asked.set()

    loop.add_reader(sys.stdin, parent_ended)  # nothing more is written, so readable means closed
    check_parent()  # a child that the parent forked keeps the pipe open after the parent's death
    document = (
        read_target(request["target"])
        if "target" in request
        else Document(request["config"], Path(request.get("root") or Path.cwd()), "")
    )
    config = configure(document, request["server"], {"port": 0})._replace(pickled_objects=request["parcel"])
    await app.serve(config, clean_token(request.get("token")), stop, lambda url: parent.send(url=url), is_child=True)


def main() -> None:
    parent = _Parent()
    log_to(lambda line: parent.send(log=line), logging.WARNING)
    if line := sys.stdin.readline():
        try:
            uvloop.run(_serve(json.loads(line), parent))
        except Error as error:
            parent.send(error=error.to_wire())


if __name__ == "__main__":
    main()
