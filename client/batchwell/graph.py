"""Graph and AsyncGraph: a request goes in as a dict, and the answer comes back as one."""

import asyncio
import functools
import http.client
import io
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from batchwell._transport.endpoint import Endpoint, check_timeout, fill, read_body
from batchwell._transport.http_client import NOT_TAKEN, HttpClient, gave_up, pauses, unanswered
from batchwell._wire.frame import read_frame
from batchwell._wire.message import Packed, pack_message, to_message, unpack_message
from batchwell.errors import ConfigError

if TYPE_CHECKING:
    import aiohttp

_AT_ONCE = 1 << 20  # aiohttp warns of larger bytes, and wants a file
_HEADERS = {"Content-Type": "application/octet-stream"}


class _BaseGraph:
    def __init__(
        self,
        url: str,
        name: str,
        *,
        token: str | None = None,
        timeout: float = 60.0,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"name is {name!r}; it must be a graph's name.")
        self._endpoint, self._timeout = Endpoint(url, token, ca), check_timeout(timeout)
        self._path = f"/v1/graphs/{quote(name, safe='')}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_endpoint", "_timeout", "_path")}  # and no connection


def _pack(request: Mapping[str, Any]) -> Packed:
    if not isinstance(request, Mapping):
        raise ConfigError(f"a request is a dict, not {request!r:.80}. Name its fields, as in {{'image': pixels}}.")
    try:
        return pack_message(request)
    except ValueError as error:
        raise ConfigError(f"the request cannot be sent: {error}.") from None


def _read_answer(response: http.client.HTTPResponse) -> dict[str, Any]:
    return to_message(read_frame(functools.partial(fill, response)))


class Graph(_BaseGraph):
    """One graph of a service. Threads may share it."""

    @functools.cached_property
    def _caller(self) -> HttpClient:
        return HttpClient(self._endpoint, self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __call__(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return self._caller.ask("POST", self._path, _read_answer, _HEADERS, _pack(request).parts)

    def describe(self) -> dict[str, Any]:
        """Its nodes and edges."""
        description: dict[str, Any] = json.loads(self._caller.ask("GET", self._path, read_body))
        return description

    def close(self) -> None:
        self._caller.close()


class AsyncGraph(_BaseGraph):
    """A Graph for `async with` and `await`. Cancelling a call frees its place in the graph."""

    _session: "aiohttp.ClientSession | None" = None
    _loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.close()

    async def __call__(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return unpack_message(await self._ask("POST", _pack(request).join()))

    async def describe(self) -> dict[str, Any]:
        description: dict[str, Any] = json.loads(await self._ask("GET", None))
        return description

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _ask(self, method: str, body: bytes | None) -> bytes:
        import aiohttp

        endpoint, waits, loop = self._endpoint, pauses(self._timeout), asyncio.get_running_loop()
        if self._session and self._loop is not loop:
            raise ConfigError("this AsyncGraph is open in another event loop. Use `async with` inside each one.")
        self._loop = loop
        self._session = session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=endpoint.tls or True),
            timeout=aiohttp.ClientTimeout(),
            headers=endpoint.headers | _HEADERS,
        )
        while True:
            payload = io.BytesIO(body) if body and len(body) > _AT_ONCE else body
            try:
                async with (
                    asyncio.timeout(self._timeout),
                    session.request(method, endpoint.url + self._path, data=payload, allow_redirects=False) as response,
                ):
                    answer = await response.read()
            except aiohttp.ClientSSLError as error:
                raise ConfigError(f"no TLS with {endpoint.url}: {error}. Check its scheme, and ca=.") from None
            except aiohttp.ClientConnectorError as error:
                last: Exception = error
            except (aiohttp.ClientError, OSError) as error:
                raise unanswered(endpoint.url, self._timeout, error) from None
            else:
                if response.status == 200:
                    return answer
                last = endpoint.refusal(self._path, response.status, answer)
                if response.status not in NOT_TAKEN:
                    raise last
            if (pause := next(waits, None)) is None:
                raise gave_up(endpoint.url, self._timeout, last)
            await asyncio.sleep(pause)
