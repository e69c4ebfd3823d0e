"""The query that a prefetcher sends each time it connects, and the check that each batch is the expected one."""

import logging
from typing import Any

from batchwell._transport.remote_stream import Description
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
    """A request for the batches from address `start` on, in order. With `once`, it asks for only that batch.

    `reading` is the address of the next batch, so a reconnect continues from there. `may_end` says whether the stream
    may end now without that being an error.
    """

    def __init__(self, description: Description, start: Address, once: bool = False) -> None:
        self.description, self.reading, self.once = description, start, once
        self.may_end = False

    def query(self) -> dict[str, Any]:
        return query_for(self.reading) | ({"steps": 1} if self.once else {})

    def accept(self, frame: Frame) -> Batch:
        batch = accept(frame, self.description.fingerprint, self.reading)
        self.reading, self.may_end = Address(self.reading.series, batch.next), self.once
        return batch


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
