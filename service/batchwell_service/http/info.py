"""The informational routes: stream descriptions, bad samples, metrics and health."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
from aiohttp import web

from batchwell._transport.remote_stream import SAMPLE_DIGEST_HEADER
from batchwell._wire.address import MAX_POSITION
from batchwell.errors import ConfigError, Unavailable, no_address
from batchwell_service.http import bad_samples
from batchwell_service.http.body import read_json
from batchwell_service.http.query import Query, as_bad_request, to_number
from batchwell_service.metrics import forms, readings
from batchwell_service.metrics.monitor import HISTORY, Monitor
from batchwell_service.metrics.status import status
from batchwell_service.runs.run_store import Runs
from batchwell_service.streams.probes import build_one, probe_fields, sample_digest
from batchwell_service.streams.served_stream import ServedStream

_PROBE_TIME = 20.0  # seconds, after which a description is sent without its fields
_MAX_WAIT_REPORT = 1024
_METRIC_FORMATS: dict[str, tuple[Callable[[list[forms.Reading]], str], str]] = {
    "ndjson": (forms.as_lines, "application/x-ndjson"),
    "json": (forms.as_json, "application/json"),
    "readings": (json.dumps, "application/json"),  # read by the head of a Ray service
    "prometheus": (forms.as_prometheus, "text/plain; version=0.0.4; charset=utf-8"),
}

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class _WaitReport(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(min_length=1)]
    waited: _Seconds
    elapsed: _Seconds
    step: Annotated[int, msgspec.Meta(ge=0, lt=MAX_POSITION)] | None = None
    paused: _Seconds = 0.0


def metric_format(request: web.Request) -> str:
    with as_bad_request():
        format = Query(request.query.items(), ["format"]).one_of("format", _METRIC_FORMATS)
    accept = request.headers.get("Accept", "").replace(" ", "")
    is_scrape = "application/openmetrics-text" in accept or "text/plain;version=" in accept
    return format or ("prometheus" if is_scrape else "ndjson")


def metrics_response(format: str, found: Iterable[forms.Reading]) -> web.Response:
    render, kind = _METRIC_FORMATS[format]
    return web.Response(body=render(list(found)).encode(), headers={"Content-Type": kind})


async def alive(request: web.Request) -> web.Response:
    return web.json_response({"status": "alive"})


class InfoRoutes:
    def __init__(self, monitor: Monitor, runs: Runs) -> None:
        self._engine, self._monitor, self._runs = monitor.engine, monitor, runs

    async def ready(self, request: web.Request) -> web.Response:
        self._engine.check_serving()
        return web.json_response({"status": "ready"})

    async def streams(self, request: web.Request) -> web.Response:
        probe = self._wants_fields(request)
        return web.json_response(
            await asyncio.gather(*(self._describe(request, s, probe) for s in self._engine.streams.values()))
        )

    async def stream(self, request: web.Request) -> web.Response:
        probe = self._wants_fields(request)
        return web.json_response(await self._describe(request, self._engine.stream(request.match_info["name"]), probe))

    async def errors(self, request: web.Request) -> web.StreamResponse:
        self._engine.check_open()
        stream = self._engine.stream(request.match_info["name"])
        return await bad_samples.answer(request, stream.bad, stream.plan.origins)

    async def sample(self, request: web.Request) -> web.Response:
        """Say where a sample lies, and at which offsets an epoch serves it."""
        self._engine.check_serving()
        stream = self._engine.stream(request.match_info["name"])
        if stream.plan.is_generator:
            raise no_address(stream.name, "find a sample")
        with as_bad_request():
            given = Query(request.query.items(), ["epoch", "seed", "shuffle", "origin"])
            id, children = to_number("id", request.match_info["id"]), stream.plan.origins
            if ("origin" in request.query) != bool(children):
                raise ConfigError(
                    "origin names the child that an id belongs to. A mix needs it, and no other takes it."
                )
            origin, address = given.one_of("origin", children), given.address(stream, None, True)
        question = json.dumps([children.index(origin) if origin else 0, id])
        address = address._replace(series=address.series._replace(last="keep"))
        found = json.loads(await build_one(self._engine, stream, address, question, purpose="lookup"))
        return web.json_response(found | ({"origin": origin} if origin else {}))

    async def metrics(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._runs.read)
        return metrics_response(metric_format(request), readings.read(self._monitor, self._runs))

    async def status(self, request: web.Request) -> web.Response:
        try:
            self._engine.check_open()
        except Unavailable as error:
            if error.code != "starting":
                raise
            body = {"error": error.to_wire(), "progress": self._engine.starting.to_json()}
            return web.json_response(body, status=error.status, headers={"Retry-After": "1"})
        with as_bad_request():
            history = Query(request.query.items(), ["history"]).number("history", HISTORY)
        return web.json_response(status(self._monitor, history or 0))

    async def wait_report(self, request: web.Request) -> web.Response:
        """Record a trainer's report of how long it has waited for data."""
        wait_report = await read_json(
            request, _MAX_WAIT_REPORT, _WaitReport, "JSON with an id, and the seconds waited and elapsed"
        )
        self._engine.check_open()
        stream = self._engine.stream(request.match_info["name"])
        if trainer := stream.trainers.hear(wait_report.id, wait_report.step):
            waited = trainer.report(wait_report.waited, wait_report.elapsed, wait_report.paused, stream.meter)
            self._monitor.jobs.hear(trainer, stream.name, waited)
        stream.readers.hear(wait_report.id, time.monotonic())
        return web.Response(status=204)

    def _arena(self, request: web.Request) -> dict[str, Any] | None:
        """Return where a trainer on this machine can open the arena, or None for a remote client.

        The port lets the trainer check that no proxy is in between.
        """
        own, arena = request.get_extra_info("sockname"), self._engine.arena
        if not own or request.remote != own[0]:
            return None
        return {"pid": os.getpid(), "descriptor": arena.descriptor, "name": arena.name, "port": own[1]}

    def _wants_fields(self, request: web.Request) -> bool:
        self._engine.check_serving()
        with as_bad_request():
            return Query(request.query.items(), ["fields"]).flag("fields") is not False

    async def _describe(self, request: web.Request, stream: ServedStream, probe: bool) -> dict[str, Any]:
        if probe:
            with contextlib.suppress(ConfigError, TimeoutError):  # the error is reported when a batch is requested
                await asyncio.wait_for(probe_fields(self._engine, stream), _PROBE_TIME)
        feed = self._engine.feeds.get(stream.name)
        asked = (
            {"witness": await sample_digest(self._engine, stream)} if SAMPLE_DIGEST_HEADER in request.headers else {}
        )
        return (
            stream.describe()
            | asked
            | {
                "frame_limit": (feed or self._engine).frame_limit,
                "workers": self._engine.pool.size,
                "arena": self._arena(request),
                "verdict": self._monitor.verdict(stream)._asdict(),
            }
        )
