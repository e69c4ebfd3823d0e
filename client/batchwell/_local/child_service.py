"""`serve()`, which runs a service as a child process. The trainer never imports the service's code."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, Self

from batchwell.errors import ConfigError, ServiceError, from_wire

_KILL_AFTER = 60.0  # seconds. A last resort: the service normally stops within its `grace` setting


def show_log_line(line: str) -> None:
    """Write a log line to `sys.stderr`. A notebook shows that, but may not show a child's inherited descriptor."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed, or is None
        sys.stderr.write(line)
        sys.stderr.flush()


class Service:
    """A service that runs as a child process. Create one with `serve()`, not directly.

    The service stops on `close`, at the end of a `with` block, and when this process ends in any way.

    Args:
        request: The start-up message for the child: a `config` or a `target`, and `server` keys.
        objects: The file of pickled objects that `local()` sends to the workers.
        show: A function that is called with each log line of the service. By default, lines go to `sys.stderr`.

    Attributes:
        url: The service's URL, for a Loader, a Graph or a Reporter.
    """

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
            line = json.dumps(_plain({**request, "pickled_objects": descriptors[0] if objects else None}))
        except (TypeError, RecursionError) as error:
            raise ConfigError(f"the config holds something that a config file could not: {error}") from None
        self._owner = os.getpid()
        self._log_reader: threading.Thread | None = None
        # The child gets its own session, so that Ctrl-C in a notebook or a terminal interrupts only the trainer.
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
        """The process id of the service."""
        return self._process.pid

    def wait(self) -> int:
        """Block until the service has ended, and return its exit status."""
        return self._process.wait()

    def close(self) -> None:
        """Stop the service and wait for it to end. In a fork of the process that started it, this does nothing."""
        if self._owner != os.getpid():
            return
        with contextlib.suppress(BrokenPipeError), self._process as process:
            process.terminate()
            try:
                process.wait(_KILL_AFTER)
            except subprocess.TimeoutExpired:
                process.kill()
            if self._log_reader and self._log_reader is not threading.current_thread():  # a finalizer may run there
                self._log_reader.join()

    def _start(self, line: str, show: Callable[[str], None]) -> str:
        """Send the start-up message, wait until the child is ready, and return its URL."""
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
    """Show the child's log lines until another kind of message comes, and return it. None if the child ends."""
    for line in lines:
        if not line.endswith(b"\n"):  # the child was killed in mid-line
            break
        message: dict[str, Any] = json.loads(line)
        if "log" not in message:
            return message
        show(message["log"])
    return None


def _plain(value: Any) -> Any:
    """Convert a config value to JSON's types. Raises TypeError for anything that a config file could not hold."""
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
    raise TypeError(f"{value!r:.80}. Only batchwell.local() takes objects: the data set, ops, filter and collate.")


def serve(config: str | os.PathLike[str] | Mapping[str, Any], **server: Any) -> Service:
    """Start a service as a child process, and return once it is ready.

    The service's log lines go to `sys.stderr`. The script needs no `__main__` guard. To serve a Dataset object, use
    `local()` instead.

    Example::

        with batchwell.serve("data/photos", workers=4) as service, batchwell.Loader(service.url) as loader:
            print(loader[0]["image"].shape)

    Args:
        config: A dict shaped like a config file, or any TARGET of `batchwell serve`, such as the path of a config file
            or of a data set.
        **server: Values that override the config's `[server]` keys, such as `workers` or `port`. Unless a port is set,
            a free one is chosen.

    Returns:
        The running `Service`. Stop it with `close` or a `with` block. It also stops when this process ends.

    Raises:
        ConfigError: The config or its data is invalid, or this is Windows, where the service does not run.
        ServiceError: The service ended before it was ready.
    """
    return Service({"config" if isinstance(config, Mapping) else "target": config, "server": server})
