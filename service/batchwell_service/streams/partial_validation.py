"""Warns when only rank 0 reads a validation stream, of which it gets only its own share."""

import asyncio
import logging

from batchwell._wire.address import Address
from batchwell._wire.validation import is_validation, only_rank_zero
from batchwell_workers.protocol.timers import timer

log = logging.getLogger("batchwell")

_HEAD_START = timer("other ranks", 10.0)  # seconds by which rank 0 may be ahead of all others


class RankWatch:
    """Watches the ranks of one stream, and warns at most once."""

    def __init__(self, stream: str) -> None:
        self._stream, self._is_settled = stream, False
        self._warning: asyncio.TimerHandle | None = None

    def served(self, address: Address) -> None:
        """Record that a trainer's loop has been sent a batch of the stream's own order."""
        series, position = address
        if self._is_settled or series.world_size == 1:
            return
        if series.rank:
            self._is_settled = True
            if self._warning:
                self._warning.cancel()
        elif not self._warning and series.after(position).offset == 0 and is_validation(self._stream, series):
            text = only_rank_zero(self._stream, series.world_size)
            self._warning = asyncio.get_running_loop().call_later(
                _HEAD_START, log.warning, "%s If the other ranks have services of their own, all is well.", text
            )
