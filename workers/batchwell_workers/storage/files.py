"""Lists local files, and reads them with a check that they have not changed since they were listed."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from batchwell import errors
from batchwell.errors import ConfigError, StreamChanged
from batchwell_workers.storage import placeholders
from batchwell_workers.storage.index import IndexBuilder

T = TypeVar("T")

MAX_FOLDER_DEPTH = 64
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "$recycle.bin"}


class Stamp(NamedTuple):
    """A file's size and version, by which a change is detected. A local file's version is its modification time."""

    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, without hidden files and system files such as Thumbs.db."""
    try:
        with os.scandir(folder) as listing:
            return sorted((entry for entry in listing if not is_clutter(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise ConfigError(f"cannot list {folder}: {error.strerror}.") from None


def walk(root: Path) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield each folder under `root` as a relative prefix, with its files. Links are followed, except in cycles."""
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while pending:
        prefix, above = pending.pop()
        status = os.stat(root / prefix)
        if (identity := (status.st_dev, status.st_ino)) in above:
            continue
        if len(above) > MAX_FOLDER_DEPTH:
            raise ConfigError(f"{root / prefix} lies more than {MAX_FOLDER_DEPTH} folders deep.")
        files = []
        for entry in entries(root / prefix):
            if entry.is_dir():
                pending.append((f"{prefix}{entry.name}/", above | {identity}))
            else:
                files.append(entry)
        yield prefix, files


@contextlib.contextmanager
def reading(file: object) -> Iterator[None]:
    """Turn a failure to read a file at start-up into a ConfigError that names the file."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}.") from None


def stamp_of(file: os.DirEntry[str] | Path) -> Stamp:
    try:
        if not file.is_file():
            reason = placeholders.describe_absent(os.fspath(file))
            reason = reason or "is a broken link or not a plain file. Fix it or remove it"
            raise ConfigError(f"{os.fspath(file)} {reason}.")
        return Stamp.of(file.stat())
    except OSError as error:
        raise ConfigError(f"cannot read {os.fspath(file)}: {error.strerror}.") from None


def changed(path: str | bytes | Path, how: str = "has changed") -> StreamChanged:
    name = os.fsdecode(path)
    return StreamChanged(
        f"{name} {how} since the service started, so its batches would no longer be the same. "
        "Restart the service to serve the data as it is now.",
        "source_changed",
        file=name,
    )


def open_listed(path: str | bytes | Path) -> int:
    try:
        return os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        raise changed(path, "has been removed") from None


def check_unchanged(descriptor: int, path: str | bytes | Path, stamp: Stamp) -> None:
    """Raise StreamChanged if an open file no longer has its listed stamp.

    Call this after reading. A check before the read would miss a change during the read.
    """
    if Stamp.of(os.fstat(descriptor)) != stamp:
        raise changed(path)


def read_listed(path: str, stamp: Stamp, start: int, size: int) -> bytes:
    descriptor = open_listed(path)
    try:
        data = os.pread(descriptor, size, start)
        while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
            data += more
        check_unchanged(descriptor, path, stamp)
    finally:
        os.close(descriptor)
    return data


def evenly(count: int, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices in range(count), including the first and the last."""
    return list(range(count)) if count <= most else [at * (count - 1) // (most - 1) for at in range(most)]


def counted(index: IndexBuilder, what: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, and report progress before each."""
    for done, item in enumerate(items):
        index.progress(f"{what} {errors.counted(len(items), 'file')}", done, len(items))
        yield item


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key under which part2 comes before part10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))], name
