"""Fetches single batches side by side, and returns them in order. It drives a ReplicaBalancer with a thread a slot.

That is how a loader reads from several replicas, and how one with a sampler reads from any service.
"""

import contextlib
import contextvars
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from batchwell._loader.batch_requests import AddressedRequest, SampledRequest, Single
from batchwell._loader.replica_balancer import ReplicaBalancer, ReplicaLoad
from batchwell._transport.endpoint import Connection, Endpoint
from batchwell._transport.remote_stream import DECODERS_HEADER, SAMPLE_DIGEST_HEADER, TRANSIENT_ERRORS, Remote
from batchwell._transport.subscribe import TRANSPORTS, IdsTransport
from batchwell._wire.batch import Batch, UnknownFingerprint
from batchwell.errors import Error, RequestError, StreamChanged, Unavailable, from_wire

E = TypeVar("E", bound=BaseException)

_LIST_INTERVAL = 1.0
_RETRY = (0.05, 1.0)  # the first and the longest pause before an unreachable replica is tried again
_MAX_SLOTS = 128


def count_slots(workers: int, world_size: int) -> int:
    """Return this rank's share of a service's workers and a few more, so that none is idle while batches travel."""
    share = -(-workers // world_size)
    return min(share + share // 4 + 1, _MAX_SLOTS)


class _Replica(ReplicaLoad):
    """A replica's load and connections. `left` is set when it leaves the list, and `trouble` is its last error."""

    def __init__(self, endpoint: Endpoint, slots: int) -> None:
        super().__init__(slots)
        self.endpoint, self.trouble, self.pause = endpoint, "", _RETRY[0]
        self.left = threading.Event()
        self.connections: set[Connection] = set()


class ReplicaFetcher:
    """Fetches the batches of `request` from the replicas of `remote`.

    `alive` is called whenever a replica sends a frame. `met` is called with the replicas' endpoints whenever the list
    is updated.
    """

    def __init__(
        self,
        remote: Remote,
        request: AddressedRequest | SampledRequest,
        headers: Mapping[str, str],
        alive: Callable[[], None],
        met: Callable[[list[Endpoint]], None],
    ) -> None:
        self._remote, self._description, self._alive, self._met = remote, request.description, alive, met
        self._history = request.history
        self._headers = dict(headers)
        if remote.replicas is not None:
            self._headers[DECODERS_HEADER] = request.description.decoders
            self._headers[SAMPLE_DIGEST_HEADER] = request.description.sample_digest
        self._request, self._upcoming = request, enumerate(request.singly())
        self._singles: dict[int, Single] = {}  # by number, from the next batch to be taken on
        self._balancer = ReplicaBalancer(1 if request.once else math.inf, isinstance(request, SampledRequest))
        self._by_ids = IdsTransport(remote.transport == "auto")
        self._changed = threading.Condition()
        self._context = contextvars.copy_context()  # its threads allocate frames as the prefetcher does
        self._replicas: dict[str, _Replica] = {}
        self._error: BaseException | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        if isinstance(request := self._request, SampledRequest):
            request.on_extended = functools.partial(self._extend, request, request.reading)
            request.on_extended()
        self._load(self._remote.services(self._description))
        if self._description.is_cluster:
            threading.Thread(target=self._poll_replicas, name="batchwell-replicas", daemon=True).start()

    def _extend(self, request: SampledRequest, first: int) -> None:
        with self._changed:
            self._balancer.count = request.end - first
            self._changed.notify_all()

    def stop(self) -> None:
        self._stopped.set()
        self._load({})

    def take(self) -> Batch:
        """Wait for the next batch and return it. Raises Unavailable while no replica answers, and can be retried."""
        with self._changed:
            while not self._balancer.has_next:
                if self._error:
                    raise self._error
                if not any(replica.is_up for replica in self._replicas.values()):
                    troubles = "; ".join(f"{url}: {replica.trouble}" for url, replica in self._replicas.items())
                    raise Unavailable(troubles or "it lists no replica")
                self._changed.wait()
            del self._singles[self._balancer.head]
            result: Batch | Error = self._balancer.take()
            self._changed.notify_all()
        if isinstance(result, Error):
            raise result
        return result

    def _poll_replicas(self) -> None:
        """Keep the list of replicas current. While the address that lists them is unreachable, the last list stays."""
        while not self._stopped.wait(_LIST_INTERVAL):
            with contextlib.suppress(*TRANSIENT_ERRORS, Error):
                self._load(self._remote.list_replicas())

    def _load(self, listed: Mapping[str, tuple[Endpoint, int]]) -> None:
        """Start slot threads for the replicas that are new in `listed`, and stop those of replicas that have left."""
        with self._changed:
            listed = {} if self._stopped.is_set() else listed
            for url in self._replicas.keys() - listed.keys():
                self._replicas[url].left.set()
                for connection in self._replicas.pop(url).connections:
                    connection.interrupt()
            for url in [url for url in listed if url not in self._replicas]:
                endpoint, workers = listed[url]
                slots = 1 if self._request.once else count_slots(workers, self._request.world_size)
                replica = self._replicas[url] = _Replica(endpoint, slots)
                for _ in range(slots):
                    threading.Thread(
                        target=self._context.copy().run,
                        args=(self._run_slot, replica),
                        name="batchwell-replica-fetcher",
                        daemon=True,
                    ).start()
            self._balancer.loads = list(self._replicas.values())
            if listed:
                self._met([replica.endpoint for replica in self._replicas.values()])
            self._changed.notify_all()

    def _single(self, number: int) -> Single:
        while number not in self._singles:
            later, single = next(self._upcoming)
            self._singles[later] = single
        return self._singles[number]

    def _next(self, replica: _Replica) -> tuple[int, Single] | None:
        with self._changed:
            while not replica.left.is_set():
                if isinstance(assigned := self._balancer.assign(replica, time.monotonic()), int):
                    return assigned, self._single(assigned)
                self._changed.wait(None if assigned == math.inf else assigned)
        return None

    def _run_slot(self, replica: _Replica) -> None:
        connection = None
        try:
            while job := self._next(replica):
                try:
                    connection = self._connection(replica, connection)
                    result, size = self._fetch(connection, job[1], replica)
                except TRANSIENT_ERRORS as error:
                    connection = self._hang_up(replica, connection)
                    self._fail(replica, job[0], error)
                    continue
                if (self._remote.transport == "ws" and not job[1].ids) or isinstance(result, Error):
                    connection = self._hang_up(replica, connection)
                with self._changed:
                    self._balancer.finish(replica, job[0], result, size, time.monotonic())
                    replica.pause = _RETRY[0]
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = self._error or self._named(replica, error)
                self._changed.notify_all()
        finally:
            self._hang_up(replica, connection)

    def _fail(self, replica: _Replica, number: int, error: Exception) -> None:
        """Mark the replica as down, so that the others take over its batch at once, and pause this slot.

        The batch stays assigned to this slot during the pause, so that the replica's other slots do not try it.
        """
        with self._changed:
            replica.is_up, replica.trouble = False, str(error) or type(error).__name__
            pause, replica.pause = replica.pause, min(2 * replica.pause, _RETRY[1])
            self._changed.notify_all()
        replica.left.wait(pause)
        with self._changed:
            del replica.fetching[number]
            self._changed.notify_all()

    def _connection(self, replica: _Replica, kept: Connection | None) -> Connection:
        if kept and kept.is_quiet():
            return kept
        self._hang_up(replica, kept)
        connection = Connection(replica.endpoint, self._remote.silence)
        with self._changed:
            replica.connections.add(connection)
            if replica.left.is_set():
                connection.interrupt()
        return connection

    def _hang_up(self, replica: _Replica, connection: Connection | None) -> Connection | None:
        if connection:
            with self._changed:
                replica.connections.discard(connection)
            connection.close()
        return None

    def _fetch(self, connection: Connection, single: Single, replica: _Replica) -> tuple[Batch | Error, int]:
        """Fetch one batch. A replica whose history lags behind counts as down, so that another gives the batch."""
        try:
            return self._exchange(connection, single, replica)
        except (StreamChanged, UnknownFingerprint) as error:
            theirs = None if self._remote.replicas is None else self._remote.history_on(replica.endpoint)
            if theirs and self._history.extends(theirs) and not theirs.extends(self._history):
                raise Unavailable("it lacks the latest changes of the stream. Reload it") from None
            return self._named(replica, error), 0  # in its turn, so that the batches before it are still used
        except RequestError as error:
            return self._named(replica, error), 0

    def _exchange(self, connection: Connection, single: Single, replica: _Replica) -> tuple[Batch | Error, int]:
        asked, batch = self._remote.request(self._description, single.query, self._headers, 1), None
        if single.ids:
            frames = self._by_ids.frames(connection, asked, single.ids)
        else:
            frames = TRANSPORTS[self._remote.transport](connection, asked)
        for frame in frames:
            if frame.header["type"] == "error":
                if isinstance(error := from_wire(frame.header), Unavailable):
                    raise error
                return self._named(replica, error), 0
            self._alive()
            if frame.header["type"] == "batch":
                batch = single.accept(frame), frame.size
        if not batch:
            raise ConnectionError("the stream ended early")
        return batch

    def _named(self, replica: _Replica, error: E) -> E:
        """Put the replica's URL in an error's message, unless it is the only service."""
        if isinstance(error, Error) and self._remote.replicas is not None:
            error.args = (f"replica {replica.endpoint.url}: {error}",)
        return error
