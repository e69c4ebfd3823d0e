"""Random numbers as a pure function of a row's position.

They use only BLAKE2b and integer arithmetic, so no library upgrade changes them.
"""

import functools
import struct
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SOURCE_STAGE = 0  # op i is stage i + 1
COLLATE_STAGE = 2**32
FILTER_STAGE = 2**32 + 1

_FIVE = struct.Struct("<5Q")
_EIGHT = struct.Struct("<8Q")


def words(purpose: bytes, *numbers: int) -> tuple[int, ...]:
    """Hash whole numbers into eight 64-bit words. `purpose` makes different uses of the same numbers independent."""
    return _EIGHT.unpack(blake2b(struct.pack(f"<{len(numbers)}Q", *numbers), person=purpose).digest())


@functools.lru_cache(4096)
def name_key(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little")


class Key(NamedTuple):
    """Everything that a row's random numbers depend on, apart from the stage."""

    seed: int
    stream: int
    epoch: int
    offset: int

    def draws(self, stage: int) -> "Draws":
        return Draws(_FIVE.pack(*self, stage))


def for_rank(key: Key, rank: int) -> Key:
    """Return a key whose draws differ from rank to rank, for rows whose offsets each rank counts by itself."""
    return key._replace(stream=words(b"rank", key.stream, rank)[0]) if rank else key


class Draws:
    """The random numbers of one stage of one row."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._blocks = 0
        self._words: list[int] = []

    def again(self) -> "Draws":
        """Return a new Draws that repeats the same numbers from the start."""
        return Draws(self._key)

    def bits(self) -> int:
        """64 random bits."""
        if not self._words:
            digest = blake2b(self._key, salt=self._blocks.to_bytes(16, "little"), person=b"draws").digest()
            self._words = list(_EIGHT.unpack(digest))
            self._blocks += 1
        return self._words.pop()

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * ((self.bits() >> 11) / 2**53)

    def integer(self, low: int, high: int) -> int:
        """Return an integer from `low` to `high`, both included."""
        return low + (self.bits() * (high - low + 1) >> 64)

    def seed_words(self) -> list[int]:
        """Return 128 bits to seed another library's generator.

        With only 32 bits, two of 100,000 samples would probably get the same seed.
        """
        return [self.bits() >> 32 for _ in range(4)]

    def many_bits(self, count: int) -> NDArray[np.uint64]:
        """Return `count` little-endian words. NumPy promises the same raw bits for ever, but not the same variates."""
        return np.random.PCG64(self.seed_words()).random_raw(count).astype("<u8")

    def generator(self) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self.seed_words()))
