"""The sample cache: an anonymous file that all workers share. Records are added once and never evicted.

    header   the bytes in use, the number of records, and whether the service has closed the cache to new records
    table    a hash table with open addressing, in which each slot holds a record's offset
    records  each has a key, a ready flag that is set last, the sizes of its parts, a pickle, and the pickle's arrays

Readers take no lock. A writer holds the lock only to claim a slot and its space. A writer that is killed therefore
leaves at most one record that never becomes ready.
"""

import contextlib
import fcntl
import mmap
import os
import pickle
import struct
from typing import Any

from batchwell._wire.frame import align
from batchwell_workers.batches import tree
from batchwell_workers.order.rng import name_key
from batchwell_workers.storage import mapped

HEADER = struct.Struct("<QQ?")
CLOSED_AT = 16
_RECORD = struct.Struct("<QQI?")  # section, number, count of arrays, ready flag
_BYTES_A_SLOT = 512
_TRIES = 64  # attempts to take the lock; limited because a stopped worker may hold it
_MISFITS = 8  # after this many failed writes in a row, a section counts as full


class SampleCache:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size
        self._memory = mmap.mmap(descriptor, self._size)
        if hasattr(mmap, "MADV_DONTFORK"):
            self._memory.madvise(mmap.MADV_DONTFORK)
        self._read_only, self._count = memoryview(self._memory).toreadonly(), self._size // _BYTES_A_SLOT
        self._table = memoryview(self._memory)[align(HEADER.size) :][: 8 * self._count].cast("Q")
        self._first = align(align(HEADER.size) + 8 * self._count)
        self.hits = self.misses = 0

    def _find(self, section: int, number: int) -> int:
        """Return the slot that holds the key, or the empty slot where the key would go."""
        slot = ((section + number) * 0x9E3779B97F4A7C15 >> 32) % self._count
        while (at := self._table[slot]) and _RECORD.unpack_from(self._memory, at)[:2] != (section, number):
            slot = (slot + 1) % self._count
        return slot

    def get(self, section: int, number: int) -> Any:
        """Return the cached value, or None on a miss. The value's arrays are read-only views of the cache."""
        at = self._table[self._find(section, number)]
        *key, count, is_ready = _RECORD.unpack_from(self._memory, at)
        if not (at and is_ready and key == [section, number]):  # another record may have just taken the empty slot
            return None
        sizes = struct.unpack_from(f"<{count + 1}Q", self._memory, at := at + _RECORD.size)
        parts, at = [], align(at + 8 * len(sizes))
        for size in sizes:
            parts.append(self._read_only[at : at + size])
            at += align(size)
        try:
            return pickle.loads(parts[0], buffers=parts[1:])
        except Exception:  # for example, a user's named tuple that this worker imported under another name
            return None

    def put(self, section: int, number: int, value: Any) -> bool:
        """Store a value. Return False if the cache has no room for it."""
        buffers: list[pickle.PickleBuffer] = []
        parts = [memoryview(pickle.dumps(value, 5, buffer_callback=buffers.append)), *(part.raw() for part in buffers)]
        head = _RECORD.pack(section, number, len(buffers), False) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
        start = self._claim(section, number, head, align(len(head)) + sum(align(len(part)) for part in parts))
        if start:
            at = start + align(len(head))
            for part in parts:
                if os.pwrite(self._descriptor, part, at) < len(part):  # twice as fast as faulting the pages in
                    return False
                at += align(len(part))
            os.pwrite(self._descriptor, b"\1", start + _RECORD.size - 1)
        return start is not None

    def _claim(self, section: int, number: int, head: bytes, size: int) -> int | None:
        """Reserve a slot and `size` bytes, and return the record's offset.

        Return 0 if another writer has the record or the lock, and None if the cache has no room.
        """
        for _ in range(_TRIES):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
        else:
            return 0
        try:
            used, records, is_closed = HEADER.unpack_from(self._memory)
            if self._table[slot := self._find(section, number)]:
                return 0
            if is_closed or (start := self._first + used) + size > self._size or records >= self._count * 0.7:
                return None
            struct.pack_into("<QQ", self._memory, 0, used + size, records + 1)
            os.pwrite(self._descriptor, head, start)
            self._table[slot] = start
            return int(start)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


_attached: SampleCache | None = None
_cache: SampleCache | None = None  # equals `_attached`, or None during a build that must bypass the cache


def attach(descriptor: int | None) -> None:
    global _attached, _cache
    _attached = _cache = None if descriptor is None else SampleCache(descriptor)


def use(is_wanted: bool) -> None:
    """Begin a build, with or without the cache."""
    global _cache
    _cache = _attached if is_wanted else None
    take_counts()  # a build that failed or was dropped has left its counts, and may have been another stream's


def take_counts() -> tuple[int, int]:
    """Return the numbers of hits and misses since the last call."""
    if not _cache:
        return 0, 0
    counts, _cache.hits, _cache.misses = (_cache.hits, _cache.misses), 0, 0
    return counts


class CacheSection:
    """A named part of the cache that holds one kind of value, keyed by number."""

    def __init__(self, name: str) -> None:
        self._key, self._misfits = name_key(name), 0

    @property
    def has_room(self) -> bool:
        return _cache is not None and self._misfits < _MISFITS

    def get(self, number: int) -> Any:
        if not _cache:
            return None
        found = _cache.get(self._key, number)
        _cache.hits += found is not None
        _cache.misses += found is None
        return found

    def put(self, number: int, value: Any) -> None:
        if not (_cache and self.has_room):
            return
        mapped.check_unchanged()  # never cache data that was read from a file while the file changed
        try:
            tree.check_plain(value)
            fits = _cache.put(self._key, number, value)
        except (OSError, pickle.PicklingError, AttributeError, TypeError, ValueError):
            fits = False
        self._misfits = 0 if fits else self._misfits + 1
