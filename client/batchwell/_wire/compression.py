"""Packs a frame inside a `compressed` frame, for networks that are slower than compressing."""

import importlib
import io
import sys
from collections.abc import Callable
from typing import Any

from batchwell.errors import ProtocolError

CODEC = "zstd"
_LEVEL = 1


def _zstd() -> Any:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def compress(data: memoryview) -> bytes:
    packed: bytes = _zstd().compress(data, _LEVEL)
    return packed


def reader(codec: Any, data: bytes) -> Callable[[memoryview], None]:
    """Return a function that fills a buffer with the next decompressed bytes of `data`.

    It decompresses only as much as is asked for, so a small frame cannot use up much memory.
    """
    if codec != CODEC:
        raise ProtocolError(f"a frame is compressed with {codec!r:.40}, not {CODEC!r}.")
    file = _zstd().ZstdFile(io.BytesIO(data))

    def read_into(view: memoryview) -> None:
        try:
            if file.readinto(view) < len(view):
                raise EOFError("it ends early")
        except (EOFError, _zstd().ZstdError) as error:
            raise ProtocolError(f"a compressed frame is damaged: {error}.") from None

    return read_into
