"""The `one_of` op, which runs one of several ops."""

import bisect
import itertools
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Annotated, Any

import msgspec

from batchwell.errors import ConfigError, counted
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops import make_op
from batchwell_workers.ops.base import LengthLimit, Op, is_drawn
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability
from batchwell_workers.runtime import failures
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context

# These would give the rows of one batch different fields or layouts.
_RESHAPING = ("select", "rename", "pad", "tokenize", "chat", "fit_bucket", "log_mel", "channels_first", "one_of")


class OneOf(Op, kw_only=True):
    ops: Annotated[list[Any], msgspec.Meta(min_length=1, max_length=1000)]
    weights: list[Annotated[float, msgspec.Meta(ge=0, le=1e12)]] | None = None
    p: Probability = 1.0

    def __post_init__(self) -> None:
        self._ops: list[Op] = []
        for at, table in enumerate(self.ops):
            is_reshaping = isinstance(table, dict) and table.get("op") in _RESHAPING
            if is_reshaping or (op := make_op(table, f"ops[{at}]")).new_fields:
                raise ConfigError(
                    f"ops[{at}] is {table['op']}, which cannot be one choice among others, since all rows need the "
                    "same fields and layout. Put it before or after the one_of."
                )
            self._ops.append(op)
        self._ends = list(itertools.accumulate(self.weights or [1.0] * len(self.ops)))
        if len(self._ends) != len(self.ops) or not self._ends[-1]:
            raise ConfigError(
                f"weights is {self.weights}, for {counted(len(self.ops), 'op')}; give one each, not all 0."
            )

    @property
    def random(self) -> bool:
        return True

    @property
    def alternatives(self) -> Sequence[Op]:
        return self._ops

    @property
    def ragged_fields(self) -> Collection[str]:
        return [name for op in self._ops for name in op.ragged_fields]

    @property
    def keys_without_effect(self) -> Collection[str]:
        return ("ops",)  # each of them is described by itself

    @property
    def stretch(self) -> Fraction:
        return max(Fraction(1), *(op.stretch for op in self._ops))

    def resolve(self, draws: Draws) -> tuple[Op | None, Draws]:
        if not is_drawn(self.p, draws):
            return None, draws
        chosen = self._ops[bisect.bisect_right(self._ends, draws.uniform(0, self._ends[-1]))]
        return chosen.resolve(Draws(draws.bits().to_bytes(8, "little")))

    def pass_over(self, sample: Any) -> Any:
        for op in self._ops:
            sample = op.pass_over(sample)
        return sample

    def changes(self, field: str) -> bool:
        return any(op.changes(field) for op in self._ops)

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        return max(limit, *(op.limit_after(limit) for op in self._ops), key=lambda each: each.items)

    def open(self, context: Context) -> None:
        for at, op in enumerate(self._ops):
            with failures.at(f"ops[{at}]"):
                op.open(context)

    def scan(self, index: IndexBuilder | None, place: str) -> str:
        return "".join(op.scan(index, f"{place}.ops[{at}]") for at, op in enumerate(self._ops))

    def attach(self, index: Index, place: str) -> None:
        for at, op in enumerate(self._ops):
            op.attach(index, f"{place}.ops[{at}]")

    def warm_up(self) -> None:
        for op in self._ops:
            op.warm_up()

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        for op in self._ops:
            op.track(dict(display_hints))  # only to check: what a choice has done cannot be undone for display
