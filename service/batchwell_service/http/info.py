"""The routes that describe: streams, bad samples, metrics and health."""

import asyncio
import contextlib
from typing import Any

from aiohttp import web

import batchwell
from batchwell.errors import ConfigError
from batchwell_service import metrics
from batchwell_service.engine import Engine
from batchwell_service.http.batches import as_bad_request
from batchwell_service.http.query import Query
from batchwell_service.probes import probe_fields
from batchwell_service.runs import Runs
from batchwell_service.streams import ServedStream

_PROBE_TIME = 20.0  # then a description goes out without its fields
_METRIC_FORMATS = {
    "ndjson": (metrics.as_lines, "application/x-ndjson"),
    "json": (metrics.as_json, "application/json"),
    "prometheus": (metrics.as_prometheus, "text/plain; version=0.0.4; charset=utf-8"),
}


class InfoRoutes:
    def __init__(self, engine: Engine, runs: Runs) -> None:
        self._engine, self._runs = engine, runs

    async def index(self, request: web.Request) -> web.Response:
        routes = ["v1/streams", "metrics", "healthz", "readyz"]
        return web.json_response({"service": "batchwell", "version": batchwell.__version__, "routes": routes})

    async def alive(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def ready(self, request: web.Request) -> web.Response:
        self._engine.check_serving()
        return web.json_response({"status": "ready"})

    async def streams(self, request: web.Request) -> web.Response:
        probe = self._wants_fields(request)
        return web.json_response(
            await asyncio.gather(*(self._describe(s, probe) for s in self._engine.streams.values()))
        )

    async def stream(self, request: web.Request) -> web.Response:
        probe = self._wants_fields(request)
        return web.json_response(await self._describe(self._engine.stream(request.match_info["name"]), probe))

    async def errors(self, request: web.Request) -> web.Response:
        self._engine.check_serving()
        with as_bad_request():
            Query(request.query.items(), ())
        return web.json_response(self._engine.stream(request.match_info["name"]).bad_listed)

    async def metrics(self, request: web.Request) -> web.Response:
        with as_bad_request():
            format = Query(request.query.items(), ["format"]).one_of("format", _METRIC_FORMATS)
        accept = request.headers.get("Accept", "").replace(" ", "")
        is_scrape = "application/openmetrics-text" in accept or "text/plain;version=" in accept
        render, kind = _METRIC_FORMATS[format or ("prometheus" if is_scrape else "ndjson")]
        return web.Response(
            body=render([*metrics.read(self._engine), *metrics.read_runs(self._runs)]).encode(),
            headers={"Content-Type": kind},
        )

    def _wants_fields(self, request: web.Request) -> bool:
        self._engine.check_serving()
        with as_bad_request():
            return Query(request.query.items(), ["fields"]).flag("fields") is not False

    async def _describe(self, stream: ServedStream, probe: bool) -> dict[str, Any]:
        if probe:
            with contextlib.suppress(ConfigError, TimeoutError):  # a batch of this stream will tell why
                await asyncio.wait_for(probe_fields(self._engine, stream), _PROBE_TIME)
        feed = self._engine.feeds.get(stream.name)
        return stream.describe() | {"frame_limit": (feed or self._engine).frame_limit}
