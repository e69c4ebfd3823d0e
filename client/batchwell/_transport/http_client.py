"""Single requests over reused connections, with retries. Any number of threads may share an HttpClient."""

import http.client
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from batchwell._transport.backoff import backoff
from batchwell._transport.endpoint import Connection, Endpoint, read_body
from batchwell.errors import Unavailable

T = TypeVar("T")

NOT_TAKEN = (429, 503)  # the statuses that say that a request has not run
_LONGEST_SILENCE = 1e8  # seconds; a socket's timeout cannot be infinite


class _Unsent(Exception):
    """The service did not accept the request, so sending it again cannot run it twice."""


def pauses(timeout: float) -> Iterator[float]:
    """Yield the pauses between retries, until `timeout` seconds have passed."""
    deadline = time.monotonic() + timeout
    cut_short = (min(pause, deadline - time.monotonic()) for pause in backoff(0.01, 1.0))
    return itertools.takewhile(lambda pause: pause > 0, cut_short)


def gave_up(url: str, timeout: float, last: BaseException) -> Unavailable:
    return Unavailable(
        f"{url} did not take the request in {timeout:g} s (last: {last}). Check the url and that the service runs, "
        "or raise timeout.",
        getattr(last, "code", None),
    )


def unanswered(url: str, timeout: float, error: BaseException) -> Unavailable:
    reason = f"nothing came for {timeout:g} s" if isinstance(error, TimeoutError | BlockingIOError) else repr(error)
    return Unavailable(f"no answer from {url}: {reason}. The request may have run, so it is not sent again.")


class HttpClient:
    def __init__(self, endpoint: Endpoint, timeout: float, silence: float | None = None) -> None:
        """`silence` is how long an answer may take, if that is not `timeout` too."""
        self._endpoint, self._timeout, self._silence = endpoint, timeout, silence or timeout
        self._idle: list[Connection] = []
        self._pid = os.getpid()

    def ask(
        self,
        method: str,
        path: str,
        read: Callable[[http.client.HTTPResponse], T],
        headers: Mapping[str, Any] = {},
        body: Sequence[bytes | memoryview] = (),
    ) -> T:
        """Send a request, and return `read(response)` for a 200. Any other status raises its error.

        While the service is unreachable, starting or overloaded, the request is retried for up to `timeout` seconds.
        """
        waits = pauses(self._timeout)
        while True:
            try:
                return self._ask_once(method, path, read, headers, body)
            except _Unsent as unsent:
                if (pause := next(waits, None)) is None:
                    raise gave_up(self._endpoint.url, self._timeout, unsent.args[0]) from None
            time.sleep(pause)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _connection(self) -> Connection:
        if self._pid != os.getpid():  # a forked child must not talk on its parent's sockets
            self._pid = os.getpid()
            self.close()
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if connection.is_quiet():
                return connection
            connection.close()
        try:
            return Connection(self._endpoint, min(self._silence, _LONGEST_SILENCE))
        except OSError as error:
            raise _Unsent(error) from None

    def _ask_once(
        self,
        method: str,
        path: str,
        read: Callable[[http.client.HTTPResponse], T],
        headers: Mapping[str, Any],
        body: Sequence[bytes | memoryview],
    ) -> T:
        connection, is_reusable = self._connection(), False
        try:
            response = connection.request(method, path, headers, body)
            answer = read(response) if response.status == 200 else read_body(response)
            is_reusable = response.isclosed() and not response.will_close
        except (OSError, http.client.HTTPException) as error:
            raise unanswered(self._endpoint.url, self._timeout, error) from None
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                connection.close()
        if response.status != 200:
            refusal = self._endpoint.refusal(path, response.status, answer)  # type: ignore[arg-type]
            raise _Unsent(refusal) if response.status in NOT_TAKEN else refusal
        return answer  # type: ignore[return-value]
