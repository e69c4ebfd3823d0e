"""Writes frames from the arena to a socket without copying, and waits until the socket no longer needs the memory.

aiohttp's own writers do not suit: they copy a chunked body, and they return while the transport still holds the memory.
"""

import asyncio
import contextlib
import fcntl
import select
import socket
import struct
import termios
from collections.abc import Callable, Sequence

from aiohttp import web

from batchwell._wire.frame import GROUPS_HEADER, pack_head
from batchwell_service.streams.generator_feed import FeedSubscription
from batchwell_service.streams.subscription import Subscription
from batchwell_workers.protocol.timers import timer

_SLICE = 2 << 20
# A blocked send is polled, since the kernel does not announce a slow reader's progress.
_CHECK_INTERVAL = timer("send check", 0.5)
_TLS_SLICE = 256 << 10  # encrypting copies, and those copies are outside the arena's bound
_NORMAL_CLOSE = struct.pack("!BBH", 0x88, 2, 1000)

AnySubscription = Subscription | FeedSubscription
Envelope = Callable[[int], tuple[bytes, bytes]]  # what goes before and after a payload of that size


def bare(size: int) -> tuple[bytes, bytes]:
    return b"", b""


def chunk(size: int) -> tuple[bytes, bytes]:
    return b"%x\r\n" % size, b"\r\n"


def binary_message(size: int) -> tuple[bytes, bytes]:
    if size < 126:
        return bytes([0x82, size]), b""
    return (struct.pack("!BBH", 0x82, 126, size) if size < 1 << 16 else struct.pack("!BBQ", 0x82, 127, size)), b""


def cut(transport: asyncio.Transport) -> None:
    """Close the connection at once, and discard what the kernel has not yet sent."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # closed already
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


def unsent_bytes(transport: asyncio.Transport) -> int:
    """Return the number of bytes that the transport and the kernel have not yet delivered."""
    in_kernel = 0
    with contextlib.suppress(OSError, ValueError, AttributeError):  # works only on Linux, on an open socket
        descriptor = transport.get_extra_info("socket").fileno()
        in_kernel = struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
    return transport.get_write_buffer_size() + in_kernel


class FrameWriter:
    """Writes frames to a response whose headers have already been sent."""

    def __init__(self, request: web.Request, envelope: Envelope) -> None:
        if request.transport is None or request.transport.is_closing():
            raise ConnectionResetError
        self._transport, self._writer, self._envelope = request.transport, request.writer, envelope
        self._descriptor: int = self._transport.get_extra_info("socket").fileno()
        self._secure = self._transport.get_extra_info("sslcontext") is not None
        self._is_cut = self.said_close = False
        # Not with TLS, where a group would be copied outside the arena's bound.
        self.sends_groups = GROUPS_HEADER in request.headers and not self._secure
        self.sends_groups &= request.query.keys().isdisjoint({"credit", "compress"})
        self._check: asyncio.TimerHandle | None = None
        self.lock = asyncio.Lock()  # anything else that writes to this connection must hold it
        if not self._secure:
            self._transport.set_write_buffer_limits(0, 0)  # so that a drain means an empty buffer

    async def send_batch(self, subscription: AnySubscription) -> None:
        """Send the batch that is ready, and those after it too if they are small and the client reads groups."""
        subscription.on_reset = self.cut
        if self.sends_groups and isinstance(subscription, Subscription) and len(group := subscription.pin_group()) > 1:
            await self.send_group(subscription, group)
            for _ in group:
                subscription.advance()
        else:
            await self.send_pinned(subscription, subscription.pin())
            subscription.advance()

    async def send_group(self, subscription: Subscription, group: list[tuple[int, memoryview]]) -> None:
        frames = [frame for _, frame in group]
        head = pack_head({"type": "group"}, sum(map(len, frames)))
        await self.send(head, subscription.made_progress, frames)

    async def send_pinned(self, subscription: AnySubscription, frame: memoryview) -> None:
        await self.send(frame, subscription.made_progress)

    async def send(
        self,
        payload: bytes | memoryview,
        progressed: Callable[[], None] = lambda: None,
        more: Sequence[memoryview] = (),
    ) -> None:
        """Send `payload`. The transport holds no part of it afterwards, even after an error or a cancellation.

        The parts in `more` go out with its last bytes, in the same system call.
        """
        before, after = self._envelope(len(payload) + sum(map(len, more)))
        step = _TLS_SLICE if self._secure else _SLICE
        self._check_later(progressed, None)
        try:
            async with self.lock:
                for start in range(0, len(payload), step):
                    self._check_open()
                    end = start + step
                    parts = [b"" if start else before, payload[start:end]]
                    if end >= len(payload):
                        parts += [*more, after]
                    self._transport.writelines([b"".join(parts)] if self._secure else parts)
                    await self._writer.drain()
                    progressed()
            self._check_open()  # after an abort, a drain returns as if the bytes had left
        except BaseException:
            self.cut()
            raise
        finally:
            if self._check:
                self._check.cancel()

    def _check_later(self, progressed: Callable[[], None], before: int | None) -> None:
        def poll() -> None:
            if self._is_gone():
                self.cut()
                return
            unsent = unsent_bytes(self._transport)
            if before is not None and unsent != before:
                progressed()
            self._check_later(progressed, unsent)

        self._check = asyncio.get_running_loop().call_later(_CHECK_INTERVAL, poll)

    def _is_gone(self) -> bool:
        if self._is_cut or self._transport.is_closing():
            return True
        if not (self._secure and hasattr(select, "POLLRDHUP")):
            return False
        poller = select.poll()  # a TLS transport takes writes, and drops them, after its peer has closed
        poller.register(self._descriptor, select.POLLRDHUP)
        return bool(poller.poll(0))

    async def say_close(self) -> None:
        """Begin a websocket's closing handshake."""
        async with self.lock:
            self._check_open()
            self._transport.write(_NORMAL_CLOSE)
            self.said_close = True

    def close(self) -> None:
        self._transport.close()

    def cut(self) -> None:
        self._is_cut = True
        cut(self._transport)

    def _check_open(self) -> None:
        if self._is_gone():
            raise ConnectionResetError
