"""What a stream does with the samples it is given: its ops, and then collation."""

from collections.abc import Collection, Sequence
from typing import Any

from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers import collate, failures, tree
from batchwell_workers.collate import Collated
from batchwell_workers.context import Context
from batchwell_workers.jpeg import Lines
from batchwell_workers.ops import make_op
from batchwell_workers.ops.pad import Pad
from batchwell_workers.rng import COLLATE_STAGE, Draws, Key
from batchwell_workers.spec import StreamSpec
from batchwell_workers.usercode import describe_failure


class Trail:
    """The stage that a sample has reached, for the message if it fails there."""

    stage = "reading it"


def draws_for(random: bool, key: Key, id: int, stage: int) -> Draws:
    """What is not random is keyed by its id alone, so that it is the same in every epoch whatever it does."""
    return (key if random else Key(0, 0, 0, id)).draws(stage)


class Steps:
    def __init__(self, name: str, spec: StreamSpec, context: Context) -> None:
        self._name, self._spec, self._where = name, spec, f"streams.{name}"
        tables = [] if isinstance(spec.ops, str) else spec.ops
        self.ops = [make_op(table, f"{self._where}.ops[{at}]") for at, table in enumerate(tables)]
        self.named = [(table["op"], op) for table, op in zip(tables, self.ops, strict=True)]
        self._stages = [f"ops[{at}] ({table['op']})" for at, table in enumerate(tables)]
        for at, op in enumerate(self.ops):
            with failures.at(f"{self._where}.ops[{at}]"):
                op.open(context)
        with failures.at(f"{self._where}.collate"):
            self._collate = context.function(spec.collate, {}, 1) if spec.collate else None
            if self._collate and any(isinstance(op, Pad) and not op.length for op in self.ops):
                raise ConfigError("it replaces the stacking that a `pad` without `length` is part of. Pad in it.")
        self.ragged = set(spec.ragged)

    def inherit(self, ragged: Collection[str]) -> None:
        """Fields that arrive ragged stay so, under the names that the ops give them."""
        names = set(ragged)
        for op in self.ops:
            names = set(filter(None, map(op.renamed, names)))
        self.ragged |= names

    @property
    def takes_columns(self) -> bool:
        return not self._collate and all(op.batched for op in self.ops)

    def from_columns(self, columns: Any, ids: Sequence[int]) -> Collated:
        for at, op in enumerate(self.ops):
            with failures.at(f"{self._where}.ops[{at}]"):
                columns = op.apply_batch(columns)
        return self._checked(collate.adopt(columns, ids, self.ragged))

    def lines(self, key: Key, id: int) -> Lines | None:
        return self.ops[0].lines(draws_for(self.ops[0].random, key, id, 1)) if self.ops else None

    def apply(self, sample: Any, key: Key, id: int, trail: Trail) -> Any:
        for at, op in enumerate(self.ops):
            trail.stage = self._stages[at]
            sample = op(sample, draws_for(op.random, key, id, at + 1))
        return sample

    def to_row(self, sample: Any, trail: Trail) -> Any:
        trail.stage = "serializing it"
        return tree.writable(sample) if self._collate else collate.to_row(sample, self.ragged)

    def weigh(self, row: Any) -> int:
        """About what a row adds to a frame. A user's `collate` may yet shrink it."""
        return tree.weigh(row) // 8 if self._collate else tree.weigh(row.leaves)

    def from_rows(self, rows: list[Any], ids: Sequence[int], key: Key) -> Collated:
        try:
            if not self._collate:
                collate.check_ragged(self._spec.ragged, rows[0].leaves)
                return collate.stack(rows, ids, self.ragged)
            batch = self._collate(key.draws(COLLATE_STAGE), rows)
            if batch is None:
                raise ConfigError(f"{self._spec.collate} returned None; it must return the batch.")
            return self._checked(collate.adopt(batch, ids, self._spec.ragged))
        except Error as error:
            raise type(error)(f"stream {self._name!r}: {error}", error.code) from error
        except (Exception, SystemExit) as error:
            message = f"stream {self._name!r}: collating ids {ids!s:.200} failed with {describe_failure(error)}"
            raise SampleError(message, "collate_failed") from error

    def _checked(self, collated: Collated) -> Collated:
        collate.check_ragged(self._spec.ragged, collated.fields)
        return collated
