"""The service as a child process, which is how `batchwell.serve()` and `local()` start it.

The child reads its request from stdin, as one JSON line. It writes JSON lines to stdout: one with `url` or `error`, and
one with `log` for each log line.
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
from batchwell_service.config.settings import Config, Document, configure
from batchwell_service.config.target import read_target
from batchwell_service.runtime.console import log_to

_PARENT_INTERVAL = 0.5


class _Parent:
    """The pipe to the parent process.

    It takes over stdout, so anything printed afterwards, such as `log_metrics`, goes to stderr.
    """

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

    loop.add_reader(sys.stdin, parent_ended)  # the parent writes nothing more, so readable means closed
    check_parent()  # also poll, since a fork of the parent can keep the pipe open after the parent dies

    def read_config() -> Config:
        """A replica's actor puts a newly shipped `config`, `root` and `lock` into the file that the request names."""
        staged = Path(request["staged"]) if "staged" in request else None
        given = json.loads(staged.read_bytes()) if staged and staged.exists() else request
        document = (
            read_target(given["target"])
            if "target" in given
            else Document(given["config"], Path(given.get("root") or Path.cwd()), "")
        )
        if given.get("lock"):
            document = document._replace(lock=Path(given["lock"]).read_bytes())
        return configure(document, request["server"], {"port": 0})._replace(pickled_objects=request["pickled_objects"])

    token = clean_token(request.get("token"))
    await app.serve(read_config(), read_config, token, stop, lambda url: parent.send(url=url), is_child=True)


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
