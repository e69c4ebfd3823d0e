"""The ways to subscribe. All read frames straight into the trainer's own arrays, and stop at `end`."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from batchwell import handover
from batchwell.endpoint import Connection, fill, stream_path
from batchwell.errors import ProtocolError
from batchwell.frame import Array, Frame, read_frame

_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_CHUNK_SIZE, _MAX_CHUNK_LINE = re.compile(rb"[0-9a-fA-F]{1,16}"), 1024
_TEXT, _BINARY, _CLOSE, _PING, _PONG = 1, 2, 8, 9, 10


class Subscription(NamedTuple):
    stream: str
    query: Mapping[str, Any]
    headers: Mapping[str, str]
    credit: int  # batches that may be on their way, where the transport counts them
    limit: int  # of a frame's bytes
    is_near: bool = False  # whether the service offered its arena when the stream was described


def http_frames(connection: Connection, asked: Subscription) -> Iterator[Frame]:
    """Frames of the HTTP stream, where TCP's backpressure stands in for credit."""
    response = connection.get(stream_path(asked.stream, "/batches"), asked.query, asked.headers)
    chunks = _Chunks(response.fp) if response.chunked else None
    read_into = chunks.read_into if chunks else partial(fill, response)
    while (frame := read_frame(read_into, asked.limit, True)).header["type"] != "end":
        yield frame
    chunks.finish() if chunks else connection.interrupt()


def websocket_frames(connection: Connection, asked: Subscription) -> Iterator[Frame]:
    websocket = _WebSocket(connection, asked, {"credit": asked.credit})
    while (frame := websocket.read_message(asked.limit)).header["type"] != "end":
        yield frame
        if frame.header["type"] == "batch":
            websocket.send(_TEXT, b'{"credit": 1}')


def nearest_frames(connection: Connection, asked: Subscription) -> Iterator[Frame]:
    """Out of the service's own memory where that can be opened, and otherwise over HTTP."""
    if asked.is_near and not {"steps", "compress"} & asked.query.keys():
        # Asked afresh, since a restarted service has another arena.
        offer = connection.get_json(stream_path(asked.stream), {"fields": "false"}).get("arena")
        if (arena := handover.open_arena(offer, connection.endpoint.port)) is not None:
            yield from _shared_frames(_WebSocket(connection, asked, {"shared": offer["name"]}), arena, asked)
            return
    yield from http_frames(connection, asked)


def _shared_frames(websocket: "_WebSocket", arena: Array, asked: Subscription) -> Iterator[Frame]:
    while (frame := websocket.read_message(asked.limit)).header["type"] != "end":
        if frame.header["type"] == "shared":
            copied = handover.copy_out(arena, frame.header, asked.limit)
            websocket.send(_TEXT, handover.TAKEN.encode())
            if websocket.read_message(asked.limit).header["type"] != "vouched":
                raise ConnectionError("the service did not vouch for a frame")
            if isinstance(copied, ProtocolError):
                raise copied
            frame = copied
        yield frame


TRANSPORTS = {"auto": nearest_frames, "http": http_frames, "ws": websocket_frames}


class _Chunks:
    """A chunked body. http.client's own reader would be a quarter of what a small batch costs the trainer."""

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


class _WebSocket:
    """The client's half of RFC 6455.

    Written out because no websocket library reads into a caller's buffer: they hand over read-only
    bytes, which would cost every batch two more copies.
    """

    def __init__(self, connection: Connection, asked: Subscription, more: Mapping[str, Any]) -> None:
        key = base64.b64encode(os.urandom(16)).decode()
        headers = {
            **asked.headers,
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Key": key,
            "Sec-WebSocket-Version": "13",
        }
        response = connection.get(stream_path(asked.stream, "/ws"), {**asked.query, **more}, headers, expect=101)
        proof = hashlib.sha1((key + _WEBSOCKET_GUID).encode(), usedforsecurity=False).digest()
        if response.getheader("Sec-WebSocket-Accept") != base64.b64encode(proof).decode():
            raise ProtocolError("the websocket handshake was not accepted properly.")
        self._socket = connection.socket
        self._reader = response.fp
        self._left = 0  # of the current fragment
        self._final = False  # whether that fragment ends its message

    def read_message(self, limit: int) -> Frame:
        self._next_fragment(_BINARY)
        frame = read_frame(self._read_into, limit, True)
        while not self._left and not self._final:
            self._next_fragment(0)
        if self._left:
            raise ProtocolError("a websocket message is longer than its frame.")
        return frame

    def send(self, opcode: int, payload: bytes) -> None:
        mask = os.urandom(4)
        masked = bytes(byte ^ mask[at % 4] for at, byte in enumerate(payload))
        try:
            self._socket.sendall(bytes([0x80 | opcode, 0x80 | len(payload)]) + mask + masked)
        except ConnectionError:
            return  # what the service sent before it closed is still to be read

    def _read_into(self, view: memoryview) -> None:
        while view:
            if not self._left:
                if self._final:
                    raise ProtocolError("a websocket message is shorter than its frame.")
                self._next_fragment(0)
            count = min(self._left, len(view))
            fill(self._reader, view[:count])
            view, self._left = view[count:], self._left - count

    def _next_fragment(self, expected: int) -> None:
        while True:
            first, second = self._read(2)
            opcode, size = first & 0x7F, second & 0x7F
            if size > 125:
                size = int.from_bytes(self._read(2 if size == 126 else 8), "big")
            if opcode == _CLOSE:
                raise ConnectionError("the websocket was closed")
            if second & 0x80 or not (opcode == expected or (opcode in (_PING, _PONG) and size <= 125)):
                raise ProtocolError(f"unexpected websocket frame {bytes([first, second])!r}.")
            if opcode == expected:
                self._left, self._final = size, bool(first & 0x80)
                return
            payload = self._read(size)
            if opcode == _PING:
                self.send(_PONG, payload)

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        fill(self._reader, memoryview(data))
        return bytes(data)
