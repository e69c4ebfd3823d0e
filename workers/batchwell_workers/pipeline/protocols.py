"""The interfaces of a stream's sample reader and batch builder. A stream's third part is `order.base.Order`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from batchwell.errors import Error
from batchwell_workers.batches.batch import Legend, Provenance
from batchwell_workers.batches.collate import Collated
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Key
from batchwell_workers.pipeline.chain import SampleTrace


class ReadRow(NamedTuple):
    """One row of a batch, ready for the batch builder."""

    row: Any
    replacement: int | None  # the id of the sample that stands in for a bad one
    bad: Sequence[dict[str, Any]] = ()  # for a row that another worker has read: the errors on the way to it


class BuildHooks(NamedTuple):
    """The frame limit of a batch build, and the callbacks that it uses to report to its worker."""

    frame_limit: int
    begin: Callable[[int], None]  # called with each sample's `status.mark` before it is read; may refuse it by raising
    bad: Callable[[Error], None]  # called for each sample that is replaced
    done: Mapping[int, ReadRow] = {}  # the rows that other workers have read, by their place in the batch


class Pick(NamedTuple):
    """One row of a batch: its sample, and the key of its random draws."""

    origin: int
    id: int
    key: Key
    offset: int = 0  # of its position in the epoch
    excluded: Ids | None = None  # the origin's ids that are excluded at that position, in rising order


class Origin(NamedTuple):
    """What error handling needs to know about one of the sources of a stream's samples."""

    label: str  # for messages: the stream's name, or "mix/child"
    child: str | None  # the child's name, in a mix
    skips: bool  # whether its bad samples are replaced
    is_synthetic: bool  # whether a sample comes from its random draws alone, whatever its id
    locate: Callable[[int], str | None]  # returns the file that holds a sample id
    describe: Callable[[int], str | None]  # the same for a message, with the line if there is one
    has_label: Callable[[int, Ids], bool] | None = None  # for packed rows: whether one is left without these documents
    trace_row: Callable[[int], Provenance] | None = None  # for packed rows: the documents in one

    def provenance(self, id: int) -> Provenance:
        return self.trace_row(id) if self.trace_row else Provenance(self.describe(id))


class SampleReader(Protocol):
    """Turns an id and a random key into one sample, after all its ops."""

    origins: Sequence[Origin]

    def set_frame_limit(self, limit: int) -> None:
        """Let sources refuse a batch that is too large before they have read it."""

    def documents(self, origins: Ids, ids: Ids) -> list[list[int]] | None:
        """Return the source ids that each packed row holds, or None if the rows are not packed."""

    def read_columns(self, ids: Ids) -> Any:
        """Return all these samples at once, with a column for each field, or None if they must be read one by one."""

    def prefetch(self, origins: Ids, ids: Ids) -> Iterator[Any]:
        """Yield, for each row in turn, the data that could be read ahead. The caller passes it to `read`."""

    def read(self, pick: Pick, prefetched: Any, trace: SampleTrace) -> Any:
        """Return one sample. `prefetched` is a value from `prefetch`, or UNREAD."""


class BatchBuilder(Protocol):
    """Turns samples into the fields of one batch."""

    def to_row(self, sample: Any, trace: SampleTrace) -> Any:
        """Check and prepare one sample. If this fails, the sample is bad."""

    def weigh(self, row: Any) -> int:
        """Estimate how many bytes a row adds to the frame."""

    def from_rows(self, rows: list[Any], ids: Sequence[int], key: Key) -> Collated:
        """Build a batch from the results of `to_row`. `key` is the random key of the first row."""

    def from_columns(self, columns: Any, ids: Sequence[int]) -> Collated:
        """Build a batch from the result of `SampleReader.read_columns`."""

    def legend(self, classes: list[str] | None, source_of: Callable[[int], tuple[Origin, int]]) -> Legend:
        """Return the information that is needed to show the batch. `source_of` gives a row's origin and id."""
