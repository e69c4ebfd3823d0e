"""Remote folders. Reads run concurrently, are retried, and are checked against the version that was listed."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import IO, Any, TypeVar

from batchwell.errors import ConfigError
from batchwell_workers.runtime import extras, status
from batchwell_workers.storage import files
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Entries, Folder, Item, Span
from batchwell_workers.storage.stores.base import CONCURRENCY, Answer, Entry, Store

T = TypeVar("T")
Listing = dict[str, Entry]  # by relative name
Reads = dict[tuple[Any, ...], Future[Answer]]

_PART = 4 << 20
_THREADS = ThreadPoolExecutor(CONCURRENCY, "batchwell-read")


def _wait(future: Future[T]) -> Future[T]:
    """Wait for a future while sending heartbeats. Every request has its own timeout, so the wait is not a hang."""
    while not future.done() and wait([future], 0.2).not_done:
        status.beat()
    return future


def _result(future: Future[T]) -> T:
    return _wait(future).result()


def _results(futures: Sequence[Future[T]]) -> list[T]:
    try:
        return [_result(future) for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _key(span: Span) -> tuple[Any, ...]:
    return str(span.item.folder), *span.item[1:], *span[1:]


def _by_name(entries: Iterable[Entry], prefix: str = "") -> Listing:
    """Index entries by name, leaving out hidden files and the empty objects that stand for folders in a bucket."""
    return {
        prefix + entry.name.rstrip("/"): entry
        for entry in entries
        if entry.name.rstrip("/")
        and (entry.is_folder or not entry.name.endswith("/"))
        and not any(map(files.is_clutter, entry.name.split("/")))
    }


class RemoteFolder(Folder):
    def __init__(self, store: Store, path: str, expected: Reads) -> None:
        """`path` has no scheme. `expected` holds the prefetches in flight, and all folders of a source share it."""
        self._store, self._expected = store, expected
        self._path = store.pin(path.rstrip("/"))
        self._is_web = store.scheme in ("http", "https")
        self.name = self._path.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self._store.scheme}://{self._path}"

    @property
    def notes(self) -> list[str]:
        return self._store.notes

    def plain_name(self, name: str) -> str:
        return name.partition("?")[0] if self._is_web else name  # a query may hold a signature

    def show(self, name: str) -> str:
        return f"{self}/{self.plain_name(name)}"

    def at(self, relative: str) -> "RemoteFolder":
        up = self._path.rpartition("/")[0] or self._path
        return self.beside(up if relative == ".." else f"{self._path}/{relative}")

    def beside(self, path: str) -> "RemoteFolder":
        return RemoteFolder(self._store, path, self._expected)

    def _url(self, name: str) -> str:
        return self.at("..")._url(name[3:]) if name.startswith("../") else f"{self}/{name}"

    def _submit(self, name: str, request: Callable[[], T]) -> Future[T]:
        return _THREADS.submit(self._store.retrying, self.show(name), request)

    def _children(self) -> Listing:
        """List this folder's direct entries. A folder that does not exist has none."""
        try:
            return _by_name(_result(self._submit("", partial(self._store.children, str(self)))))
        except FileNotFoundError:
            return {}

    def subfolders(self) -> list[str]:
        return sorted(name for name, entry in self._children().items() if entry.is_folder)

    def own_files(self, *suffixes: str) -> list[str]:
        return sorted(name for name, each in self._children().items() if name.endswith(suffixes) and not each.is_folder)

    def _files(self) -> Listing:
        try:
            entries = _result(_THREADS.submit(self._store.all_files, str(self)))
        except FileNotFoundError:
            return {}
        found = self._tree() if entries is None else _by_name(entries)
        return {name: found[name] for name in sorted(found) if not found[name].is_folder}

    def _tree(self) -> Listing:
        """List everything under this folder, one subfolder at a time, each with its own retries.

        fsspec's `find` is not used, because it treats a folder that fails to list as an empty one.
        """

        def list_folder(name: str) -> Listing:
            try:
                entries = self._store.retrying(self.show(f"{name}/"), partial(self._store.children, self._url(name)))
            except FileNotFoundError:
                raise self._not_served(name) from None
            return _by_name(entries, f"{name}/")

        found, level = Listing(), self._children()
        for _ in range(files.MAX_FOLDER_DEPTH + 1):
            folders = [name for name, entry in level.items() if entry.is_folder and name not in found]
            found |= level
            if not folders:
                return found
            listings = _results([_THREADS.submit(list_folder, name) for name in folders])
            level = {name: entry for listing in listings for name, entry in listing.items()}
        raise ConfigError(f"{self} is more than {files.MAX_FOLDER_DEPTH} folders deep. Does a link lead in a circle?")

    def _not_served(self, name: str) -> ConfigError:
        return ConfigError(
            f"{self.show(name)} is listed, but the server does not give it, so samples would be missing. Fix it or "
            "remove it there, or name the other files in the path, as in {a,b}.tar."
        )

    def walk(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entries]]:
        found = self._files()
        stamps = {name: entry.stamp for name, entry in found.items() if wanted(name.rpartition("/")[2])}
        unknown = [name for name, stamp in stamps.items() if stamp is None]  # as on a web server's index page
        stamps |= zip(unknown, self.stamps(unknown), strict=True)
        if missing := [name for name in unknown if stamps[name] is None]:
            raise self._not_served(missing[0])
        folders = defaultdict[str, Entries](list)
        for name in found:
            prefix, slash, base = name.rpartition("/")
            folders[prefix + slash].append((base, stamps.get(name)))
        yield from folders.items()

    def glob(self, pattern: str) -> list[str]:
        matches = re.compile(extras.need("fsspec.utils", "cloud", "a pattern").glob_translate(pattern)).match
        return [name for name in self._files() if matches(name)]

    def stamps(self, names: Sequence[str]) -> list[Stamp | None]:
        def fetch_stamp(name: str) -> Stamp | None:
            try:
                return self._store.retrying(self.show(name), partial(self._store.stamp, self._url(name)))
            except FileNotFoundError:
                return None

        return _results([_THREADS.submit(fetch_stamp, name) for name in names])

    def _start(self, span: Span) -> Future[Answer]:
        """Start the first attempt at a read."""
        arguments = (self._url(span.item.name), span.start, span.size, span.item.stamp)
        self._store.has_answered = True  # the file was listed
        return self._store.start_read(*arguments) or _THREADS.submit(self._store.read_with_stamp, *arguments)

    def expect(self, spans: Iterable[Span]) -> None:
        earlier = dict(self._expected)
        self._expected.clear()
        for span in spans:
            folder = span.item.folder
            if span.size and isinstance(folder, RemoteFolder) and (key := _key(span)) not in self._expected:
                self._expected[key] = earlier.pop(key) if key in earlier else folder._start(span)
        for future in earlier.values():
            future.cancel()

    def read(self, span: Span) -> bytes:
        item, start, size = span
        tries = []  # holds the first attempt until `fetch` has taken its result
        if size:
            tries.append(self._expected.pop(key) if (key := _key(span)) in self._expected else self._start(span))
        if tries and _wait(tries[0]).exception() is None:
            data, stamp = tries[0].result()
            if stamp == item.stamp and len(data) == size:
                return data
        url = self._url(item.name)

        def fetch() -> bytes:
            if tries:
                data, stamp = tries.pop().result()
            elif size:
                data, stamp = self._store.read_with_stamp(url, start, size, item.stamp)
            else:
                data, stamp = b"", self._store.stamp(url)
            if stamp != item.stamp:
                raise files.changed(str(item))
            if len(data) > size:
                raise ConfigError(f"the server of {item} ignores ranges. Copy the file, or use a server that has them.")
            if len(data) < size:
                raise ConnectionError(f"{len(data)} of {size} bytes arrived")
            return data

        try:
            return _result(self._submit(item.name, fetch))
        except FileNotFoundError:
            raise files.changed(str(item), "has been removed") from None

    def open(self, item: Item) -> IO[bytes]:
        return io.BufferedReader(_Reader(item), 2 * _PART)


class _Reader(io.RawIOBase):
    def __init__(self, item: Item) -> None:
        self._item, self._at = item, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._item.stamp.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, end = self._at, min(self._at + len(buffer), self._item.stamp.size)
        spans = [Span(self._item, at, min(_PART, end - at)) for at in range(start, end, _PART)]
        self._item.folder.expect(spans)
        for span in spans:
            buffer[span.start - start : span.start - start + span.size] = span.read()
        self._at = max(start, end)
        return self._at - start
