"""The sample cache's file, and how large it may be."""

import logging
import os
from pathlib import Path

from batchwell_service.config.cgroups import memory
from batchwell_service.config.settings import Server
from batchwell_service.memory.arena import nameless_file
from batchwell_workers.protocol.units import parse_size, show_size
from batchwell_workers.runtime.sample_cache import CLOSED_AT, HEADER

log = logging.getLogger("batchwell")

_SMALLEST = 64 << 10
_BYTES_PER_WORKER = 256 << 20
_SPARE = 0.15  # share of all memory; an `auto` cache stops growing when less than this is free


def cache_size(server: Server, root: Path = Path("/")) -> int:
    total, free = memory(root)
    if server.cache == "auto":
        return max(0, (free - server.memory_bytes - server.worker_count * _BYTES_PER_WORKER) // 2)
    if (size := parse_size("cache", server.cache)) > total:
        log.warning(
            "cache is %s, and there is %s of memory here, so it is cut to half that.", show_size(size), show_size(total)
        )
        return total // 2
    return size


class Cache:
    def __init__(self, server: Server) -> None:
        size, self._is_auto = cache_size(server), server.cache == "auto"
        self.size = size if size >= _SMALLEST else 0
        self.descriptor = nameless_file("cache") if self.size else None
        if self.descriptor is not None:
            os.ftruncate(self.descriptor, size)

    @property
    def used(self) -> int:
        return 0 if self.descriptor is None else HEADER.unpack(os.pread(self.descriptor, HEADER.size, 0))[0]

    def yield_to_others(self) -> None:
        """Stop an `auto` cache from growing if memory is short.

        The trainer or other services may have taken the memory that was free at the start.
        """
        if self._is_auto and self.descriptor is not None and self.used:
            total, free = memory()
            if free < total * _SPARE:
                os.pwrite(self.descriptor, b"\1", CLOSED_AT)
                self._is_auto, self.size = False, self.used
                log.info("the cache stays at %s, since memory is short", show_size(self.size))

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
