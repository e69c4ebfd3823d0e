"""What client and service agree on about a batch whose ids the trainer gives, as a sampler does.

Such a batch has an address too. Its series has one rank's worth of rows in a step, and its offset counts the rows that
this rank has asked for in the epoch, which may be more than the stream has.
"""

from typing import Any

from batchwell._wire.address import RANGES, Address, Position, Series
from batchwell.errors import RequestError

MAX_IDS = RANGES["batch_size"][1]
ID_TYPE = "<i8"  # of the ids on their way to a worker


def address_of_ids(series: Series, position: Position, count: int) -> Address:
    """Return the address of `count` given ids. It leaves out of `series` what their bytes do not depend on."""
    return Address(series._replace(batch_size=count, world_size=1, shuffle=False, last="keep"), position)


def after_ids(address: Address) -> Position:
    """Return the position after a batch of given ids. Only the trainer knows where its epoch ends."""
    return Position(address.position.epoch, address.position.offset + address.series.span)


def bad_id(stream: str, id: Any, members: int) -> RequestError:
    """Return the error for an id that is not a whole number, or is out of range."""
    fix = " To give whole batches, pass the sampler as batch_sampler=." if isinstance(id, list) else ""
    return RequestError(
        f"the id {id!r:.80} is not a whole number from 0 to {members - 1}. The ids of a sampler number the {members} "
        f"samples of stream {stream!r}, after any subset and filter.{fix}"
    )
