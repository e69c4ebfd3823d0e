"""Keeps a bucketed batch within its budget. It works out how long the ops can make a row, and checks each row."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.measuring.sizes import length_of
from batchwell_workers.ops.base import LengthLimit, Op
from batchwell_workers.ops.pad import Pad
from batchwell_workers.order.bucket_edges import Capacity
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.spec import MAX_ROWS, BucketSpec
from batchwell_workers.runtime import notes

MeasureKind = Literal["length", "whole number", "number"]


def exact(number: float) -> Fraction:
    """Return the decimal that the user wrote, and not its binary approximation."""
    return Fraction(str(number))


def full_rows(buckets: BucketSpec, longest: Fraction | int) -> int:
    """Return the rows of a full batch, if each may be this long."""
    affordable = exact(buckets.budget) // longest if buckets.budget and longest else MAX_ROWS
    return max(1, min(affordable, buckets.rows or MAX_ROWS))


class Budget:
    """The arithmetic of a stream's `budget`, for buckets by a length or by a number.

    `measures` has each id's measure. `later` are the ops of a mix, which follow the stream's own.
    """

    def __init__(
        self, buckets: BucketSpec, steps: Steps, kind: MeasureKind, measures: Array, later: Sequence[Op] = ()
    ) -> None:
        self.buckets, self._steps, self._kind, self._measures = buckets, steps, kind, measures
        self._all_ops = [*(op for _, op in steps.staged_ops), *later]
        ops = self._all_ops[steps.measured_ops :]
        # `stretch` is applied once, between two halves of the ops: where the last user code runs, so that it also
        # covers code that follows a crop. Without user code, it comes first.
        last_call = max((at for at, op in enumerate(ops) if op.runs_user_code), default=0)
        self._before, self._after, self._stretch = ops[:last_call], ops[last_call:], exact(buckets.stretch)

    def followed_by(self, ops: Sequence[Op]) -> "Budget":
        return Budget(self.buckets, self._steps, self._kind, self._measures, ops)

    def _limit(self, length: int) -> LengthLimit:
        limit = LengthLimit(self.buckets.by, length)
        for op in self._before:
            limit = op.limit_after(limit)
        limit = limit._replace(items=-(-limit.items * self._stretch.numerator // self._stretch.denominator))
        for op in self._after:
            limit = op.limit_after(limit)
        return limit

    def longest(self, measure: float) -> Fraction | int:
        """Return the most that a sample with this measure can cost after all ops."""
        if self._kind == "length":
            limit = self._limit(int(measure))
            return limit.items * limit.unit
        # A number stands for the length of some field, in a unit that is unknown. No op updates it, so all count.
        longest = math.prod((op.stretch for op in self._all_ops), start=exact(measure) * self._stretch)
        # A whole number may count the items of any field that is padded.
        pads = [op for op in self._all_ops if isinstance(op, Pad) and self._kind == "whole number"]
        padded: list[Fraction | int] = [pad.length or -(-longest // pad.multiple) * pad.multiple for pad in pads]
        return max([longest, *padded])

    def capacity(self, edge: float) -> Capacity:
        return Capacity(float(longest := self.longest(edge)), full_rows(self.buckets, longest))

    def fits(self, measure: float, rows: int = 1) -> bool:
        return self.buckets.budget is None or rows * self.longest(measure) <= exact(self.buckets.budget)

    def _length_now(self, sample: Any, limit: LengthLimit, measured: int) -> int:
        """Return the measured field's length in a finished sample, or 0 if the sample no longer has that field."""
        path = [] if limit.field == tree.LONE and not isinstance(sample, Mapping) else tree.find(sample, limit.field)
        if path is None:
            if any(op.runs_user_code for op in self._after):
                notes.add(
                    f"the samples have no field {limit.field!r} after the ops, so nothing checks that your code keeps "
                    "within `stretch` and the budget. Keep the field's name, and change it with a `rename` op."
                )
            return 0
        length = length_of(leaf := tree.get(sample, path), limit.axis) or 0
        has_new_first_axis = length == 1 < measured  # as when code has put the channel first
        return (length_of(leaf, 1) or 0) if has_new_first_axis else length

    def check(self, id: int, sample: Any) -> None:
        """Raise ConfigError if a finished sample is longer than the rows of its batch were counted for."""
        if self._kind != "length" or self.buckets.budget is None:
            return
        limit = self._limit(measured := int(self._measures[id]))
        if (length := self._length_now(sample, limit, measured)) > limit.items:
            enough = math.ceil(self._stretch * length / max(limit.items, 1) * 100) / 100
            raise ConfigError(
                f"field {limit.field!r} has {length:,} items, and may have {limit.items:,}: the sample was measured at "
                f"{measured:,}, and stretch is {self.buckets.stretch:g}. Its batch could exceed the budget. Set "
                f"stretch in buckets to the most that your code lengthens a sample, which is at least {enough:g}. If "
                "the code draws no random numbers, mark it with deterministic = true instead. If the data has changed "
                "since it was measured, change `version`."
            )
