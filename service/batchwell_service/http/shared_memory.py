"""A frame writer for a trainer on this machine, which copies large frames out of the arena itself."""

import asyncio
import time
from typing import Any

from aiohttp import web

from batchwell._wire.frame import pack_head
from batchwell_service.http.frame_writer import AnySubscription, Envelope, FrameWriter
from batchwell_service.streams.subscription import Subscription

_WORTH_A_ROUND_TRIP = 512 << 10
_CONFIRMATION = pack_head({"type": "vouched"})
_AHEAD = 0.25  # seconds of a trainer's batches that may lie in its socket
_LEAST_WINDOW = 2
_GROUPS_FROM = 16  # a smaller window means a trainer so slow that groups would save it nothing


class SendWindow:
    """How many batches may be sent before the trainer must confirm one.

    A socket's buffers hold thousands of small batches, and a reload may change none of those. So the window follows the
    trainer's pace, which costs a fast trainer a few round trips a second.
    """

    def __init__(self, now: float) -> None:
        self.size, self.unconfirmed, self._confirmed_at = _LEAST_WINDOW, 0, now

    @property
    def is_full(self) -> bool:
        return self.unconfirmed >= self.size

    def confirm(self, now: float) -> None:
        """Record that the trainer has read all that was sent."""
        at_its_pace = int(self.unconfirmed * _AHEAD / max(now - self._confirmed_at, 1e-6))
        # It grows in steps, since a loader takes its first few batches at once, however slow its trainer is.
        self.size = max(_LEAST_WINDOW, min(at_its_pace, 2 * max(self.size, self.unconfirmed), 1 << 20))
        self.unconfirmed, self._confirmed_at = 0, now


class SharedMemoryWriter(FrameWriter):
    """Sends a large frame's location in the arena instead of its bytes.

    The frame stays pinned until the trainer says that it has copied it. The `vouched` frame then confirms that the
    connection was not cut meanwhile, so the copy is intact. A small frame that fills the window is shared too.
    """

    def __init__(self, request: web.Request, envelope: Envelope) -> None:
        super().__init__(request, envelope)
        self._taken: asyncio.Future[None] | None = None
        self._window = SendWindow(time.monotonic())
        self._reads_groups, self.sends_groups = self.sends_groups, False

    async def send_pinned(self, subscription: AnySubscription, frame: memoryview) -> None:
        self._window.unconfirmed += 1
        if len(frame) < _WORTH_A_ROUND_TRIP and not self._window.is_full:
            await super().send_pinned(subscription, frame)
            return
        await self._share({"offset": subscription.pinned_at, "size": len(frame)})

    async def send_group(self, subscription: Subscription, group: list[tuple[int, memoryview]]) -> None:
        self._window.unconfirmed += len(group)
        if sum(len(frame) for _, frame in group) < _WORTH_A_ROUND_TRIP and not self._window.is_full:
            await super().send_group(subscription, group)
        else:
            await self._share({"frames": [{"offset": offset, "size": len(frame)} for offset, frame in group]})

    async def _share(self, place: dict[str, Any]) -> None:
        self._taken = asyncio.get_running_loop().create_future()
        await self.send(pack_head({"type": "shared", **place}))
        await self._taken
        self._window.confirm(time.monotonic())
        self.sends_groups = self._reads_groups and self._window.size >= _GROUPS_FROM
        await self.send(_CONFIRMATION)

    def taken(self) -> None:
        if self._taken and not self._taken.done():
            self._taken.set_result(None)
