"""The shuffle. Saved states depend on its exact results, so golden vectors pin it."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from batchwell_workers.order.rng import words

ORDER_VERSION = 1

Ids = NDArray[np.int64]
Words = NDArray[np.uint64]

_SMALL = 4096  # affects the order: an epoch up to this size is sorted by hash, and a larger one is enciphered
_TABLED = 4096  # affects only speed: up to this side length, a Feistel round is a table lookup
_BLOCK = 4096  # affects only speed: offsets are computed in blocks, to amortize NumPy's cost per call


def ids_at(samples: int, seed: int, shuffle: bool, epoch: int, offsets: range) -> Ids:
    """Return the ids at consecutive offsets. Offsets from `samples` up are padding, and wrap around."""
    if offsets.stop > samples:
        wrapped = np.arange(offsets.start, offsets.stop, dtype=np.int64) % samples
        return permute(samples, seed, epoch, wrapped) if shuffle else wrapped
    if not shuffle:
        return np.arange(offsets.start, offsets.stop, dtype=np.int64)
    first, last = offsets.start // _BLOCK, (offsets.stop - 1) // _BLOCK
    blocks = [_block(samples, seed, epoch, block) for block in range(first, last + 1)]
    ids = blocks[0] if first == last else np.concatenate(blocks)
    return ids[offsets.start - first * _BLOCK : offsets.stop - first * _BLOCK]


def offsets_of(samples: int, seed: int, shuffle: bool, epoch: int, ids: Ids) -> list[int]:
    """Return the offset at which `ids_at` gives each of these ids."""
    offsets: list[int] = (permute(samples, seed, epoch, ids, inverse=True) if shuffle else ids).tolist()
    return offsets


@lru_cache(maxsize=64)
def _block(samples: int, seed: int, epoch: int, block: int) -> Ids:
    offsets = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, samples), dtype=np.int64)
    return permute(samples, seed, epoch, offsets)


def permute(samples: int, seed: int, epoch: int, offsets: Ids, inverse: bool = False) -> Ids:
    """Return the values at `offsets` of one epoch's permutation of range(samples), or of its inverse."""
    keys = np.array(words(b"order", seed, epoch, samples), np.uint64)
    if samples <= _SMALL:  # a Feistel network is biased on small domains; a sort by hash is not
        hashes = scramble(scramble(np.arange(samples, dtype=np.uint64) + keys[0]) ^ keys[1])
        order = np.argsort(hashes, kind="stable").astype(np.int64)
        return (np.argsort(order) if inverse else order)[offsets]
    cipher = _decipher if inverse else _encipher
    ids = cipher(offsets.astype(np.uint64), samples, keys)
    while (outside := np.flatnonzero(ids >= np.uint64(samples))).size:  # cycle walking; needed for under 1 in 32
        ids[outside] = cipher(ids[outside], samples, keys)
    return ids.astype(np.int64)


def _encipher(values: Words, samples: int, keys: Words) -> Words:
    """Apply eight Feistel rounds over the smallest square that holds `samples` values."""
    side = np.uint64(math.isqrt(samples - 1) + 1)
    left, right = np.divmod(values, side)
    tables = _round_tables(int(side), keys.tobytes()) if side <= _TABLED else None
    for at, key in enumerate(keys):
        left += _round_function(right + key, side) if tables is None else tables[at].take(right.view(np.int64))
        left, right = right, np.minimum(left, left - side)  # modulo `side`: the subtraction wraps if left < side
    joined: Words = left * side + right
    return joined


def _decipher(values: Words, samples: int, keys: Words) -> Words:
    side = np.uint64(math.isqrt(samples - 1) + 1)
    left, right = np.divmod(values, side)
    for key in keys[::-1]:
        left, right = (right + side - _round_function(left + key, side)) % side, left
    joined: Words = left * side + right
    return joined


def _round_function(values: Words, side: np.uint64) -> Words:
    return (scramble(values) >> np.uint64(32)) * side >> np.uint64(32)


@lru_cache(maxsize=8)
def _round_tables(side: int, keys: bytes) -> Words:
    return _round_function(np.arange(side, dtype=np.uint64) + np.frombuffer(keys, np.uint64)[:, None], np.uint64(side))


def scramble(values: Words) -> Words:
    """SplitMix64's finalizer: a bijection in which every bit depends on every other."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def replacement(samples: int, seed: int, bad: int, attempt: int) -> int:
    """Return the id that replaces the sample `bad`. It may be any other id."""
    return (bad + 1 + words(b"replace", seed, bad, attempt)[0] % max(samples - 1, 1)) % samples


def subset_ids(samples: int, places: Ids, inverse: bool = False) -> Ids:
    """Return the values at `places` of the fixed permutation that every `subset` is a slice of. It uses no seed."""
    return permute(samples, 0, 2**64 - 1, places, inverse)


def jitter(seed: int, epoch: int, slots: Ids) -> NDArray[np.float64]:
    """Return a pseudo-random number in [0, 1) for each slot of a weighted epoch."""
    first, second = np.array(words(b"weights", seed, epoch)[:2], np.uint64)
    return (scramble(scramble(slots.astype(np.uint64) + first) ^ second) >> np.uint64(11)) / 2.0**53
