"""Accounts for a graph's memory. Large payloads are stored in its arena, where nodes read and write them directly."""

from batchwell_service.memory.arena import Allocator, Lease
from batchwell_workers.protocol.messages import Payload

SMALL = 16 << 10  # up to this size, it is cheaper to send a payload inside its message
NO_ROOM = Lease(0, 0)


class PayloadMemory:
    """Counts payloads and leases arena space for them.

    The arena only saves copies. A payload that does not fit there is sent inside its message, like a small one.
    """

    def __init__(self, size: int) -> None:
        self._allocator = Allocator(size)
        self.size, self.held = size, 0
        self.unsent = 0  # the bytes of `held` that are answers still being sent

    @property
    def is_over(self) -> bool:
        return self.held > self.size

    def lease(self, size: int) -> Lease:
        return (size > SMALL and self._allocator.allocate(size)) or NO_ROOM

    def free(self, offset: int, room: int) -> None:
        if room:
            self._allocator.free(Lease(offset, room))

    def hold(self, payload: Payload) -> Payload:
        self.held += payload.size
        if payload.room > 2 * payload.size:
            payload.room = self._allocator.shrink(Lease(payload.offset, payload.room), payload.size).size
        return payload

    def release(self, payload: Payload) -> None:
        payload.holders -= 1
        if not payload.holders:
            self.held -= payload.size
            self.free(payload.offset, payload.room)
