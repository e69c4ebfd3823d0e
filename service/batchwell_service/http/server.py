"""The HTTP server: the checks that every request passes, error responses, and shutdown."""

import asyncio
import logging
from collections.abc import Awaitable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from batchwell.errors import Error, RequestError, ServiceError, Unavailable
from batchwell_service.config.settings import Server
from batchwell_service.http import body
from batchwell_service.http.access import Access, is_open
from batchwell_service.http.connections import STALLED_AFTER, Connection, Connections
from batchwell_service.http.listener import Listener

log = logging.getLogger("batchwell")

MAX_BODY = 1 << 20  # for routes that take no body; each POST route has its own limit
MAX_LINE = 8190  # the request line, and each header
MAX_HEADERS = 128


def _is_ours(record: logging.LogRecord) -> bool:
    """Filter out aiohttp's logs of lost connections and malformed requests.

    The log of a malformed request quotes its text, which may hold a token. The sender still gets a 400.
    """
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


def _error_response(error: Error, path: str) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
    wire = error.to_wire()
    is_inference = path == "/v2" or path.startswith("/v2/")  # that protocol gives an error as a string
    content = {"error": wire["message"] if is_inference else wire}
    response = web.json_response(content, status=error.status, headers=headers.get(error.status))
    if error.code in ("too_many_connections", "body_too_large", "body_timeout"):
        response.force_close()
    return response


class HttpServer:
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
        app[body.BUDGET] = body.BufferBudget()
        # With handler_cancellation, a trainer that leaves frees its queue at once.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self) -> None:
        await self._runner.setup()
        assert self._runner.server
        logger = logging.getLogger("batchwell.http")
        logger.addFilter(_is_ours)
        limits = {"max_line_size": MAX_LINE, "max_field_size": MAX_LINE, "max_headers": MAX_HEADERS}
        self._connections = Connections(self._listener, self._runner.server, access_log=None, logger=logger, **limits)

    async def drained(self) -> None:
        await self._none_open.wait()

    async def stop(self) -> None:
        self._connections.close()
        await self._runner.cleanup()

    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = Connection.of(request)
        connection.begin(request)
        self._access.check(request.path, request.headers)
        if request.method != "POST" and (request.content_length or 0) > MAX_BODY:
            message = f"the request body has {request.content_length} bytes; the limit is {MAX_BODY}."
            raise RequestError(message, "body_too_large")
        if is_open(request.path):
            return await handler(request)
        if request.path not in ("/metrics", "/v1/status"):
            self._count_in(request)
            connection.cleanup.callback(self._count_out)
        connection.is_known = True
        response = await handler(request)
        # Only a GET may be refused after its handler has run, because repeating a GET has no side effects.
        if (
            request.method == "GET"
            and isinstance(response, web.Response)
            and (response.content_length or 0) > body.SMALL
        ):
            request.app[body.BUDGET].hold(request, response.content_length or 0)
        return response

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Handle a request, and turn every failure into an error response."""
        path = request.path
        try:
            return await self._handle(request, handler)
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
            return web.Response(status=499)  # the client has gone, so nobody reads this
        except Exception as error:
            log.exception("a request failed")
            failure = ServiceError(f"the service failed with {type(error).__name__}. Its log has the traceback.")
        if request.writer.output_size:  # the answer has started, so only a cut can show that it is incomplete
            Connection.of(request).cut()
        return _error_response(failure, path)

    def _count_in(self, request: web.Request) -> None:
        # At the limit, a GET may displace any request that waits for its client, but an upload only a stalled one.
        min_wait = STALLED_AFTER if request.body_exists else 0.0
        if self._open >= self._listener.connections and not self._connections.cut_slowest_request(min_wait):
            raise Unavailable(
                f"the service has {self._open} connections open, its limit. Close some, or raise server.connections "
                "and `ulimit -n`.",
                "too_many_connections",
            )
        self._open += 1
        self._none_open.clear()

    def _count_out(self) -> None:
        self._open -= 1
        if not self._open:
            self._none_open.set()
