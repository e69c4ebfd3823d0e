"""`serve()`: a service as a child process, which is started here and never imported."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, Self

from batchwell.errors import ConfigError, ServiceError, from_wire

_LAST_RESORT = 60.0  # seconds; the service stops itself within its own `grace`


def show_log_line(line: str) -> None:
    """Write to `sys.stderr`. A notebook shows that, and may not show the descriptor that a child inherits."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or there is none
        sys.stderr.write(line)
        sys.stderr.flush()


class Service:
    """A running child service. It stops on `close`, and when this process ends in any way."""

    def __init__(
        self,
        request: Mapping[str, Any],
        objects: IO[bytes] | None = None,
        show: Callable[[str], None] = show_log_line,
    ) -> None:
        if sys.platform == "win32":
            raise ConfigError("the service runs on Linux and macOS. From Windows, use a Loader, or WSL.")
        descriptors = [objects.fileno()] if objects else []
        try:
            line = json.dumps(_plain({**request, "parcel": descriptors[0] if objects else None}))
        except (TypeError, RecursionError) as error:
            raise ConfigError(f"the config holds something that a config file could not: {error}") from None
        self._owner = os.getpid()
        self._log_reader: threading.Thread | None = None
        # Its own session: a Ctrl-C in a notebook or a terminal is for the trainer alone.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batchwell_service.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        try:
            self.url = self._start(line, show)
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
            if self._log_reader and self._log_reader is not threading.current_thread():  # a finalizer runs anywhere
                self._log_reader.join()

    def _start(self, line: str, show: Callable[[str], None]) -> str:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
        # Unbuffered, because a fork would copy the lock that a waiting thread holds on a buffer.
        lines = self._process.stdout.raw  # type: ignore[attr-defined]
        if (reply := _next_reply(lines, show)) is None:
            raise ServiceError(f"the service ended with status {self._process.wait()} before it was ready.")
        if "error" in reply:
            raise from_wire(reply["error"])
        self._log_reader = threading.Thread(target=_next_reply, args=(lines, show), name="batchwell-log", daemon=True)
        self._log_reader.start()
        return str(reply["url"])


def _next_reply(lines: Iterable[bytes], show: Callable[[str], None]) -> dict[str, Any] | None:
    """Show the child's log lines up to its next other message, and return that. None once the child has ended."""
    for line in lines:
        if not line.endswith(b"\n"):  # it was killed as it wrote
            break
        message: dict[str, Any] = json.loads(line)
        if "log" not in message:
            return message
        show(message["log"])
    return None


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
