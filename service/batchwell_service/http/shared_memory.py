"""A frame writer for a trainer on this machine, which copies large frames out of the arena itself."""

import asyncio

from batchwell._wire.frame import pack_head
from batchwell_service.http.frame_writer import AnySubscription, FrameWriter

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
        self._taken = asyncio.get_running_loop().create_future()
        await self.send(pack_head({"type": "shared", "offset": subscription.pinned_at, "size": len(frame)}))
        await self._taken
        await self.send(_CONFIRMATION)

    def taken(self) -> None:
        if self._taken and not self._taken.done():
            self._taken.set_result(None)
