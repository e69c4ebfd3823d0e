"""The query that a prefetcher sends each time it connects, and the check that each batch is the expected one."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from batchwell._loader.sampler_pass import IdBatch
from batchwell._transport.remote_stream import Description, Remote
from batchwell._wire.address import Address, Position, Series
from batchwell._wire.batch import Batch, Info, accept
from batchwell._wire.frame import Frame
from batchwell._wire.given_ids import address_of_ids, after_ids
from batchwell._wire.history import History
from batchwell.errors import ProtocolError, StreamChanged

log = logging.getLogger("batchwell")


def query_for(address: Address) -> dict[str, Any]:
    series, position = address
    query = {**series._asdict(), **position._asdict(), "shuffle": "true" if series.shuffle else "false"}
    return {name: value for name, value in query.items() if name != "samples" and value is not None}


class Single(NamedTuple):
    """A request for one batch, which any replica can answer."""

    query: dict[str, Any]
    ids: list[int] | None  # if the trainer gives them
    accept: Callable[[Frame], Batch]  # checks that a frame is that batch


class AddressedRequest:
    """A request for the batches from address `start` on, in order. With `step`, which is that of `start`, for only one.

    `reading` is the address of the next batch, so a reconnect continues from there. `may_end` says whether the stream
    may end now without that being an error.
    """

    def __init__(self, remote: Remote, description: Description, start: Address, step: int | None = None) -> None:
        self.description, self.reading, self._step, self.once = description, start, step, step is not None
        self._remote, self.history, self.may_end = remote, remote.history(description), False
        self.world_size = start.series.world_size

    def query(self) -> dict[str, Any]:
        return query_for(self.reading) | ({"steps": 1} if self.once else {})

    def singly(self) -> Iterator[Single]:
        """Yield a request for each batch from `reading` on."""
        history, address = self.history, self.reading
        while True:
            yield Single(query_for(address) | {"steps": 1}, None, partial(accept, history=history, address=address))
            address = history.following(address)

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


class SampledRequest:
    """A request for the batches of a sampler, within one epoch.

    The trainer's thread runs the sampler, and passes the ids to `extend`. Other threads fetch the batches.
    """

    once = False

    def __init__(self, remote: Remote, description: Description, series: Series, epoch: int, first_step: int) -> None:
        self.description, self.history, self._remote = description, remote.history(description), remote
        self._series, self._epoch, self._first_step = series, epoch, first_step
        self.world_size = series.world_size
        self._wanted: dict[int, IdBatch] = {}  # by number: the batches that have yet to arrive
        self.reading = self.end = 0  # the numbers of the first of those, and of the one after the last
        self.on_extended: Callable[[], None] = lambda: None

    def extend(self, batches: Sequence[IdBatch]) -> None:
        """Ask for those of the batches that are new."""
        if not self.end:
            self.reading = batches[0].number
        self._wanted |= {batch.number: batch for batch in batches if batch.number >= self.end}
        self.end = batches[-1].number + 1
        self.on_extended()

    def singly(self) -> Iterator[Single]:
        """Yield a request for each batch from `reading` on. The caller takes none beyond `end`."""
        usual = {"seed": self._series.seed, "rank": self._series.rank, "world_size": self.world_size}
        for number in itertools.count(self.reading):
            wanted = self._wanted[number]
            query = usual | {"epoch": self._epoch, "offset": wanted.offset}
            yield Single(query, wanted.ids, partial(self._accept, self.history, wanted))

    def _accept(self, history: History, wanted: IdBatch, frame: Frame) -> Batch:
        position, filler = Position(self._epoch, wanted.offset), len(wanted.ids) - wanted.real_rows
        address = history.address(*address_of_ids(self._series, position, len(wanted.ids)))
        batch = accept(frame, history, address, len(wanted.ids))
        valid = batch.info.valid[: wanted.real_rows] + [False] * filler
        info = batch.info._replace(step=self._first_step + wanted.number, valid=valid)
        info.documents = batch.info.documents
        return batch._replace(info=info, next=after_ids(address))

    def advance(self, batch: Batch) -> Batch:
        """Record that the batch at `reading` has arrived, and return it."""
        del self._wanted[self.reading]
        self.reading, self._remote.reached = self.reading + 1, max(self._remote.reached, batch.next)
        return batch

    def follow_history(self) -> bool:
        """Take the stream's latest history, and return whether that is new to this request."""
        self._remote.refresh_history(self.description, self._remote.reached)
        known, self.history = self.history, self._remote.history(self.description)
        return self.history is not known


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


BatchRequest = AddressedRequest | SampledRequest | GeneratorRequest
