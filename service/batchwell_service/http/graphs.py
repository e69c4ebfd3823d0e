"""The routes of graphs: their descriptions, and one request through one."""

from aiohttp import web

from batchwell._wire.frame import MAGIC
from batchwell.errors import RequestError
from batchwell_service.engine import Engine
from batchwell_service.graphs.flow import Delivery
from batchwell_service.graphs.graph import Answer, Graph
from batchwell_service.graphs.payload_memory import SMALL
from batchwell_service.http import body
from batchwell_service.http.connections import Connection
from batchwell_service.http.frame_writer import FrameWriter, bare
from batchwell_workers.protocol.messages import Payload

_SLICE = 2 << 20
_FRAME, _JSON = Delivery("own"), Delivery("json")
_KINDS = {_FRAME: {"Content-Type": "application/octet-stream"}, _JSON: {"Content-Type": "application/json"}}


async def receive(request: web.Request, graph: Graph) -> Payload:
    """Read the request's body into a payload of the graph. Room is checked before reading, so memory stays bounded."""
    size = None if "Content-Encoding" in request.headers else request.content_length
    if size is not None and size > graph.request_limit:
        raise graph.too_large(str(size))
    graph.check_room(size or 0)
    if size and size <= SMALL and request.content.is_eof():
        return graph.hold("", request.content.read_nowait())
    memory, parts, at = graph.flow.memory, [], 0
    payload = memory.hold(Payload("", size or 0, None, *memory.lease(size or 0)))
    Connection.of(request).holds_scarce_memory = graph.is_short_of_memory
    try:
        async for piece in body.pieces(request):
            if size is None:
                if at + len(piece) > graph.request_limit:
                    raise graph.too_large(f"over {at}")
                graph.check_room(len(piece))
                payload.size, memory.held = at + len(piece), memory.held + len(piece)
            if payload.room:
                graph.arena.view(payload.offset + at, len(piece))[:] = piece
            else:
                parts.append(piece)
            at += len(piece)
        if not at:
            raise RequestError('the request is empty. Send a JSON object, as in {"x": [1, 2]}, or a message frame.')
        graph.check_room(-memory.held)  # another request may have filled an entry channel meanwhile
    except BaseException:
        graph.discard(payload)
        raise
    payload.data = None if payload.room else b"".join(parts)
    return payload


async def respond(request: web.Request, graph: Graph, answer: Answer, headers: dict[str, str]) -> web.StreamResponse:
    """Send an answer. A large one is sent straight from the graph's memory, which can be freed once this returns."""
    if len(answer.body) <= body.SMALL:
        return web.Response(body=bytes(answer.body), headers=headers)
    response, connection = web.StreamResponse(headers=headers), Connection.of(request)
    response.content_length = len(answer.body)
    connection.holds_scarce_memory = graph.is_short_of_memory
    await response.prepare(request)
    out, view = FrameWriter(request, bare), memoryview(answer.body)
    for start in range(0, len(view), _SLICE):
        await out.send(view[start : start + _SLICE])
        connection.made_progress()
    return response


class GraphRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def all(self, request: web.Request) -> web.Response:
        self._engine.check_open()
        return web.json_response([graph.describe() for graph in self._engine.graphs.values()])

    async def one(self, request: web.Request) -> web.Response:
        return web.json_response(self._engine.graph(request.match_info["name"]).describe())

    async def ask(self, request: web.Request) -> web.StreamResponse:
        graph = self._engine.graph(request.match_info["name"])
        payload = await receive(request, graph)
        if graph.read(payload)[: len(MAGIC)] == MAGIC:
            payload.form, delivery = "frame", _FRAME
        else:
            payload.form, delivery = (
                "image" if request.headers.get("Content-Type", "").startswith("image/") else "json",
                _JSON,
            )
        async with graph.ask(payload, delivery) as answer:
            return await respond(request, graph, answer, _KINDS[delivery])
