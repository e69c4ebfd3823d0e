"""The `tokens` source, which serves windows of flat token files for language models."""

from fractions import Fraction
from typing import Any, Literal

import msgspec
import numpy as np

from batchwell.errors import ConfigError, some
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources import token_files
from batchwell_workers.sources.base import ColumnSource
from batchwell_workers.sources.shard_names import Shard, ShardNames
from batchwell_workers.sources.stored import Stored, dtype_to_text
from batchwell_workers.sources.windows import Step, Windows
from batchwell_workers.storage import files, layout, listing
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.mapped import Extent, File
from batchwell_workers.storage.passes import SourceFile

_INSPECTED_BYTES = 1 << 16


class TokensParams(listing.Located, frozen=True, kw_only=True):
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
    length: Step | None = None
    stride: Step | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is None:
            raise ConfigError("stride is the step between windows, and needs their length, as in length = 1024.")


class TokensSource(ColumnSource[TokensParams]):
    Params = TokensParams

    def scan(self, index: IndexBuilder) -> int:
        matched = listing.find(self.params, self.context, index, layout.TOKEN_SUFFIXES | {".npy"})
        items = _without_indexes(matched, index)
        listing.add_to_fingerprint(index, items)
        length = self.params.length or 1
        stride, parts, counts = self.params.stride or length, [], []
        for item in files.counted(index, "reading", items):
            dtype, offset, count = token_files.examine(item, self.params.dtype, index)
            rows = max(count - length + stride, 0) // stride
            parts.append((Extent(File.at(item.path), offset, rows, stride=stride), dtype_to_text(dtype)))
            counts.append(count)
            if item is items[0] and not offset:
                _warn_of_wrong_dtype(item, dtype, index)
        self._scanned = [(item, extent.rows, dtype) for item, (extent, dtype) in zip(items, parts, strict=True)]
        ShardNames.save(index, [Shard([item.name], windows) for item, windows, _ in self._scanned])
        index.scan_result.meta["parts"] = msgspec.msgpack.encode(parts)
        return Windows.save(index, np.array(counts), np.zeros(len(counts), np.int64), length, stride, "tokens")

    def open(self, index: Index) -> None:
        parts = msgspec.msgpack.decode(index.meta["parts"], type=list[tuple[Extent, str]])
        self._tokens, self._windows = Stored(parts, [self.params.length or 1], np.dtype(np.int64)), Windows(index)
        self._names = ShardNames(index)

    def describe(self, id: int) -> str:
        return "{file}, token {token}".format(**self.whereabouts(id))

    def whereabouts(self, id: int) -> dict[str, Any]:
        shard, window = self._names.find(id)
        return {"file": shard.files[0], "token": window * (self.params.stride or self.params.length or 1)}

    def files(self) -> list[SourceFile]:
        return [SourceFile.of([item], windows, dtype) for item, windows, dtype in self._scanned]

    def gather(self, ids: Ids) -> Any:
        return {"tokens": self._tokens.gather(ids)}

    def share(self, low: Fraction, high: Fraction) -> range:
        return self._windows.between(low, high)


def _without_indexes(items: list[Item], index: IndexBuilder) -> list[Item]:
    """Leave out the index that Megatron writes beside each token file, which a pattern such as `corpus*` matches."""
    indexes = dict.fromkeys(item.name for item in items if token_files.is_index(item))
    if len(indexes) == len(items):
        raise ConfigError(f"{items[0]} is an index, and holds no tokens. Give the token file (.bin) beside it.")
    if indexes:
        index.note(f"left out indexes, which hold no tokens: {some(list(indexes))}.")
    return [item for item in items if item.name not in indexes]


def _warn_of_wrong_dtype(item: Item, dtype: np.dtype[Any], index: IndexBuilder) -> None:
    """Warn if the token values suggest a wrong dtype. Any dtype reads without an error, so only the values show it."""
    tokens = np.frombuffer(item.head(_INSPECTED_BYTES), dtype)
    if len(tokens) < 64:
        return
    if tokens[1::2].max() < 4 <= np.median(tokens[::2]):
        index.note(f"every second token of {item.name} is about 0. Is dtype wider than {dtype.name}?")
    elif tokens.min() < 0 or np.median(tokens) > 1 << 21:
        index.note(
            f"the tokens of {item.name} run from {tokens.min()} to {tokens.max()}. Is dtype really {dtype.name}?"
        )
