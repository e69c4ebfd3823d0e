"""Reads compressed data by chunk, when there is no room to unpack it. Each worker caches its recent chunks."""

import functools
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from batchwell_workers.protocol.units import show_size
from batchwell_workers.runtime import status
from batchwell_workers.storage.folders import Span

T = TypeVar("T")

CACHE_SIZE = 256 << 20  # bytes of decompressed chunks that each worker caches
GZIP, RAW = 31, -15  # zlib's `wbits` for a gzip stream and for a raw deflate stream

_CHUNK = 1 << 20
_MAX_CHECKPOINTS = 4096  # saved zlib states in each worker, of about 40 KB each
_INPUT = 1 << 16  # compressed bytes that are read at a time
_OVERHEAD = 1024  # bytes that are counted for each cached chunk, so that tiny chunks are bounded too

_recent: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
_recent_size = 0


def recent(key: Hashable, load: Callable[[], tuple[T, int]]) -> T:
    """Return a chunk from this worker's LRU cache. On a miss, `load` must return the chunk and its size."""
    global _recent_size
    if key not in _recent:
        status.beat()
        _recent[key] = load()
        _recent_size += _recent[key][1] + _OVERHEAD
    _recent.move_to_end(key)
    while _recent_size > CACHE_SIZE and len(_recent) > 1:
        _recent_size -= _recent.popitem(last=False)[1][1] + _OVERHEAD
    value: T = _recent[key][0]
    return value


def cost_warning(what: str, reason: Exception, chunk: float) -> str:
    """Return the warning that `what` is read by chunk, with the cost of shuffling it."""
    return (
        f"{what} is read by chunk, since {reason}. Once the data outgrows the {show_size(CACHE_SIZE)} that each worker "
        f"keeps, every shuffled row costs decompressing about {show_size(chunk)}. Raise `unpack`, or do not shuffle."
    )


def chunk_size(total: int) -> int:
    """Return the chunk size for a source whose compressed streams unpack to `total` bytes in all."""
    return max(_CHUNK, -(-total // _MAX_CHECKPOINTS))


class Inflated:
    """Random access to a deflate stream. The stream has no index, so zlib's state is saved at each chunk boundary."""

    def __init__(self, span: Span, wrapping: int, chunk: int) -> None:
        self._span, self._wrapping, self._chunk = span, wrapping, chunk
        self._checkpoints: list[tuple[Any, int]] = []  # zlib's state, and the input bytes consumed so far

    def read(self, start: int, size: int) -> bytes:
        return b"".join(self._pieces(start, start + size))

    def _pieces(self, start: int, end: int) -> Iterator[bytes]:
        for number in range(start // self._chunk, -(-end // self._chunk)):
            chunk = recent((self, number), functools.partial(self._load, number))
            yield chunk[max(start - number * self._chunk, 0) : end - number * self._chunk]

    def _load(self, wanted: int) -> tuple[bytes, int]:
        self._checkpoints = self._checkpoints or [(zlib.decompressobj(self._wrapping), 0)]
        for number in range(min(wanted, len(self._checkpoints) - 1), wanted + 1):
            status.beat()
            state, taken = self._checkpoints[number]
            state, chunk = state.copy(), bytearray()
            while len(chunk) < self._chunk:
                data = Span(self._span.item, self._span.start + taken, min(_INPUT, self._span.size - taken)).read()
                if state.eof:
                    if not data.startswith(b"\x1f"):
                        break
                    state = zlib.decompressobj(self._wrapping)  # gzip files may be joined end to end
                chunk += (more := state.decompress(data, self._chunk - len(chunk)))
                taken += len(data) - len(state.unused_data if state.eof else state.unconsumed_tail)
                if not (data or more):
                    break
            if number + 1 == len(self._checkpoints):
                self._checkpoints.append((state, taken))
        return bytes(chunk), len(chunk)
