"""Accepts connections, and cuts those whose client keeps the service waiting.

A connection is waiting for its client while it has no request, while a body is arriving, and while the client is not
reading an answer. Each such wait has a timeout. The connection is cut sooner if it holds something that others need: a
file descriptor, a slot among the open requests, or memory.

Subscriptions to batches are exempt, because a trainer may pause for any length of time. The scheduler reclaims their
memory.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

from aiohttp import web

from batchwell_service.http import frame_writer
from batchwell_service.http.listener import Listener
from batchwell_service.scheduling.jobs import IDLE_AFTER
from batchwell_workers.protocol.timers import timer

log = logging.getLogger("batchwell")

FIRST_REQUEST_TIMEOUT = timer("first request", 10.0)  # for the TLS handshake and the first request's headers
KEEP_ALIVE = 75.0
PROGRESS = 64 << 10  # bytes that must move to restart a timeout, so that a trickle cannot hold a connection
PROGRESS_TIMEOUT = timer("progress", 30.0)
STALLED_AFTER = 0.5  # seconds of waiting after which a connection may lose its descriptor or request slot
# Bytes of later requests that may arrive while one is being answered. The start of a large body may come that early.
MAX_PIPELINED = 2 << 20

_SWEEP_INTERVAL = 0.25
_ACCEPTS_AT_ONCE = 64


class Connection(web.RequestHandler):
    """aiohttp's protocol for one connection, which also knows how long it has waited for its client."""

    def __init__(self, server: web.Server, on_lost: Callable[["Connection"], None], **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), keepalive_timeout=KEEP_ALIVE, **options)
        self._on_lost = on_lost
        self.opening: asyncio.Task[Any] | None = None
        self.request: web.Request | None = None
        self.is_known = False  # whether any request on this connection has passed the token check
        self.is_subscription = self.is_receiving = self._has_asked = False
        self.holds_scarce_memory: Callable[[], bool] = lambda: False
        self.cleanup = contextlib.ExitStack()  # closed once the request's answer has been sent
        self._socket_transport: asyncio.Transport | None = None  # aiohttp drops its reference too early, mid-close
        self._since = time.monotonic()
        self._unsent = self._pipelined = 0

    @staticmethod
    def of(request: web.Request) -> "Connection":
        return cast(Connection, request.protocol)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket_transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        if self.request is not None and self.request.content.is_eof() and "Upgrade" not in self.request.headers:
            self._pipelined += len(data)
            if self._pipelined > MAX_PIPELINED:
                return self.cut()
        return super().data_received(data)

    def begin(self, request: web.Request) -> None:
        """Record the start of `request`.

        Call this in the task that handles the request and sends its answer. The request ends when that task does.
        """
        self.request, self._pipelined, self._has_asked = request, 0, True
        self.made_progress()
        task = asyncio.current_task()
        assert task
        task.add_done_callback(self._end)

    def _end(self, task: object) -> None:
        self.request, self.is_subscription, self.holds_scarce_memory = None, False, lambda: False
        self.made_progress()
        self.cleanup.close()

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Mark the connection as waiting for the next piece of a request's body, until the block ends."""
        self.is_receiving = True
        try:
            yield
        finally:
            self.is_receiving = False

    def made_progress(self) -> None:
        self._since = time.monotonic()

    def waited(self, now: float) -> float:
        """Return the seconds that the connection has waited for its client.

        Progress in sending an answer is detected only during this call.
        """
        if self.request is not None and not self.is_receiving:
            transport = self._socket_transport
            if self.is_subscription or not (transport and transport.get_write_buffer_size()):
                self._since = now
            elif abs((unsent := frame_writer.unsent_bytes(transport)) - self._unsent) >= PROGRESS:
                self._since, self._unsent = now, unsent
        return now - self._since

    @property
    def timeout(self) -> float:
        if self.request is None:
            return KEEP_ALIVE + 1 if self._has_asked else FIRST_REQUEST_TIMEOUT  # aiohttp closes an idle one cleanly
        return PROGRESS_TIMEOUT + 1 if self.is_receiving else PROGRESS_TIMEOUT  # a late body first gets its 408

    def cut(self) -> None:
        if self._socket_transport:
            frame_writer.cut(self._socket_transport)
        elif self.opening:
            self.opening.cancel()


