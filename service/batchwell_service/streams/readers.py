"""How far each loader has read a stream, so that a reload changes nothing that a run has been given."""

import math
from dataclasses import dataclass

from batchwell._wire.address import Position
from batchwell_workers.protocol.timers import timer

GONE_AFTER = timer("reader gone", 60.0)

_MANY = 4096


@dataclass
class Reader:
    reached: Position  # the end of the furthest batch that it has been promised
    subscriptions: int = 0
    seen: float = math.inf  # when its last subscription ended, or when it last reported


class Readers:
    def __init__(self) -> None:
        self._all: dict[object, Reader] = {}
        self._tidy_at = _MANY

    def attach(self, id: str, now: float) -> Reader:
        """Return the record of the loader with this id. A client that gives none has one for each subscription."""
        if len(self._all) > self._tidy_at:
            self._forget_gone(now)
            self._tidy_at = max(_MANY, 2 * len(self._all))
        reader = self._all.setdefault(id or object(), Reader(Position(0, 0)))
        reader.subscriptions += 1
        return reader

    def detach(self, reader: Reader, now: float) -> None:
        reader.subscriptions, reader.seen = reader.subscriptions - 1, now

    def hear(self, id: str, now: float) -> None:
        """Record that a loader is still there. One that reads from replicas has no subscription between two batches."""
        if reader := self._all.get(id):
            reader.seen = now

    def furthest(self, now: float) -> Position:
        """Return how far the loaders have read that are connected, or have not been gone for long."""
        self._forget_gone(now)
        return max((reader.reached for reader in self._all.values()), default=Position(0, 0))

    def _forget_gone(self, now: float) -> None:
        self._all = {id: each for id, each in self._all.items() if each.subscriptions or now - each.seen < GONE_AFTER}
