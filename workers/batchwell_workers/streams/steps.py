"""What a stream does with the samples it is given: its ops, its outputs, and then collation."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers import failures
from batchwell_workers.batches import collate, tree
from batchwell_workers.batches.batch import Legend, Look
from batchwell_workers.batches.collate import Collated
from batchwell_workers.clock import clock
from batchwell_workers.context import Context
from batchwell_workers.images.hints import Lines, Shrink
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.rng import COLLATE_STAGE, Key
from batchwell_workers.spec import StreamSpec
from batchwell_workers.streams.chain import Chain, Trail
from batchwell_workers.streams.outputs import Output
from batchwell_workers.usercode.library import describe_failure


class Begun(NamedTuple):
    """A sample after its first few ops, as the cache keeps it."""

    sample: Any
    ops: int
    unseen: list[str]  # annotations that its source did not give


class Steps:
    def __init__(
        self, name: str, spec: StreamSpec, context: Context, looks: Mapping[str, Look] = {}, where: str = ""
    ) -> None:
        self._name, self._spec, where = name, spec, where or f"streams.{name}"
        self._chain = Chain([] if isinstance(spec.ops, str) else spec.ops, where)
        self._outputs = [Output(output, tables, where) for output, tables in spec.outputs.items()]
        self.named = [entry for chain in (self._chain, *self._outputs) for entry in chain.named]
        moved = [op.field for _, op in self.named if isinstance(op, GeometricOp)]
        self._annotated = context.annotated = "image" if "image" in moved or not moved else moved[0]
        self._chain.open(context, {**{field: Look(kind) for field, kind in spec.followers.items()}, **looks})
        self.looks = dict(self._chain.looks)
        for output in self._outputs:
            output.open(self._chain.context, self._chain.looks)
            self.looks |= {field: output.looks.get(own, Look()) for field, own in output.made_of().items()}
        with failures.at(f"{where}.collate"):
            self._collate = context.function(spec.collate, {}, 1) if spec.collate else None
            if self._collate and any(op.waits_for_batch for _, op in self.named):
                raise ConfigError("it replaces the stacking that a `pad` without `length` is part of. Pad in it.")
        self.ragged = set(spec.ragged)
        self._named_by_ops = {field for _, op in self.named for field in op.new_fields}

    def inherit(self, ragged: Collection[str]) -> None:
        """Fields that arrive ragged stay so, under the names that the ops give them."""
        shared = self._chain.renamed(ragged)
        self.ragged |= shared
        for output in self._outputs:
            self.ragged |= {field for field, own in output.made_of().items() if own in output.renamed(shared)}

    def legend(self, classes: list[str] | None, locate: Callable[[int], str | None]) -> Legend:
        return Legend(classes, self.looks, self._annotated, locate)

    @property
    def takes_columns(self) -> bool:
        return not (self._collate or self._outputs) and all(op.batched for op in self._chain.ops)

    def from_columns(self, columns: Any, ids: Sequence[int]) -> Collated:
        columns = self._chain.apply_batch(columns)
        clock.switch("read")  # most columns are gathered only as they are written
        return self._checked(collate.adopt(columns, ids, self.ragged))

    @property
    def fixed_ops(self) -> int:
        """How many of the first ops give the same in every epoch, less the cheap ones at their end."""
        fixed = list(itertools.takewhile(lambda op: not op.random, self._chain.ops))
        return max((at + 1 for at, op in enumerate(fixed) if op.costly), default=0)

    def shrink(self, fields: Collection[str] | None) -> Shrink | None:
        """For samples with these fields. An annotation is in the whole photo's pixels, so that must then be decoded."""
        may_scale = self._spec.scale_jpeg and fields is not None and self._spec.followers.keys().isdisjoint(fields)
        return self._chain.ops[0].shrink() if may_scale and self._chain.ops else None

    def lines(self, key: Key, id: int) -> Lines | None:
        return self._chain.ops[0].lines(self._chain.draws(0, key, id)) if self._chain.ops else None

    def apply(self, sample: Any, key: Key, id: int, trail: Trail) -> Any:
        return self.finish(self.begin(sample, key, id, trail, 0), key, id, trail)

    def begin(self, sample: Any, key: Key, id: int, trail: Trail, ops: int) -> Begun:
        unseen = [name for name in self._spec.annotations or () if tree.find(sample, name) is None]
        return Begun(self._chain.apply(sample, key, id, trail, 0, ops) if ops else sample, ops, unseen)

    def finish(self, begun: Begun, key: Key, id: int, trail: Trail) -> Any:
        sample, unseen = self._chain.apply(begun.sample, key, id, trail, begun.ops), begun.unseen
        if unseen := [name for name in unseen if name not in self._named_by_ops and tree.find(sample, name) is None]:
            trail.stage = "annotations"  # a slip here would leave the real field behind in silence
            tree.path_to(sample, unseen[0])
        if not self._outputs:
            return sample
        trail.stage = "outputs"
        if not isinstance(sample, Mapping) or "image" not in sample:
            raise ConfigError("they are made from the field `image`, which the sample lacks. Name it with `rename`.")
        made = {output.name: output.make(sample, key, id, trail) for output in self._outputs}
        if taken := [name for name in made if name in sample and name != "image" and name not in self._spec.followers]:
            raise ConfigError(f"the sample has a field {taken[0]!r} already. Give the output another name.")
        return made | {name: leaf for name, leaf in sample.items() if name != "image" and name not in made}

    def to_row(self, sample: Any, trail: Trail) -> Any:
        trail.stage = "serializing it"
        clock.switch("collate")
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
