"""Measures the time that a trainer waits for data, and reports it to the service from a background thread."""

import contextlib
import http.client
import json
import os
import secrets
import threading
import time

from batchwell._transport.endpoint import Connection, Endpoint, stream_path
from batchwell.errors import Error

TRAINER_HEADER = "Batchwell-Trainer"

_INTERVAL = 1.0
_RANKS_A_SECOND = 64  # a larger job reports less often
_TIMEOUT = 2.0


class WaitReporter:
    """Adds up the time spent in its `with` blocks. After `start`, it sends the total to the service regularly."""

    def __init__(self) -> None:
        self.id, self.pid = secrets.token_hex(8), os.getpid()
        self.step: int | None = None
        self.endpoints: list[Endpoint] = []  # the services that the loader takes batches from
        self._waits: tuple[float, float | None] = (0.0, None)  # seconds of past waits, and the start of the current one
        self._started = time.monotonic()
        self._stop = threading.Event()
        self._stream = ""

    @property
    def waited(self) -> float:
        past, since = self._waits
        return past if since is None else past + time.monotonic() - since

    def __enter__(self) -> None:
        self._waits = (self._waits[0], time.monotonic())

    def __exit__(self, *exc: object) -> None:
        self._waits = (self.waited, None)

    def start(self, stream: str, world_size: int) -> None:
        if not self._stream:
            self._stream, self._started = stream, time.monotonic()
            interval = _INTERVAL * max(1.0, world_size / _RANKS_A_SECOND)
            threading.Thread(target=self._run, args=(interval,), name="batchwell-wait-reporter", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def beat(self) -> None:
        """Send one report to each endpoint. Failures are ignored, because they must not affect training."""
        body = {"id": self.id, "step": self.step, "waited": self.waited, "elapsed": time.monotonic() - self._started}
        for endpoint in self.endpoints:
            with contextlib.suppress(OSError, http.client.HTTPException, Error), Connection(endpoint, _TIMEOUT) as conn:
                conn.request("POST", stream_path(self._stream, "/trainers"), {}, [json.dumps(body).encode()])

    def _run(self, interval: float) -> None:
        while not self._stop.wait(interval):
            self.beat()
