"""The interface to a folder of data files, and its local implementation. Remote folders are in `remote.py`."""

import fnmatch
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from batchwell.errors import printable
from batchwell_workers.storage import files
from batchwell_workers.storage.files import Stamp

DEFAULT_RETRY = 120.0

# The parameters with which S3, CloudFront, Google Cloud Storage and Azure sign a link. They change with each signing.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[estv]))=",
    re.IGNORECASE,
)

Entries = list[tuple[str, Stamp | None]]


class Item(NamedTuple):
    """A file as it was when it was listed. A read returns the bytes of that version, or raises."""

    folder: "Folder"
    name: str
    stamp: Stamp

    def __str__(self) -> str:
        return printable(self.folder.show(self.name))

    @property
    def path(self) -> Path:
        assert isinstance(self.folder, LocalFolder)
        return self.folder.path / self.name

    @property
    def plain_name(self) -> str:
        """The name without a link's query. In any other name, a question mark is a character like the rest."""
        return self.folder.plain_name(self.name)

    def whole(self) -> "Span":
        return Span(self, 0, self.stamp.size)

    def head(self, size: int) -> bytes:
        """Return the first `size` bytes, or all of a shorter file."""
        return Span(self, 0, min(size, self.stamp.size)).read()

    def tail(self, size: int) -> bytes:
        """Return the last `size` bytes, or all of a shorter file."""
        size = min(size, self.stamp.size)
        return Span(self, self.stamp.size - size, size).read()

    def pieces(self, most: int, size: int) -> list["Span"]:
        """Return at most `most` evenly spaced pieces of `size` bytes, which include the first and the last."""
        starts = (piece * size for piece in files.evenly(-(-self.stamp.size // size), most))
        return [Span(self, start, min(size, self.stamp.size - start)) for start in starts]

    def check(self) -> None:
        """Raise if the file has changed. Call this after a library has read the file directly."""
        self.head(1)

    def open(self) -> IO[bytes]:
        return self.folder.open(self)


class Span(NamedTuple):
    """A range of bytes in a file."""

    item: Item
    start: int
    size: int

    def read(self) -> bytes:
        return self.item.folder.read(self)


class Folder(ABC):
    """A local or remote folder. `folder_at(str(folder))` opens the same folder again."""

    name: str

    @abstractmethod
    def at(self, relative: str) -> "Folder":
        """Return a subfolder, or the parent folder for ".."."""

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how this folder's files are read."""
        return []

    def plain_name(self, name: str) -> str:
        """Return a file's name in a form that is safe to show, such as without a signed link's query."""
        return name

    def show(self, name: str) -> str:
        return os.path.join(str(self), name)

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def own_files(self, *suffixes: str) -> list[str]:
        """Return the names of the files directly in this folder that have one of these suffixes."""

    @abstractmethod
    def walk(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entries]]:
        """Yield each folder under this one as a relative prefix, with its files sorted by name.

        Only the files that `wanted` accepts have a stamp.
        """

    def all_names(self) -> Iterator[str]:
        """Yield the relative path of each file under this folder."""
        return (prefix + name for prefix, entries in self.walk(lambda name: False) for name, _ in entries)

    def all_items(self, wanted: Callable[[str], bool]) -> list[Item]:
        """Return the files under this folder whose own names `wanted` accepts."""
        walk = self.walk(wanted)
        return [Item(self, prefix + name, stamp) for prefix, entries in walk for name, stamp in entries if stamp]

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def stamps(self, names: Sequence[str]) -> list[Stamp | None]:
        """Return the stamp of each name, or None for a name that is not a file."""

    @abstractmethod
    def read(self, span: Span) -> bytes: ...

    def expect(self, spans: Iterable[Span]) -> None:  # noqa: B027 (local files are not prefetched)
        """Start to prefetch the spans that will be read next. Earlier prefetches of other spans are dropped."""

    @abstractmethod
    def open(self, item: Item) -> IO[bytes]: ...

    def identity(self, item: Item) -> tuple[str, str]:
        """Return where a file lies, and its name. A link's name keeps its query, except for the signing parameters."""
        path, _, query = item.name.partition("?")
        kept = "&".join(pair for pair in query.split("&") if not _SIGNING.match(pair))
        return str(item) if is_url(str(item)) else os.path.realpath(item.path), f"{path}?{kept}" if kept else path

    def origin(self, item: Item) -> tuple[Any, ...]:
        """Return a value that changes whenever the file changes."""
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

    def own_files(self, *suffixes: str) -> list[str]:
        return [each.name for each in files.entries(self.path) if each.name.endswith(suffixes) and each.is_file()]

    def walk(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entries]]:
        for prefix, entries in files.walk(self.path):
            yield prefix, [(entry.name, files.stamp_of(entry) if wanted(entry.name) else None) for entry in entries]

    def glob(self, pattern: str) -> list[str]:
        """Return the files that match a pattern.

        The standard library's glob is not used, because it treats an unreadable folder as an empty one.
        """
        if pattern.endswith("/") or not os.path.isdir(self.path):
            return []
        return list(self._matches("", [part for part in pattern.split("/") if part]))

    def _matches(self, prefix: str, parts: list[str]) -> Iterator[str]:
        """Yield the files under the folder `prefix` whose remaining path matches `parts`."""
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
        with files.reading(item):
            return open(item.path, "rb")

    def origin(self, item: Item) -> tuple[Any, ...]:
        status = item.path.stat()
        return (*Stamp.of(status), status.st_ctime_ns)  # no program can set a file's change time back


def local_item(path: Path) -> Item:
    return Item(LocalFolder(path.parent), path.name, files.stamp_of(path))


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", text) is not None
