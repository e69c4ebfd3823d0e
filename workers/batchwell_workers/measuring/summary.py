"""What a job of the measuring pass stores about its samples, and the interface of what takes their measure."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from batchwell._wire.frame import Array
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.token_store import Column

KEPT, FILTERED, BAD = range(3)
MAX_REASONS = 100_000  # for the bad samples of one job. Further ones are only marked


class Summary(msgspec.Struct):
    """Samples are named by their position in the job, since their ids change when files are added."""

    states: bytes  # KEPT, FILTERED or BAD, for each sample
    dtype: str  # of `sizes`
    sizes: bytes  # the measure of each sample that is kept
    reasons: dict[int, str]  # why a sample is bad
    counted: dict[str, list[int]]  # the samples that an op has remarked on, by remark
    fields: list[str]  # the top-level fields that the samples have after the ops
    columns: dict[str, Column]  # the arrays in the payload


class Meter(Protocol):
    """Takes one measure of each sample. `take` must be quick, and `add` does its work on many samples at once."""

    def take(self, sample: Any) -> Any:
        """Return the parts of a sample that are needed."""

    def take_columns(self, columns: Any) -> Sequence[Any]:
        """Return the same for each row of a ColumnSource's batch."""

    def add(self, taken: Sequence[Any]) -> None:
        """Measure these samples. If one is bad, raise ValueError and add none."""

    def finish(self, out: EntryWriter) -> tuple[Array, dict[str, Column]]:
        """Write the payload. Return the measure of each sample that was added, and where the payload's arrays are."""
