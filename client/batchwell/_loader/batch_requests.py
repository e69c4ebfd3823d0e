"""The query that a prefetcher sends each time it connects, and the check that each batch is the expected one."""

import logging
from typing import Any

from batchwell._transport.remote_stream import Description, Remote
from batchwell._wire.address import Address, Position
from batchwell._wire.batch import Batch, Info, accept
from batchwell._wire.frame import Frame
from batchwell.errors import ProtocolError, StreamChanged

log = logging.getLogger("batchwell")


def query_for(address: Address) -> dict[str, Any]:
    series, position = address
    query = {**series._asdict(), **position._asdict(), "shuffle": "true" if series.shuffle else "false"}
    return {name: value for name, value in query.items() if name != "samples" and value is not None}


class AddressedRequest:
    """A request for the batches from address `start` on, in order. With `step`, which is that of `start`, for only one.

    `reading` is the address of the next batch, so a reconnect continues from there. `may_end` says whether the stream
    may end now without that being an error.
    """

    def __init__(self, remote: Remote, description: Description, start: Address, step: int | None = None) -> None:
        self.description, self.reading, self._step, self.once = description, start, step, step is not None
        self._remote, self.history, self.may_end = remote, remote.history(description), False

    def query(self) -> dict[str, Any]:
        return query_for(self.reading) | ({"steps": 1} if self.once else {})

    def accept(self, frame: Frame) -> Batch:
        return self.advance(accept(frame, self.history, self.reading))

    def advance(self, batch: Batch) -> Batch:
        """Record that the batch at `reading` has arrived, and return it."""
        self.reading, self.may_end = self.history.address(self.reading.series, batch.next), self.once
        if not self.once:
            self._remote.reached = max(self._remote.reached, batch.next)
        return batch

    def follow_history(self) -> bool:
        """Take the stream's latest history, and return whether that is new to this request."""
        self._remote.refresh_history(self.description, self._remote.reached)
        if (latest := self._remote.history(self.description)) is self.history:
            return False
        self.history, (series, position) = latest, self.reading
        self.reading = latest.address(series, position) if self._step is None else latest.address_of(series, self._step)
        return True


class GeneratorRequest:
    """A request for a generator's batches. They have no addresses, so the trainer takes whichever ones it is sent."""

    may_end = True

    def __init__(self, description: Description, choices: dict[str, Any]) -> None:
        self.description = description
        self._query: dict[str, Any] = {
            name: choices[name] for name in ("batch_size", "last", "seed") if name in choices
        }
        self._run, self._has_read = None, False

    def query(self) -> dict[str, Any]:
        if self._has_read:
            log.warning(
                "batchwell: reconnecting to the generator %r; batches on their way are lost", self.description.name
            )
        self._has_read = False
        return self._query

    def accept(self, frame: Frame) -> Batch:
        header = frame.header
        try:
            info = Info(*(header[name] for name in ("step", "epoch", "offset", "ids", "valid", "replaced")))
            self._run, self._has_read = self._run or header["run"], True
            if header["run"] != self._run:
                raise StreamChanged(
                    f"the service was restarted, so the generator {self.description.name!r} has begun again and would "
                    "repeat its rows. Start a new loader to take them anyway."
                )
        except KeyError as error:
            raise ProtocolError(f"a generator's batch lacks {error}.") from None
        return Batch(info, Position(0, 0), header.get("structure"), frame.fields)


BatchRequest = AddressedRequest | GeneratorRequest
