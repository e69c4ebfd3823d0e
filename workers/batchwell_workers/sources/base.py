"""The base classes of sources."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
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
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.usercode.context import Context

P = TypeVar("P", bound=msgspec.Struct)

UNREAD: Any = object()
AHEAD = 64  # samples that a source fetches together


class Source(ABC, Generic[P]):
    """Reads samples by id.

    Every worker creates and opens the source. Only the first worker also scans it.
    """

    Params: ClassVar[type[msgspec.Struct]]
    random = False
    is_synthetic = False  # whether a sample depends only on its random draws, and not on its id
    costly = False  # whether samples are slow enough to read that caching them pays
    decoded: Collection[str] | None = None  # all field names, if the source decodes one `image` using the hint
    ragged: Collection[str] = ()  # fields whose rows differ in length; set by `open`
    mapped_tokens: str | None = None  # the field that `scan` saves as a TokenStore, with the array "token lengths"
    code: Sequence[str] = ()  # the `call` of the user code that it has loaded

    def __init__(self, params: P, context: Context) -> None:
        self.params, self.context = params, context

    @abstractmethod
    def scan(self, index: IndexBuilder) -> int:
        """Build the index, add what the samples depend on to the fingerprint, and return the number of samples."""

    def open(self, index: Index) -> None:
        pass

    @abstractmethod
    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        """Return one sample, which the caller may modify. `hint` says how much of its `image` the first op keeps."""

    def skim(self, id: int, field: str) -> Any:
        """Return enough of a sample to measure `field` without decoding anything, or UNREAD to have it read.

        In place of an image or a clip it gives `placeholder` of the shape that the file's header states.
        """
        return UNREAD

    def read_many(self, ids: Ids) -> Iterator[Any]:
        """Yield the sample for each id, or UNREAD to make the caller use `read` for that id.

        A source overrides this if reading many samples at once is faster.
        """
        for start in range(0, len(ids), AHEAD):
            self.expect(ids[start : start + 2 * AHEAD].tolist())  # also prefetch the next group of ids
            yield from [UNREAD] * len(ids[start : start + AHEAD])

    def cache_parts(self, source_key: str, is_kept_whole: bool) -> bool:
        """Return True if the source will cache the parts that samples share, in place of whole samples.

        `is_kept_whole` says that caching whole samples would also save the work of some ops.
        """
        return False

    def expect(self, ids: list[int]) -> None:
        """Announce the ids that will be read next, so that a remote source can start to fetch them."""

    def locate(self, id: int) -> str | None:
        """Return the file that a sample comes from, for error messages."""
        return None

    def describe(self, id: int) -> str | None:
        """Return where a sample lies, for a person: its file, and its line or its place in there."""
        return self.locate(id)

    def whereabouts(self, id: int) -> dict[str, Any]:
        """Return the same for a program: the `file`, and where they apply the `line`, the `row` or the `key`."""
        return {"file": self.locate(id)}

    def named_runs(self, samples: int) -> Iterator[tuple[str, range]]:
        """Yield the path of each file with its ids, for `exclude`. A file that has several runs may come again."""
        return runs_by(self.locate, samples)

    def files(self) -> Sequence[SourceFile]:
        """Divide the samples, in order, into the runs that come from one file. Results are stored for each.

        Only the worker that has scanned the source calls this.
        """
        raise ConfigError("this source cannot be measured, since it does not say which files its samples depend on.")

    def sample_counts(self) -> Iterator[tuple[str, int]]:
        """Yield the path of each of `files`, with its number of samples, for a snapshot."""
        return ((file.path, file.samples) for file in self.files())

    def types(self) -> dict[str, str]:
        """Return what the files together decide about each field, such as its dtype. New files must not alter it."""
        return {}

    def lacks(self, id: int) -> bool:
        """Return whether this id belongs to a file that a snapshot has removed, and that is gone."""
        return False

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        """Do one job of a pass that `scan` has started, and return its summary. The source need not be open."""
        raise NotImplementedError

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        """Return the labels of `ids` for balanced sampling, without reading whole samples.

        An empty `field` means the source's default label field.
        """
        raise ConfigError("this source has no labels to balance by. Give a .npy of weights instead.")

    def share(self, low: Fraction, high: Fraction) -> Ids | range | None:
        """Return the ids of the `subset` from `low` to `high`, or None to let the caller choose them.

        A source whose samples overlap overrides this, because a scattered subset would leak data between subsets.
        """
        return None


def runs_by(name_of: Callable[[int], str | None], samples: int) -> Iterator[tuple[str, range]]:
    """Yield the runs of ids that have one name, where no name comes again later. It asks for few ids of a long run."""
    start = 0
    while start < samples and (name := name_of(start)) is not None:
        reach = 1
        while start + reach < samples and name_of(start + reach) == name:
            reach *= 2
        unknown = range(start + reach // 2 + 1, min(start + reach, samples))
        stop = unknown.start + bisect.bisect_left(unknown, True, key=lambda id: name_of(id) != name)
        yield name, range(start, stop)
        start = stop


def placeholder(*shape: int) -> Array:
    """Return an array that has this shape, and takes no memory."""
    return np.broadcast_to(np.uint8(0), shape)


class ColumnSource(Source[P]):
    """A source that reads a whole batch at once."""

    def can_gather(self, ids: Ids) -> bool:
        """Return False if any of these samples must go through `read`, for per-sample work or random draws."""
        return True

    @abstractmethod
    def gather(self, ids: Ids) -> Any:
        """Return a tree shaped like one sample, in which each leaf is a Field or an array with a row for each id."""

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
    """Wraps a list of rows, so that tree functions treat the list as a leaf and not as a branch."""

    def __init__(self, field: Any) -> None:
        self.rows = rows_of(field)


def split_rows(columns: Any, count: int) -> list[Any]:
    """Split a tree of columns into `count` samples."""
    held = tree.map_leaves(columns, _Rows)
    return [tree.map_leaves(held, lambda leaf: tree.as_value(leaf.rows[at])) for at in range(count)]  # noqa: B023
