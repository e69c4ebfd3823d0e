"""The sample reader over one source: it reads a sample, runs the stream's ops, and uses the sample cache."""

from collections.abc import Iterator, Sequence
from typing import Any

from batchwell_workers.batches import tree
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import SOURCE_STAGE, Key
from batchwell_workers.pipeline.chain import SampleTrace, draws_for
from batchwell_workers.pipeline.protocols import Origin, Pick
from batchwell_workers.pipeline.steps import PartialSample, Steps
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.sample_cache import CacheSection
from batchwell_workers.sources.base import UNREAD, ColumnSource, Source


def read_raw(source: Source[Any], id: int, key: Key, hint: Hint | None = None) -> Any:
    """Return a sample as its source gives it, before any op."""
    return source.read(id, draws_for(source.random, key, id, SOURCE_STAGE), hint)


class SourceReader:
    def __init__(self, name: str, source: Source[Any], steps: Steps, source_key: str) -> None:
        """`source` must be open. `source_key` must differ between any two sources that may give different samples."""
        self._source, self._steps = source, steps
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
        return self._steps.finish(prefetched, pick.key, pick.id, trace)

    def _begin(self, id: int, key: Key, sample: Any, trace: SampleTrace) -> PartialSample:
        """Read the sample if it is UNREAD, run the leading deterministic ops, and cache the result."""
        should_cache = self._cache is not None and self._cache.has_room
        if sample is UNREAD and should_cache and not self._cached_ops and self._steps.lines(key, id):
            try:
                sample = read_raw(self._source, id, key)  # decode the whole image: other epochs crop other parts
            except ValueError:  # the file may be damaged only below this crop; caching must not change the result
                should_cache = False
        if sample is UNREAD:
            sample = read_raw(self._source, id, key, self._shrink or self._steps.lines(key, id))
        partial_sample = self._steps.begin(sample, key, id, trace, self._cached_ops)
        if self._cache and should_cache:
            clock.switch("cache")
            self._cache.put(id, partial_sample)
        return partial_sample
