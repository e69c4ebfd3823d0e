"""A list of ops that run one after another."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from batchwell._local import pickled_objects
from batchwell._sample_info import current
from batchwell.errors import ConfigError
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.formats.images.hints import Lines
from batchwell_workers.ops import make_op
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.box_visibility import restore_visibility, take_visibility
from batchwell_workers.ops.call import Call
from batchwell_workers.ops.fields import Rename, Select
from batchwell_workers.ops.mosaic import Mosaic
from batchwell_workers.order.rng import Draws, Key
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context


class SampleTrace:
    """What has happened to one sample on its way through the ops."""

    stage = "reading it"  # named in the error message if the sample fails at this point
    resized: frozenset[str] = frozenset()  # ragged fields that user code may have brought to a fixed length
    has_corners = False  # whether `box_format` has been applied
    # For a mosaic: takes how many ops to run, a number that chooses another sample, and a hint. Returns that sample.
    read_other: Callable[[int, int, Lines], Any] | None = None


def draws_for(random: bool, key: Key, id: int, stage: int) -> Draws:
    """Return a stage's random numbers.

    A stage that is not `random` is keyed by the sample's id alone, so even if it draws numbers, its result is the same
    in every epoch. For the same reason, `sample_info` does not tell it the epoch.
    """
    current.is_deterministic = not random
    return (key if random else Key(0, 0, 0, id)).draws(stage)


def _title(table: Mapping[str, Any]) -> str:
    return str(table.get("call", table["op"])).rpartition("/")[2].removeprefix(f"{pickled_objects.MODULE}:")


def _renamed(op: Op, names: Collection[str]) -> set[str]:
    return set(filter(None, map(op.renamed, names)))


def _may_lose_fields(op: Op | None) -> bool:
    return isinstance(op, Select | Rename) or (isinstance(op, Call) and not op.torchvision)


def _named(name: str, table: Mapping[str, Any], op: Op) -> Iterator[tuple[str, Op]]:
    """Yield an op with its name in the fingerprint, and then those that it chooses from."""
    yield name, op
    if table["op"] == "one_of":
        yield from ((f"{name} {own['op']}", each) for own, each in zip(table["ops"], op.alternatives, strict=True))


class Chain:
    def __init__(self, tables: list[Any], stream: str, label: str = "ops", first_stage: int = 1) -> None:
        self._places = [f"{stream}.{label}[{at}]" for at in range(len(tables))]
        self.ops = [make_op(table, place) for table, place in zip(tables, self._places, strict=True)]
        self.named: list[tuple[str, Op]] = []
        for table, op, place in zip(tables, self.ops, self._places, strict=True):
            self.named += _named(f"{label} {table['op']}".removeprefix("ops "), table, op)
            with failures.at(place):
                for each in op.alternatives:
                    self._check_belongs(each)
        self.calls: list[list[str]] = []  # the user code that each op has loaded
        self.contents = [""] * len(tables)  # each op's digest of the files that it has loaded
        self.stages = [f"{label}[{at}] ({table['op']})" for at, table in enumerate(tables)]
        self._timed = [f"{label}[{at}] {_title(table)}" for at, table in enumerate(tables)]
        self._first_stage, self._label = first_stage, label
        self._ragged_given: list[list[str]] = [[] for _ in tables]  # for each op, the ragged fields that user code gets

    def _check_belongs(self, op: Op) -> None:
        if op.mixes_rows:
            raise ConfigError("it mixes the rows of a batch. Put it in the stream's `batch_ops`.")

    def open(self, context: Context, display_hints: Mapping[str, DisplayHints]) -> None:
        """Open the ops in order. `display_hints` describes the fields that the first op receives."""
        self.display_hints = dict(display_hints)
        for op, place in zip(self.ops, self._places, strict=True):
            with failures.at(place), context.recording() as calls:
                op.open(context)
                op.track(self.display_hints)
            self.calls.append(calls)
            context = copy.copy(context)  # an annotation that an op renames is still an annotation
            renamed = {op.renamed(name) or name: kind for name, kind in context.annotations.items()}
            context.annotations = {**context.annotations, **renamed}
            context.annotated = op.renamed(context.annotated) or context.annotated
        self.context = context

    def scan(self, index: IndexBuilder | None) -> None:
        for at, (op, place) in enumerate(zip(self.ops, self._places, strict=True)):
            with failures.at(place):
                self.contents[at] = op.scan(index, place)
        if index:
            index.scan_result.meta[self._label] = self.contents

    def attach(self, index: Index) -> None:
        self.contents = index.meta.get(self._label, self.contents)
        for op, place in zip(self.ops, self._places, strict=True):
            op.attach(index, place)

    def warm_up(self, count: int | None = None) -> None:
        for op, place in zip(self.ops[:count], self._places, strict=False):
            with failures.at(place):
                op.warm_up()

    def inherit(self, ragged: Collection[str], may_stack: Collection[str]) -> tuple[set[str], set[str]]:
        """Track the incoming ragged fields through the ops.

        Return two sets of names, as they are after the last op: the ragged fields, and those of them that have passed
        through user code, which may have padded them.
        """
        names, unsure = set(ragged), set(may_stack)
        for at, op in enumerate(self.ops):
            if calls := [each for each in op.alternatives if isinstance(each, Call)]:
                self._ragged_given[at] = [name for name in names if any(call.reaches(name) for call in calls)]
                unsure.update(self._ragged_given[at])
            names, unsure = _renamed(op, names) | {*op.ragged_fields}, _renamed(op, unsure) - {*op.ragged_fields}
        return names, unsure

    def draws(self, at: int, key: Key, id: int) -> Draws:
        return draws_for(self.ops[at].random, key, id, (self._first_stage + at) % 2**64)

    def apply(self, sample: Any, key: Key, id: int, trace: SampleTrace, start: int = 0, stop: int | None = None) -> Any:
        for at, listed in enumerate(self.ops[start:stop], start):
            trace.stage = self.stages[at]
            clock.switch(self._timed[at])
            op, draws = listed.resolve(self.draws(at, key, id))
            if op is not listed:
                sample = listed.pass_over(sample)
            visible = None
            if self.context.tracks_visibility and _may_lose_fields(op):
                sample, visible = take_visibility(sample, self.context.annotations)
            if isinstance(op, Call):
                sample, resized = op.run(sample, draws, self._ragged_given[at])
                trace.resized |= resized
            elif isinstance(op, Mosaic) and trace.read_other:
                sample = op.combine(sample, draws, partial(trace.read_other, at))
            elif op:
                op.turn_to(id)
                sample = self._acting(op, sample)(sample, draws)
                if trace.resized:
                    trace.resized |= _renamed(op, trace.resized)
            if visible is not None:
                sample = restore_visibility(sample, self.context.annotations, visible)
        return sample

    def _acting(self, op: Op, sample: Any) -> Op:
        """Return the op to run on this sample. A subclass may redirect the op to another field."""
        return op

    def apply_batch(self, columns: Any) -> Any:
        for op, place, stage in zip(self.ops, self._places, self._timed, strict=True):
            clock.switch(stage)
            with failures.at(place):
                columns = op.apply_batch(columns)
        return columns
