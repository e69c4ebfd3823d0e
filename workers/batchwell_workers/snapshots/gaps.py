"""A source whose ids have gaps, where the files lay that a snapshot has removed and that are gone."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import StreamChanged, printable
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import UNREAD, ColumnSource, Source
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.passes import SourceFile, key_of


def gone(file: str) -> StreamChanged:
    return StreamChanged(
        f"this batch needs {file}, which is gone. Restore it, or go on from the epoch in which it is removed.",
        "source_changed",
        file=file,
    )


def save_gaps(index: IndexBuilder, names: Sequence[str], firsts: Ids, counts: Ids) -> None:
    """Store the name, the first id and the number of samples of each file that is gone."""
    index.add_texts("gone", list(map(os.fsencode, names)), in_fingerprint=False)
    index.add("gaps", np.stack([firsts, counts]), in_fingerprint=False)


def with_gaps(source: Source[Any]) -> "GappedSource":
    return GappedColumnSource(source) if isinstance(source, ColumnSource) else GappedSource(source)


class GappedSource(Source[Any]):
    """Gives the stream the snapshot's ids. The inner source numbers only the samples of the files that are there."""

    def __init__(self, inner: Source[Any]) -> None:
        super().__init__(inner.params, inner.context)
        self.inner = inner

    def scan(self, index: IndexBuilder) -> int:
        return self.inner.scan(index)

    def open(self, index: Index) -> None:
        self._names, (self._firsts, counts) = index.texts("gone"), index["gaps"]
        self._ends, self._shifts = self._firsts + counts, starts(counts)
        self._inner_firsts = self._firsts - self._shifts[:-1]
        inner, own = self.inner, copy.copy(index)
        own.samples -= int(self._shifts[-1])
        inner.open(own)
        self.random, self.costly, self.decoded, self.ragged = inner.random, inner.costly, inner.decoded, inner.ragged

    def _are_gone(self, ids: Any) -> Array:
        found: Array = np.searchsorted(self._firsts, ids, "right") > np.searchsorted(self._ends, ids, "right")
        return found

    def lacks(self, id: int) -> bool:
        return bool(self._are_gone(id))

    def _inner_ids(self, ids: Ids) -> Ids:
        if len(lacking := ids[self._are_gone(ids)]):
            raise gone(self._gone_file(int(lacking[0])))
        found: Ids = ids - self._shifts[np.searchsorted(self._ends, ids, "right")]
        return found

    def _inner_id(self, id: int) -> int:
        return int(self._inner_ids(np.array([id]))[0])

    def _gone_file(self, id: int) -> str:
        return printable(os.fsdecode(self._names[int(np.searchsorted(self._firsts, id, "right")) - 1]))

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        return self.inner.read(self._inner_id(id), draws, hint)

    def skim(self, id: int, field: str) -> Any:
        return self.inner.skim(self._inner_id(id), field)

    def read_many(self, ids: Ids) -> Iterator[Any]:
        are_gone = self._are_gone(ids)
        present = self.inner.read_many(self._inner_ids(ids[~are_gone]))
        return (UNREAD if is_gone else next(present) for is_gone in are_gone.tolist())

    def cache_parts(self, source_key: str, is_kept_whole: bool) -> bool:
        return self.inner.cache_parts(source_key, is_kept_whole)

    def locate(self, id: int) -> str | None:
        return self._gone_file(id) if self.lacks(id) else self.inner.locate(self._inner_id(id))

    def describe(self, id: int) -> str | None:
        return self._gone_file(id) if self.lacks(id) else self.inner.describe(self._inner_id(id))

    def whereabouts(self, id: int) -> dict[str, Any]:
        return {"file": self._gone_file(id)} if self.lacks(id) else self.inner.whereabouts(self._inner_id(id))

    def named_runs(self, samples: int) -> Iterator[tuple[str, range]]:
        for name, run in self.inner.named_runs(samples - int(self._shifts[-1])):
            shift = int(self._shifts[np.searchsorted(self._inner_firsts, run.start, "right")])
            yield name, range(run.start + shift, run.stop + shift)
        for first, end in zip(self._firsts.tolist(), self._ends.tolist(), strict=True):
            yield self._gone_file(first), range(first, end)

    def files(self) -> list[SourceFile]:
        present = self.inner.files()
        gaps = [SourceFile(key_of("gone", count), count, 0) for count in np.diff(self._shifts).tolist()]
        firsts = np.concatenate([self._inner_firsts, starts(file.samples for file in present)[:-1]])
        every = [*gaps, *present]
        return [every[at] for at in np.argsort(firsts, kind="stable").tolist()]

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        return self.inner.do_job(kind, index, report, pieces, out)

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        return self.inner.labels(self._inner_ids(ids), field)

    def share(self, low: Fraction, high: Fraction) -> Ids | range | None:
        return self.inner.share(low, high)


class GappedColumnSource(GappedSource, ColumnSource[Any]):
    inner: ColumnSource[Any]

    def can_gather(self, ids: Ids) -> bool:
        return not self._are_gone(ids).any() and self.inner.can_gather(self._inner_ids(ids))

    def gather(self, ids: Ids) -> Any:
        return self.inner.gather(self._inner_ids(ids))
