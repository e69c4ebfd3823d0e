"""Measures the time that a trainer waits for data, and reports it to the service from a background thread."""

import contextlib
import http.client
import json
import os
import secrets
import threading
import time
from contextvars import ContextVar

from batchwell._loader.job_identity import job_headers
from batchwell._transport.endpoint import Connection, Endpoint, stream_path
from batchwell.errors import Error

TRAINER_HEADER = "Batchwell-Trainer"

_INTERVAL = 1.0
_RANKS_A_SECOND = 64  # a larger job reports less often
_TIMEOUT = 2.0

# The loaders that this thread or task is reading. Each has the others that were asked for a batch after it last was.
_in_use: ContextVar[dict["WaitReporter", set["WaitReporter"]]] = ContextVar("batchwell loaders in use")


class _Stopwatch:
    """Adds up spans of time. Another thread may read it, so its state is a single value."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)  # seconds of past spans, and the current one's start

    @property
    def seconds(self) -> float:
        past, since = self._state
        return past if since is None else past + time.monotonic() - since

    def start(self) -> None:
        self._state = (self.seconds, time.monotonic())

    def stop(self) -> None:
        self._state = (self.seconds, None)


class WaitReporter:
    """Adds up the time spent in its `with` blocks. After `start`, it sends the total to the service regularly.

    It also adds up the time in which its loader is paused for another one, as a training loader is during validation.
    """

    def __init__(self) -> None:
        self.id, self.pid = secrets.token_hex(8), os.getpid()
        self.step: int | None = None
        self.endpoints: list[Endpoint] = []  # the services that the loader takes batches from
        self._waits, self._pauses, self._is_paused = _Stopwatch(), _Stopwatch(), False
        self._started = time.monotonic()
        self._stop = threading.Event()
        self._stream = ""

    @property
    def headers(self) -> dict[str, str]:
        """What identifies the loader, its process and its job in a request for batches."""
        return {TRAINER_HEADER: self.id, **job_headers()}

    @property
    def waited(self) -> float:
        return self._waits.seconds

    def __enter__(self) -> None:
        if len(in_use := _in_use.get({})) != 1 or self not in in_use or self._is_paused:
            self._take_turn(in_use)
        self._waits.start()

    def __exit__(self, *exc: object) -> None:
        self._waits.stop()

    def _take_turn(self, in_use: dict["WaitReporter", set["WaitReporter"]]) -> None:
        """Pause each other loader that this one passes for the second time. Loaders in a `zip` pause none."""
        still_in_use: dict[WaitReporter, set[WaitReporter]] = {self: set()}
        for other, passed_by in in_use.items():
            if self in passed_by:
                other._pauses.start()
                other._is_paused = True
            elif other is not self and not other._stop.is_set():
                still_in_use[other] = passed_by | {self}
        self._pauses.stop()
        self._is_paused = False
        _in_use.set(still_in_use)

    def start(self, stream: str, world_size: int) -> None:
        if not self._stream:
            self._stream, self._started = stream, time.monotonic()
            interval = _INTERVAL * max(1.0, world_size / _RANKS_A_SECOND)
            threading.Thread(target=self._run, args=(interval,), name="batchwell-wait-reporter", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def beat(self) -> None:
        """Send one report to each endpoint. Failures are ignored, because they must not affect training."""
        body = {"id": self.id, "step": self.step, "waited": self.waited, "paused": self._pauses.seconds}
        body["elapsed"] = time.monotonic() - self._started
        for endpoint in self.endpoints:
            with contextlib.suppress(OSError, http.client.HTTPException, Error), Connection(endpoint, _TIMEOUT) as conn:
                conn.request("POST", stream_path(self._stream, "/trainers"), {}, [json.dumps(body).encode()])

    def _run(self, interval: float) -> None:
        while not self._stop.wait(interval):
            self.beat()
