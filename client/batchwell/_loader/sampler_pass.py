"""One iteration of the user's sampler, which is read ahead of the training loop. This does no I/O."""

import itertools
import operator
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, cast

import numpy as np

from batchwell._wire.given_ids import ID_TYPE, MAX_IDS, bad_id
from batchwell.errors import ConfigError


class BatchSampler:
    """Groups the ids of a `sampler=` into batches, and has the attributes of PyTorch's BatchSampler."""

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        ids = iter(self.sampler)
        while batch := list(itertools.islice(ids, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        full, rest = divmod(len(cast(Sized, self.sampler)), self.batch_size)
        return full + (1 if rest and not self.drop_last else 0)


class Progress(NamedTuple):
    """How far a sampler has come in an epoch."""

    batches: int = 0
    offset: int = 0  # the rows of those batches
    checksum: int | None = 0  # of their ids, or None if that is not known
    sampler_state: bytes | None = None  # its `state_dict()`, pickled, since it may go on to change what it returned


class IdBatch(NamedTuple):
    number: int  # in its epoch
    offset: int
    ids: list[int]
    real_rows: int  # the others are filler
    after: Progress


class Sampling(NamedTuple):
    """What a pass needs to know of its loader."""

    batches: Iterable[Iterable[int]]  # the batch sampler
    stream: str
    members: int
    pad_to: int  # the size to which a short batch is filled, or 0
    ahead: int  # how many batches to have ready


def capture_state(sampler: Any) -> bytes | None:
    is_stateful = hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
    return pickle.dumps(sampler.state_dict()) if is_stateful else None


def draw_base_seed(generator: Any) -> None:
    """Draw one number from torch's generator, as a DataLoader does at the start of a loop.

    A RandomSampler seeds itself with the next one. So after the same `torch.manual_seed` it gives the same order.
    """
    if torch := sys.modules.get("torch"):
        torch.empty((), dtype=torch.int64, device=generator.device if generator else "cpu").random_(generator=generator)


class SamplerPass:
    """Reads batches of ids from a sampler, which has come as far as `start`.

    `ahead` holds those that the loop has not yet yielded. If the sampler fails, or gives something that is no id, the
    error is kept until the batches before it have been used.
    """

    def __init__(self, sampler: Any, sampling: Sampling, start: Progress) -> None:
        self._sampler, self._sampling, self._read = sampler, sampling, start
        self._batches = iter(sampling.batches)
        self.ahead: deque[IdBatch] = deque()
        self._is_exhausted = False
        self._error: BaseException | None = None

    def fill(self) -> None:
        while len(self.ahead) < self._sampling.ahead and not (self._is_exhausted or self._error):
            try:
                self._read_one(True)
            except Exception as error:
                self._error = error

    def first(self) -> IdBatch | None:
        """Return the next batch, or None at the end of the epoch."""
        self.fill()
        if self._error and not self.ahead:
            raise self._error
        return self.ahead[0] if self.ahead else None

    @property
    def has_ended(self) -> bool:
        return self._is_exhausted and not self.ahead

    @property
    def is_at_last(self) -> bool:
        return self._is_exhausted and len(self.ahead) == 1

    def run_forward(self, batches: int) -> Progress:
        """Pass over the sampler's first batches, and return the progress after them."""
        while self._read.batches < batches and not self._is_exhausted:
            self._read_one(self._read.batches + 1 == batches)
            self.ahead.clear()
        return self._read

    def _read_one(self, needs_state: bool) -> None:
        try:
            given = next(self._batches)
        except StopIteration:
            self._is_exhausted = True
            return
        ids, before = self._checked(given), self._read
        real_rows = len(ids)
        ids += itertools.islice(itertools.cycle(ids[:]), max(self._sampling.pad_to - real_rows, 0))
        self._read = Progress(
            before.batches + 1,
            before.offset + len(ids),
            None if before.checksum is None else checksum(ids, before.checksum),
            capture_state(self._sampler) if needs_state else None,
        )
        self.ahead.append(IdBatch(before.batches, before.offset, ids, real_rows, self._read))

    def _checked(self, given: Any) -> list[int]:
        """Return a batch's ids as Python integers. The service checks their range, which a reload may have changed."""
        given = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ConfigError(
                f"batch_sampler gave {given!r:.80}; it must give lists of ids. For single ids, pass it as sampler=."
            )
        ids = list(itertools.islice(given, MAX_IDS + 1))
        if not 0 < len(ids) <= MAX_IDS:
            size = "over that many" if ids else "none"
            raise ConfigError(f"a batch has from 1 to {MAX_IDS} ids, and batch_sampler gave one with {size}.")
        if set(map(type, ids)) != {int}:
            ids = [id.tolist() if hasattr(id, "tolist") else id for id in ids]
            for id in ids:
                if isinstance(id, bool) or not hasattr(id, "__index__"):
                    raise bad_id(self._sampling.stream, id, self._sampling.members)
            ids = list(map(operator.index, ids))
        if not -(2**63) <= min(ids) <= max(ids) < 2**63:
            raise bad_id(self._sampling.stream, max(ids, key=abs), self._sampling.members)
        return ids


def checksum(ids: list[int], before: int = 0) -> int:
    return zlib.crc32(np.array(ids, ID_TYPE).data, before)
