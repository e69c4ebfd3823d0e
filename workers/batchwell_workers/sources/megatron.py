"""The `megatron` source, which serves the documents of Megatron's .bin and .idx pairs from where they lie."""

import struct
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches.columns import Ragged
from batchwell_workers.order.packing import narrowest
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources import token_files
from batchwell_workers.sources.base import ColumnSource
from batchwell_workers.storage import files, layout, listing, placeholders
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.mapped import File
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.token_store import Column, TokenPart, TokenStore

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, and the number of document edges


class MegatronParams(listing.Located, frozen=True, kw_only=True):
    dtype: str | None = None  # only checked, since the index states it


class MegatronSource(ColumnSource[MegatronParams]):
    Params = MegatronParams
    mapped_tokens = "input_ids"
    ragged = ("input_ids",)

    def scan(self, index: IndexBuilder) -> int:
        self._pairs = pairs = self._find_pairs(index)
        listing.add_to_fingerprint(index, [item for pair in pairs for item in pair])
        parts, firsts, lengths = [], [], []
        for data, index_file in files.counted(index, "reading", pairs):
            dtype, edges = _read_index(index_file, data)
            if self.params.dtype not in (None, dtype.name):
                raise ConfigError(f"dtype is {self.params.dtype}, but {index_file} says {dtype.name}. Leave dtype out.")
            parts.append(TokenPart(File.at(data.path), len(edges) - 1, {"input_ids": Column(dtype.str, 0)}, False))
            firsts.append(narrowest(edges[:-1]))
            lengths.append(narrowest(np.diff(edges)))
        if not (count := sum(part.documents for part in parts)):
            raise ConfigError(f"{pairs[0][1]} lists no documents.")
        TokenStore.save(index, parts, np.concatenate(firsts))
        index.add("token lengths", np.concatenate(lengths), in_fingerprint=False)
        index.add("first documents", starts(part.documents for part in parts), in_fingerprint=False)
        Listed.save_items([data for data, _ in pairs], index)
        return count

    def _find_pairs(self, index: IndexBuilder) -> list[tuple[Item, Item]]:
        found = listing.find(self.params, self.context, index, layout.TOKEN_SUFFIXES | {".idx"}, stem_suffix=".bin")
        pairs = {}
        for item in found:
            stem, is_index = item.name.rpartition(".")[0] or item.name, item.name.endswith(".idx")
            other = f"{stem}.bin" if is_index else f"{stem}.idx"
            if (stamp := item.folder.stamps([other])[0]) is None:
                raise ConfigError(f"{item} lacks its tokens, {other}.") if is_index else _no_documents(item)
            partner = Item(item.folder, other, stamp)
            pairs[stem] = (partner, item) if is_index else (item, partner)
        return list(pairs.values())

    def open(self, index: Index) -> None:
        self._store, self._lengths, self._files = TokenStore(index), index["token lengths"], Listed(index, self.params)
        self._first_ids = index["first documents"]  # `pack` may replace the store's parts with its own

    def files(self) -> list[SourceFile]:
        return [SourceFile.of(pair, part.documents) for pair, part in zip(self._pairs, self._store.parts, strict=True)]

    def gather(self, ids: Ids) -> Any:
        self.context.check_size(int(self._lengths[ids].sum(dtype=np.int64)) * 8)
        pieces = self._store.read("input_ids", ids, np.zeros_like(ids), self._lengths[ids])
        rows = [np.zeros(0, np.int64) if piece is None else piece.astype(np.int64) for piece in pieces]
        return {"input_ids": Ragged(rows, np.dtype(np.int64))}

    def locate(self, id: int) -> str:
        return self._files.name(int(np.searchsorted(self._first_ids, id, "right")) - 1)

    def describe(self, id: int) -> str:
        return f"{self.locate(id)}, document {id - self._first_ids[self._first_ids <= id][-1]}"


def _no_documents(item: Item) -> ConfigError:
    return ConfigError(
        f"a token file does not say how long a sample is, and {item} has no Megatron index (.idx) that does. In a "
        f'config, write source = {{ type = "tokens", path = "{item}", dtype = "uint16", length = 1024 }}.'
    )


def _read_index(item: Item, data: Item) -> tuple[np.dtype[Any], Array]:
    """Return the dtype of the tokens, and the position of each document's first token followed by their number."""
    head = item.head(placeholders.HEAD_SIZE)
    if description := placeholders.describe(head):
        raise ConfigError(f"{item} {description}.")
    magic, version, code, sequences, documents = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    if (magic, version) != (token_files.MEGATRON_MAGIC, 1):
        raise _no_documents(data)
    dtype, size = token_files.dtype_of_code(code, item).newbyteorder("<"), _HEADER.size + 12 * sequences + 8 * documents
    if item.stamp.size not in (size, size + sequences):  # a multimodal index ends with a byte for each sequence
        raise ConfigError(
            f"{item} has {item.stamp.size} bytes, and its header promises {size}. Copy it again. If it is fairseq's, "
            'which lists no documents, serve the tokens with type = "tokens" and a length.'
        )
    lengths = np.fromfile(item.path, "<i4", sequences, offset=_HEADER.size)
    pointers = np.fromfile(item.path, "<i8", sequences, offset=_HEADER.size + 4 * sequences)
    edges = np.fromfile(item.path, "<i8", documents, offset=_HEADER.size + 12 * sequences)
    item.check()
    firsts = starts(lengths)
    is_ordered = len(edges) and edges[0] == 0 and edges[-1] == sequences and (edges[1:] >= edges[:-1]).all()
    if not is_ordered or lengths.min(initial=0) < 0 or (pointers != firsts[:-1] * dtype.itemsize).any():
        raise ConfigError(f"{item} is damaged: its documents do not follow each other. Make it again.")
    if data.stamp.size != firsts[-1] * dtype.itemsize:
        raise ConfigError(
            f"{data} has {data.stamp.size} bytes, and {item.name} lists {firsts[-1]} tokens of {dtype.name}. One is "
            "truncated, or they belong to different runs. Copy both again."
        )
    return dtype, firsts[edges]
