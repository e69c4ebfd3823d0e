"""A loader's view of one stream on a service or its replicas, and the policy for retrying when they fail."""

import contextlib
import http.client
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from batchwell._transport.backoff import backoff
from batchwell._transport.endpoint import Connection, Endpoint, stream_path
from batchwell._transport.shared_memory import is_offered
from batchwell._transport.subscribe import TRANSPORTS, StreamRequest
from batchwell._wire.address import Position
from batchwell._wire.compression import CODEC
from batchwell._wire.frame import MAX_FRAME, Frame
from batchwell._wire.history import HISTORY_HEADER, History, Period, show
from batchwell.errors import ConfigError, ProtocolError, StreamChanged, Unavailable

log = logging.getLogger("batchwell")

MAX_REPLICAS = 256
SAMPLE_DIGEST_HEADER = "Batchwell-Witness"
DECODERS_HEADER = "Batchwell-Decoders"
_STRAGGLERS = 1.0  # seconds to wait for each further replica's description, once one has answered
OTHER_SAMPLES = (
    "their user code gives different samples for the same ids. Give them the same data and library versions, and see "
    "that `batchwell check` finds the code reproducible."
)
TRANSIENT_ERRORS = (OSError, http.client.HTTPException, Unavailable)


class Description(NamedTuple):
    """What a loader needs to know of a stream, fixed for the loader's life."""

    name: str
    fingerprint: str
    samples: int | None  # None for a generator
    classes: list[str] | None
    defaults: dict[str, Any]
    frame_limit: int
    decoders: str = ""  # the libraries, besides the fingerprint, that its bytes depend on
    sample_digest: str = ""  # a digest of a few samples, where user code reads data that the fingerprint cannot see
    workers: int = 1
    arena: Any = None  # how a trainer on the same machine opens the service's shared memory
    is_cluster: bool = False  # whether batches come from replicas that this service lists
    rows: int | None = None  # with buckets, the rows of an epoch, whose `samples` then counts batches
    history: History | None = None  # as it was then. `Remote.history` gives the latest
    refuses_ids: str | None = None  # the reason why the stream takes no sampler
    beyond_ids: tuple[str, ...] = ()  # what it takes from its other samples, whichever ids a sampler gives


Replicas = dict[str, tuple[Endpoint, int]]  # each replica's endpoint and number of workers, by URL


