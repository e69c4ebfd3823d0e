"""Tests whether a stream's user code is reproducible: whether it gives the same bytes for the same batch."""

import asyncio
import functools
import json
import logging

import numpy as np

from batchwell._wire.address import Address, Position
from batchwell._wire.given_ids import ID_TYPE, address_of_ids
from batchwell.errors import Error, some
from batchwell_service.engine import Engine
from batchwell_service.runtime.tasks import cancel_all
from batchwell_service.streams.probes import build_one
from batchwell_service.streams.served_stream import ServedStream

log = logging.getLogger("batchwell")

_START_WAITS = 0.5  # seconds that start-up waits for the test, which then continues in the background
_TEST_TIME = 20.0
_TESTED_ROWS = 4


async def irreproducible(engine: Engine, stream: ServedStream, address: Address, ids: bytes = b"") -> str | None:
    """Build an address three times. Return an explanation if the bytes differ, or else None."""

    async def digests(copy: int) -> dict[str, str]:
        found: dict[str, str] = json.loads(await build_one(engine, stream, address, "digests", copy, ids=ids))
        return found

    # Build once alone, so that a hanging sample holds only one worker. Then build on that worker and another.
    first, *others = [await digests(1), *await asyncio.gather(digests(2), digests(3))]
    names = [name for name in first if any(other.get(name) != first[name] for other in others)]
    if all(other == first for other in others):
        return None
    return (
        f"not reproducible: the same batch, built again, differed in field {some(names) or 'names'}. User code "
        "reads a clock, a counter or a generator of its own, so workers may repeat each other's draws, and a resumed "
        "run will see other data. Draw from its `rng` argument, from random or from numpy.random, or give the object "
        "a reseed(seed) method."
    )


async def _warn_if_irreproducible(engine: Engine, stream: ServedStream, asked: Address | None, ids: bytes) -> None:
    """Test a few samples at `asked`, or the stream's last few if it is None, and log a warning if they differ.

    `ids` are those that the trainer has given for that address, if any.
    """
    series = stream.small_series(_TESTED_ROWS, shuffle=False)
    address = Address(series, Position(0, stream.samples - series.span))
    if asked and ids:
        first = np.frombuffer(ids, ID_TYPE)[:_TESTED_ROWS]
        address, ids = address_of_ids(*asked, len(first)), first.tobytes()
    elif asked:
        address = stream.history.address(
            series._replace(seed=asked.series.seed, shuffle=asked.series.shuffle), asked.position
        )
    try:
        if reason := await asyncio.wait_for(irreproducible(engine, stream, address, ids), _TEST_TIME):
            log.warning("stream %s is %s", stream.name, reason)
    except (Error, TimeoutError):
        return  # the trainer that asks for those samples will be told


class CodeTests:
    """Runs each stream's reproducibility test, either at start-up or when a trainer gets its first batch.

    The second is for a trainer that starts its own service. It may be resuming, and its code must not run on samples
    that it has already had.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def plan(self, at_start: bool) -> None:
        for stream in self._engine.streams.values():
            if stream.plan.has_user_code and stream.plan.members and at_start:
                self._begin(stream, None)
            elif stream.plan.has_user_code:
                stream.on_served = functools.partial(self._begin, stream)
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_START_WAITS)

    def _begin(self, stream: ServedStream, asked: Address | None, ids: bytes = b"") -> None:
        if stream.name not in self._tasks:
            self._tasks[stream.name] = asyncio.create_task(_warn_if_irreproducible(self._engine, stream, asked, ids))

    async def end(self) -> None:
        await cancel_all(self._tasks.values())
