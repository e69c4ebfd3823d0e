"""Counts what a built batch consists of: the rows of each child of a mix, and the padding of each field."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np

from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.columns import Column, Padded
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.pad import Pad
from batchwell_workers.pipeline.packed_reader import PackedReader
from batchwell_workers.protocol.messages import Contents


class ContentCounter:
    def __init__(self, ops: Iterable[Op], packed: Mapping[str | None, PackedReader]) -> None:
        """`packed` has the reader of each packed child of a mix, or under None that of a packed stream itself."""
        pads = [op for op in ops if isinstance(op, Pad)]
        self._lengths = {field: lengths for pad in pads for field, lengths in pad.length_fields.items()}
        self._fixed = {(field, pad.length) for pad in pads for field in pad.length_fields}
        self._packed = packed

    def count(self, batch: Batch) -> Contents | None:
        if not (self._lengths or self._packed or "origins" in batch.header):
            return None
        rows = Counter(batch.header.get("origins", ()))
        return Contents(rows, self._padded_fields(batch) | self._packed_rows(batch, rows))

    def _padded_fields(self, batch: Batch) -> dict[str, tuple[int, int]]:
        """A field is passed over if a later op has changed its length, or has removed the field of its lengths."""
        found = {}
        for name, field in batch.fields.items() if self._lengths else ():
            if isinstance(field, Padded):
                data = field.items
            elif isinstance(field, Column) and len(field.shape) > 1 and (name, field.shape[1]) in self._fixed:
                if not isinstance(lengths := batch.fields.get(self._lengths[name]), Column):
                    continue
                data = int(np.asarray(lengths).sum())
            else:
                continue
            if data <= (items := field.shape[0] * field.shape[1]):
                found[name] = items - data, items
        return found

    def _packed_rows(self, batch: Batch, children: Iterable[str]) -> dict[str, tuple[int, int]]:
        header, padding, items = batch.header, 0, 0
        for child in self._packed.keys() & {None, *children}:
            ids, documents = header["ids"], header["documents"]
            if child is not None:
                is_own = list(map(child.__eq__, header["origins"]))
                ids, documents = list(compress(ids, is_own)), list(compress(documents, is_own))
            own_padding, own_items = self._packed[child].count_padding(np.array(ids), documents)
            padding, items = padding + own_padding, items + own_items
        return {"input_ids": (padding, items)} if items else {}
