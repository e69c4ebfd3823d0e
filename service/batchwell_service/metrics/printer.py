"""`--log-metrics`: the metrics' lines on stdout, where FloydHub-style collectors read them."""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Awaitable, Callable


async def print_every(seconds: float, lines: Callable[[], Awaitable[str]]) -> None:
    """Never, for 0. From a thread, and never two at once: a collector that stops reading must not stop the service."""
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
        for line in lines.splitlines(keepends=True):  # a pipe takes a short write whole, so an exit cuts no line
            os.write(sys.stdout.fileno(), line.encode())
