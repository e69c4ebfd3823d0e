"""Logs and progress bars, both on stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

from batchwell._local.child_service import show_log_line
from batchwell.errors import printable
from batchwell_service.runtime.progress import TaskProgress

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_LINE_INTERVAL = 5.0  # seconds between progress lines, when there is no terminal to draw a bar on


def plain(text: str) -> str:
    """Escape control characters, so that text such as a file name cannot control the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Lines(logging.Handler):
    """Writes each log record as one line. Only the error that ends a command keeps its line breaks."""

    is_json = False

    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        message, level = self.format(record).removeprefix("batchwell: "), record.levelname.lower()
        if self.is_json:
            when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = json.dumps({"time": when, "level": level, "message": printable(message)})
        else:
            message = plain(message).replace("\n", "\n  " if getattr(record, "is_last", False) else "\\n")
            line = f"batchwell: {level}: {message}" if record.levelno > logging.INFO else f"batchwell: {message}"
        self._write(line + "\n")


def log_to_stderr(level: int) -> None:
    log_to(show_log_line, level)


def log_to(write: Callable[[str], None], level: int) -> None:
    for name in ("batchwell", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Lines(write)], False
        logger.setLevel(level)


def set_log_format(format: str) -> None:
    _Lines.is_json = format == "json"


class Bars:
    """Shows the progress of one long task at a time.

    A task that ends quickly shows no bar, and does not import rich.
    """

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._shown: tuple[Progress, TaskID] | None = None
        self._what = ""
        self.progress = TaskProgress()

    def __enter__(self) -> Self:
        self._since = time.monotonic()
        return self

    def __exit__(self, *exc: object) -> None:
        if self._shown:
            self._shown[0].stop()
            self._shown, self._what = None, ""

    def update(self, what: str, done: int, total: int | None) -> None:
        self.progress.update(what, done, total)
        waited, amount = time.monotonic() - self._since, self.progress.amount
        if _Lines.is_json or not sys.stderr.isatty():
            if waited > _LINE_INTERVAL:
                self._since = time.monotonic()
                logging.getLogger("batchwell").info("%s", self.progress)
        elif waited > 0.3:
            progress, task = self._shown or _start_bar()
            if what != self._what:
                progress.remove_task(task)
                task = progress.add_task(plain(what), total=total, count="")
            progress.update(task, completed=done, count=amount)
            self._shown, self._what = (progress, task), what


def _start_bar() -> "tuple[Progress, TaskID]":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count]}"),
    )
    progress = Progress(
        *columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    progress.start()
    return progress, progress.add_task("", count="")