class Remote:
    """One stream on a service or on its replicas. Fetches its description and opens its frames."""

    _history: History | None = None
    reached = Position(0, 0)  # how far the loader's loops have read. A new history must agree up to there

    def __init__(self, endpoints: list[Endpoint], stream: str, transport: str, timeout: float, compress: bool) -> None:
        self._query = {"compress": CODEC} if compress else {}
        self.endpoint, self._endpoints = endpoints[0], endpoints
        self.stream, self.transport, self.timeout = stream, transport, timeout
        self.replicas: Replicas | None = None  # the last known list, or None for a single service

    @property
    def name(self) -> str:
        return ", ".join(endpoint.url for endpoint in self._endpoints)

    @property
    def silence(self) -> float:
        """Seconds after which a silent connection counts as broken. A waiting service sends a frame twice a second."""
        return min(self.timeout, max(2.0, min(self.timeout / 3, 20.0)))

    def connect(self) -> Connection:
        return Connection(self.endpoint, self.silence)

    def frames(
        self,
        connection: Connection,
        description: Description,
        query: dict[str, Any],
        headers: Mapping[str, str],
        credit: int,
    ) -> Iterator[Frame]:
        return TRANSPORTS[self.transport](connection, self.request(description, query, headers, credit))

    def request(
        self, description: Description, query: dict[str, Any], headers: Mapping[str, str], credit: int
    ) -> StreamRequest:
        start = Position(query.get("epoch", 0), query.get("offset", 0))
        query = {**query, **self._query, "fingerprint": self.history(description).before(start)}
        headers = {**headers, HISTORY_HEADER: "1"}
        limit = description.frame_limit if self.replicas is None else MAX_FRAME  # replicas' limits may differ
        is_near = self.replicas is None and is_offered(description.arena, self.endpoint.port)
        return StreamRequest(description.name, query, headers, credit, limit, is_near)

    def services(self, description: Description) -> Replicas:
        """Return the services that give batches: the replicas, or else the only one."""
        return {self.endpoint.url: (self.endpoint, description.workers)} if self.replicas is None else self.replicas

    def describe(self, stop: threading.Event) -> Description:
        """Fetch the stream's description, retrying until the timeout passes or `stop` is set."""
        started = time.monotonic()
        retry_policy = RetryPolicy(self, stop, lambda: started)
        while True:
            try:
                description = self._describe_all() if self._endpoints[1:] else self._describe(self.endpoint)
                if description.is_cluster:
                    self.list_replicas()
                break
            except TRANSIENT_ERRORS as error:
                retry_policy.wait(error)
        if description.samples is None and self.replicas is not None:
            raise ConfigError(
                f"stream {description.name!r} is a generator, which each replica would run from its start, so rows "
                "would come twice. Give the loader the URL of one replica."
            )
        self._history = description.history
        return description

    def history(self, description: Description) -> History:
        """Return the latest history that is known of the stream."""
        if self._history is None:  # a service of release 0.1.0 has none
            self._history = History([Period(0, 0, description.fingerprint, description.samples or 0)])
        return self._history

    def history_on(self, endpoint: Endpoint) -> History | None:
        return self._describe(endpoint).history

    def refresh_history(self, description: Description, reached: Position) -> bool:
        """Fetch the history again, and return whether there is a new one. Of replicas, the longest counts.

        Raises:
            StreamChanged: The stream has changed before `reached`.
        """
        known, found = self.history(description), []
        for endpoint in [self.endpoint] if self.replicas is None else [each for each, _ in self.replicas.values()]:
            with contextlib.suppress(*(() if self.replicas is None else TRANSIENT_ERRORS)):
                found.append(self.history_on(endpoint))
        latest = max(filter(None, found), key=lambda history: len(history.periods), default=known)
        is_same_stream = latest.periods[0] == known.periods[0]
        if not is_same_stream or (start := latest.first_difference(known)) is None:
            return False
        if start < reached:
            raise StreamChanged(
                f"stream {description.name!r} now differs from {show(start)} on, and this loader has read up to "
                f"{show(reached)}. Put the change after that, or start a new loader."
            )
        self._history = latest
        return True

    def list_replicas(self) -> Replicas:
        with self.connect() as connection:
            listed = connection.get_json("/v1/replicas", {})
        try:
            self.replicas = {each["url"]: (self.endpoint.sibling(each["url"]), int(each["workers"])) for each in listed}
        except (KeyError, TypeError):
            raise ProtocolError(f"this is not a list of replicas: {listed!r:.200}") from None
        return self.replicas

    def _describe(self, endpoint: Endpoint) -> Description:
        with Connection(endpoint, self.silence) as connection:
            # `fields` is turned off, because listing them would run the user's code on a sample that nobody needs.
            headers = {SAMPLE_DIGEST_HEADER: "?"} if self._endpoints[1:] else {}
            return parse_description(connection.get_json(stream_path(self.stream), {"fields": "false"}, headers))

    def _describe_all(self) -> Description:
        """Ask all replicas for the description, and check that those that answer agree.

        A replica that does not answer now is checked later, by the fingerprint and headers of each request.
        """
        answers: queue.Queue[tuple[str, Description | Exception]] = queue.Queue()

        def ask(endpoint: Endpoint) -> None:
            try:
                answers.put((endpoint.url, self._describe(endpoint)))
            except Exception as error:
                answers.put((endpoint.url, error))

        for endpoint in self._endpoints:
            threading.Thread(target=ask, args=(endpoint,), name="batchwell-describe", daemon=True).start()
        found: dict[str, Description] = {}
        with contextlib.suppress(queue.Empty):
            for _ in self._endpoints:
                url, answer = answers.get(timeout=_STRAGGLERS if found else None)
                if isinstance(answer, Description):
                    found[url] = answer
                elif not isinstance(answer, TRANSIENT_ERRORS):
                    answer.args = (f"replica {url}: {answer}",)
                    raise answer
        if not found:
            raise ConnectionError(f"no replica answers; {url}: {answer}")
        (one, ours), *others = sorted(found.items())
        for other, theirs in others:
            if difference := differ(ours, theirs):
                raise StreamChanged(f"the replicas {one} and {other} would give different batches: {difference}")
        if any(description.is_cluster for description in found.values()):
            raise ConfigError("a list of URLs must hold replicas. The address that lists replicas is enough by itself.")
        self.replicas = {each.url: (each, found.get(each.url, ours).workers) for each in self._endpoints}
        answered = (found[each.url] for each in self._endpoints if each.url in found)
        return max(answered, key=lambda description: len(description.history.periods) if description.history else 1)


