"""The sample reader over one source: it reads a sample, runs the stream's ops, and uses the sample cache."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from batchwell._sample_info import current
from batchwell_workers.batches import tree
from batchwell_workers.formats.images.hints import Hint, Lines
from batchwell_workers.order.base import Order
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import SOURCE_STAGE, Key
from batchwell_workers.pipeline.chain import SampleTrace, draws_for
from batchwell_workers.pipeline.exclusions import stand_ins
from batchwell_workers.pipeline.protocols import Origin, Pick
from batchwell_workers.pipeline.steps import PartialSample, Steps
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.sample_cache import CacheSection
from batchwell_workers.sources.base import UNREAD, ColumnSource, Source

_MAX_OTHERS = 32  # the most samples that are tried for one tile of a mosaic


def read_raw(source: Source[Any], id: int, key: Key, hint: Hint | None = None) -> Any:
    """Return a sample as its source gives it, before any op."""
    return source.read(id, draws_for(source.random, key, id, SOURCE_STAGE), hint)


class SourceReader:
    def __init__(self, name: str, source: Source[Any], steps: Steps, source_key: str, members: Order) -> None:
        """`source` must be open. `source_key` must differ between any two sources that may give different samples.

        A mosaic draws its other samples from `members`.
        """
        self._source, self._steps, self._members = source, steps, members
        self.origins: Sequence[Origin] = [
            Origin(name, None, source.context.skips, source.is_synthetic, source.locate, source.describe)
        ]
        self._shrink, self._cached_ops = steps.shrink(source.decoded), steps.cacheable_ops
        is_cacheable = not source.random and (source.costly or self._cached_ops > 0)
        caches_parts = source.cache_parts(source_key, is_cacheable and self._cached_ops > 0)
        # The section's name describes its contents, so streams that differ only in later ops share the section.
        section = f"{source_key} {steps.describe_cached(bool(self._shrink))}"
        self._cache = CacheSection(section) if is_cacheable and not caches_parts else None

    def set_frame_limit(self, limit: int) -> None:
        self._source.context.frame_limit = limit

    def documents(self, origins: Ids, ids: Ids) -> None:
        return None

    def read_columns(self, ids: Ids) -> Any:
        if not (isinstance(self._source, ColumnSource) and self._steps.takes_columns and self._source.can_gather(ids)):
            return None
        columns = self._source.gather(ids)
        self._source.context.check_size(tree.weigh(columns))
        return self._steps.apply_to_columns(columns)

    def prefetch(self, origins: Ids, ids: Ids) -> Iterator[Any]:
        """Yield a PartialSample for each cached id, and read only the other ids from the source."""
        cached = list(map(self._cache.get, ids.tolist())) if self._cache else [None] * len(ids)
        fresh = self._source.read_many(ids[[sample is None for sample in cached]] if any(cached) else ids)
        return (sample or next(fresh) for sample in cached)

    def read(self, pick: Pick, prefetched: Any, trace: SampleTrace) -> Any:
        if type(prefetched) is not PartialSample:
            prefetched = self._begin(pick.id, pick.key, prefetched, trace)
        if self._steps.has_mosaic:
            trace.read_other = partial(self._read_other, pick)
        try:
            return self._steps.finish(prefetched, pick.key, pick.id, trace)
        finally:
            trace.read_other = None  # a mix's own ops share the trace

    def _read_other(self, pick: Pick, ops: int, choice: int, lines: Lines) -> Any:
        """Return another member after the first `ops` ops, for the mosaic of `pick`. It is never an excluded one."""
        origin, key, stage = self.origins[0], pick.key._replace(stream=choice), clock.switch("read")
        others = stand_ins(self._members, origin, 0, choice, pick.id, pick.excluded)
        for tries_left, id in zip(reversed(range(_MAX_OTHERS)), others, strict=False):
            trace, own = SampleTrace(), current.sample
            current.sample = key.epoch, pick.offset, id  # for `sample_info`
            try:
                cached = self._cache.get(id) if self._cache else None
                begun = cached or self._begin(id, key, UNREAD, trace, None if ops else lines)
                trace.has_corners = begun.has_corners
                sample = self._steps.apply_ops(begun.sample, key, id, trace, range(begun.ops, ops))
                break
            except (Exception, SystemExit) as error:
                if failures.is_transient(error):
                    raise
                # A bad sample that is passed over here is counted when its own row comes.
                blamed = failures.explain(error, origin.label, id, origin.locate(id), trace.stage)
                if not (origin.skips and tries_left and blamed.code == "sample_failed"):
                    raise type(blamed)(
                        f"another sample of its mosaic is bad: {blamed}", blamed.code, file=blamed.file
                    ) from error
            finally:
                current.sample = own
        clock.switch(stage)
        return sample

    def _begin(self, id: int, key: Key, sample: Any, trace: SampleTrace, lines: Lines | None = None) -> PartialSample:
        """Read the sample if it is UNREAD, run the leading deterministic ops, and cache the result.

        `lines` takes the place of the first op's own hint.
        """
        should_cache = self._cache is not None and self._cache.has_room
        lines = self._steps.lines(key, id) if sample is UNREAD and not lines else lines
        if sample is UNREAD and should_cache and not self._cached_ops and lines:
            try:
                sample = read_raw(self._source, id, key)  # decode the whole image: other epochs crop other parts
            except ValueError:  # the file may be damaged only below this crop; caching must not change the result
                should_cache = False
        if sample is UNREAD:
            sample = read_raw(self._source, id, key, self._shrink or lines)
        partial_sample = self._steps.begin(sample, key, id, trace, self._cached_ops)
        if self._cache and should_cache:
            clock.switch("cache")
            self._cache.put(id, partial_sample)
        return partial_sample
