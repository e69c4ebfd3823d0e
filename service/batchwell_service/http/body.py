"""Reads request bodies, with a timeout for clients that stall and a limit on the memory of all bodies together."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from aiohttp import web

from batchwell.errors import RequestError, Unavailable
from batchwell_service.http import connections
from batchwell_service.http.connections import Connection

T = TypeVar("T")

MAX_BUFFERED = 64 << 20
SMALL = 64 << 10  # a body or an answer up to this size does not count towards MAX_BUFFERED


class BufferBudget:
    """Limits the total size of the bodies and answers that are buffered whole. Batches and graphs have other limits."""

    def __init__(self) -> None:
        self._held, self._refused_at = 0, -math.inf

    def hold(self, request: web.Request, size: int) -> None:
        """Count `size` more bytes until the request's answer has been sent. Raises Unavailable if they do not fit."""
        if self._held and self._held + size > MAX_BUFFERED:
            self._refused_at = time.monotonic()
            raise Unavailable(
                f"other requests fill the service's {MAX_BUFFERED >> 20} MiB of buffers. Ask again shortly.",
                "overloaded",
            )
        self._held += size
        connection = Connection.of(request)
        connection.cleanup.callback(self._release, size)
        connection.holds_scarce_memory = lambda: time.monotonic() - self._refused_at < 1.0

    def _release(self, size: int) -> None:
        self._held -= size


BUDGET = web.AppKey("budget", BufferBudget)


async def pieces(request: web.Request) -> AsyncIterator[bytes]:
    """Yield the body's pieces as they arrive. Raises RequestError if the body is too slow or is malformed."""
    content, connection, loop = request.content, Connection.of(request), asyncio.get_running_loop()
    seconds = connections.PROGRESS_TIMEOUT
    deadline, arrived = loop.time() + seconds, 0
    connection.made_progress()
    try:
        while not content.at_eof():
            with connection.receiving():
                async with asyncio.timeout_at(deadline):
                    piece, _ = await content.readchunk()
            if (arrived := arrived + len(piece)) >= connections.PROGRESS:
                deadline, arrived = loop.time() + seconds, 0
                connection.made_progress()
            yield piece
    except TimeoutError:
        raise RequestError(
            f"under {connections.PROGRESS >> 10} KiB of the request's body came in {seconds:g} s.", "body_timeout"
        ) from None
    except web.RequestPayloadError as error:
        raise RequestError(f"the request's body cannot be read: {error!s:.200}") from None


async def read_body(request: web.Request, limit: int) -> bytes:
    body, counted = bytearray(), SMALL
    if (request.content_length or 0) <= limit:
        async for piece in pieces(request):
            body += piece
            if len(body) > limit:
                break
            if len(body) > counted:
                request.app[BUDGET].hold(request, len(body) + SMALL - counted)
                counted = len(body) + SMALL
        else:
            return bytes(body)
    raise RequestError(
        f"the request's body is over this route's limit of {limit} bytes. Send less at once.", "body_too_large"
    )


async def read_json(request: web.Request, limit: int, kind: type[T], form: str) -> T:
    """Read the body as JSON of type `kind`. `form` describes the expected body, for the error message."""
    try:
        return msgspec.json.decode(await read_body(request, limit), type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise RequestError(f"the body must be {form}: {error}.") from None
    except RecursionError:
        raise RequestError(f"the body must be {form}, and is nested too deeply.") from None
