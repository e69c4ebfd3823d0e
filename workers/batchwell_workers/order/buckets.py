"""The order of a stream with `buckets`, in which a position is a batch. Golden vectors pin it."""

from collections.abc import Iterator, Sequence

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.order import permutation
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import words


class Buckets:
    """Each epoch shuffles the samples inside each bucket, cuts them into batches, and shuffles the batches.

    `members` lists the ids, bucket after bucket. `counts` and `rows` give each bucket's samples, and the rows of its
    full batches. `bucket_of` gives the bucket of each id.
    """

    def __init__(self, members: Array, counts: Sequence[int], rows: Sequence[int], bucket_of: Array) -> None:
        self._members, self._bucket_of = members, bucket_of
        self._counts, self._rows = np.array(counts, np.int64), np.array(rows, np.int64)
        batches = -(-self._counts // self._rows)
        self._first_members, self._first_batches = np.cumsum(self._counts) - self._counts, np.cumsum(batches) - batches
        self.samples = int(batches.sum())

    def _batches(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids, Ids]:
        """Return the bucket of the batch at each offset, and where the batch starts and ends in that bucket."""
        batches = permutation.ids_at(self.samples, seed, shuffle, epoch, offsets)
        buckets = np.searchsorted(self._first_batches, batches, "right") - 1
        starts = (batches - self._first_batches[buckets]) * self._rows[buckets]
        return buckets, starts, np.minimum(starts + self._rows[buckets], self._counts[buckets])

    def _members_of(self, bucket: int) -> Array:
        return self._members[self._first_members[bucket] :][: self._counts[bucket]]

    def _shuffled(self, seed: int, epoch: int, bucket: int, places: Ids, inverse: bool = False) -> Ids:
        return permutation.permute(int(self._counts[bucket]), words(b"bucket", seed, bucket)[0], epoch, places, inverse)

    def picks(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> tuple[Ids, Ids]:
        bucket, start, end = (array.item() for array in self._batches(seed, shuffle, epoch, offsets))
        places = np.arange(start, end)
        if shuffle:
            places = self._shuffled(seed, epoch, bucket, places)
        return np.zeros(len(places), np.int64), self._members_of(bucket)[places].astype(np.int64)

    def count_rows(self, seed: int, shuffle: bool, epoch: int, offsets: range) -> int:
        _, starts, ends = self._batches(seed, shuffle, epoch, offsets)
        return int((ends - starts).sum())

    def offsets_of(self, seed: int, shuffle: bool, epoch: int, origin: int, id: int) -> Iterator[int]:
        bucket = int(self._bucket_of[id])
        places = np.flatnonzero(self._members_of(bucket) == id)
        if shuffle:
            places = self._shuffled(seed, epoch, bucket, places, inverse=True)
        batches = self._first_batches[bucket] + places // self._rows[bucket]
        yield from permutation.offsets_of(self.samples, seed, shuffle, epoch, batches)

    def replacement(self, seed: int, origin: int, bad_id: int, attempt: int) -> int:
        """Return another sample of the same bucket. One that is alone in its bucket is a batch, so any sample fits."""
        own = self._members_of(self._bucket_of[bad_id])
        own = own if len(own) > 1 else self._members
        place = int(np.argmax(own == bad_id))
        return int(own[permutation.replacement(len(own), seed, place, attempt)])
