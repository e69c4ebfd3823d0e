"""The HTTP front: what every request must pass, and the end of the connections."""

import asyncio
import logging
from collections.abc import Awaitable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from batchwell.errors import Error, RequestError, ServiceError, Unavailable
from batchwell_service.config import Server
from batchwell_service.http import sink
from batchwell_service.http.access import Access, is_open
from batchwell_service.listener import Listener

log = logging.getLogger("batchwell")

MAX_BODY = 1 << 20  # where none is wanted; each POST route has its own limit
MAX_LINE = 8190  # the request line, and each header
MAX_HEADERS = 128
KEEP_ALIVE = 75.0


def _is_ours(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its text, which may hold a token. Its sender gets a 400."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


def _error_response(error: Error, path: str) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
    wire = error.to_wire()
    is_inference = path == "/v2" or path.startswith("/v2/")  # that protocol's errors are plain text
    body = {"error": wire["message"] if is_inference else wire}
    response = web.json_response(body, status=error.status, headers=headers.get(error.status))
    if error.code in ("too_many_connections", "body_too_large", "body_timeout"):
        response.force_close()
    return response


class Front:
    def __init__(self, routes: list[web.RouteDef], server: Server, listener: Listener) -> None:
        self._listener = listener
        self._access = Access(server, listener.token, listener.on_loopback)
        self._open = 0  # requests, other than health checks and metrics
        self._none_open = asyncio.Event()
        self._none_open.set()

        @web.middleware
        def guard(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
            return self._guard(request, handler)

        app = web.Application(middlewares=[guard])
        app.add_routes(routes)
        logger = logging.getLogger("batchwell.http")
        logger.addFilter(_is_ours)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,  # a trainer that leaves frees its queue at once
            access_log=None,
            logger=logger,
            keepalive_timeout=KEEP_ALIVE,
            max_line_size=MAX_LINE,
            max_field_size=MAX_LINE,
            max_headers=MAX_HEADERS,
            shutdown_timeout=0.1,
        )

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener.socket, ssl_context=self._listener.tls, backlog=1024).start()

    async def drained(self) -> None:
        await self._none_open.wait()

    async def stop(self) -> None:
        if self._open and self._runner.server:
            for connection in self._runner.server.connections:
                if connection.transport:
                    sink.cut(connection.transport)
        await self._runner.cleanup()

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        path = request.path
        try:
            self._access.check(path, request.headers)
            if request.method != "POST" and (request.content_length or 0) > MAX_BODY:
                message = f"the request body has {request.content_length} bytes; the limit is {MAX_BODY}."
                raise RequestError(message, "body_too_large")
            if is_open(path) or path in ("/metrics", "/v1/status"):
                return await handler(request)
            self._count_in()
            try:
                return await handler(request)
            finally:
                # The same task has yet to send the response, and a stop must wait for that too.
                asyncio.current_task().add_done_callback(self._count_out)  # type: ignore[union-attr]
        except web.HTTPNotFound:
            fix = "Give a Loader the stream's name apart from its url" if "/v1/" in path[1:] else "See /v1/streams"
            failure: Error = RequestError(f"there is no route {path!r:.200}. {fix}.", "not_found")
        except web.HTTPMethodNotAllowed as error:
            allowed = sorted(error.allowed_methods - {"HEAD"})
            failure = RequestError(
                f"this route takes {' or '.join(allowed)}, not {request.method}.", "method_not_allowed"
            )
            response = _error_response(failure, path)
            response.headers["Allow"] = ", ".join(allowed)
            return response
        except Error as error:
            failure = error
        except ConnectionError:
            return web.Response(status=499)  # nobody is left to read it
        except Exception as error:
            log.exception("a request failed")
            if request.writer.output_size and request.transport:
                sink.cut(request.transport)
            failure = ServiceError(f"the service failed with {type(error).__name__}. Its log has the traceback.")
        return _error_response(failure, path)

    def _count_in(self) -> None:
        if self._open >= self._listener.connections:
            raise Unavailable(
                f"the service has {self._open} connections open, its limit. Close some, or raise server.connections "
                "and `ulimit -n`.",
                "too_many_connections",
            )
        self._open += 1
        self._none_open.clear()

    def _count_out(self, task: object) -> None:
        self._open -= 1
        if not self._open:
            self._none_open.set()
