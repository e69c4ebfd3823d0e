"""The exceptions, which are classed by who must act on them, and their codes in the wire protocol."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

RETRY_STATUSES = frozenset({429, 502, 503, 504})
_QUERY = re.compile(r"\?[^\s'\"]*[^\s'\",.:)]")
_SECRET = re.compile(r"(sig|signature|token|credential|key|hmac|auth)=", re.IGNORECASE)


class Error(Exception):
    """The base class of every batchwell exception. Its subclasses take the same arguments.

    Args:
        message: What went wrong. The query string of any signed URL in it is removed.
        code: The error's name in the wire protocol, such as "sample_timeout". Defaults to the class's code.
        id: The id of the sample that failed, if known.
        file: The file of the sample that failed, if known.

    Attributes:
        code, id, file: As above.
        origin: In a mix, the name of the child stream that `id` belongs to. Otherwise None.
        node: The name of the graph node at which a request failed. Otherwise None.
    """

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
        """The HTTP status with which the service reports this error."""
        return _CODES.get(self.code, (500,))[0]

    def to_wire(self) -> dict[str, Any]:
        """Return the error as the JSON-safe dict that the service sends.

        The dict has `code`, `message` and `retry`, and also `id`, `file`, `origin` and `node` where they are known.
        """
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
    """An argument, a config or a data set is invalid, and its author must change it. Also a ValueError."""

    code = "bad_config"


class RequestError(Error):
    """The service refused the request, for example for an unknown stream or a wrong token. Change the request."""

    code = "bad_request"


class NoAddress(RequestError, TypeError):
    """A generator stream was asked for a step, a length or a state, which only indexed streams have.

    It is also a TypeError, so that `list(loader)` works: `list` asks for the length, and ignores a TypeError.
    """

    code = "no_address"


class StreamChanged(Error):
    """The stream's data, code or definition differs from what the loader, or its saved state, started with."""

    code = "stream_changed"


class SampleError(Error):
    """A sample could not be read or processed. `id`, `file` and `origin` identify it, where they are known."""

    code = "sample_failed"


class NodeError(Error):
    """A node of a graph failed on this request. `node` is its name."""

    code = "node_failed"


class Unavailable(Error):
    """The service is unreachable, starting, stopping or overloaded. Trying again later may work."""

    code = "unavailable"


class ServiceError(Error):
    """The service failed internally. Its operator should check its log."""

    code = "internal"


class ProtocolError(Error):
    """The response is not valid batchwell data. Something else, such as a proxy, may be answering at that URL."""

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
    "reload_refused": (409, RequestError),
    "reload_running": (409, RequestError),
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
    "reloaded": (503, Unavailable),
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
    """Return the error for asking a generator stream to do `wish`, such as "tell its length"."""
    return NoAddress(
        f"stream {stream!r} is a generator: its batches have no addresses and go out once, so it cannot {wish}. "
        "Iterate over it, or serve data that has an index as a dataset."
    )


def printable(text: str) -> str:
    """Make text safe to show: escape a file name's undecodable bytes, and remove the signatures of URLs."""
    return without_signatures(text).encode("utf-8", "backslashreplace").decode()


def without_signatures(text: str) -> str:
    """Remove the query string of each signed URL in `text`, because anyone who has it can read the data."""
    return _QUERY.sub(lambda query: "" if _SECRET.search(query[0]) else query[0], text) if "?" in text else text


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a hint to follow "unknown X" in a message: the closest known word, or else a list of the known words."""
    names = list(known)
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "None is taken here."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return a count with its noun, such as "1 batch" or "2,000 batches". Give `plural` where a verb must agree too."""
    plural = plural or (f"{noun}es" if noun.endswith("ch") else f"{noun}s")
    return f"{count:,} {noun if count == 1 else plural}"


def some(names: list[str], most: int = 3) -> str:
    """Join the first `most` names for a message, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
