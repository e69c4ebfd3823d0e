"""Files on a web server, and the index pages of its folders."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from html.parser import HTMLParser
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin
from urllib.request import getproxies

import aiohttp
from yarl import URL

from batchwell.errors import ConfigError
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.stores.base import (
    CONCURRENCY,
    Answer,
    Entry,
    FsspecStore,
    range_header,
    range_unless_whole,
    time_limit,
    to_stamp,
)

T = TypeVar("T")

MAX_PAGE = 256 << 20
_BARE_URL = re.compile(r"https?://[^\s\"'<>]+")


class WebStore(FsspecStore):
    """A store for HTTP and HTTPS.

    fsspec creates the session from the user's `options`. This class sends the requests itself, because fsspec's
    requests rewrite signed URLs.
    """

    refusal_advice = (
        "A signed link may have expired. If the server wants a login, set "
        'options = { headers = { Authorization = "Bearer ..." } }.'
    )

    def __init__(self, scheme: str, options: Mapping[str, Any], retry: float) -> None:
        # `trust_env` obeys HTTPS_PROXY, but reads the environment for every request, so it is set only where needed.
        # Turning `requote_redirect_url` off keeps the signature in a redirect's URL intact.
        has_proxy = not getproxies().keys().isdisjoint({"http", "https"})
        client = {"trust_env": has_proxy, "requote_redirect_url": False, **options.get("client_kwargs", {})}
        super().__init__(scheme, {**options, "client_kwargs": client}, retry)
        self._slots = asyncio.Semaphore(CONCURRENCY)

    def children(self, url: str) -> list[Entry]:
        base, page = self._run(self._page, time_limit(16 << 20), f"{url}/")
        links = _Links()
        links.feed(page)
        entries = {}
        for link in [*links.found, *_BARE_URL.findall(page)]:
            with contextlib.suppress(ValueError):  # the link is not a valid URL
                target = unquote(urljoin(base, link).partition("#")[0])
                if "?" not in link and (name := target.removeprefix(unquote(base))) != target:
                    entries[name] = Entry(name.rstrip("/"), name.endswith("/"))
        return list(entries.values())

    def stamp(self, url: str) -> Stamp | None:
        return self._run(self._stamp, time_limit(), url)

    def read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        return self._run(self._read, time_limit(size), url, start, size, expected)

    def start_read(self, url: str, start: int, size: int, expected: Stamp) -> Future[Answer] | None:
        async def read() -> Answer:
            async with self._slots, asyncio.timeout(time_limit(size)):
                data, stamp = await self._read(url, start, size, expected)
                return data, stamp or await self._stamp(url)

        return None if time.monotonic() < self._not_before else asyncio.run_coroutine_threadsafe(read(), self.fs.loop)

    def _run(self, request: Callable[..., Awaitable[T]], timeout: float, *args: Any) -> T:
        from fsspec.asyn import sync

        result: T = sync(self.fs.loop, request, *args, timeout=timeout)
        return result

    @contextlib.asynccontextmanager
    async def _request(self, method: str, url: str, **headers: str) -> AsyncIterator[aiohttp.ClientResponse]:
        options = dict(self.fs.kwargs)
        # A range counts stored bytes, so nothing may be compressed on the way, or decompressed on arrival.
        options["headers"] = {**options.get("headers", {}), **headers, "Accept-Encoding": "identity"}
        options["auto_decompress"] = url.endswith("/")
        session = await self.fs.set_session()
        async with session.request(method, _encoded(url), **options) as response:
            if response.status in (404, 410):
                raise FileNotFoundError(url)
            if response.status != 416:
                response.raise_for_status()
            yield response

    async def _page(self, url: str) -> tuple[str, str]:
        """Fetch an index page. Returns its URL after any redirect, and its text."""
        async with self._request("GET", url) as response:
            data = bytearray()
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > MAX_PAGE:
                    raise ConfigError(f"{url} is no folder's index page: it has over {MAX_PAGE >> 20} MiB.")
        page = data.decode(errors="replace")
        # aiohttp detects truncation only with a Content-Length or chunked encoding. Otherwise the HTML must show it.
        has_no_end = "Content-Length" not in response.headers and "Transfer-Encoding" not in response.headers
        if has_no_end and (not page or ("<html" in page.lower() and "</html>" not in page.lower())):
            raise ConnectionError("the index page has no stated length, and ended before its </html>")
        return urljoin(str(response.url), "."), page

    async def _stamp(self, url: str) -> Stamp | None:
        if "?" not in url:  # a link is signed for one method, which is GET
            try:
                async with self._request("HEAD", url) as response:
                    if response.url.path.endswith("/"):
                        return None
                    if stamp := _stamp_in(response):
                        return stamp
            except aiohttp.ClientResponseError as error:
                if error.status not in (400, 403, 405, 501):  # statuses with which some servers refuse any HEAD
                    raise
        async with self._request("GET", url, Range=range_header(0, 1)) as response:
            if (stamp := _stamp_in(response)) is None and not response.url.path.endswith("/"):
                raise ConfigError(f"the server of {url} does not tell the file's size. Copy the file.")
            return stamp

    async def _read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        wanted = range_unless_whole(start, size, expected)
        async with self._request("GET", url, **wanted) as response:
            stamp = _stamp_in(response)
            if stamp and stamp.size != expected.size:
                return b"", stamp
            if response.status == 416:
                return b"", None
            if wanted and response.status != 206:
                raise ConfigError(f"the server of {url} ignores ranges. Copy the file, or use a server that has them.")
            if wanted and not response.headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-"):
                raise ConnectionError(f"the answer has the {response.headers['Content-Range']}, not those from {start}")
            # A response may omit the header that the version came from. A different stamp then proves no change.
            return await response.read(), stamp if stamp == expected or "ETag" in response.headers else None


def _encoded(url: str) -> URL:
    """Build the URL to send.

    The path is quoted where needed, but the query is kept, since a signature depends on it.
    """
    address, mark, query = url.partition("?")
    scheme, _, rest = address.partition("://")
    host, slash, path = rest.partition("/")
    path = quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", path), "/%:@&=+$,;!*'()~")
    query = quote(query, "!#$%&'()*+,/:;=?@[]~")
    return URL(f"{str(URL(f'{scheme}://{host}')).rstrip('/')}{slash}{path}{mark}{query}", encoded=True)


def _stamp_in(response: aiohttp.ClientResponse) -> Stamp | None:
    headers = response.headers
    size = headers.get("Content-Length", "") if response.status == 200 else headers.get("Content-Range", "")
    if not (size := size.rpartition("/")[2]).isdigit():
        return None
    return to_stamp(int(size), headers.get("ETag") or headers.get("Last-Modified"))


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if tag == "a" and name == "href" and value]