def differ(ours: Description, theirs: Description) -> str | None:
    """Explain why two replicas would give different batches, or return None if they agree."""
    if ours.fingerprint != theirs.fingerprint:
        both = f"{ours.fingerprint} and {theirs.fingerprint}"
        return f"stream {ours.name!r} has the fingerprints {both}. Give them the same data, code and config."
    one, other = ours.history, theirs.history
    if one and other and not (one.extends(other) or other.extends(one)) and (start := one.first_difference(other)):
        return f"stream {ours.name!r} has other changes in each, from {show(start)} on. Give them the same config."
    if ours.decoders != theirs.decoders:
        return f"one decodes with {ours.decoders}, the other with {theirs.decoders}. Install the same versions."
    return OTHER_SAMPLES if ours.sample_digest != theirs.sample_digest else None


def parse_history(listed: Any, changes: Any = ()) -> History:
    return History(
        (
            Period(int(p["epoch"]), int(p["offset"]), str(p["fingerprint"]), int(p["samples"]), int(p.get("rows", 0)))
            for p in listed
        ),
        ((int(change["epoch"]), int(change["offset"]), str(change["kind"])) for change in changes),
    )


def parse_description(body: Any) -> Description:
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
            str(body.get("decoders", "")),
            str(body.get("witness", "")),
            int(body.get("workers", 1)),
            body.get("arena"),
            bool(body.get("replicas")),
            body.get("rows"),
            parse_history(body["history"], body.get("changes", ())) if body.get("history") else None,
            body.get("refuses_ids"),
            tuple(map(str, body.get("beyond_ids", ()))),
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ProtocolError(f"this is not a stream's description: {body!r:.200}") from None


class RetryPolicy:
    """Spaces out retries, and gives up once a consumer has waited through `timeout` seconds of failures.

    `waiting_since` returns None while no consumer waits. An outage that ends during a long training step therefore
    raises no error.
    """

    def __init__(self, remote: Remote, stop: threading.Event, waiting_since: Callable[[], float | None]) -> None:
        self._remote = remote
        self._stop = stop
        self._waiting_since = waiting_since
        self._gave_up: Unavailable | None = None
        self.reset()

    def reset(self) -> None:
        """Forget earlier failures, because the service has answered."""
        self._failing_since: float | None = None
        self._pauses = backoff(0.02, 1.0)
        self._warned = False

    def wait(self, error: Exception) -> None:
        """Wait before the next try, or raise Unavailable."""
        if error is self._gave_up:  # an outer retry loop has caught what this raised in an inner one
            raise error
        remote, now = self._remote, time.monotonic()
        self._failing_since = since = self._failing_since or now - (
            remote.silence if isinstance(error, TimeoutError) else 0
        )
        reason = str(error) or type(error).__name__
        waiting_since = self._waiting_since()
        waited = 0.0 if waiting_since is None else now - max(waiting_since, since)
        if waited >= remote.timeout:
            self._gave_up = Unavailable(
                f"no answer from {remote.name} for stream {remote.stream!r} in {remote.timeout:g} s "
                f"(last: {reason}). Check the url and that the service runs, or raise timeout."
            )
            raise self._gave_up from error
        if waited > 3 and not self._warned:
            self._warned = True
            log.warning("batchwell: waiting up to %g s for %s: %s", remote.timeout, remote.name, reason)
        if self._stop.wait(min(next(self._pauses), remote.timeout - waited)):
            raise Unavailable("the loader was closed.")
