"""The head's copy of the bad samples that the replicas have met. It fetches only those that it lacks."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from batchwell_service.cluster.fleet import Fleet
from batchwell_service.http.bad_samples import MAX_PAGE
from batchwell_service.streams.bad_samples import BadSample, BadSamples


class GatheredBadSamples:
    """The union of the lists of one stream, which has one fingerprint."""

    def __init__(self, name: str, fingerprint: str) -> None:
        self.fingerprint, self.samples = fingerprint, BadSamples()
        self._path = f"/v1/streams/{quote(name, safe='')}/errors?limit={MAX_PAGE}"
        self._read: dict[str | None, tuple[int, Any]] = {}  # by replica: the last entry that was read, and its offset
        self._lock = asyncio.Lock()

    async def update(self, fleet: Fleet) -> None:
        async with self._lock:
            for member in fleet.live:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # a later request reads on
                    await self._read_on(fleet, member.url)

    async def _read_on(self, fleet: Fleet, url: str | None) -> None:
        """Each page starts with the last entry of the one before. If it does not, the replica has restarted."""
        while True:
            offset, last = self._read.get(url, (0, None))
            page = await fleet.get(url, f"{self._path}&offset={offset}")
            if last and page[:1] != [last]:
                del self._read[url]
                continue
            for bad in msgspec.convert(page, list[BadSample]):
                self.samples.add(bad)
            if page:
                self._read[url] = offset + len(page) - 1, page[-1]
            if len(page) < MAX_PAGE:
                return
