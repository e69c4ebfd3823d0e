"""The sample reader of a packed stream. A sample is a row, which it fills from the stored tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.batches.batch import Piece, Provenance
from batchwell_workers.measuring.tokens import decode_labels
from batchwell_workers.order.packing import joined_ranges
from batchwell_workers.order.permutation import Ids
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.packing_scan import load_packing
from batchwell_workers.pipeline.protocols import Origin, Pick
from batchwell_workers.protocol.excluded import among
from batchwell_workers.protocol.spec import IGNORED, PackSpec
from batchwell_workers.runtime import failures
from batchwell_workers.sources.base import UNREAD
from batchwell_workers.storage.index import Index
from batchwell_workers.storage.token_store import TokenStore


class PackedReader:
    def __init__(
        self, name: str, pack: PackSpec, index: Index, by_row: bool, describe: Callable[[int], str | None]
    ) -> None:
        """With `by_row`, as for a user's `collate`, a batch is never read at once. `describe` locates a document."""
        self._pack, self._by_row, self._describe = pack, by_row, describe
        self._store, self._plan = TokenStore(index), load_packing(index)
        self.origins: Sequence[Origin] = [
            Origin(name, None, False, False, lambda id: None, lambda id: None, self._has_label, self._trace_row)
        ]
        stored = {(name, column.dtype) for part in self._store.parts for name, column in part.columns.items()}
        self._has_labels = any(name == "labels" for name, _ in stored)
        self._carried = {name: np.float32 if (name, "<f4") in stored else np.int64 for name in pack.carry}
        self._frame_limit = 2**63

    def set_frame_limit(self, limit: int) -> None:
        self._frame_limit = limit

    def documents(self, origins: Ids, ids: Ids) -> list[list[int]]:
        edges = zip(self._plan.rows[ids].tolist(), self._plan.rows[ids + 1].tolist(), strict=True)
        return [self._plan.documents[first:end].tolist() for first, end in edges]

    def _trace_row(self, row: int) -> Provenance:
        own = slice(self._plan.rows[row], self._plan.rows[row + 1])
        return Provenance(None, list(map(Piece, *(array[own].tolist() for array in self._plan[1:]))), self._describe)

    def count_padding(self, rows: Ids, documents: list[list[int]]) -> tuple[int, int]:
        """Return the padding tokens of these rows, and all their tokens. `documents` lacks the excluded ones."""
        plan, tokens = self._plan, len(rows) * self._pack.length
        counts = plan.rows[rows + 1] - plan.rows[rows]
        pieces = joined_ranges(plan.rows[rows], counts)
        if sum(map(len, documents)) < len(pieces):
            by_row = zip(np.split(pieces, np.cumsum(counts)[:-1]), documents, strict=True)
            pieces = np.concatenate([own[np.isin(plan.documents[own], kept)] for own, kept in by_row])
        return tokens - int(plan.lengths[pieces].sum(dtype=np.int64)), tokens

    def rows_holding(self, document: int) -> list[int]:
        rows = np.searchsorted(self._plan.rows, np.flatnonzero(self._plan.documents == document), "right") - 1
        return [int(row) for row in np.unique(rows)]

    def read_columns(self, ids: Ids) -> dict[str, Array] | None:
        return None if self._by_row else self._rows(ids)

    def prefetch(self, origins: Ids, ids: Ids) -> Iterator[Any]:
        return iter([UNREAD] * len(ids))

    def read(self, pick: Pick, prefetched: Any, trace: SampleTrace) -> dict[str, Array]:
        return {name: rows[0] for name, rows in self._rows(np.array([pick.id]), pick.excluded).items()}

    def _has_label(self, row: int, excluded: Ids) -> bool:
        """Return False if this row holds excluded documents, and has no label without them."""
        if not among(self._plan.documents[self._plan.rows[row] : self._plan.rows[row + 1]], excluded).any():
            return True
        return bool((self._rows(np.array([row]), excluded)["labels"] != IGNORED).any())

    def _rows(self, rows: Ids, excluded: Ids | None = None) -> dict[str, Array]:
        pack, plan, size = self._pack, self._plan, len(rows) * self._pack.length
        if (frame := size * 8 * (3 + pack.segment_ids)) > self._frame_limit:
            raise failures.too_large(frame, self._frame_limit)
        counts = plan.rows[rows + 1] - plan.rows[rows]
        pieces = joined_ranges(plan.rows[rows], counts)
        documents, offsets, lengths = (array[pieces].astype(np.int64) for array in plan[1:])
        # A segment is a piece, or the padding that ends each row, which may be empty.
        row_ends = np.cumsum(counts)
        segments = np.insert(lengths, row_ends, pack.length - np.add.reduceat(lengths, row_ends - counts))
        is_piece = np.insert(np.ones(len(pieces), np.bool_), row_ends, False)
        starts = np.cumsum(segments) - segments
        numbers = np.insert(joined_ranges(np.ones_like(counts), counts), row_ends, 0) if pack.segment_ids else None
        if excluded is not None:  # such a piece becomes padding where it lies, so that no other token moves
            is_kept = ~among(documents, excluded)
            is_piece[np.flatnonzero(is_piece)], documents, offsets, lengths = (
                is_kept,
                documents[is_kept],
                offsets[is_kept],
                lengths[is_kept],
            )
        places = starts[is_piece].tolist()

        def column(name: str, padding: int, dtype: Any = np.int64) -> Array:
            out = np.full(size, padding, dtype)
            for place, piece in zip(places, self._store.read(name, documents, offsets, lengths), strict=True):
                if piece is not None:
                    out[place : place + len(piece)] = piece
            return out

        ids = column("input_ids", pack.pad)
        labels = decode_labels(column("labels", 0), ids) if self._has_labels else ids.copy()
        labels[places] = labels[joined_ranges(starts[~is_piece], segments[~is_piece])] = IGNORED
        fields = {"input_ids": ids, "position_ids": np.arange(size) - np.repeat(starts, segments), "labels": labels}
        if numbers is not None:
            fields["segment_ids"] = np.repeat(numbers * is_piece, segments)
        fields |= {name: column(name, 0, dtype) for name, dtype in self._carried.items()}
        return {name: field.reshape(len(rows), pack.length) for name, field in fields.items()}
