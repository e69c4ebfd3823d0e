"""Documents of token ids that lie end to end in mapped files: the cache's entries, or the user's own token files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.order.permutation import Ids
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.mapped import File


class Column(NamedTuple):
    """An array in a file, with an item for each token."""

    dtype: str
    offset: int


class TokenPart(msgspec.Struct, array_like=True):
    """Documents with consecutive ids that lie in one file."""

    file: File
    documents: int
    columns: dict[str, Column]
    is_entry: bool  # whether the file belongs to the cache


class TokenStore:
    def __init__(self, index: Index) -> None:
        self.parts = msgspec.msgpack.decode(index.meta["token parts"], type=list[TokenPart])
        self._first_ids, self._starts = starts(part.documents for part in self.parts), index["token starts"]

    @staticmethod
    def save(index: IndexBuilder, parts: Sequence[TokenPart], document_starts: Array) -> None:
        """`document_starts` gives the position of each document's first token in the columns of its part."""
        index.scan_result.meta["token parts"] = msgspec.msgpack.encode(parts)
        index.add("token starts", document_starts, in_fingerprint=False)

    def read(self, name: str, ids: Ids, offsets: Ids, lengths: Array) -> Iterator[Array | None]:
        """Yield a read-only piece of each document, from the column `name`, or None if its part has no such column."""
        numbers = np.searchsorted(self._first_ids, ids, "right") - 1
        columns = {number: self._column(number, name) for number in set(numbers.tolist())}
        for number, first, length in zip(
            numbers.tolist(), (self._starts[ids] + offsets).tolist(), lengths.tolist(), strict=True
        ):
            yield None if (column := columns[number]) is None else column[first : first + length]

    def _column(self, number: int, name: str) -> Array | None:
        part = self.parts[number]
        if name not in part.columns or not part.file.stamp.size:
            return None
        dtype, offset = np.dtype(part.columns[name].dtype), part.columns[name].offset
        memory = part.file.mapped_entry() if part.is_entry else part.file.mapped()
        return np.frombuffer(memory, dtype, (len(memory) - offset) // dtype.itemsize, offset)
