"""Says which file a row lies in, for the sources that join arrays from several files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwell.errors import printable
from batchwell_workers.storage.index import Index, IndexBuilder, starts

_KEY = "shard names"


class Shard(NamedTuple):
    files: list[str]  # several if each holds one field
    rows: int
    group: str = ""  # in an HDF5 file


class ShardNames:
    """The names are for people. They are no part of the fingerprint."""

    def __init__(self, index: Index) -> None:
        self._shards = msgspec.msgpack.decode(index.meta[_KEY], type=list[Shard])
        self._starts = starts(np.array([shard.rows for shard in self._shards], np.int64))

    @staticmethod
    def save(index: IndexBuilder, shards: Sequence[Shard]) -> None:
        named = [Shard(list(map(printable, files)), int(rows), printable(group)) for files, rows, group in shards]
        index.scan_result.meta[_KEY] = msgspec.msgpack.encode(named)

    def find(self, row: int) -> tuple[Shard, int]:
        """Return the shard that holds a row of the source, and the row's number in there."""
        at = int(np.searchsorted(self._starts, row, "right")) - 1
        return self._shards[at], row - int(self._starts[at])

    def whereabouts(self, row: int) -> dict[str, Any]:
        shard, row = self.find(row)
        return {"file": shard.files[0], "row": row} | ({"key": shard.group} if shard.group else {})

    def describe(self, row: int) -> str:
        shard, row = self.find(row)
        others = f" and {len(shard.files) - 1} more" if shard.files[1:] else ""
        return ", ".join(filter(None, [shard.files[0] + others, shard.group, f"row {row}"]))
