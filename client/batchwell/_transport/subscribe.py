"""The transports for a stream's frames. Each reads straight into the trainer's arrays, and stops at `end`."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import urlencode

from batchwell._transport import shared_memory
from batchwell._transport.endpoint import Connection, fill, read_body, stream_path
from batchwell._transport.websocket import WebSocket
from batchwell._wire.frame import Array, Frame, read_frame
from batchwell.errors import ProtocolError, RequestError

_CHUNK_SIZE, _MAX_CHUNK_LINE = re.compile(rb"[0-9a-fA-F]{1,16}"), 1024
_WORTH_A_CONNECTION = 2 << 20  # bytes of a frame
_MAX_LISTED = 7000  # bytes of ids in a query; the service takes a request line of 8,190


class StreamRequest(NamedTuple):
    stream: str
    query: Mapping[str, Any]
    headers: Mapping[str, str]
    credit: int  # how many batches may be in transit, for transports that count them
    limit: int  # the largest frame to accept, in bytes
    is_near: bool = False  # whether the service offered its arena when the stream was described


def http_frames(connection: Connection, asked: StreamRequest) -> Iterator[Frame]:
    """Yield the frames of the HTTP stream. It needs no credit, because TCP's backpressure limits the service."""
    response = connection.get(stream_path(asked.stream, "/batches"), asked.query, asked.headers)
    yield from _response_frames(connection, response, asked.limit)


class IdsTransport:
    """Asks for batches by their ids. Several threads may share one.

    A request is a POST. But where the batches are large and the service's shared memory can be opened, it is a
    websocket with the ids in its query, because only there can the trainer say that it has copied the frame.
    """

    def __init__(self, may_share: bool) -> None:
        self._may_share, self._is_large = may_share, False
        self._arena: tuple[str, Array] | None = None  # with its name

    def frames(self, connection: Connection, asked: StreamRequest, ids: list[int]) -> Iterator[Frame]:
        try:
            for frame in self._request(connection, asked, ids):
                if frame.header["type"] == "batch":
                    self._is_large = frame.size >= _WORTH_A_CONNECTION
                yield frame
        except Exception:
            self._arena = None  # a restarted service has a new one
            raise

    def _request(self, connection: Connection, asked: StreamRequest, ids: list[int]) -> Iterator[Frame]:
        listed = ",".join(map(str, ids))
        is_worth_it = self._is_large and len(listed) + 2 * len(ids) <= _MAX_LISTED  # a comma is sent as %2C
        if is_worth_it and self._may_share and asked.is_near and "compress" not in asked.query:
            self._arena = arena = self._arena or _offered_arena(connection, asked)
            self._may_share = arena is not None
            if arena:
                yield from _shared_frames(
                    _open_websocket(connection, asked, ids=listed, shared=arena[0]), arena[1], asked
                )
                connection.interrupt()  # it can take no other request
                return
        yield from _posted_frames(connection, asked, listed)


def _posted_frames(connection: Connection, asked: StreamRequest, listed: str) -> Iterator[Frame]:
    path, headers = stream_path(asked.stream, "/batch"), {**asked.headers, "Content-Type": "application/json"}
    body = f'{{"ids":[{listed}]}}'.encode()
    response = connection.request("POST", f"{path}?{urlencode({**asked.query, 'keepalive': 'true'})}", headers, [body])
    if response.status == HTTPStatus.METHOD_NOT_ALLOWED:
        raise RequestError(
            f"{connection.endpoint.url} takes no POST of ids, which a sampler needs. Upgrade the service."
        )
    if response.status != HTTPStatus.OK:
        raise connection.endpoint.refusal(path, response.status, read_body(response))
    yield from _response_frames(connection, response, asked.limit)


def _response_frames(connection: Connection, response: HTTPResponse, limit: int) -> Iterator[Frame]:
    chunks = _Chunks(response.fp) if response.chunked else None
    read_into = chunks.read_into if chunks else partial(fill, response)
    while (frame := read_frame(read_into, limit, True)).header["type"] != "end":
        yield frame
    if chunks:
        chunks.finish()
    else:
        connection.interrupt()


def _open_websocket(connection: Connection, asked: StreamRequest, **more: Any) -> WebSocket:
    return WebSocket(connection, stream_path(asked.stream, "/ws"), {**asked.query, **more}, asked.headers)


def websocket_frames(connection: Connection, asked: StreamRequest) -> Iterator[Frame]:
    """Yield frames from a websocket, and grant the service one credit for each batch that is consumed."""
    websocket = _open_websocket(connection, asked, credit=asked.credit)
    while (frame := websocket.read_message(asked.limit)).header["type"] != "end":
        yield frame
        if frame.header["type"] == "batch":
            websocket.send_text('{"credit": 1}')


def nearest_frames(connection: Connection, asked: StreamRequest) -> Iterator[Frame]:
    """Yield frames from the service's shared memory if that can be opened, and otherwise over HTTP."""
    may_share = asked.is_near and not {"steps", "compress"} & asked.query.keys()
    if may_share and (arena := _offered_arena(connection, asked)):
        yield from _shared_frames(_open_websocket(connection, asked, shared=arena[0]), arena[1], asked)
    else:
        yield from http_frames(connection, asked)


def _offered_arena(connection: Connection, asked: StreamRequest) -> tuple[str, Array] | None:
    """Return the arena's name and mapping. The service is asked for it again, because a restarted one has another."""
    offer = connection.get_json(stream_path(asked.stream), {"fields": "false"}).get("arena")
    arena = shared_memory.open_arena(offer, connection.endpoint.port)
    return None if arena is None else (offer["name"], arena)


def _shared_frames(websocket: WebSocket, arena: Array, asked: StreamRequest) -> Iterator[Frame]:
    while (frame := websocket.read_message(asked.limit)).header["type"] != "end":
        if frame.header["type"] == "shared":
            copied = shared_memory.copy_out(arena, frame.header, asked.limit)
            websocket.send_text(shared_memory.TAKEN)
            if websocket.read_message(asked.limit).header["type"] != "vouched":
                raise ConnectionError("the service did not confirm a frame that was copied from shared memory")
            if isinstance(copied, ProtocolError):
                raise copied
            frame = copied
        yield frame


TRANSPORTS = {"auto": nearest_frames, "http": http_frames, "ws": websocket_frames}


class _Chunks:
    """Reads a chunked HTTP body. With http.client's reader, this took a quarter of a small batch's cost."""

    def __init__(self, reader: Any) -> None:
        self._reader, self._left = reader, 0

    def read_into(self, view: memoryview) -> None:
        while view:
            if not self._left:
                line = self._reader.readline(_MAX_CHUNK_LINE).strip() or self._reader.readline(_MAX_CHUNK_LINE)
                if not (size := _CHUNK_SIZE.match(line)) or not int(size[0], 16):
                    raise ConnectionError("the connection was cut")
                self._left = int(size[0], 16)
            count = min(self._left, len(view))
            fill(self._reader, view[:count])
            view, self._left = view[count:], self._left - count

    def finish(self) -> None:
        """Read the empty last chunk, so that the connection can take another request."""
        if [self._reader.readline(_MAX_CHUNK_LINE).strip() for _ in range(3)] != [b"", b"0", b""]:
            raise ConnectionError("bytes follow the stream's end")
