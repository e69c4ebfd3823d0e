"""Reading one row of a batch: a transient failure is retried, and a bad sample may be replaced."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from batchwell._sample_info import current
from batchwell._wire.address import MAX_POSITION
from batchwell.errors import Error, SampleError
from batchwell_workers.order.base import Order
from batchwell_workers.pipeline.budget import Budget
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.exclusions import stand_ins
from batchwell_workers.pipeline.protocols import BatchBuilder, BuildHooks, Pick, SampleReader
from batchwell_workers.runtime import failures, status
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.status import mark
from batchwell_workers.sources.base import UNREAD

S = TypeVar("S")

_MAX_REPLACEMENTS = 32  # the most replacements that are tried for one bad sample


def with_retries(
    read: Callable[[S, Any, SampleTrace], Any],
    subject: S,
    prefetched: Any,
    explain: Callable[[S, BaseException, str], Error],
) -> Any:
    """Return `read(subject, prefetched, trace)`. Retry a transient failure, and raise others through `explain`."""
    pauses = iter(failures.PAUSES)
    while True:
        trace = SampleTrace()
        try:
            return read(subject, prefetched, trace)
        except (Exception, SystemExit) as error:
            pause = next(pauses, None) if failures.is_transient(error) and not isinstance(error, Error) else None
            if pause is None:
                raise explain(subject, error, trace.stage) from error
        prefetched = UNREAD
        clock.switch("read")
        time.sleep(pause)
        status.beat()


class RowReader:
    def __init__(
        self, order: Order, reader: SampleReader, builder: BatchBuilder, budgets: Sequence[Budget | None]
    ) -> None:
        """`budgets` has an item for each origin of a stream with buckets, and is otherwise empty."""
        self._order, self._reader, self._builder, self._budgets = order, reader, builder, budgets

    def read(self, pick: Pick, prefetched: Any, hooks: BuildHooks) -> Any:
        """Return the row for `pick`, or raise an Error that names the sample and the stage at which it failed."""
        hooks.begin(mark(pick.origin, pick.id))
        current.sample = pick.key.epoch, pick.offset, pick.id
        try:
            return with_retries(self._row, pick, prefetched, self._explain)
        finally:
            current.sample = None

    def _row(self, pick: Pick, prefetched: Any, trace: SampleTrace) -> Any:
        sample = self._reader.read(pick, prefetched, trace)
        if self._budgets and (budget := self._budgets[pick.origin]):
            trace.stage = "buckets"
            budget.check(pick.id, sample)
        return self._builder.to_row(sample, trace)

    def _explain(self, pick: Pick, error: BaseException, stage: str) -> Error:
        origin = self._reader.origins[pick.origin]
        explained = failures.explain(
            error, origin.label, pick.id, origin.locate(pick.id), stage, origin.describe(pick.id)
        )
        explained.origin = origin.child
        return explained

    def read_or_replace(self, pick: Pick, prefetched: Any, hooks: BuildHooks) -> tuple[Any, int | None]:
        """Return the row, and the id of the replacement if the sample was bad and was skipped (otherwise None)."""
        try:
            return self.read(pick, prefetched, hooks), None
        except SampleError as error:
            if not self._reader.origins[pick.origin].skips or error.code != "sample_failed":
                raise
            hooks.bad(error)
            return self._replace(pick, error, hooks)

    def _replace(self, bad: Pick, error: SampleError, hooks: BuildHooks) -> tuple[Any, int]:
        key, origin = bad.key, self._reader.origins[bad.origin]
        others = stand_ins(self._order, origin, bad.origin, key.seed, bad.id, bad.excluded)
        for id in itertools.islice(others, _MAX_REPLACEMENTS):
            if origin.is_synthetic:  # the same draws would make the same bad sample
                key = key._replace(offset=key.offset + MAX_POSITION)
            try:
                return self.read(bad._replace(id=id, key=key), UNREAD, hooks), id
            except SampleError as other:
                if other.code != "sample_failed":
                    raise
                hooks.bad(other)
        message = f"{_MAX_REPLACEMENTS} replacements for a bad sample were bad too. The first: {error}"
        raise SampleError(message, "too_many_bad_samples", id=error.id, file=error.file)
