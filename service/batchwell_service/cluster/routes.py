"""The routes of the head, the address in front of the replicas. Trainers' batches never pass through it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

import batchwell
from batchwell._transport.remote_stream import MAX_REPLICAS
from batchwell._wire.history import HISTORY_HEADER
from batchwell.errors import Unavailable
from batchwell_service.cluster import merge
from batchwell_service.cluster.bad_samples import GatheredBadSamples
from batchwell_service.cluster.fleet import WITH_SAMPLE_DIGEST, Fleet, Member
from batchwell_service.cluster.shipment import Shipment
from batchwell_service.http import bad_samples
from batchwell_service.http.body import SMALL, pieces, read_json
from batchwell_service.http.connections import Connection
from batchwell_service.http.info import metric_format, metrics_response
from batchwell_service.http.query import Query, as_bad_request
from batchwell_service.http.routes import is_dry_run, shared_routes
from batchwell_service.metrics.forms import Reading, Scope
from batchwell_service.metrics.monitor import HISTORY
from batchwell_service.metrics.readings import read_runs
from batchwell_service.runs.run_store import Runs
from batchwell_workers.graphs.inference import JSON_LENGTH

_PASSED_ON = ("Content-Type", "Content-Length", "Retry-After", JSON_LENGTH)


class _Scale(msgspec.Struct, forbid_unknown_fields=True):
    replicas: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPLICAS)]


class ClusterRoutes:
    def __init__(self, runs: Runs, pack_again: Callable[[], tuple[Shipment, list[str]]]) -> None:
        """`pack_again` reads the config and the code for a reload. It also returns the keys that are ignored."""
        self._runs, self._started, self._pack_again = runs, time.time(), pack_again
        self.fleet: Fleet | None = None  # None while the replicas start or stop
        self._bad: dict[str, GatheredBadSamples] = {}

    def all(self) -> list[web.RouteDef]:
        stream = "/v1/streams/{name}"
        return [
            *shared_routes(self._runs),
            web.get("/readyz", self.ready),
            web.get("/metrics", self.metrics),
            web.get("/v1/status", self.status),
            web.get("/v1/replicas", self.replicas),
            web.post("/v1/replicas", self.scale),
            web.post("/v1/reload", self.reload),
            web.get(f"{stream}/samples/{{id}}", self.relay),
            web.get("/v1/streams", self.describe),
            web.get(stream, self.describe),
            web.get(f"{stream}/errors", self.errors),
            *(web.get(f"{stream}/{route}", self.batches) for route in ("batch", "batches", "batches/{step}", "ws")),
            web.post(f"{stream}/batch", self.batches),
            *(web.route("*", f"{start}{{rest:(/.*)?}}", self.relay) for start in ("/v1/graphs", "/v2")),
        ]

    def _serving(self) -> Fleet:
        if not self.fleet:
            raise Unavailable("the replicas are starting or stopping.", "starting")
        return self.fleet

    async def ready(self, request: web.Request) -> web.Response:
        self._serving().any_live()
        return web.json_response({"status": "ready"})

    async def replicas(self, request: web.Request) -> web.Response:
        fleet = self._serving()
        return web.json_response([{"url": m.url, "node": m.node, "workers": fleet.workers} for m in fleet.live])

    async def scale(self, request: web.Request) -> web.Response:
        form = f'{{"replicas": N}}, with N from 1 to {MAX_REPLICAS}'
        count = (await read_json(request, 1024, _Scale, form)).replicas
        with as_bad_request():
            self._serving().scale(count)
        return web.json_response({"replicas": count})

    async def reload(self, request: web.Request) -> web.Response:
        fleet, dry_run = self._serving(), is_dry_run(request)
        with as_bad_request():
            shipment, ignored = await asyncio.to_thread(self._pack_again)

        async def reload_all() -> dict[str, Any]:
            answer = await fleet.reload(shipment, dry_run)
            if not dry_run:
                self._runs.note_reload()
                self._bad.clear()  # the replicas may now list some as excluded
            return answer

        # Shielded, so that the replicas are never left half reloaded because the client has gone.
        return web.json_response(await asyncio.shield(reload_all()) | {"ignored": ignored})

    async def readings(self, with_totals: bool) -> list[Reading]:
        fleet, own = self.fleet, Scope()
        answers = await fleet.gather("/metrics?format=readings") if fleet else []
        return [
            own.gauge("replicas/alive", len(answers), "Replicas that serve."),
            own.gauge("replicas/wanted", len(fleet.members) if fleet else 0, "Replicas that are asked for."),
            *merge.totals([rows for _, rows in answers if with_totals]),
            *(reading for member, rows in answers for reading in merge.labelled(member.number, rows)),
            *read_runs(self._runs),
        ]

    async def metrics(self, request: web.Request) -> web.Response:
        format = metric_format(request)
        await asyncio.to_thread(self._runs.read)
        return metrics_response(format, await self.readings(format != "prometheus"))

    async def status(self, request: web.Request) -> web.Response:
        fleet = self._serving()
        with as_bad_request():
            history = Query(request.query.items(), ["history"]).number("history", HISTORY) or 0
        each = {member.number: status for member, status in await fleet.gather(f"/v1/status?history={history}")}
        if not each:
            problems = "; ".join(f"{member.node}: {member.problem}" for member in fleet.members.values())
            raise Unavailable(f"no replica answers. {problems:.2000}", "no_workers")
        own = {"version": batchwell.__version__, "started": self._started, "time": time.time()}
        replicas = [_replica(member, each.get(member.number)) for member in fleet.members.values()]
        return web.json_response(own | merge.merged_status(each) | {"replicas": replicas})

    async def describe(self, request: web.Request) -> web.Response:
        fleet = self._serving()
        with _reaching(member := fleet.any_live()):
            async with fleet.session.get(_at(member, request), headers=WITH_SAMPLE_DIGEST) as response:
                body = await response.json()
        for description in (body if isinstance(body, list) else [body]) if response.ok else []:
            description["replicas"] = len(fleet.members)
        return web.json_response(body, status=response.status)

    async def errors(self, request: web.Request) -> web.StreamResponse:
        fleet = self._serving()
        path = f"/v1/streams/{quote(request.match_info['name'], safe='')}?fields=false"
        if not (answers := await fleet.gather(path)):
            return await self.relay(request)  # for the replica's own error
        name, fingerprint = answers[0][1]["name"], answers[0][1]["fingerprint"]
        if name not in self._bad or self._bad[name].fingerprint != fingerprint:
            self._bad[name] = GatheredBadSamples(name, fingerprint)
        await (gathered := self._bad[name]).update(fleet)
        return await bad_samples.answer(request, gathered.samples, answers[0][1].get("origins", ()))

    async def batches(self, request: web.Request) -> web.StreamResponse:
        if request.query.get("format") in ("json", "png", "view"):  # a browser would drop its token on a redirect
            return await self.relay(request)
        return web.Response(status=307, headers={"Location": str(_at(self._serving().any_live(), request))})

    async def relay(self, request: web.Request) -> web.StreamResponse:
        """Forward the request to a live replica, and its answer back to the client."""
        fleet, is_inflated = self._serving(), "Content-Encoding" in request.headers
        headers = {key: request.headers[key] for key in (*_PASSED_ON, HISTORY_HEADER) if key in request.headers}
        if is_inflated:
            headers.pop("Content-Length", None)
        body = pieces(request) if request.body_exists else None
        with _reaching(member := fleet.any_live()):
            async with fleet.session.request(
                request.method, _at(member, request), headers=headers, data=body
            ) as answer:
                passed = {key: answer.headers[key] for key in _PASSED_ON if key in answer.headers}
                if (answer.content_length or 0) <= SMALL:
                    return web.Response(body=await answer.read(), status=answer.status, headers=passed)
                response = web.StreamResponse(status=answer.status, headers=passed)
                await response.prepare(request)
                async for piece in answer.content.iter_any():  # in pieces, so that backpressure reaches the replica
                    await response.write(piece)
                    Connection.of(request).made_progress()
                return response


def _at(member: Member, request: web.Request) -> URL:
    return URL(f"{member.url}{request.rel_url}", encoded=True)


@contextlib.contextmanager
def _reaching(member: Member) -> Iterator[None]:
    """Turn a failure to talk to `member` into Unavailable."""
    try:
        yield
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise Unavailable(f"the replica on {member.node} cannot be reached: {error}.", "no_workers") from None
    except aiohttp.ClientError as error:
        raise Unavailable(f"the replica on {member.node} was lost as it answered: {error!r}.", "replica_lost") from None


def _replica(member: Member, status: dict[str, Any] | None) -> dict[str, Any]:
    about = {
        "url": member.url,
        "node": member.node,
        "problem": None if status else member.problem or "it does not answer",
    }
    rate = sum(stream["samples_per_second"] for stream in status["streams"]) if status else 0
    return about | {"samples_per_second": rate, "busy_ratio": status["service"]["workers/busy_ratio"] if status else 0}
