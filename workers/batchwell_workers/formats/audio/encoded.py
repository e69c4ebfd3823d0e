"""The bytes of an audio file, in memory or in storage, and a file object over them for libsndfile."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from batchwell_workers.storage.folders import LocalFolder, Span

SMALL_FILE = 8 << 20  # a file up to this size is fetched in one read, and may be prefetched
_LOCAL_BLOCK, _REMOTE_BLOCK = 32 << 10, 1 << 20


class Encoded:
    """An audio file's bytes. They are fetched in blocks, so that a part of a long file costs only that part."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes], block_size: int) -> None:
        self.size, self._fetch, self._block_size = size, fetch, block_size
        self._start, self._block = 0, memoryview(b"")

    @classmethod
    def of(cls, data: bytes) -> "Encoded":
        return cls(len(data), lambda start, size: data[start : start + size], len(data) or 1)

    @classmethod
    def at(cls, span: Span, is_needed_whole: bool) -> "Encoded":
        is_local = isinstance(span.item.folder, LocalFolder)
        is_one_read = span.size <= SMALL_FILE and (is_needed_whole or not is_local)
        block_size = SMALL_FILE if is_one_read else _LOCAL_BLOCK if is_local else _REMOTE_BLOCK
        return cls(span.size, lambda start, size: Span(span.item, span.start + start, size).read(), block_size)

    def view(self, start: int, size: int) -> memoryview:
        """Return these bytes, or as many of them as the file has."""
        if (end := min(start + size, self.size)) <= start:
            return memoryview(b"")
        if not self._start <= start <= end <= self._start + len(self._block):
            first, last = start - start % self._block_size, min(end + -end % self._block_size, self.size)
            self._start, self._block = first, memoryview(self._fetch(first, last - first))
        return self._block[start - self._start : end - self._start]

    def read(self, start: int, size: int) -> bytes:
        return bytes(self.view(start, size))


class Patch(NamedTuple):
    """Bytes that the decoder sees in place of the file's own."""

    start: int
    data: bytes


class VirtualFile:
    """What libsndfile reads from. `size` may exceed the real size, and all reads past the real end then give nothing.

    An exception cannot pass through the C library, which would take it for the end of the file. It is kept in `error`.
    """

    def __init__(self, encoded: Encoded, size: int, patch: Patch | None) -> None:
        self._encoded, self._size, self._patch, self._at = encoded, size, patch, 0
        self.error: BaseException | None = None

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        start = self._at
        try:
            data = self._encoded.view(start, 0 if self.error else len(buffer))
        except BaseException as error:
            self.error = error
            return 0
        if start > self._encoded.size and start + len(buffer) == self._size:  # where the decoder looks for a tag
            data = memoryview(bytes(len(buffer)))
        buffer[: len(data)] = data
        if self._patch and start < self._patch.start + len(self._patch.data):
            for at, byte in enumerate(self._patch.data, self._patch.start - start):
                if 0 <= at < len(data):
                    buffer[at : at + 1] = bytes([byte])
        self._at += len(data)
        return len(data)
