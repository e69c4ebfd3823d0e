"""`--log-metrics`: prints the metrics to stdout, where FloydHub-style collectors read them."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable

_STDOUT = 1  # not sys.stdout, which is redirected under Ray


async def print_every(seconds: float, lines: Callable[[], Awaitable[str]]) -> None:
    """Print `lines()` every `seconds` until cancelled. If `seconds` is 0, print nothing.

    Printing runs in a thread, one at a time, so that a collector that stops reading cannot block the service.
    """
    printing = None
    if not seconds:
        await asyncio.Event().wait()
    while True:
        await asyncio.sleep(seconds)
        if not (printing and printing.is_alive()):
            printing = threading.Thread(target=_print, args=(await lines(),), name="batchwell-metrics", daemon=True)
            printing.start()


def _print(lines: str) -> None:
    with contextlib.suppress(OSError):
        for line in lines.splitlines(keepends=True):  # short pipe writes are atomic, so an exit cuts no line
            os.write(_STDOUT, line.encode())
