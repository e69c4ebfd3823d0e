"""Helpers that run several asyncio tasks at once, and leave none of them running."""

import asyncio
from collections.abc import Awaitable, Collection, Iterable
from typing import Any


async def cancel_all(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Cancel the tasks, and wait until all have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_all(waits: Iterable[Awaitable[Any]]) -> None:
    """Wait for all of `waits`. If one fails, cancel the others and raise its error."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def first(*waits: Awaitable[Any], timeout: float | None = None) -> None:
    """Wait until one of `waits` has ended, and cancel the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    for task in done:
        task.result()
