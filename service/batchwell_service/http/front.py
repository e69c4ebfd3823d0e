"""The HTTP front: routes, what every request must pass, and the end of the connections."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from batchwell.errors import Error, RequestError, ServiceError, Unavailable
from batchwell_service.engine import Engine
from batchwell_service.http import sink
from batchwell_service.http.access import OPEN_PATHS, Access
from batchwell_service.http.batches import BatchRoutes
from batchwell_service.http.info import InfoRoutes
from batchwell_service.listener import Listener

log = logging.getLogger("batchwell")

MAX_BODY = 1 << 20
MAX_LINE = 8190  # the request line, and each header
MAX_HEADERS = 128
KEEP_ALIVE = 75.0


def _is_ours(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its text, which may hold a token. Its sender gets a 400."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


def _error_response(error: Error) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "GET"}, 503: {"Retry-After": "1"}}
    return web.json_response({"error": error.to_wire()}, status=error.status, headers=headers.get(error.status))


class Front:
    def __init__(self, engine: Engine, listener: Listener) -> None:
        self._listener = listener
        self._access = Access(engine.config.server, listener.token, listener.on_loopback)
        self._open = 0  # requests, other than health checks and metrics
        self._none_open = asyncio.Event()
        self._none_open.set()
        batches, info = BatchRoutes(engine), InfoRoutes(engine)
        app = web.Application(middlewares=[web.middleware(lambda request, handler: self._guard(request, handler))])
        routes: dict[str, Handler] = {
            "/": info.index,
            "/healthz": info.alive,
            "/readyz": info.ready,
            "/metrics": info.metrics,
            "/v1/streams": info.streams,
            "/v1/streams/{name}": info.stream,
            "/v1/streams/{name}/errors": info.errors,
            "/v1/streams/{name}/batch": batches.one,
            "/v1/streams/{name}/batches/{step}": batches.one,
            "/v1/streams/{name}/batches": batches.many,
            "/v1/streams/{name}/ws": batches.websocket,
        }
        for path, handler in routes.items():
            app.router.add_get(path, handler, allow_head=getattr(handler, "__self__", None) is info)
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
        try:
            self._access.check(request.path, request.headers)
            if (request.content_length or 0) > MAX_BODY:
                message = f"the request body has {request.content_length} bytes; the limit is {MAX_BODY}."
                raise RequestError(message, "body_too_large")
            if request.path in OPEN_PATHS or request.path == "/metrics":
                return await handler(request)
            with self._counted():
                return await handler(request)
        except web.HTTPNotFound:
            failure: Error = RequestError(f"there is no route {request.path!r:.200}. See /v1/streams.", "not_found")
        except web.HTTPMethodNotAllowed:
            failure = RequestError(f"this route takes GET, not {request.method}.", "method_not_allowed")
        except Error as error:
            failure = error
        except ConnectionError:
            return web.Response(status=499)  # nobody is left to read it
        except Exception as error:
            log.exception("a request failed")
            if request.writer.output_size and request.transport:
                sink.cut(request.transport)
            failure = ServiceError(f"the service failed with {type(error).__name__}. Its log has the traceback.")
        response = _error_response(failure)
        if failure.code in ("too_many_connections", "body_too_large"):
            response.force_close()
        return response

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        if self._open >= self._listener.connections:
            raise Unavailable(
                f"the service has {self._open} connections open, its limit. Close some, or raise server.connections "
                "and `ulimit -n`.",
                "too_many_connections",
            )
        self._open += 1
        self._none_open.clear()
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                self._none_open.set()
