"""A source's index: built once by one worker, as packed arrays in a nameless file that all of them map."""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import printable

Progress = Callable[[str, int, int | None], None]  # what, done, of how many


class Placed(msgspec.Struct, array_like=True):
    offset: int
    dtype: str
    shape: list[int]


class ScanResult(msgspec.Struct):
    """What a scan found: all that another worker needs to open the source."""

    samples: int = 0
    classes: list[str] | None = None
    notes: list[str] = []
    uneven_image: str | None = None  # the one image field, where its sizes differ
    meta: dict[str, Any] = {}
    arrays: dict[str, Placed] = {}


class IndexBuilder:
    def __init__(self, descriptor: int, progress: Progress) -> None:
        self._descriptor = descriptor
        self.progress = progress
        self.scan_result = ScanResult()
        self.digest = blake2b()

    def note(self, text: str) -> None:
        """Tell the user of something left out or changed."""
        if printable(text) not in self.scan_result.notes:
            self.scan_result.notes.append(printable(text))

    def add_to_fingerprint(self, *parts: bytes | str | Array) -> None:
        """Make the fingerprint depend on `parts`."""
        for part in parts:
            data = part.encode("utf-8", "surrogateescape") if isinstance(part, str) else part
            self.digest.update(blake2b(data.data if isinstance(data, np.ndarray) else data).digest())

    def add(self, name: str, array: Array, in_fingerprint: bool = True) -> None:
        """Share an array. With `cover` false it stays out of the fingerprint, as a host's own facts must."""
        array = np.ascontiguousarray(array)
        offset = -(-os.fstat(self._descriptor).st_size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self.scan_result.arrays[name] = Placed(offset, array.dtype.str, list(array.shape))
        data = array.reshape(-1).view(np.uint8)
        if in_fingerprint:
            self.add_to_fingerprint(name, data)
        while data.size:
            written = os.pwrite(self._descriptor, data[: 1 << 30].data, offset)
            data, offset = data[written:], offset + written

    def add_texts(self, name: str, texts: Sequence[bytes], in_fingerprint: bool = True) -> None:
        self.add(name, np.frombuffer(b"".join(texts), np.uint8), in_fingerprint)
        self.add(f"{name}/starts", starts(map(len, texts)), in_fingerprint)

    def opened(self) -> "Index":
        """What has been added so far."""
        return Index(self._descriptor, self.scan_result)


def to_fingerprint(covered: bytes) -> str:
    return blake2b(covered, digest_size=12).hexdigest()


def starts(lengths: Iterable[int]) -> Array:
    """Where each of these lengths starts when they are laid end to end, and then where the last one ends."""
    array = lengths if isinstance(lengths, np.ndarray) else np.fromiter(lengths, np.int64)
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(array, dtype=np.int64)])


class Index:
    def __init__(self, descriptor: int, scan_result: ScanResult) -> None:
        self.samples, self.meta, self._arrays = scan_result.samples, scan_result.meta, scan_result.arrays
        size = os.fstat(descriptor).st_size if scan_result.arrays else 0
        self._memory = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) if size else b""

    def __getitem__(self, name: str) -> Array:
        placed = self._arrays[name]
        if 0 in placed.shape:
            return np.empty(placed.shape, placed.dtype)
        return np.ndarray(placed.shape, placed.dtype, self._memory, placed.offset)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def get(self, name: str) -> Array | None:
        return self[name] if name in self._arrays else None

    def texts(self, name: str) -> "Texts":
        return Texts(self[name], self[f"{name}/starts"])


class Texts:
    """Many byte strings, with no Python object for each."""

    def __init__(self, data: Array, starts: Array) -> None:
        self._data, self._starts = data, starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, at: int) -> bytes:
        return self._data[self._starts[at] : self._starts[at + 1]].tobytes()
