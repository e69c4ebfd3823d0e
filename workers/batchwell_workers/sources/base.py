"""What a source is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np

from batchwell_workers import tree
from batchwell_workers.columns import rows_of
from batchwell_workers.context import Context
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.jpeg import Lines
from batchwell_workers.order import Ids
from batchwell_workers.rng import Draws

P = TypeVar("P", bound=msgspec.Struct)


class Source(ABC, Generic[P]):
    """Gives samples by id. Every worker makes one and opens it; only the first also scans."""

    Params: ClassVar[type[msgspec.Struct]]
    random = False

    def __init__(self, params: P, context: Context) -> None:
        self.params, self.context = params, context

    @abstractmethod
    def scan(self, index: IndexBuilder) -> int:
        """Build the index, cover what the samples depend on, and return how many there are."""

    def open(self, index: Index) -> None:
        pass

    @abstractmethod
    def read(self, id: int, draws: Draws, lines: Lines | None) -> Any:
        """One sample, which the caller may change. `lines` says how much of its `image` the first op keeps."""

    def locate(self, id: int) -> str | None:
        """The file that a sample comes from, for error messages."""
        return None


class ColumnSource(Source[P]):
    """A source that reads a whole batch at once."""

    @abstractmethod
    def gather(self, ids: Ids) -> Any:
        """A tree shaped like a sample, with a Field or an array of all the rows at each leaf."""

    def read(self, id: int, draws: Draws, lines: Lines | None) -> Any:
        return split_rows(self.gather(np.array([id], np.int64)), 1)[0]


class _Rows:
    """Keeps a list of rows from being taken for a branch of the tree."""

    def __init__(self, field: Any) -> None:
        self.rows = rows_of(field)


def split_rows(columns: Any, count: int) -> list[Any]:
    held = tree.map_leaves(columns, _Rows)
    return [tree.map_leaves(held, lambda leaf: leaf.rows[at]) for at in range(count)]  # noqa: B023
