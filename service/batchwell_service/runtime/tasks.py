"""Running several things at once, and leaving none of them behind."""

import asyncio
from collections.abc import Awaitable, Collection, Iterable
from typing import Any


async def cancel_all(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Returns once all have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_all(waits: Iterable[Awaitable[Any]]) -> None:
    """The first failure is raised, once the others have been cancelled."""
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
