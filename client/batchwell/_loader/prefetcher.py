"""A thread that keeps a few batches ready, across epoch ends, broken connections and restarts of the service."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from batchwell._loader.batch_requests import AddressedRequest, BatchRequest, GeneratorRequest, SampledRequest
from batchwell._loader.replica_fetcher import ReplicaFetcher
from batchwell._loader.wait_reporter import WaitReporter
from batchwell._transport.endpoint import Connection, Endpoint
from batchwell._transport.remote_stream import TRANSIENT_ERRORS, Remote, RetryPolicy
from batchwell._wire.address import Position
from batchwell._wire.batch import Batch, Stage, UnknownFingerprint
from batchwell._wire.frame import ALLOCATOR, GROUPS_HEADER
from batchwell.errors import StreamChanged, Unavailable, from_wire


class _End(Exception):
    """The request has no more batches."""


class Prefetcher:
    """Reads up to `depth` batches ahead in a background thread.

    The consumer first waits for a batch to arrive and then calls `take`, so a cancelled wait loses nothing.
    """

    def __init__(
        self,
        remote: Remote,
        request: BatchRequest,
        start: Position,
        depth: int,
        stage: Stage,
        wait_reporter: WaitReporter | None = None,
    ) -> None:
        self._wait_reporter = wait_reporter
        self._headers = wait_reporter.headers if wait_reporter else {}
        self._remote, self._request, self._depth, self._stage = remote, request, depth, stage
        self._taking: Position | None = start
        self._pid = os.getpid()
        self._lock = threading.RLock()  # reentrant: garbage collection may call stop() in the reading thread
        self._staging = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stop = threading.Event()
        self._batches: deque[Batch] = deque()
        self._error: BaseException | None = None
        self._wake: Callable[[], None] | None = None
        self._waiting_since = 0.0
        self._interrupt: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._run, name="batchwell-prefetch", daemon=True)
        self._thread.start()

    def is_at(self, position: Position) -> bool:
        """Whether this prefetcher is running in this process, and its next batch is at `position`."""
        return self._taking == position and self._pid == os.getpid() and not self._stop.is_set()

    def call_on_arrival(self, wake: Callable[[], None]) -> bool:
        """Return False if `take` can be called now.

        Otherwise return True, and call `wake` from another thread once it can. `forget` cancels that call.
        """
        with self._lock:
            if self._batches or self._error:
                return False
            self._wake, self._waiting_since = wake, time.monotonic()
            if not self._depth:
                self._changed.notify()
            return True

    def forget(self) -> None:
        self._wake = None

    @property
    def has_ended(self) -> bool:
        return not self._batches and isinstance(self._error, _End)

    def take(self) -> Batch:
        """Return the next batch. If none is left, raise the error that stopped the thread."""
        with self._lock:
            if not self._batches:
                assert self._error is not None
                self._stop.set()
                raise self._error
            self._taking = None  # so that a Ctrl-C between these lines cannot lose a batch
            batch = self._batches.popleft()
            if len(self._batches) < self._depth:
                self._changed.notify()
        self._taking = batch.next
        return batch

    def stop(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child shares the parent's socket, and must leave it alone
        with self._lock:
            self._stop.set()
            self._batches.clear()
            self._changed.notify()
            self._interrupt()
        with self._staging:  # a daemon thread that is inside torch as the interpreter exits aborts the process
            self._deliver(Unavailable("the loader was closed."))

    def join(self) -> None:
        if self._pid == os.getpid():
            self._thread.join(1.0)  # a connect cannot be interrupted; it ends on its own timeout

    def _run(self) -> None:
        ALLOCATOR.set(self._stage.allocate)
        retry_policy = RetryPolicy(self._remote, self._stop, self._waited_since)
        try:
            while self._wait_for_room():
                try:
                    self._read_until_changed(retry_policy)
                except TRANSIENT_ERRORS as error:
                    retry_policy.wait(error)
        except BaseException as error:
            self._deliver(error)

    def _read_until_changed(self, retry_policy: RetryPolicy) -> None:
        """Read batches until the prefetcher is stopped, or until the request has taken up a new history."""
        request, has_replicas = self._request, self._remote.replicas is not None
        try:
            if isinstance(request, SampledRequest) or (isinstance(request, AddressedRequest) and has_replicas):
                self._read_singly(request, retry_policy)
            else:
                with self._remote.connect() as connection:
                    self._read(request, connection, retry_policy)
        except (StreamChanged, UnknownFingerprint):
            if isinstance(request, GeneratorRequest) or not request.follow_history():
                raise

    def _read(
        self, request: AddressedRequest | GeneratorRequest, connection: Connection, retry_policy: RetryPolicy
    ) -> None:
        with self._lock:
            self._interrupt = connection.interrupt
        self._report_waits_to([self._remote.endpoint])
        headers = self._headers | ({GROUPS_HEADER: "1"} if self._depth else {})
        frames = self._remote.frames(connection, request.description, request.query(), headers, max(self._depth, 1))
        while self._wait_for_room():
            if (frame := next(frames, None)) is None:
                raise _End if request.may_end else ConnectionError("the stream ended early")
            kind = frame.header["type"]
            if kind == "error":
                raise from_wire(frame.header)
            retry_policy.reset()
            if kind in ("batch", "group"):
                self._hand_over(map(request.accept, frame.fields["frames"] if kind == "group" else [frame]))

    def _read_singly(self, request: AddressedRequest | SampledRequest, retry_policy: RetryPolicy) -> None:
        fetcher = ReplicaFetcher(self._remote, request, self._headers, retry_policy.reset, self._report_waits_to)
        with self._lock:
            self._interrupt = fetcher.stop
        try:
            fetcher.start()
            while self._wait_for_room():
                try:
                    self._hand_over([request.advance(fetcher.take())])
                except Unavailable as error:
                    retry_policy.wait(error)
                    continue
                if request.once:
                    raise _End
        finally:
            fetcher.stop()

    def _report_waits_to(self, endpoints: list[Endpoint]) -> None:
        if self._wait_reporter:
            self._wait_reporter.endpoints = endpoints

    def _waited_since(self) -> float | None:
        return self._waiting_since if self._wake else None

    def _wait_for_room(self) -> bool:
        """Block until another batch should be read. Return False if the prefetcher was stopped."""
        with self._lock:
            while not (len(self._batches) < self._depth or self._wake or self._stop.is_set()):
                self._changed.wait()
            return not self._stop.is_set()

    def _hand_over(self, batches: Iterable[Batch]) -> None:
        """Convert and deliver batches. The consumer is woken once, which for small batches costs more than they do."""
        staged: list[Batch] = []
        with self._staging:
            try:
                for batch in batches:
                    if not self._stop.is_set():  # `fields` is copied, so that no tensor is left for this thread to free
                        staged.append(self._stage.convert(batch._replace(fields=dict(batch.fields))))
            finally:
                if staged:  # also if a later one has failed, since the request has moved past these
                    self._deliver(staged)
                    staged.clear()

    def _deliver(self, item: list[Batch] | BaseException) -> None:
        with self._lock:
            if isinstance(item, BaseException):
                self._error = self._error or item
            elif not self._stop.is_set():
                self._batches.extend(item)
            wake, self._wake = self._wake, None
        if wake:
            wake()
