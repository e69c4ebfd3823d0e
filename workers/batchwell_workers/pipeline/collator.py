"""The batch builder that stacks samples, or hands them to the user's `collate`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers.batches import collate, tree
from batchwell_workers.batches.batch import Legend
from batchwell_workers.batches.collate import Collated
from batchwell_workers.batches.empty_boxes import EmptyBoxes
from batchwell_workers.order.rng import COLLATE_STAGE, Key
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.protocols import Origin
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.failures import describe_failure


class Collator:
    def __init__(self, name: str, spec: StreamSpec, steps: Steps) -> None:
        """`steps` makes the samples, so it knows which of their fields are ragged and which are boxes."""
        self._name, self._spec, self._steps = name, spec, steps
        self._empty_boxes = EmptyBoxes([field for field, kind in steps.annotations.items() if kind == "boxes"])

    def to_row(self, sample: Any, trace: SampleTrace) -> Any:
        trace.stage = "serializing it"
        clock.switch("collate")
        if self._steps.collate:
            return tree.writable(self._empty_boxes.shaped(sample, also_lists=False))
        sample = self._empty_boxes.shaped(self._empty_boxes.json_as_arrays(sample, self._steps.array_fields))
        row = collate.to_row(sample, self._steps.array_fields)
        return row._replace(resized=trace.resized) if trace.resized else row

    def weigh(self, row: Any) -> int:
        return tree.weigh(row) // 8 if self._steps.collate else tree.weigh(row.leaves)  # a `collate` may shrink it

    def from_rows(self, rows: list[Any], ids: Sequence[int], key: Key) -> Collated:
        collated = self._collate(rows, ids, key)
        return self._steps.batch_ops.run(collated, ids, key) if self._steps.batch_ops.ops else collated

    def _collate(self, rows: list[Any], ids: Sequence[int], key: Key) -> Collated:
        try:
            if not self._steps.collate:
                collate.check_ragged(self._spec.ragged, rows[0].leaves)
                padded = {name for name in self._steps.may_stack if _was_padded(name, rows)}
                return collate.stack(rows, ids, self._steps.ragged - padded)
            if (batch := self._steps.collate(key.draws(COLLATE_STAGE), rows)) is None:
                raise ConfigError(f"{self._spec.collate} returned None; it must return the batch.")
            return self._adopt(batch, ids, self._spec.ragged)
        except Error as error:
            raise type(error)(f"stream {self._name!r}: {error}", error.code) from error
        except (Exception, SystemExit) as error:
            message = f"stream {self._name!r}: collating ids {ids!s:.200} failed with {describe_failure(error)}"
            raise SampleError(message, "collate_failed") from error

    def from_columns(self, columns: Any, ids: Sequence[int]) -> Collated:
        clock.switch("read")  # most columns are gathered only as they are written
        return self._adopt(columns, ids, self._steps.ragged)

    def legend(self, classes: list[str] | None, source_of: Callable[[int], tuple[Origin, int]]) -> Legend:
        steps = self._steps
        return Legend(
            classes,
            steps.display_hints,
            steps.annotated,
            lambda row: (source := source_of(row))[0].locate(source[1]),
            steps.decoders,
            steps.names,
            steps.audio_rate,
            lambda row: Origin.provenance(*source_of(row)),
        )

    def _adopt(self, batch: Any, ids: Sequence[int], ragged: Collection[str]) -> Collated:
        collated = collate.adopt(self._empty_boxes.shaped(batch), ids, ragged)
        collate.check_ragged(self._spec.ragged, collated.fields)
        return collated


def _was_padded(name: str, rows: list[collate.Row]) -> bool:
    """Return whether user code rebuilt a ragged field with the same shape in all rows. Such a field is stacked."""
    shapes = {getattr(row.leaves.get(name), "shape", ()) for row in rows}
    return len(shapes) == 1 and any(name in row.resized for row in rows)
