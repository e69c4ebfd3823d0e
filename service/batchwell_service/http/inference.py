"""The Open Inference Protocol's REST routes. Each graph is a model, with one version."""

from aiohttp import web

import batchwell
from batchwell.errors import RequestError
from batchwell_service.engine import Engine
from batchwell_service.graphs.flow import Delivery
from batchwell_service.graphs.graph import Graph
from batchwell_service.http.graphs import receive, respond
from batchwell_workers.graphs.inference import JSON_LENGTH

VERSION = "1"


class InferenceRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def server(self, request: web.Request) -> web.Response:
        return web.json_response(
            {"name": "batchwell", "version": batchwell.__version__, "extensions": ["binary_tensor_data"]}
        )

    async def live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def ready(self, request: web.Request) -> web.Response:
        self._engine.check_open()
        for graph in self._engine.graphs.values():
            graph.check_ready()
        return web.json_response({"live": True, "ready": True})

    async def model_ready(self, request: web.Request) -> web.Response:
        (graph := self._graph(request)).check_ready()
        return web.json_response({"name": graph.name, "ready": True})

    async def model(self, request: web.Request) -> web.Response:
        """Return a graph's metadata.

        Only model nodes declare tensors, so inputs or outputs are not listed if user code comes first or last.
        """
        graph = self._graph(request)
        entries = [graph.nodes[channel.name].opened.inputs for channel in graph.flow.entries]
        inputs = {tensor["name"]: tensor for tensors in entries for tensor in tensors} if all(entries) else {}
        *_, last = graph.nodes.values()
        about = {"name": graph.name, "versions": [VERSION], "platform": "batchwell_graph"}
        return web.json_response(about | {"inputs": list(inputs.values()), "outputs": last.opened.outputs})

    async def infer(self, request: web.Request) -> web.StreamResponse:
        graph = self._graph(request)
        payload = await receive(request, graph)
        length = request.headers.get(JSON_LENGTH, str(payload.size))
        if not (length.isascii() and length.isdigit() and len(length) < 20 and 0 < int(length) <= payload.size):
            graph.discard(payload)
            raise RequestError(f"{JSON_LENGTH} is {length!r:.40}; it must be from 1 to the body's {payload.size}.")
        payload.form, payload.detail = "inference", int(length)
        delivery = Delivery("inference", {"model_name": graph.name, "model_version": VERSION})
        async with graph.ask(payload, delivery) as answer:
            binary = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(answer.detail)}
            return await respond(
                request, graph, answer, binary if answer.detail else {"Content-Type": "application/json"}
            )

    def _graph(self, request: web.Request) -> Graph:
        graph, version = self._engine.graph(request.match_info["name"]), request.match_info.get("version", VERSION)
        if version != VERSION:
            raise RequestError(f"there is no version {version!r:.40}. A graph has only {VERSION!r}.", "not_found")
        return graph
