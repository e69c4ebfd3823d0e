"""Reads and checks a request for a batch whose ids the trainer gives."""

from collections.abc import Iterable

import msgspec
import numpy as np
from aiohttp import web

from batchwell._wire.address import MAX_POSITION, Position
from batchwell._wire.given_ids import ID_TYPE, MAX_IDS, address_of_ids, bad_id
from batchwell.errors import ConfigError, RequestError
from batchwell_service.http import body
from batchwell_service.http.query import Query, int_or_text
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange

MAX_BODY = 12 << 20
PARAMETERS = ("epoch", "offset", "seed", "rank", "world_size", "fingerprint", "compress")


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    """The request's body. Its numbers may be given in the query instead."""

    ids: list[int | float | str | bool | None]  # so that the error can show an id of the wrong type
    epoch: int | None = None
    offset: int | None = None
    seed: int | None = None
    rank: int | None = None

    def numbers(self) -> Iterable[tuple[str, str]]:
        given = {"epoch": self.epoch, "offset": self.offset, "seed": self.seed, "rank": self.rank}
        return [(name, str(value)) for name, value in given.items() if value is not None]


async def read_asked(request: web.Request) -> Asked:
    return await body.read_json(request, MAX_BODY, Asked, 'JSON like {"ids": [4, 0, 7], "epoch": 0, "offset": 0}')


def from_query(listed: str) -> Asked:
    """Read the `ids` of a websocket's query."""
    return Asked([int_or_text(id) for id in listed.split(",")])


def address_range(stream: ServedStream, asked: Asked, given: Query, follows_changes: bool) -> AddressRange:
    """Return what to subscribe to. Raises ConfigError or RequestError if the request is not valid."""
    if stream.refuses_ids:
        raise RequestError(stream.refuses_ids)
    if not 0 < len(asked.ids) <= MAX_IDS:
        raise ConfigError(f"ids has {len(asked.ids)} items; a batch has from 1 to {MAX_IDS}.")
    position = Position(given.number("epoch") or 0, given.number("offset", MAX_POSITION - MAX_IDS) or 0)
    series = given.series_for_ids(stream)
    address = stream.history.address(*address_of_ids(series, position, len(asked.ids)))
    address.series.check_position(Position(position.epoch, 0))
    given.check_fingerprint(stream, address, follows_changes)
    stream.check_unchanged(address, given.only(follows_changes))
    ids = _checked(asked.ids, stream.name, address.series.samples)
    return AddressRange(*address, steps=1, ids=ids, ranks=series.world_size)


def _checked(ids: list[int | float | str | bool | None], stream: str, members: int) -> bytes:
    if set(map(type, ids)) == {int} and (array := np.array(ids)).min() >= 0 and array.max() < members:
        return array.astype(ID_TYPE).tobytes()
    raise bad_id(stream, next(id for id in ids if type(id) is not int or not 0 <= id < members), members)
