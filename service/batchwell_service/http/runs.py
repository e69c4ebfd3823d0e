"""The routes for runs, which store what trainers report and read it back."""

import asyncio
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import msgspec
from aiohttp import web

from batchwell._wire.points import MAX_NAME, MAX_PICTURE, MAX_POINTS_BODY, REPORTER_HEADER, check_run_name
from batchwell.errors import ConfigError, RequestError, printable
from batchwell_service.http.body import read_body, read_json
from batchwell_service.http.connections import Connection
from batchwell_service.http.query import Query, as_bad_request
from batchwell_service.runs.charts import UNITS, ChartCache, Charts, Zoom
from batchwell_service.runs.formats import check_picture, parse_entries, parse_lines
from batchwell_service.runs.run_files import Run
from batchwell_service.runs.run_store import Runs

_PIECE = 256 << 10
_MAX_SERIES_BODY = 16 << 10

_Scalar = int | bool | Annotated[str, msgspec.Meta(max_length=128)]


class RunRoutes:
    def __init__(self, runs: Runs) -> None:
        self._runs, self._charts = runs, ChartCache()
        # One thread for all charts, so that long runs never occupy the threads that store reports.
        self._chart_thread = ThreadPoolExecutor(1, "batchwell-charts")

    async def all(self, request: web.Request) -> web.Response:
        with as_bad_request():
            limit = Query(request.query.items(), ["limit"]).number("limit")

        def listing() -> str:
            self._runs.read()
            # One run at a time, since a single call of the encoder would keep the event loop waiting for the GIL.
            return "[" + ", ".join(json.dumps(run.headline()) for run in self._runs.recent()[:limit]) + "]"

        return web.json_response(text=await asyncio.to_thread(listing))

    async def one(self, request: web.Request) -> web.Response:
        run = await self._find(request)
        await asyncio.to_thread(run.refresh_details)
        return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(run.describe())))

    async def points(self, request: web.Request) -> web.StreamResponse:
        run = await self._find(request)
        with as_bad_request():
            given = Query(request.query.items(), ["format", "after"])
            is_array = given.one_of("format", ["ndjson", "json"]) == "json"
            at, end = given.number("after") or 0, run.size
        response = web.StreamResponse(
            headers={"Content-Type": "application/json" if is_array else "application/x-ndjson"}
        )
        if 0 < at < end:  # move forward to the start of a line
            at += (await asyncio.to_thread(_read, run, at - 1, _PIECE)).find(b"\n")
        response.headers["Batchwell-After"] = str(at)
        await response.prepare(request)
        await response.write(b"[" if is_array else b"")
        while at < end and (piece := await asyncio.to_thread(_read, run, at, min(_PIECE, end - at))):
            at += len(piece)
            await response.write((piece if at < end else piece.rstrip()).replace(b"\n", b",") if is_array else piece)
            Connection.of(request).made_progress()
        await response.write_eof(b"]" if is_array else b"")
        return response

    async def charts(self, request: web.Request) -> web.Response:
        with as_bad_request():
            given = Query(request.query.items(), ["filter", "start", "unit", "from", "to"])
            zoom = Zoom(given.one_of("unit", UNITS), given.number("from"), given.number("to"))
            text, start = request.query.get("filter", ""), given.number("start") or 0
            if zoom.low is not None and zoom.high is not None and zoom.low > zoom.high:
                raise ConfigError(f"from is {zoom.low}, which is past to, {zoom.high}.")
        return await self._ask_charts(
            request, lambda charts: {"read": charts.read_on()} | charts.page(text, start, zoom)
        )

    async def batches(self, request: web.Request) -> web.Response:
        with as_bad_request():
            before = Query(request.query.items(), ["metric", "point", "before"]).number("before") or 0
            metric, point = request.query.get("metric"), request.query.get("point", "")
            if not (metric and re.fullmatch(r"-?[0-9]{1,16}", point)):
                raise ConfigError("this route needs a `metric`, and the id of a `point` from the run's charts.")
        return await self._ask_charts(request, lambda charts: charts.origin(metric, int(point), before))

    async def _ask_charts(self, request: web.Request, ask: Callable[[Charts], dict[str, Any]]) -> web.Response:
        run = await self._find(request)
        body = await asyncio.get_running_loop().run_in_executor(
            self._chart_thread, lambda: msgspec.json.encode(ask(self._charts.of(run)))
        )
        return web.Response(body=body, content_type="application/json")

    async def picture(self, request: web.Request) -> web.StreamResponse:
        run, file = await self._find(request), request.match_info["file"]
        if file not in run.pictures:
            await asyncio.to_thread(run.refresh_details)
        if file not in run.pictures:
            raise RequestError(f"run {run.name!r} has no picture {file!r:.80}.", "not_found")
        return web.FileResponse(run.picture_folder / file, headers={"X-Content-Type-Options": "nosniff"})

    async def add_points(self, request: web.Request) -> web.Response:
        name = _name(request)
        points = await asyncio.to_thread(parse_lines, await read_body(request, MAX_POINTS_BODY))
        await asyncio.to_thread(lambda: self._runs.open(name).append(points, reload=self._runs.reloaded))
        return web.json_response({"stored": len(points)})

    async def add_entries(self, request: web.Request) -> web.Response:
        name = _name(request)
        entries = await asyncio.to_thread(parse_entries, await read_body(request, MAX_POINTS_BODY))
        await asyncio.to_thread(lambda: self._runs.open(name).append(entries=entries, reload=self._runs.reloaded))
        return web.json_response({"stored": len(entries)})

    async def add_picture(self, request: web.Request) -> web.Response:
        name, png = _name(request), await read_body(request, MAX_PICTURE)
        with as_bad_request():
            given = Query(request.query.items(), ["epoch", "step"])
            places = [(kind, number) for kind in ("epoch", "step") if (number := given.number(kind)) is not None]
            if len(places) != 1:
                raise ConfigError("a picture needs either the parameter epoch or step.")
        check_picture(png)
        reporter = printable(request.headers.get(REPORTER_HEADER, "")[:MAX_NAME])
        file = await asyncio.to_thread(lambda: self._runs.open(name).add_picture(*places[0], png, reporter))
        return web.json_response({"file": file})

    async def add_series(self, request: web.Request) -> web.Response:
        name, form = _name(request), "a JSON object of a batch route's parameters"
        series = await read_json(request, _MAX_SERIES_BODY, dict[str, _Scalar | list[str]], form)
        await asyncio.to_thread(lambda: self._runs.open(name).add_series(series))
        return web.json_response({})

    async def _find(self, request: web.Request) -> Run:
        return await asyncio.to_thread(self._runs.__getitem__, _name(request))


def _name(request: web.Request) -> str:
    with as_bad_request():
        return check_run_name(request.match_info["run"])


def _read(run: Run, at: int, size: int) -> bytes:
    try:
        with open(run.log, "rb") as file:
            file.seek(at)
            return file.read(size)
    except FileNotFoundError:
        return b""