class Connections:
    """Accepts at most `listener.max_sockets` connections at a time, so that the service has descriptors left."""

    def __init__(self, listener: Listener, server: web.Server, **options: Any) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        self._new_connection = functools.partial(Connection, server, self._forget, **options)
        self._open: set[Connection] = set()
        self._is_accepting = self._is_closed = self._has_warned = False
        self._sweep_timer: asyncio.TimerHandle | None = None
        listener.socket.setblocking(False)
        self._resume()

    def close(self) -> None:
        """Stop accepting, and cut the connections that aiohttp would not close at once."""
        self._pause()
        self._is_closed = True
        if self._sweep_timer:
            self._sweep_timer.cancel()
        for connection in list(self._open):
            if connection.request is not None or not connection.transport:
                connection.cut()

    def cut_slowest_request(self, waited_at_least: float) -> bool:
        """Cut the open request that has waited longest for its client, if longer than `waited_at_least`.

        Returns whether a request was cut.
        """
        now = time.monotonic()
        waits = {each: each.waited(now) for each in self._open if each.request is not None and each.is_known}
        slowest = max(waits, key=waits.__getitem__, default=None)
        if slowest is None or waits[slowest] <= waited_at_least:
            return False
        slowest.cut()
        self._forget(slowest)
        return True

    def _accept(self) -> None:
        self._sweep_timer = self._sweep_timer or self._loop.call_later(_SWEEP_INTERVAL, self._sweep)
        if len(self._open) >= self._listener.max_sockets:
            return self._pause()  # the new connection waits in the kernel's backlog
        for _ in range(min(_ACCEPTS_AT_ONCE, self._listener.max_sockets - len(self._open))):
            try:
                self._start(self._listener.socket.accept()[0])
            except BlockingIOError:
                break
            except ConnectionError:
                continue
            except OSError as error:  # something else has used up the descriptors or the memory
                if not self._has_warned:
                    log.warning("new connections have to wait: %s. Raise `ulimit -n`.", error.strerror)
                self._has_warned = True
                return self._pause()
        return None

    def _start(self, client: socket.socket) -> None:
        connection = self._new_connection()
        self._open.add(connection)

        def opened(task: asyncio.Task[Any]) -> None:
            if task.cancelled() or task.exception():  # such as a failed TLS handshake, which is not worth logging
                client.close()
                self._forget(connection)

        opening = self._loop.connect_accepted_socket(lambda: connection, client, ssl=self._listener.tls)
        connection.opening = self._loop.create_task(opening)
        connection.opening.add_done_callback(opened)

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._resume()

    def _resume(self) -> None:
        if not (self._is_accepting or self._is_closed):
            self._is_accepting = True
            self._loop.add_reader(self._listener.socket.fileno(), self._accept)

    def _pause(self) -> None:
        if self._is_accepting:
            self._is_accepting = False
            self._loop.remove_reader(self._listener.socket.fileno())

    def _sweep(self) -> None:
        """Cut connections that have timed out, and stalled ones that hold memory or a descriptor that others need."""
        now = time.monotonic()
        stalled = {each: waited for each in self._open if (waited := each.waited(now)) >= STALLED_AFTER}
        doomed = {each for each, waited in stalled.items() if waited > each.timeout}
        doomed.update(each for each, waited in stalled.items() if waited > IDLE_AFTER and each.holds_scarce_memory())
        if not self._is_accepting:  # new connections are waiting for a descriptor
            strangers_first = sorted(stalled, key=lambda each: (each.is_known, -stalled[each]))
            strangers = sum(not each.is_known for each in stalled)
            doomed.update(strangers_first[: strangers or len(stalled) // 2 + 1])
        for connection in doomed:
            connection.cut()
        self._resume()
        self._sweep_timer = self._loop.call_later(_SWEEP_INTERVAL, self._sweep) if self._open else None
