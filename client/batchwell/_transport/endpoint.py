"""A service's URL, token and certificates, and the blocking HTTP connections made to it."""

import contextlib
import http.client
import io
import json
import math
import os
import selectors
import socket
import ssl
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from batchwell.errors import (
    RETRY_STATUSES,
    ConfigError,
    Error,
    ProtocolError,
    RequestError,
    ServiceError,
    Unavailable,
    from_wire,
)

MAX_JSON = 64 << 20
_READ_BUFFER = 8192
_ONE_SEND = 64 << 10  # up to this many bytes, joining a request's parts costs less than sending each


def clean_token(token: str | None) -> str | None:
    """Return the given token, or else BATCHWELL_TOKEN, without the newline that a secrets file leaves on it."""
    token = (os.environ.get("BATCHWELL_TOKEN", "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()) or len(token) > 4096:
        raise ConfigError("the token must be printable ASCII, at most 4096 characters long.")
    return token or None


class Endpoint:
    def __init__(self, url: str, token: str | None, ca: str | os.PathLike[str] | None, certified: str = "") -> None:
        """`certified` is the host name that the service's certificate must have, if it is not the host of `url`."""
        self._given = (url, token, ca, certified)
        self._siblings: dict[str, Endpoint] = {}
        example = "such as 'http://127.0.0.1:8470'"
        if not isinstance(url, str):
            raise ConfigError(f"url is {url!r:.80}; it must be text, {example}.")
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            port = parts.port
        except ValueError as error:
            raise ConfigError(f"the url is malformed ({error}); give one {example}.") from None
        if parts.username or parts.password or parts.query:
            raise ConfigError("the url must have no user, password or query. Pass a token as token=.")
        if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname or " " in parts.netloc:
            raise ConfigError(f"url is {url!r}; it must be an http or https address, {example}.")
        secure = parts.scheme in ("https", "wss")
        self.host, self.port = parts.hostname, port or (443 if secure else 80)
        self.certified = certified or self.host
        self.prefix = quote(parts.path.rstrip("/"), safe="/%")
        self.url = f"{parts.scheme}://{parts.netloc}{self.prefix}"
        self.headers = {"Host": parts.netloc}
        if token := clean_token(token):
            self.headers["Authorization"] = f"Bearer {token}"
        try:
            self.tls = ssl.create_default_context(cafile=ca) if secure else None
        except OSError as error:
            raise ConfigError(f"ca is {ca!r}, which is not a readable PEM file: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, self._given  # a token from the environment stays out of the pickle

    def move_to(self, url: str) -> None:
        """Send all later connections, also those of a Reporter that holds this endpoint, to another service."""
        vars(self).update(vars(Endpoint(url, *self._given[1:])))

    def sibling(self, url: str) -> "Endpoint":
        """Return the endpoint of a replica that this service lists, with the same token and certificate name."""
        if url not in self._siblings:
            if self.tls and not url.startswith("https://"):
                raise ProtocolError(f"{self.url} lists {url!r:.200}, to which the token would go unencrypted.")
            self._siblings[url] = Endpoint(url, *self._given[1:3], self.certified)
        return self._siblings[url]

    def refusal(self, path: str, status: int, body: bytes) -> Error:
        """Return the exception for an error response, whether it came from batchwell or from a proxy."""
        kind = Unavailable if status in RETRY_STATUSES else RequestError if status < 500 else ServiceError
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            error = json.loads(body)["error"]
            return kind(error) if isinstance(error, str) else from_wire(error, kind)
        return kind(
            f"{self.url}{path} answered {status} {http.client.responses.get(status, '')}, not in batchwell's form. "
            "Check the url, its path prefix and any proxy in between."
        )


def check_timeout(timeout: Any) -> float:
    if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout <= 0:
        raise ConfigError(f"timeout is {timeout!r}; it must be a number of seconds above 0.")
    return timeout


def stream_path(stream: str, route: str = "") -> str:
    return f"/v1/streams/{quote(stream, safe='')}{route}"


class _WaitAllSocket(socket.socket):
    def makefile(self, *args: Any, **kwargs: Any) -> Any:
        return io.BufferedReader(_WaitAllReader(self), _READ_BUFFER)


class _WaitAllReader(io.RawIOBase):
    """Reads a large body in one system call.

    Every system call releases the GIL, and beside a busy training loop it takes 5 ms to get the GIL back.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._receive = connection.recv_into

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:  # a read larger than the buffer asks only for bytes that are sure to come, so it can wait for all
            return self._receive(buffer, 0, socket.MSG_WAITALL if len(buffer) > _READ_BUFFER else 0)
        except BlockingIOError:
            raise TimeoutError("timed out") from None


class Connection:
    """A blocking HTTP connection that carries one request at a time.

    `silence` is its socket timeout in seconds. `interrupt` is the only method that another thread may call.
    """

    def __init__(self, endpoint: Endpoint, silence: float) -> None:
        self.endpoint = endpoint
        self._closing = contextlib.ExitStack()
        self.socket = socket.create_connection((endpoint.host, endpoint.port), silence)
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.tls:
                self.socket = endpoint.tls.wrap_socket(self.socket, server_hostname=endpoint.certified)
            elif sys.platform == "linux":
                self.socket = _WaitAllSocket(fileno=self.socket.detach())
                self.socket.settimeout(None)  # Python's own timeout would undo MSG_WAITALL
                limit = struct.pack("ll", int(silence), int(silence % 1 * 1e6))
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        except BaseException as error:
            self.socket.close()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise ConfigError(
                    f"the certificate of {endpoint.url} is not trusted: {error.verify_message} "
                    "Pass the authority that signed it as ca=, or in SSL_CERT_FILE."
                ) from None
            if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
                raise ConfigError(f"{endpoint.url} does not speak TLS. Use http://.") from None
            raise

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def close(self) -> None:
        self._closing.close()
        self.socket.close()

    def is_quiet(self) -> bool:
        """Whether this idle connection can be reused. False once the service has closed it."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return not selector.select(0)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # TLS state belongs to the reading thread

    def request(
        self, method: str, path: str, headers: Mapping[str, Any] = {}, body: Sequence[bytes | memoryview] = ()
    ) -> http.client.HTTPResponse:
        """Send a request, and return the response with its body unread.

        Once the body has been read to the end, the connection can take another request, unless the response has
        `will_close` set.
        """
        self._closing.close()
        size = sum(map(len, body))
        given = {**self.endpoint.headers, **headers, **({"Content-Length": size} if method == "POST" else {})}
        lines = "".join(f"{name}: {value}\r\n" for name, value in given.items())
        parts = [f"{method} {self.endpoint.prefix}{path} HTTP/1.1\r\n{lines}\r\n".encode(), *body]
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the service may refuse before the body ends
            for part in filter(None, parts if size > _ONE_SEND else [b"".join(parts)]):
                self.socket.sendall(part)
        response = self._closing.enter_context(http.client.HTTPResponse(self.socket, method=method))
        response.begin()
        return response

    def get(
        self, path: str, query: Mapping[str, Any], headers: Mapping[str, str] = {}, expect: int = 200
    ) -> http.client.HTTPResponse:
        response = self.request("GET", path + (f"?{urlencode(query)}" if query else ""), headers)
        if response.status != expect:
            # A 200 in place of a websocket upgrade may be an endless stream, so its body is not read.
            raise self.endpoint.refusal(path, response.status, read_body(response) if response.status != 200 else b"")
        return response

    def get_json(self, path: str, query: Mapping[str, Any], headers: Mapping[str, str] = {}) -> Any:
        response = self.get(path, query, headers)
        body = read_body(response)
        if response.length and len(body) < MAX_JSON:
            raise ConnectionError("the connection was cut")
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise ProtocolError(
                f"{self.endpoint.url}{path} answered {body[:60]!r}, which is not JSON. Is it a batchwell service?"
            ) from None


def fill(reader: Any, view: memoryview) -> None:
    """Read until `view` is full. Raises ConnectionError if the input ends first."""
    while view:
        count = reader.readinto(view)
        if not count:
            raise ConnectionError("the connection was cut")
        view = view[count:]


def read_body(response: http.client.HTTPResponse) -> bytes:
    body = bytearray()
    while len(body) < MAX_JSON and (piece := response.read(_READ_BUFFER)):
        body += piece
    return bytes(body)
