"""Sorts a stream's samples into buckets during the scan, stores them in its index, and reports on them."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.measuring.sizes import MEASURES, unpack_size
from batchwell_workers.ops.fit_bucket import FitBucket
from batchwell_workers.order.bucket_edges import Shapes, choose_edges
from batchwell_workers.order.buckets import Buckets
from batchwell_workers.order.packing import narrowest
from batchwell_workers.order.permutation import Ids
from batchwell_workers.pipeline.budget import Budget, MeasureKind, full_rows
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.spec import BucketSpec
from batchwell_workers.storage.index import Index, IndexBuilder, ScanResult

_MEMBERS, _BUCKET_OF, _KIND = "bucket members", "bucket of", "bucket measure kind"


class BucketScan:
    def __init__(self, buckets: BucketSpec, steps: Steps, index: IndexBuilder, name_of: Callable[[int], str]) -> None:
        self._buckets, self._steps, self._index, self._name_of = buckets, steps, index, name_of
        self._data = 0.0  # the sum of the lengths

    def run(self, ids: Ids, measures: Array) -> Ids:
        """Store the buckets of these ids, and return the ids that are served. `measures` covers all of the source."""
        index = self._index
        index.add(MEASURES, measures, in_fingerprint=False)
        ids, numbers, listed = (self._by_aspect if self._buckets.is_aspect else self._by_length)(ids, measures)
        index.add_to_fingerprint(measures[ids])
        used, numbers, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        bucket_of = np.zeros(len(measures), np.uint16)
        bucket_of[ids] = numbers
        index.add(_BUCKET_OF, bucket_of, in_fingerprint=False)
        index.add(_MEMBERS, narrowest(ids[np.argsort(numbers, kind="stable")]))
        listed = [listed[at] | {"samples": count} for at, count in zip(used.tolist(), counts.tolist(), strict=True)]
        index.scan_result.buckets = listed
        index.add_to_fingerprint(repr(listed))
        batches = sum(-(-each["samples"] // each["rows"]) for each in listed)
        short = sum(each["samples"] % each["rows"] > 0 for each in listed)
        index.scan_result.summary.append(
            f"batches: {batches:,} from {counted(len(listed), 'bucket')}, with {len(ids) / batches:,.1f} rows on "
            f"average; {short:,} short"
        )
        if self._buckets.budget and not self._buckets.is_aspect:
            index.scan_result.summary.append(
                f"budget: {self._data / batches / self._buckets.budget:.1%} of it holds data"
            )
        return ids

    def _by_length(self, ids: Ids, measures: Array) -> tuple[Ids, Ids, list[dict[str, Any]]]:
        """Return the ids that fit, the number of each one's bucket, and a description of each bucket."""
        is_length, own = measures.dtype.kind == "i", measures[ids]
        kind: MeasureKind = "length" if is_length else "number" if (own % 1).any() else "whole number"
        self._index.scan_result.meta[_KIND] = kind
        budget, ascending = Budget(self._buckets, self._steps, kind, measures), np.sort(own)
        fitting = bisect.bisect_left(ascending, True, key=lambda measure: not budget.fits(measure.item()))
        if fitting < len(ids):
            is_long = own >= ascending[fitting]
            self._report_overflow(ids[is_long], own[is_long], budget, is_all=not fitting)
            ids, own, ascending = ids[~is_long], own[~is_long], ascending[:fitting]
        edges = list(self._buckets.edges or choose_edges(ascending, budget.capacity, self._buckets.budget))
        if (longest := ascending[-1].item()) > edges[-1]:
            above = counted(int(np.count_nonzero(own > edges[-1])), "sample")
            self._index.note(f"a bucket up to {_shown(longest)} is added, for {above} above the last of the edges.")
            edges.append(longest)
        numbers = np.searchsorted(edges, own)
        padded = np.array([budget.capacity(min(edge, longest)).longest for edge in edges])[numbers]
        self._data = float(np.minimum(own, padded).sum())  # a crop leaves less than was measured
        self._index.scan_result.summary.append(f"padding: at most {1 - self._data / (padded.sum() or 1):.1%}")
        if is_length and len(ids) > 1 and ascending[0] == longest:
            self._index.note(
                f"{self._buckets.by!r} measures {longest:,} in every sample, so the buckets sort nothing. A length is "
                "that of the first axis: if the time comes last, put it first, or measure a number."
            )
        listed = [{"edge": edge if edge % 1 else int(edge), "rows": budget.capacity(edge).rows} for edge in edges]
        return ids, numbers, listed

    def _report_overflow(self, ids: Ids, measures: Array, budget: Budget, is_all: bool) -> None:
        first, longest = measures[0].item(), measures.max().item()
        what = f"{counted(len(ids), 'sample')} above the budget of {_shown(self._buckets.budget or 0)}"
        example = f"The first is {self._name_of(int(ids[0]))}, where {self._buckets.by!r} measures {_shown(first)}"
        if budget.longest(first) > first:
            example += f", and up to {_shown(float(budget.longest(first)))} with stretch and padding"
        if self._buckets.overflow == "error" or is_all:
            drop = "" if is_all else ', or set overflow = "drop" in buckets'
            needed = _shown(float(budget.longest(longest)))
            unit = " The budget counts samples of audio, not seconds." if self._buckets.by == "audio" else ""
            raise ConfigError(f"it has {what}. {example}.{unit} Raise the budget to {needed} or more{drop}.")
        self._index.note(f"dropped {what}. {example}.")
        self._index.scan_result.summary.append(f"overflow: {counted(len(ids), 'sample')} dropped")

    def _check_fitted(self) -> None:
        """Only `fit_bucket` gives images the shapes that the rows are counted for."""
        sizing = [op for _, op in self._steps.named if isinstance(op, FitBucket) or getattr(op, "size", None)]
        if not (sizing and isinstance(sizing[-1], FitBucket)):
            problem = 'no { op = "fit_bucket" } comes after its other resizes and crops'
            if self._buckets.budget:
                raise ConfigError(f"its images cannot keep to the budget, since {problem}. Add it, or set only `rows`.")
            self._index.note(f"its images are grouped by aspect, and not brought to their bucket's shape: {problem}.")

    def _by_aspect(self, ids: Ids, measures: Array) -> tuple[Ids, Ids, list[dict[str, Any]]]:
        buckets = self._buckets
        assert buckets.size
        shapes, (heights, widths) = Shapes(buckets.size, buckets.multiple), unpack_size(measures[ids])
        if buckets.budget and buckets.budget < (most := max(height * width for height, width in shapes.listed)):
            raise ConfigError(
                f"the budget is {_shown(buckets.budget)}, and one image may have {most:,} pixels. Raise it, or set "
                "`rows` in its place."
            )
        self._check_fitted()
        numbers = shapes.nearest(heights, widths)
        scales = np.array(shapes.listed)[numbers] / np.stack([heights, widths], 1)
        cropped, enlarged = 1 - scales.min(1) / scales.max(1), np.count_nonzero(scales.max(1) > 1)
        self._index.scan_result.summary.append(
            f"images: {cropped.mean():.1%} is cropped on average, {cropped.max():.1%} at most; {enlarged:,} enlarged"
        )
        listed = [{"shape": [high, wide], "rows": full_rows(buckets, high * wide)} for high, wide in shapes.listed]
        return ids, numbers, listed


def load_buckets(index: Index, scan_result: ScanResult) -> Buckets:
    counts, rows = ([each[key] for each in scan_result.buckets or ()] for key in ("samples", "rows"))
    return Buckets(index[_MEMBERS], counts, rows, index[_BUCKET_OF])


def load_budget(buckets: BucketSpec, steps: Steps, index: Index) -> Budget | None:
    """Return None for aspect buckets, where `fit_bucket` sees to the size of a row."""
    return None if buckets.is_aspect else Budget(buckets, steps, index.meta[_KIND], index[MEASURES])


def _shown(number: float) -> str:
    return f"{number:,.15g}"
