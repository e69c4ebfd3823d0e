"""What keeps a stream from serving: an error that has ended a trainer's loop, or a sample on which a worker hangs."""

import time
from typing import Any, Literal, NamedTuple

from batchwell._wire.address import Address, Position
from batchwell._wire.history import show
from batchwell.errors import Error, RequestError, Unavailable
from batchwell_service.metrics.verdict import Verdict
from batchwell_service.streams.bad_samples import BadSample
from batchwell_workers.protocol.timers import timer
from batchwell_workers.protocol.units import show_duration
from batchwell_workers.runtime.status import NO_SAMPLE, unmark

STALLED_AFTER = timer("stall", 5.0)  # seconds on one sample, if that is also much longer than usual

_GOES_ON_AFTER = 10.0  # seconds after a stop, by which the requests that were under way have been answered
_MAX_DETAIL = 4000


class Stall(NamedTuple):
    since: float
    sample: int  # its `status.mark`, or NO_SAMPLE
    file: str | None


class Trouble(NamedTuple):
    state: Literal["stopped", "stalled"]
    since: float  # by the monotonic clock
    reason: str
    id: int | None = None
    origin: str | None = None
    file: str | None = None
    code: str | None = None
    detail: str = ""  # the whole error, with its traceback
    position: Position | None = None  # of the batch

    @classmethod
    def of_error(cls, error: Error, position: Position | None = None) -> "Trouble":
        wire = error.to_wire()
        file, message = wire.get("file"), wire["message"][:_MAX_DETAIL]
        reason = BadSample(0, file, error.code, message).reason
        return cls("stopped", time.monotonic(), reason, error.id, error.origin, file, error.code, message, position)

    @classmethod
    def of_stall(cls, stall: Stall, origins: list[str], timeout: float) -> "Trouble":
        reason = f"The worker is killed after {timeout:g} s without progress (`sample_timeout`)."
        if stall.sample == NO_SAMPLE:
            return cls("stalled", stall.since, reason)
        origin, id = unmark(stall.sample)
        return cls("stalled", stall.since, reason, id, origins[origin] if origins else None, stall.file)

    def verdict(self) -> Verdict:
        sample = f"sample id {self.id}" + (f" of {self.origin}" if self.origin else "")
        sample += f" ({self.file})" if self.file else ""
        took = show_duration(time.monotonic() - self.since)
        if self.state == "stalled":
            on = "a batch, outside any one sample," if self.id is None else sample
            return Verdict("stalled", f"Stalled: a worker has been on {on} for {took}. {self.reason}")
        at = f" at {show(self.position)}" if self.position else ""
        return Verdict("stopped", f"Stopped{at}{'' if self.id is None else f', by {sample}'}: {self.reason}")

    def to_json(self) -> dict[str, Any]:
        found = self._asdict() | {"position": self.position and self.position._asdict()}
        del found["since"]
        return found | {"seconds": time.monotonic() - self.since}


class LastStop:
    """Remembers the error that last ended a trainer's loop, until the stream serves that trainer again."""

    def __init__(self) -> None:
        self.trouble: Trouble | None = None
        self._address: Address | None = None

    def failed(self, error: Error, address: Address) -> None:
        """A client asks again after Unavailable, and a RequestError concerns only that client."""
        if isinstance(error, Unavailable | RequestError):
            return
        is_recent = self.trouble and time.monotonic() < self.trouble.since + _GOES_ON_AFTER
        if not (is_recent and self._address and self._address.position < address.position):  # the first error counts
            self.trouble, self._address = Trouble.of_error(error, address.position), address

    def served(self, address: Address, connected_at: float) -> None:
        """Other ranks of the stopped job go on until they miss it, so their batches prove nothing."""
        assert self.trouble and self._address
        ours, theirs = self._address.series, address.series
        if ours.rank == theirs.rank or ours.world_size != theirs.world_size:
            is_later = connected_at > self.trouble.since or time.monotonic() > self.trouble.since + _GOES_ON_AFTER
            if is_later or address == self._address:
                self.trouble = None
