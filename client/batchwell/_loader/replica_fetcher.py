"""Fetches batches from several replicas, in order. It drives a ReplicaBalancer with a thread for each slot."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from batchwell._loader.batch_requests import AddressedRequest, query_for
from batchwell._loader.replica_balancer import ReplicaBalancer, ReplicaLoad
from batchwell._transport.endpoint import Connection, Endpoint
from batchwell._transport.remote_stream import DECODERS_HEADER, SAMPLE_DIGEST_HEADER, TRANSIENT_ERRORS, Remote
from batchwell._wire.address import Address
from batchwell._wire.batch import Batch, UnknownFingerprint, accept
from batchwell.errors import Error, StreamChanged, Unavailable, from_wire

E = TypeVar("E", bound=BaseException)

_LIST_INTERVAL = 1.0
_RETRY = (0.05, 1.0)  # the first and the longest pause before an unreachable replica is tried again
_MAX_SLOTS = 32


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
        request: AddressedRequest,
        headers: Mapping[str, str],
        alive: Callable[[], None],
        met: Callable[[list[Endpoint]], None],
    ) -> None:
        self._remote, self._description, self._alive, self._met = remote, request.description, alive, met
        self._history = request.history
        self._headers = {
            **headers,
            DECODERS_HEADER: request.description.decoders,
            SAMPLE_DIGEST_HEADER: request.description.sample_digest,
        }
        self._addresses, self._last, self._once = {0: request.reading}, 0, request.once
        self._balancer = ReplicaBalancer(1 if request.once else math.inf)
        self._changed = threading.Condition()
        self._replicas: dict[str, _Replica] = {}
        self._error: BaseException | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        self._load(self._remote.replicas or {})
        if self._description.is_cluster:
            threading.Thread(target=self._poll_replicas, name="batchwell-replicas", daemon=True).start()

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
            self._address(self._balancer.head + 1)
            del self._addresses[self._balancer.head]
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
                # This rank's share of the workers plus one, so that no worker is idle while a batch is in transit.
                slots = (
                    1
                    if self._once
                    else min(-(-workers // self._addresses[self._last].series.world_size) + 1, _MAX_SLOTS)
                )
                replica = self._replicas[url] = _Replica(endpoint, slots)
                for _ in range(slots):
                    threading.Thread(
                        target=self._run_slot, args=(replica,), name="batchwell-replica-fetcher", daemon=True
                    ).start()
            self._balancer.loads = list(self._replicas.values())
            if listed:
                self._met([replica.endpoint for replica in self._replicas.values()])
            self._changed.notify_all()

    def _address(self, number: int) -> Address:
        while self._last < number:
            self._addresses[self._last + 1] = self._history.following(self._addresses[self._last])
            self._last += 1
        return self._addresses[number]

    def _next(self, replica: _Replica) -> tuple[int, Address] | None:
        with self._changed:
            while not replica.left.is_set():
                if isinstance(assigned := self._balancer.assign(replica, time.monotonic()), int):
                    return assigned, self._address(assigned)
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
                if self._remote.transport == "ws" or isinstance(result, Error):
                    connection = self._hang_up(replica, connection)
                with self._changed:
                    self._balancer.finish(replica, job[0], result, size, time.monotonic())
                    replica.pause = _RETRY[0]
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = self._error or _with_replica_url(replica, error)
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

    def _fetch(self, connection: Connection, address: Address, replica: _Replica) -> tuple[Batch | Error, int]:
        """Fetch one batch. A replica whose history lags behind counts as down, so that another gives the batch."""
        try:
            return self._exchange(connection, address, replica)
        except (StreamChanged, UnknownFingerprint) as error:
            theirs = self._remote.history_on(replica.endpoint)
            if theirs and self._history.extends(theirs) and not theirs.extends(self._history):
                raise Unavailable("it lacks the latest changes of the stream. Reload it") from None
            return _with_replica_url(replica, error), 0  # in its turn, so that the batches before it are still used

    def _exchange(self, connection: Connection, address: Address, replica: _Replica) -> tuple[Batch | Error, int]:
        description, batch = self._description, None
        for frame in self._remote.frames(connection, description, query_for(address) | {"steps": 1}, self._headers, 1):
            if frame.header["type"] == "error":
                if isinstance(error := from_wire(frame.header), Unavailable):
                    raise error
                return _with_replica_url(replica, error), 0
            self._alive()
            if frame.header["type"] == "batch":
                batch = accept(frame, self._history, address), frame.size
        if not batch:
            raise ConnectionError("the stream ended early")
        return batch


def _with_replica_url(replica: _Replica, error: E) -> E:
    if isinstance(error, Error):
        error.args = (f"replica {replica.endpoint.url}: {error}",)
    return error
