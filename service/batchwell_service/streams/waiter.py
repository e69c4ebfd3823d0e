"""The base class of both kinds of subscription, which sleeps until woken and counts as a connected trainer."""

import asyncio
import time

from batchwell_service.metrics.trainers import Trainer
from batchwell_service.streams.served_stream import ServedStream


class Waiter:
    def __init__(self, stream: ServedStream, trainer: Trainer | None) -> None:
        self.stream, self.trainer = stream, trainer
        self.pinned_at = 0  # the pinned frame's offset in the arena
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

    async def wait_for_batch(self, timeout: float | None) -> None:
        """Sleep until woken, and count the time as spent waiting for the workers."""
        starved, count = self.stream.meter.starved, bool(self.trainer)
        starved.change(count, time.monotonic())
        try:
            await self.sleep(timeout)
        finally:
            starved.change(-count, time.monotonic())

    def detach(self) -> None:
        if self.trainer:
            self.stream.trainers.detach(self.trainer)
            self.trainer = None
