"""What a source is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import rows_of
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context

P = TypeVar("P", bound=msgspec.Struct)

UNREAD: Any = object()
AHEAD = 64  # samples that a source fetches together


class Source(ABC, Generic[P]):
    """Gives samples by id. Every worker makes one and opens it; only the first also scans."""

    Params: ClassVar[type[msgspec.Struct]]
    random = False
    is_synthetic = False  # whether a sample comes from its draws alone, whatever its id
    costly = False  # whether a sample is worth the cache's room
    decoded: Collection[str] | None = None  # all of a sample's fields, where it decodes one `image` by the hint
    ragged: Collection[str] = ()  # fields whose rows differ in length, once it is open

    def __init__(self, params: P, context: Context) -> None:
        self.params, self.context = params, context

    @abstractmethod
    def scan(self, index: IndexBuilder) -> int:
        """Build the index, cover what the samples depend on, and return how many there are."""

    def open(self, index: Index) -> None:
        pass

    @abstractmethod
    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        """One sample, which the caller may change. `hint` says what the first op keeps of its `image`."""

    def read_many(self, ids: Ids) -> Iterator[Any]:
        """For each id its sample, where reading many at once is faster, or else UNREAD to have `read` called."""
        for start in range(0, len(ids), AHEAD):
            self.expect(ids[start : start + 2 * AHEAD].tolist())  # the next part too, so that it is there in time
            yield from [UNREAD] * len(ids[start : start + AHEAD])

    def cache_parts(self, source_key: str, is_kept_whole: bool) -> bool:
        """Cache the parts that samples share, in place of samples? `is_kept_whole` says that ops would be spared."""
        return False

    def expect(self, ids: list[int]) -> None:
        """These will be read next, so a source behind a network starts to fetch them."""

    def locate(self, id: int) -> str | None:
        """The file that a sample comes from, for error messages."""
        return None

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        """For balancing, without reading whole samples. `field` is empty for the usual one."""
        raise ConfigError("this source has no labels to balance by. Give a .npy of weights instead.")

    def share(self, low: Fraction, high: Fraction) -> Ids | range | None:
        """The ids of a `subset`, where samples overlap and a scattered one would leak."""
        return None


class ColumnSource(Source[P]):
    """A source that reads a whole batch at once."""

    def can_gather(self, ids: Ids) -> bool:
        """False if one of these samples needs work or draws of its own, in `read`."""
        return True

    @abstractmethod
    def gather(self, ids: Ids) -> Any:
        """A tree shaped like a sample, with a Field or an array of all the rows at each leaf."""

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        return split_rows(self.gather(np.array([id], np.int64)), 1)[0]

    def read_many(self, ids: Ids) -> Iterator[Any]:
        if not self.can_gather(ids):
            yield from super().read_many(ids)
            return
        for start in range(0, len(ids), AHEAD):
            part = ids[start : start + AHEAD]
            yield from split_rows(self.gather(part), len(part))


class _Rows:
    """Keeps a list of rows from being taken for a branch of the tree."""

    def __init__(self, field: Any) -> None:
        self.rows = rows_of(field)


def split_rows(columns: Any, count: int) -> list[Any]:
    held = tree.map_leaves(columns, _Rows)
    return [tree.map_leaves(held, lambda leaf: tree.as_value(leaf.rows[at])) for at in range(count)]  # noqa: B023
