"""Errors, typed by who must act, and the codes under which they travel."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

RETRY_STATUSES = frozenset({429, 502, 503, 504})
_QUERY = re.compile(r"\?[^\s'\"]*[^\s'\",.:)]")
_SECRET = re.compile(r"(sig|signature|token|credential|key|hmac|auth)=", re.IGNORECASE)


class Error(Exception):
    """The base of every batchwell error. `code` is its name on the wire."""

    code = "error"

    def __init__(
        self, message: str, code: str | None = None, *, id: int | None = None, file: str | None = None
    ) -> None:
        super().__init__(without_signatures(message))
        self.code = code or self.code
        self.id = id
        self.file = file
        self.origin: str | None = None  # the child of a mix that `id` belongs to
        self.node: str | None = None  # the node of a graph at which a request failed

    @property
    def status(self) -> int:
        """The HTTP status that carries this error."""
        return _CODES.get(self.code, (500,))[0]

    def to_wire(self) -> dict[str, Any]:
        wire = {"code": self.code, "message": printable(str(self)), "retry": self.status in RETRY_STATUSES}
        if self.id is not None:
            wire["id"] = self.id
        if self.file is not None:
            wire["file"] = printable(self.file)
        if self.origin is not None:
            wire["origin"] = self.origin
        if self.node is not None:
            wire["node"] = self.node
        return wire


class ConfigError(Error, ValueError):
    """A call, a config or a data set is wrong. Whoever wrote it must change it."""

    code = "bad_config"


class RequestError(Error):
    """The service refused the request. The trainer must ask for something else."""

    code = "bad_request"


class NoAddress(RequestError, TypeError):
    """A generator stream was asked for a step, a length or a state. A TypeError, so that list(loader) works."""

    code = "no_address"


class StreamChanged(Error):
    """The data, the code or the definition is not what this trainer started with."""

    code = "stream_changed"


class SampleError(Error):
    """A sample could not be made. `id` and `file` name it where they are known."""

    code = "sample_failed"


class NodeError(Error):
    """A graph's node failed on this request. `node` names it."""

    code = "node_failed"


class Unavailable(Error):
    """The service is away, starting, stopping or full. Asking again may work."""

    code = "unavailable"


class ServiceError(Error):
    """The service failed. Its operator must look at its log."""

    code = "internal"


class ProtocolError(Error):
    """What arrived is not a batchwell frame or answer."""

    code = "bad_frame"


_CODES: dict[str, tuple[int, type[Error]]] = {
    "bad_request": (400, RequestError),
    "unauthorized": (401, RequestError),
    "forbidden": (403, RequestError),
    "not_found": (404, RequestError),
    "method_not_allowed": (405, RequestError),
    "body_timeout": (408, RequestError),
    "no_address": (409, NoAddress),
    "stream_changed": (409, StreamChanged),
    "source_changed": (409, StreamChanged),
    "frame_too_large": (413, RequestError),
    "body_too_large": (413, RequestError),
    "run_full": (413, RequestError),
    "overloaded": (429, Unavailable),
    "bad_config": (500, ConfigError),
    "sample_failed": (500, SampleError),
    "sample_crashed": (500, SampleError),
    "sample_timeout": (500, SampleError),
    "read_failed": (500, SampleError),
    "collate_failed": (500, SampleError),
    "too_many_bad_samples": (500, SampleError),
    "node_failed": (500, NodeError),
    "node_crashed": (500, NodeError),
    "node_timeout": (500, NodeError),
    "worker_lost": (500, ServiceError),
    "internal": (500, ServiceError),
    "replica_lost": (502, Unavailable),
    "starting": (503, Unavailable),
    "shutting_down": (503, Unavailable),
    "no_workers": (503, Unavailable),
    "too_many_connections": (503, Unavailable),
}


def from_wire(wire: Mapping[str, Any], fallback: type[Error] = ServiceError) -> Error:
    """Rebuild an error from an error frame or an error response's `error` object."""
    code = str(wire.get("code", fallback.code))
    kind = Unavailable if wire.get("retry") else _CODES.get(code, (0, fallback))[1]
    error = kind(str(wire.get("message", code)), code, id=wire.get("id"), file=wire.get("file"))
    error.origin, error.node = wire.get("origin"), wire.get("node")
    return error


def no_address(stream: str, wish: str) -> NoAddress:
    return NoAddress(
        f"stream {stream!r} is a generator: its batches have no addresses and go out once, so it cannot {wish}. "
        "Iterate over it, or serve data that has an index as a dataset."
    )


def printable(text: str) -> str:
    """Text that may be shown: a file name's undecodable bytes become escapes, and a link loses its signature."""
    return without_signatures(text).encode("utf-8", "backslashreplace").decode()


def without_signatures(text: str) -> str:
    """The text without the query of each signed link in it. Whoever has that query can read the data."""
    return _QUERY.sub(lambda query: "" if _SECRET.search(query[0]) else query[0], text) if "?" in text else text


def suggest(word: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else all of them."""
    names = list(known)
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "None is taken here."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def some(names: list[str], most: int = 3) -> str:
    """A few of many names, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
