"""Where data files lie: a folder on this machine, or (in remote.py) one behind a URL."""

import fnmatch
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from batchwell.errors import ConfigError, printable
from batchwell_workers.storage import files
from batchwell_workers.storage.files import Stamp

DEFAULT_RETRY = 120.0

Entries = list[tuple[str, Stamp | None]]


class Item(NamedTuple):
    """A file as it was when it was listed. Reading gives those bytes or an error."""

    folder: "Folder"
    name: str
    stamp: Stamp

    def __str__(self) -> str:
        return printable(self.folder.show(self.name))

    @property
    def path(self) -> Path:
        assert isinstance(self.folder, LocalFolder)
        return self.folder.path / self.name

    def whole(self) -> "Span":
        return Span(self, 0, self.stamp.size)

    def head(self, size: int) -> bytes:
        """Its first bytes, or all of a shorter file."""
        return Span(self, 0, min(size, self.stamp.size)).read()

    def tail(self, size: int) -> bytes:
        """Its last bytes, or all of a shorter file."""
        size = min(size, self.stamp.size)
        return Span(self, self.stamp.size - size, size).read()

    def check(self) -> None:
        """Raise if it has changed, which vouches for what a library has read from it."""
        self.head(1)

    def open(self) -> IO[bytes]:
        return self.folder.open(self)


class Span(NamedTuple):
    item: Item
    start: int
    size: int

    def read(self) -> bytes:
        return self.item.folder.read(self)


class Folder(ABC):
    """`str()` of it opens it again, with `folder_at`."""

    name: str

    @abstractmethod
    def at(self, relative: str) -> "Folder":
        """A folder in this one, or with ".." the one that holds it."""

    @property
    def notes(self) -> list[str]:
        """What the user should be told of how its files are read."""
        return []

    def plain_name(self, name: str) -> str:
        """A file's name as it may be shown."""
        return name

    def show(self, name: str) -> str:
        return os.path.join(str(self), name)

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def walk(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entries]]:
        """Each folder under this one as a relative prefix, with its files by name. Wanted ones have a stamp."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def stamps(self, names: Sequence[str]) -> list[Stamp | None]:
        """None for what is not a file."""

    @abstractmethod
    def read(self, span: Span) -> bytes: ...

    def expect(self, spans: Iterable[Span]) -> None:  # noqa: B027 (a disk needs no warning)
        """These will be read next. Reads that were expected before, and are not among them, are dropped."""

    @abstractmethod
    def open(self, item: Item) -> IO[bytes]: ...

    def origin(self, item: Item) -> tuple[Any, ...]:
        """Differs whenever the file does."""
        return tuple(item.stamp)


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = os.path.basename(os.path.abspath(path))
        self._prefix = os.path.join(path, "")

    def __str__(self) -> str:
        return str(self.path)

    def at(self, relative: str) -> "LocalFolder":
        return LocalFolder(Path(os.path.abspath(self.path / relative)))

    def show(self, name: str) -> str:
        return name if name.startswith("/") else self._prefix + name

    def subfolders(self) -> list[str]:
        return [entry.name for entry in files.entries(self.path) if entry.is_dir()]

    def walk(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entries]]:
        for prefix, entries in files.walk(self.path):
            yield prefix, [(entry.name, files.stamp_of(entry) if wanted(entry.name) else None) for entry in entries]

    def glob(self, pattern: str) -> list[str]:
        """The standard library's glob takes a folder that cannot be read for an empty one, so it is not used."""
        if pattern.endswith("/") or not os.path.isdir(self.path):
            return []
        return list(self._matches("", [part for part in pattern.split("/") if part]))

    def _matches(self, prefix: str, parts: list[str]) -> Iterator[str]:
        """The files under the folder `prefix` whose further path matches `parts`."""
        if not parts:
            return
        part, *rest = parts
        if part == "**":
            for below, entries in files.walk(self.path / prefix):
                if rest[1:]:
                    yield from self._matches(prefix + below, rest)
                else:
                    names = fnmatch.filter([entry.name for entry in entries], rest[0] if rest else "*")
                    yield from (prefix + below + name for name in names)
        elif part in (".", ".."):
            yield from self._matches(f"{prefix}{part}/", rest)
        else:
            for entry in files.entries(self.path / prefix):
                if not fnmatch.fnmatchcase(entry.name, part):
                    continue
                if entry.is_dir():
                    yield from self._matches(f"{prefix}{entry.name}/", rest)
                elif not rest:
                    yield prefix + entry.name

    def stamps(self, names: Sequence[str]) -> list[Stamp | None]:
        return [Stamp.of(os.stat(path)) if os.path.isfile(path) else None for path in map(self.show, names)]

    def read(self, span: Span) -> bytes:
        return files.read_listed(self.show(span.item.name), span.item.stamp, span.start, span.size)

    def open(self, item: Item) -> IO[bytes]:
        try:
            return open(item.path, "rb")
        except OSError as error:
            raise ConfigError(f"cannot read {item}: {error.strerror}.") from None

    def origin(self, item: Item) -> tuple[Any, ...]:
        status = item.path.stat()
        return (*Stamp.of(status), status.st_ctime_ns)  # no program can set a file's change time back


def local_item(path: Path) -> Item:
    return Item(LocalFolder(path.parent), path.name, files.stamp_of(path))


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", text) is not None
