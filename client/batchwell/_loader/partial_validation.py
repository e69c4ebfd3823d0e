"""Warns when only rank 0 loops over a validation stream, of which it gets only its own share.

Each rank may have a service of its own, as with `local()`. So the ranks tell each other through the key-value store of
`torch.distributed`, which unlike a collective operation makes no rank wait for one that never comes.
"""

import contextlib
import logging
import sys
import time
from typing import Any

from batchwell._wire.address import Series
from batchwell._wire.validation import is_validation, only_rank_zero

log = logging.getLogger("batchwell")

_HEAD_START = 3.0  # seconds by which rank 0 may be ahead of all others
_POLL = 0.02


class RankWatch:
    """Create one as a loader's first sharded loop starts, and call `check` when a loop has ended."""

    def __init__(self, stream: str, fingerprint: str, series: Series) -> None:
        self._stream, self._series, self._key = stream, series, f"batchwell/readers/{fingerprint}"
        self._started = time.monotonic()
        self._is_due = series.rank == 0 and is_validation(stream, series)
        if series.rank and is_validation(stream, series):
            self._count_others(1)

    def check(self) -> None:
        while self._is_due and self._count_others(0) == 0:
            if time.monotonic() > self._started + _HEAD_START:
                log.warning("batchwell: %s", only_rank_zero(self._stream, self._series.world_size))
                break
            time.sleep(_POLL)
        self._is_due = False

    def _count_others(self, more: int) -> int | None:
        """Add to the count of the other ranks that have read the stream, and return it. None if there is no store."""
        distributed: Any = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            with contextlib.suppress(RuntimeError):  # the process that held the store has ended
                return int(distributed.distributed_c10d._get_default_store().add(self._key, more))
        return None
