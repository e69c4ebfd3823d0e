"""The client side of the websocket protocol, RFC 6455.

It is implemented here because no websocket library reads into a caller's buffer. They return read-only bytes, which
would cost two more copies of every batch.
"""

import base64
import hashlib
import os
from collections.abc import Mapping
from typing import Any

from batchwell._transport.endpoint import Connection, fill
from batchwell._wire.frame import Frame, read_frame
from batchwell.errors import ProtocolError

_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_TEXT, _BINARY, _CLOSE, _PING, _PONG = 1, 2, 8, 9, 10


class WebSocket:
    def __init__(self, connection: Connection, path: str, query: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        key = base64.b64encode(os.urandom(16)).decode()
        headers = {
            **headers,
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Key": key,
            "Sec-WebSocket-Version": "13",
        }
        response = connection.get(path, query, headers, expect=101)
        proof = hashlib.sha1((key + _WEBSOCKET_GUID).encode(), usedforsecurity=False).digest()
        if response.getheader("Sec-WebSocket-Accept") != base64.b64encode(proof).decode():
            raise ProtocolError("the websocket handshake was not accepted properly.")
        self._socket = connection.socket
        self._reader = response.fp
        self._left = 0  # unread bytes of the current fragment
        self._final = False  # whether that fragment ends its message

    def read_message(self, limit: int) -> Frame:
        self._next_fragment(_BINARY)
        frame = read_frame(self._read_into, limit, True)
        while not self._left and not self._final:
            self._next_fragment(0)
        if self._left:
            raise ProtocolError("a websocket message is longer than its frame.")
        return frame

    def send_text(self, text: str) -> None:
        self._send(_TEXT, text.encode())

    def _send(self, opcode: int, payload: bytes) -> None:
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
                self._send(_PONG, payload)

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        fill(self._reader, memoryview(data))
        return bytes(data)
