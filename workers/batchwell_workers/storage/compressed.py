"""Reads compressed data in place: sequentially, or by chunk when there is no room to unpack it."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import IO, Any, TypeVar

from batchwell.errors import ConfigError
from batchwell_workers.protocol.units import show_size
from batchwell_workers.runtime import status
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item, Span

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

KEPT = 256 << 20  # bytes of decompressed chunks that each worker caches
GZIP, RAW = 31, -15  # zlib's `wbits` for a gzip stream and for a raw deflate stream

_CODECS = {
    rb"\x1f\x8b\x08": gzip,
    rb"BZh[1-9]1AY": bz2,
    rb"\xfd7zXZ": lzma,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd,  # a frame of data, or a skippable one as pzstd writes first
}
_UNSUPPORTED = {
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "LZ4",
    rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY": "Snappy",
    rb"\x1f\x9d": "Unix compress",
    rb"\x5d\x00\x00..\xff{5}": "LZMA",
    rb"LZIP\x01": "lzip",
    rb"\x89LZO": "lzop",
    rb"7z\xbc\xaf\x27\x1c": "7-Zip",
    rb"Rar!\x1a\x07": "RAR",
}
# The largest window of the format, which `zstd --long=31` uses. The library's own limit is 128 MiB.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_CHUNK = 1 << 20
_MAX_CHECKPOINTS = 4096  # saved zlib states in each worker, of about 40 KB each
_INPUT = 1 << 16

_recent: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
_recent_size = 0


def codec_of(item: Item) -> Any:
    """Return the module that decompresses a file, chosen by the file's content, or None if it is not compressed.

    Raises ConfigError for an unsupported compression.
    """
    head = item.head(10)
    if codec := next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None):
        return codec
    by_content = (name for magic, name in _UNSUPPORTED.items() if re.match(magic, head, re.DOTALL))
    # Brotli and Hadoop's Snappy have no magic number, so the suffix decides. But a `.br` file may be Breton text.
    is_text = head.isascii() and b"\0" not in head
    by_name = None if is_text else layout.unsupported_compression(item.name.partition("?")[0])
    if name := next(by_content, by_name):
        raise layout.compression_error(str(item), name)
    return None


@contextlib.contextmanager
def opened(item: Item) -> Iterator[IO[bytes]]:
    """Open a file for reading, and decompress it if it is compressed."""
    codec = codec_of(item)
    options = {"options": _ZSTD_OPTIONS} if codec is zstd else {}
    try:
        with item.open() as file, codec.open(file, **options) if codec else file as plain:
            yield plain
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        # bz2 reports damage as a bare OSError, which differs from a failed read in having no errno.
        is_damage = isinstance(error, gzip.BadGzipFile) or (codec is bz2 and getattr(error, "errno", None) is None)
        if isinstance(error, OSError) and not is_damage:
            raise
        raise ConfigError(f"{item} is truncated or damaged: {error}. Copy it again.") from None


def recent(key: Hashable, load: Callable[[], tuple[T, int]]) -> T:
    """Return a chunk from this worker's LRU cache. On a miss, `load` must return the chunk and its size."""
    global _recent_size
    if key not in _recent:
        status.beat()
        _recent[key] = load()
        _recent_size += _recent[key][1] + 1024
    _recent.move_to_end(key)
    while _recent_size > KEPT and len(_recent) > 1:
        _recent_size -= _recent.popitem(last=False)[1][1] + 1024
    value: T = _recent[key][0]
    return value


def cost(what: str, reason: Exception, chunk: float) -> str:
    """Return the warning that `what` is read by chunk, with the cost of shuffling it."""
    return (
        f"{what} is read by chunk, since {reason}. Once the data outgrows the {show_size(KEPT)} that each worker "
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
            chunk = recent((self, number), lambda: self._load(number))  # noqa: B023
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
