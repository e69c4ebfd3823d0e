"""Recognises a file's compression, and reads the file from its start. `chunks.py` gives random access."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from batchwell.errors import ConfigError
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Item

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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
    by_name = None if is_text else layout.unsupported_compression(item.plain_name)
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
