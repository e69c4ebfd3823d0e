"""A source's index. One worker builds it as packed arrays in an anonymous file, and all workers map that file."""

import copy
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import printable
from batchwell_workers.protocol.jobs import JobResult, Pass
from batchwell_workers.storage.cache_usage import Usage

Progress = Callable[[str, int, int | None], None]  # arguments: the activity, the amount done, and the total if known


class Placed(msgspec.Struct, array_like=True):
    """The position, dtype and shape of an array in the index file."""

    offset: int
    dtype: str
    shape: list[int]


class ScanResult(msgspec.Struct):
    """The result of a scan: everything that another worker needs to open the source."""

    samples: int = 0
    classes: list[str] | None = None
    notes: list[str] = []
    summary: list[str] = []  # what the measuring pass found, as `prepare` prints it
    left_out: list[dict[str, Any]] = []  # the bad samples of that pass, as errors in their wire form
    is_named_by_file: bool = False  # whether each sample is one file, and errors give the name of that in full
    unread: list[str] = []  # the source's fields that are not read, because no op needs them
    uneven_image: str | None = None  # the name of the only image field, if its images differ in size
    buckets: list[dict[str, Any]] | None = None  # as the stream's description lists them
    audio_rate: int | None = None  # of the audio that the source decodes, in Hz
    meta: dict[str, Any] = {}
    arrays: dict[str, Placed] = {}


class IndexBuilder:
    """Collects the result of one stream's scan, and gives the scan its access to the other workers and the cache."""

    def __init__(
        self,
        descriptor: int,
        progress: Progress,
        run_pass: Callable[[ScanResult, Pass], JobResult],
        usage: Usage,
        label: str,
    ) -> None:
        """`label` names the stream in the listing of the cache folder."""
        self._descriptor, self._run_pass, self._label = descriptor, run_pass, label
        self.progress, self.usage = progress, usage
        self.scan_result = ScanResult()
        self.digest = blake2b()

    def run_pass(self, todo: Pass) -> JobResult:
        """Have the workers do these jobs, and wait for them. They can read what the index holds so far."""
        return self._run_pass(self.scan_result, todo)

    def hold(self, entries: Sequence[Path]) -> None:
        """Keep these entries of the cache folder from being pruned while the service runs."""
        if entries:
            self.usage.add(self._label, entries)

    def note(self, text: str) -> None:
        """Warn the user at start-up of something that was left out or changed."""
        if printable(text) not in self.scan_result.notes:
            self.scan_result.notes.append(printable(text))

    def add_to_fingerprint(self, *parts: bytes | str | Array) -> None:
        """Make the fingerprint depend on `parts`."""
        for part in parts:
            data = part.encode("utf-8", "surrogateescape") if isinstance(part, str) else part
            self.digest.update(blake2b(data.data if isinstance(data, np.ndarray) else data).digest())

    def add(self, name: str, array: Array, in_fingerprint: bool = True) -> None:
        """Add an array to the index, which all workers share.

        Set `in_fingerprint` to False for values that differ between hosts, such as modification times.
        """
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

    def copy(self) -> "IndexBuilder":
        """Return a builder that goes on from what this one holds now, without changing this one."""
        other = copy.copy(self)
        other.scan_result, other.digest = copy.deepcopy(self.scan_result), self.digest.copy()
        return other

    def continue_from(self, other: "IndexBuilder") -> None:
        """Take over what another builder holds."""
        other = other.copy()
        self.scan_result, self.digest = other.scan_result, other.digest

    def opened(self) -> "Index":
        """Return a readable view of what has been added so far."""
        return Index(self._descriptor, self.scan_result)


def to_fingerprint(covered: bytes) -> str:
    return blake2b(covered, digest_size=12).hexdigest()


def starts(lengths: Iterable[int]) -> Array:
    """Return the start offset of each length when they are laid end to end, followed by the total."""
    array = lengths if isinstance(lengths, np.ndarray) else np.fromiter(lengths, np.int64)
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(array, dtype=np.int64)])


class Index:
    """Read-only access to what an IndexBuilder has stored. Its arrays are views of the mapped file."""

    def __init__(self, descriptor: int, scan_result: ScanResult) -> None:
        self.samples, self.meta, self._arrays = scan_result.samples, scan_result.meta, scan_result.arrays
        self.audio_rate, self.classes = scan_result.audio_rate, scan_result.classes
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
    """A sequence of byte strings, packed into two arrays so that there is no Python object for each."""

    def __init__(self, data: Array, starts: Array) -> None:
        self._data, self._starts = data, starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, at: int) -> bytes:
        return self._data[self._starts[at] : self._starts[at + 1]].tobytes()
