"""The table of all routes."""

from aiohttp import web

from batchwell.errors import RequestError
from batchwell_service.http import dashboard
from batchwell_service.http.batches import BatchRoutes
from batchwell_service.http.graphs import GraphRoutes
from batchwell_service.http.inference import InferenceRoutes
from batchwell_service.http.info import InfoRoutes, alive
from batchwell_service.http.query import Query, as_bad_request
from batchwell_service.http.runs import RunRoutes
from batchwell_service.metrics.monitor import Monitor
from batchwell_service.runs.run_store import Runs
from batchwell_service.streams.reloading import Reloader


def shared_routes(kept: Runs) -> list[web.RouteDef]:
    """Return the routes that a single service and the head of a Ray service answer in the same way."""
    runs, run = RunRoutes(kept), "/v1/runs/{run:[^/]+}"
    return [
        web.get("/", dashboard.index),
        web.get(dashboard.STATIC + "{file}", dashboard.static),
        web.get("/healthz", alive),
        web.get("/v1/runs", runs.all),
        web.get(run, runs.one),
        web.get(f"{run}/metrics", runs.points, allow_head=False),
        web.post(f"{run}/metrics", runs.add_points),
        web.post(f"{run}/entries", runs.add_entries),
        web.get(f"{run}/charts", runs.charts),
        web.get(f"{run}/batches", runs.batches),
        web.post(f"{run}/series", runs.add_series),
        web.post(f"{run}/pictures", runs.add_picture),
        web.get(f"{run}/pictures/{{file}}", runs.picture),
    ]


def is_dry_run(request: web.Request) -> bool:
    """Check a request to reload, and return its `dry_run`."""
    if request.body_exists:
        raise RequestError("a reload takes no body: the service reads its own config file again. Edit that.")
    with as_bad_request():
        return bool(Query(request.query.items(), ["dry_run"]).flag("dry_run"))


def routes(monitor: Monitor, kept: Runs, reloader: Reloader) -> list[web.RouteDef]:
    engine = monitor.engine
    batches, info = BatchRoutes(engine), InfoRoutes(monitor, kept)
    graphs, inference = GraphRoutes(engine), InferenceRoutes(engine)
    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")

    async def reload(request: web.Request) -> web.Response:
        return web.json_response(await reloader.reload(is_dry_run(request)))

    return [
        *shared_routes(kept),
        web.get("/readyz", info.ready),
        web.get("/metrics", info.metrics),
        web.get("/v1/status", info.status),
        web.post("/v1/streams/{name}/trainers", info.wait_report),
        web.get("/v1/streams", info.streams),
        web.get("/v1/streams/{name}", info.stream),
        web.get("/v1/streams/{name}/errors", info.errors),
        web.get("/v1/streams/{name}/samples/{id}", info.sample),
        web.post("/v1/reload", reload),
        web.get("/v1/streams/{name}/batch", batches.one, allow_head=False),
        web.post("/v1/streams/{name}/batch", batches.by_ids),
        web.get("/v1/streams/{name}/batches/{step}", batches.one, allow_head=False),
        web.get("/v1/streams/{name}/batches", batches.many, allow_head=False),
        web.get("/v1/streams/{name}/ws", batches.websocket, allow_head=False),
        web.get("/v1/graphs", graphs.all),
        web.post("/v1/graphs/{name}", graphs.ask),
        web.get("/v1/graphs/{name}", graphs.one),
        web.get("/v2", inference.server),
        web.get("/v2/", inference.server),
        web.get("/v2/health/live", inference.live),
        web.get("/v2/health/ready", inference.ready),
        *(web.post(f"{model}/infer", inference.infer) for model in models),
        *(web.get(model, inference.model) for model in models),
        *(web.get(f"{model}/ready", inference.model_ready) for model in models),
    ]
