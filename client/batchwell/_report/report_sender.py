"""Sends a run's reports to the service from a background thread, so that training never waits for the service."""

import logging
import threading
from collections import deque
from collections.abc import Mapping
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
    fallback: "Report | None" = None  # what to send to a service of release 0.1.0, if that lacks the route
    headers: Mapping[str, str] = {}

    @property
    def size(self) -> int:
        return len(self.body) + (self.fallback.size if self.fallback else 0)


def _merged(reports: list[Report]) -> Report:
    fallbacks = [report.fallback for report in reports if report.fallback]
    body = b"".join(report.body for report in reports)
    return reports[0]._replace(body=body, fallback=_merged(fallbacks) if fallbacks else None)


class ReportSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._caller = endpoint.url, HttpClient(endpoint, 5 * _TIMEOUT)
        self._posts: deque[Report] = deque()
        self._held = 0  # bytes not yet delivered, including the report being sent
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._warned: set[str] = set()
        self._is_old_service = False
        threading.Thread(target=self._run, name="batchwell-report-sender", daemon=True).start()

    def send(self, report: Report) -> None:
        with self._changed:
            if self._held + report.size > MAX_HELD:
                self._warn("full", f"{self._url} has been away for {MAX_HELD >> 20} MiB of reports; more are dropped")
                return
            self._held += report.size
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
                self._held -= report.size
                self._changed.notify_all()
        self._caller.close()

    def _next(self) -> Report | None:
        """Wait for the next report, merging queued metric lines into one request. Return None once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._posts or self._closed.is_set())
            if self._closed.is_set():
                return None
            reports = [first := self._posts.popleft()]
            size = first.size
            while self._posts and self._posts[0].kind == first.kind == "application/x-ndjson" and size < _AT_ONCE:
                reports.append(self._posts.popleft())
                size += reports[-1].size
        return _merged(reports)

    def _deliver(self, report: Report) -> bool:
        """Send one report. Return False if the service is unreachable, so that the report must be sent again."""
        if report.fallback and self._is_old_service:
            return not report.fallback.body or self._deliver(report.fallback)
        headers = {"Content-Type": report.kind, **report.headers}
        try:
            self._caller.ask("POST", report.path, read_body, headers, [report.body])
        except Unavailable:
            self._warn("away", f"{self._url} is away; training goes on, and its reports are kept until it is back")
            return False
        except Error as error:
            if report.fallback and error.code == "not_found":
                self._is_old_service = True
                return self._deliver(report)
            self._warn(error.code, f"{self._url} refused a report: {error}")
        return True

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("batchwell: %s", message)
