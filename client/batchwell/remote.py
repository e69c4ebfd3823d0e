"""One stream of one service as a loader sees it, and how long its absence is borne."""

import http.client
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from batchwell.endpoint import Connection, Endpoint, stream_path
from batchwell.errors import ProtocolError, Unavailable
from batchwell.frame import MAX_FRAME

log = logging.getLogger("batchwell")

MAY_PASS = (OSError, http.client.HTTPException, Unavailable)
_JITTER = random.Random()  # the global generator belongs to the trainer's own seed


class Description(NamedTuple):
    """What a loader needs to know of a stream, fixed for the loader's life."""

    name: str
    fingerprint: str
    samples: int | None  # None for a generator
    classes: list[str] | None
    defaults: dict[str, Any]
    frame_limit: int


class Remote(NamedTuple):
    endpoint: Endpoint
    stream: str
    transport: str
    timeout: float

    @property
    def silence(self) -> float:
        """How long one connection may say nothing. A waiting service speaks twice a second."""
        return min(self.timeout, max(2.0, min(self.timeout / 3, 20.0)))

    def connect(self) -> Connection:
        return Connection(self.endpoint, self.silence)

    def describe(self, stop: threading.Event) -> Description:
        started = time.monotonic()
        patience = Patience(self, stop, lambda: started)
        while True:
            try:
                with self.connect() as connection:
                    # Without `fields`, which would run the user's code on a sample that nobody wants.
                    return _parse(connection.get_json(stream_path(self.stream), {"fields": "false"}))
            except MAY_PASS as error:
                patience.bear(error)


def _parse(body: Any) -> Description:
    try:
        defaults = {"seed": 0, "shuffle": True, "last": "keep"}
        defaults = {key: body.get(key, value) for key, value in defaults.items()}
        return Description(
            str(body["name"]),
            str(body["fingerprint"]),
            None if body["samples"] is None else int(body["samples"]),
            body.get("classes"),
            defaults | {"batch_size": body["batch_size"]},
            min(int(body.get("frame_limit", MAX_FRAME)), MAX_FRAME),
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ProtocolError(f"this is not a stream's description: {body!r:.200}") from None


class Patience:
    """Spaces out retries, and gives up once someone has waited through `timeout` of failures.

    `waiting_since` gives None while nobody waits, so an outage that passes during a long training
    step costs nothing.
    """

    def __init__(self, remote: Remote, stop: threading.Event, waiting_since: Callable[[], float | None]) -> None:
        self._remote = remote
        self._stop = stop
        self._waiting_since = waiting_since
        self.restore()

    def restore(self) -> None:
        """The service has shown a sign of life."""
        self._failing_since: float | None = None
        self._pause = 0.02
        self._warned = False

    def bear(self, error: Exception) -> None:
        """Wait before the next try, or raise Unavailable."""
        remote, now = self._remote, time.monotonic()
        if self._failing_since is None:
            self._failing_since = now - (remote.silence if isinstance(error, TimeoutError) else 0)
        reason = str(error) or type(error).__name__
        waiting_since = self._waiting_since()
        waited = 0.0 if waiting_since is None else now - max(waiting_since, self._failing_since)
        if waited >= remote.timeout:
            raise Unavailable(
                f"no answer from {remote.endpoint.url} for stream {remote.stream!r} in {remote.timeout:g} s "
                f"(last: {reason}). Check the url and that the service runs, or raise timeout."
            ) from error
        if waited > 3 and not self._warned:
            self._warned = True
            log.warning("batchwell: waiting up to %g s for %s: %s", remote.timeout, remote.endpoint.url, reason)
        if self._stop.wait(min(self._pause * _JITTER.uniform(0.5, 1), remote.timeout - waited)):
            raise Unavailable("the loader was closed.")
        self._pause = min(self._pause * 2, 1.0)
