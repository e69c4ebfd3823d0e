"""Reading a request's body from a client that may stall."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from aiohttp import web

from batchwell.errors import RequestError

T = TypeVar("T")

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


async def read_json(request: web.Request, limit: int, kind: type[T], form: str) -> T:
    """`form` says in words what the body must be."""
    try:
        return msgspec.json.decode(await read_body(request, limit), type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise RequestError(f"the body must be {form}: {error}.") from None
