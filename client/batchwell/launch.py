"""`serve()`: a service as a child process, which is started here and never imported."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import IO, Any, Self

from batchwell.errors import ConfigError, ServiceError, from_wire

_LAST_RESORT = 60.0  # seconds; the service stops itself within its own `grace`


class Service:
    """A running child service. It stops on `close`, and when this process ends in any way."""

    def __init__(self, request: Mapping[str, Any], objects: IO[bytes] | None = None) -> None:
        if sys.platform == "win32":
            raise ConfigError("the service runs on Linux and macOS. From Windows, use a Loader, or WSL.")
        descriptors = [objects.fileno()] if objects else []
        try:
            line = json.dumps(_plain({**request, "parcel": descriptors[0] if objects else None}))
        except (TypeError, RecursionError) as error:
            raise ConfigError(f"the config holds something that a config file could not: {error}") from None
        self._owner = os.getpid()
        # Its own session: a Ctrl-C in a notebook or a terminal is for the trainer alone.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batchwell_service.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        try:
            self.url = self._start(line)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait(self) -> int:
        """Until it has ended. Gives its exit status."""
        return self._process.wait()

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        with contextlib.suppress(BrokenPipeError), self._process as process:
            process.terminate()
            try:
                process.wait(_LAST_RESORT)
            except subprocess.TimeoutExpired:
                process.kill()

    def _start(self, line: str) -> str:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if not answer:
            raise ServiceError(f"the service ended with status {self._process.wait()} before it was ready.")
        reply = json.loads(answer)
        if "error" in reply:
            raise from_wire(reply["error"])
        return str(reply["url"])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:  # JSON would turn it into text
            raise TypeError(f"the key {odd[0]!r:.80}, which is not text. For live objects, use batchwell.local().")
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r:.80}. For live objects, use batchwell.local().")


def serve(config: str | os.PathLike[str] | Mapping[str, Any], **server: Any) -> Service:
    """Run a service for the length of a `with` block.

    `config` is a dict shaped like a config file, or any TARGET of `batchwell serve`. Keywords override
    `[server]` keys. The port is a free one unless it is set.
    """
    return Service({"config" if isinstance(config, Mapping) else "target": config, "server": server})
