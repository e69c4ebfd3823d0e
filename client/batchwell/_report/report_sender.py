"""Sends a run's reports to the service from a background thread, so that training never waits for the service."""

import logging
import threading
from collections import deque
from typing import NamedTuple

from batchwell._transport.endpoint import Endpoint, read_body
from batchwell._transport.http_client import HttpClient
from batchwell.errors import Error, Unavailable

log = logging.getLogger("batchwell")

MAX_HELD = 64 << 20  # bytes of reports to keep while the service is unreachable
_AT_ONCE = 256 << 10  # queued metric lines are merged into one request until it has this many bytes
_TIMEOUT, _PAUSE = 2.0, 0.5


class Report(NamedTuple):
    path: str
    kind: str
    body: bytes


class ReportSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._caller = endpoint.url, HttpClient(endpoint, 5 * _TIMEOUT)
        self._posts: deque[Report] = deque()
        self._held = 0  # bytes not yet delivered, including the report being sent
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._warned: set[str] = set()
        threading.Thread(target=self._run, name="batchwell-report-sender", daemon=True).start()

    def send(self, report: Report) -> None:
        with self._changed:
            if self._held + len(report.body) > MAX_HELD:
                self._warn("full", f"{self._url} has been away for {MAX_HELD >> 20} MiB of reports; more are dropped")
                return
            self._held += len(report.body)
            self._posts.append(report)
            self._changed.notify_all()

    def flush(self, timeout: float = _TIMEOUT) -> bool:
        """Wait up to `timeout` seconds, and return whether every report has been delivered or refused."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._held, timeout)

    def close(self) -> None:
        if not self.flush():
            log.warning("batchwell: the last reports did not reach %s", self._url)
        with self._changed:
            self._closed.set()
            self._changed.notify_all()

    def _run(self) -> None:
        while report := self._next():
            while not (self._deliver(report) or self._closed.wait(_PAUSE)):
                pass
            with self._changed:
                self._held -= len(report.body)
                self._changed.notify_all()
        self._caller.close()

    def _next(self) -> Report | None:
        """Wait for the next report, merging queued metric lines into one request. Return None once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._posts or self._closed.is_set())
            if self._closed.is_set():
                return None
            first = self._posts.popleft()
            body = bytearray(first.body)
            while self._posts and self._posts[0].kind == first.kind == "application/x-ndjson" and len(body) < _AT_ONCE:
                body += self._posts.popleft().body
            return first._replace(body=bytes(body))

    def _deliver(self, report: Report) -> bool:
        """Send one report. Return False if the service is unreachable, so that the report must be sent again."""
        try:
            self._caller.ask("POST", report.path, read_body, {"Content-Type": report.kind}, [report.body])
        except Unavailable:
            self._warn("away", f"{self._url} is away; training goes on, and its reports are kept until it is back")
            return False
        except Error as error:
            self._warn(error.code, f"{self._url} refused a report: {error}")
        return True

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("batchwell: %s", message)
