"""Reading a request's body from a client that may stall."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from batchwell.errors import RequestError

SILENCE = 30.0


async def pieces(request: web.Request) -> AsyncIterator[bytes]:
    content = request.content
    try:
        while not content.at_eof():
            async with asyncio.timeout(SILENCE):
                piece, _ = await content.readchunk()
            yield piece
    except TimeoutError:
        raise RequestError(f"no more of the request's body came for {SILENCE:g} s.", "body_timeout") from None
    except web.RequestPayloadError as error:
        raise RequestError(f"the request's body cannot be read: {error!s:.200}") from None


async def read_body(request: web.Request, limit: int) -> bytes:
    body = bytearray()
    if (request.content_length or 0) <= limit:
        async for piece in pieces(request):
            body += piece
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise RequestError(
        f"the request's body is over this route's limit of {limit} bytes. Send less at once.", "body_too_large"
    )
