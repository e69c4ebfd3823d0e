"""Graph and AsyncGraph: clients for a service's inference graphs. Requests and answers are dicts."""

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

_MAX_BYTES_BODY = 1 << 20  # aiohttp warns about a larger `bytes` body, and wants a file object instead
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
        return {name: vars(self)[name] for name in ("_endpoint", "_timeout", "_path")}  # connections are left out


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
    """A client for one inference graph of a service. Call it with a dict to get the graph's answer.

    Threads may share one Graph. It connects on first use, and reuses its connections until it is closed.

    Example::

        with batchwell.Graph("http://127.0.0.1:8470", "classify") as classify:
            answer = classify({"image": Path("cat.jpg").read_bytes()})

    Args:
        url: The service's URL, which may have a path prefix.
        name: The graph's name in the service's config.
        token: The service's access token. Defaults to the environment variable BATCHWELL_TOKEN.
        timeout: Seconds to keep retrying when the service is unreachable, starting or overloaded. It also limits the
            wait for an answer.
        ca: The path of a PEM file with the certificate authority to trust for https. Defaults to the system's.

    Raises:
        ConfigError: An argument is invalid.
    """

    @functools.cached_property
    def _caller(self) -> HttpClient:
        return HttpClient(self._endpoint, self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __call__(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send one request through the graph, and wait for its answer.

        Args:
            request: A dict of arrays, tensors, PIL images, numbers, text, bytes, None, and lists and dicts of these.

        Returns:
            The output of the graph's last node, as a dict. Its arrays are NumPy arrays.

        Raises:
            ConfigError: `request` is not a dict, or holds a value that cannot be sent.
            NodeError: A node failed on this request.
            RequestError: The service refused the request, for example for an unknown graph or a wrong token.
            Unavailable: The service did not accept or answer the request within `timeout`, or the connection broke. A
                request that may have run is never sent again.
        """
        return self._caller.ask("POST", self._path, _read_answer, _HEADERS, _pack(request).parts)

    def describe(self) -> dict[str, Any]:
        """Return the service's description of the graph, a dict that includes its `nodes` and `edges`."""
        description: dict[str, Any] = json.loads(self._caller.ask("GET", self._path, read_body))
        return description

    def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        self._caller.close()


class AsyncGraph(_BaseGraph):
    """A `Graph` for asyncio. Cancelling a call frees its place in the graph.

    An open AsyncGraph belongs to one event loop, whose tasks may share it. The arguments `url`, `name`, `token`,
    `timeout` and `ca` are those of `Graph`, which describes each of them.

    Example::

        async with batchwell.AsyncGraph("http://127.0.0.1:8470", "classify") as classify:
            answers = await asyncio.gather(*(classify({"image": image}) for image in images))
    """

    _session: "aiohttp.ClientSession | None" = None
    _loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.close()

    async def __call__(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send `request` through the graph and return its answer. See `Graph.__call__` for the values and errors.

        Also raises ConfigError if this client is still open in another event loop.
        """
        return unpack_message(await self._ask("POST", _pack(request).join()))

    async def describe(self) -> dict[str, Any]:
        """Return the service's description of the graph, a dict that includes its `nodes` and `edges`."""
        description: dict[str, Any] = json.loads(await self._ask("GET", None))
        return description

    async def close(self) -> None:
        """Close the connections. A later call opens new ones, and may come from another event loop."""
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
            payload = io.BytesIO(body) if body and len(body) > _MAX_BYTES_BODY else body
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
