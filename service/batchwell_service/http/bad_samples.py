"""Answers a request for a stream's bad samples, for a single service and for the head of a Ray service."""

from collections.abc import Collection

from aiohttp import web

from batchwell.errors import ConfigError
from batchwell_service.http.connections import Connection
from batchwell_service.http.query import Query, as_bad_request
from batchwell_service.streams.bad_samples import FIRST, BadSamples, exclude_file

TOTAL_HEADER = "Batchwell-Total"
MAX_PAGE = 2000

_MAX_SEARCH = 200


async def answer(request: web.Request, samples: BadSamples, children: Collection[str]) -> web.StreamResponse:
    """`children` are those of a mix."""
    with as_bad_request():
        given = Query(request.query.items(), ["search", "origin", "offset", "limit", "format"])
        is_file, origin = given.one_of("format", ["json", "exclude"]) == "exclude", given.one_of("origin", children)
        offset, limit = given.number("offset") or 0, given.number("limit", MAX_PAGE)
        if len(search := request.query.get("search", "")) > _MAX_SEARCH:
            raise ConfigError(f"search has {len(search)} characters; the limit is {_MAX_SEARCH}.")
        if is_file and children and not origin:
            raise ConfigError("a mix excludes by child, with a file for each. Name the child with origin.")
        if is_file and (offset or limit is not None):
            raise ConfigError("format=exclude gives all samples, so it takes no offset and no limit.")
    found = await samples.find(search, origin)
    headers = {TOTAL_HEADER: str(len(found)), "X-Content-Type-Options": "nosniff"}
    if not is_file:
        page = found[offset : offset + (FIRST if limit is None else limit)]
        return web.json_response([bad.to_json() for bad in page], headers=headers)
    response = web.StreamResponse(headers=headers | {"Content-Type": "text/plain; charset=utf-8"})
    await response.prepare(request)
    async for part in exclude_file(found):
        if request.method == "HEAD":
            break
        await response.write(part)
        Connection.of(request).made_progress()
    return response
