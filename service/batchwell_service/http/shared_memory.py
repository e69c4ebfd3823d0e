"""A frame writer for a trainer on this machine, which copies large frames out of the arena itself."""

import asyncio
from typing import Any

from batchwell._wire.frame import pack_head
from batchwell_service.http.frame_writer import AnySubscription, FrameWriter
from batchwell_service.streams.subscription import Subscription

_WORTH_A_ROUND_TRIP = 512 << 10
_CONFIRMATION = pack_head({"type": "vouched"})


class SharedMemoryWriter(FrameWriter):
    """Sends a large frame's location in the arena instead of its bytes.

    The frame stays pinned until the trainer says that it has copied it. The `vouched` frame then confirms that the
    connection was not cut meanwhile, so the copy is intact.
    """

    _taken: "asyncio.Future[None] | None" = None

    async def send_pinned(self, subscription: AnySubscription, frame: memoryview) -> None:
        if len(frame) < _WORTH_A_ROUND_TRIP:
            await super().send_pinned(subscription, frame)
            return
        await self._share({"offset": subscription.pinned_at, "size": len(frame)})

    async def send_group(self, subscription: Subscription, group: list[tuple[int, memoryview]]) -> None:
        if sum(len(frame) for _, frame in group) < _WORTH_A_ROUND_TRIP:
            await super().send_group(subscription, group)
        else:
            await self._share({"frames": [{"offset": offset, "size": len(frame)} for offset, frame in group]})

    async def _share(self, place: dict[str, Any]) -> None:
        self._taken = asyncio.get_running_loop().create_future()
        await self.send(pack_head({"type": "shared", **place}))
        await self._taken
        await self.send(_CONFIRMATION)

    def taken(self) -> None:
        if self._taken and not self._taken.done():
            self._taken.set_result(None)
