"""Sleeping until woken, for one task."""

import asyncio


class Waiter:
    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None

    async def sleep(self, timeout: float | None) -> None:
        loop = asyncio.get_running_loop()
        self._future = loop.create_future()
        timer = loop.call_later(timeout, self.wake) if timeout else None
        try:
            await self._future
        finally:
            if timer:
                timer.cancel()

    def wake(self) -> None:
        if self._future and not self._future.done():
            self._future.set_result(None)
