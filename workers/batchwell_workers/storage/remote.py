"""Folders behind URLs, through fsspec: many reads at once, each retried with back-off."""

import io
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from hashlib import blake2b
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote

from batchwell.backoff import backoff
from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers import extras, failures, status
from batchwell_workers.storage import files
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Entries, Folder, Item, Span

T = TypeVar("T")
Listing = dict[str, Mapping[str, Any]]  # what fsspec says of each file and folder, by relative name

CONCURRENCY = 32
_REQUEST_TIME = 30.0  # and a second more for each MiB
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_FIRST_CONTACT = 5.0  # a store that has never answered is more likely misnamed than away
_PART = 4 << 20
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "mtime")
_NETWORK = re.compile("Connect|Timeout|Payload|Incomplete|Streaming|HTTPClient")  # of botocore's and aiohttp's errors

_THREADS = ThreadPoolExecutor(CONCURRENCY, "batchwell-read")


class _Store:
    """One file system, and the patience with which it is asked."""

    def __init__(self, fs: Any, scheme: str, retry: float) -> None:
        self.fs, self.scheme, self.is_web = fs, scheme, scheme in ("http", "https")
        self._retry, self.has_answered = retry, False
        self.expected: dict[tuple[Any, ...], Future[bytes]] = {}

    def ask(self, what: str, call: Callable[[], T]) -> T:
        """FileNotFoundError is left to the caller."""
        started, pauses, was_away = time.monotonic(), backoff(_FIRST_PAUSE, _LONGEST_PAUSE), False
        while True:
            try:
                result = call()
                self.has_answered = True
                return result
            except Error:
                raise
            except Exception as error:
                is_absent = isinstance(error, FileNotFoundError) and not _may_pass(error)
                patience = self._retry if self.has_answered else min(self._retry, _FIRST_CONTACT)
                is_late = time.monotonic() - started > patience
                if is_absent and (is_late or not was_away):  # a store that is coming back may not know its files yet
                    raise
                reason = f"{type(error.__cause__ or error).__name__}: {error.__cause__ or error}"
                if not (is_absent or _may_pass(error)):
                    raise ConfigError(
                        f"cannot read {what}: {reason}. Check the URL and the credentials; a public bucket needs "
                        "options = { anon = true }."
                    ) from None
                if is_late:
                    took = time.monotonic() - started
                    raise SampleError(
                        f"reading {what} failed for {took:.0f} s, last with {reason}", "read_failed"
                    ) from None
            time.sleep(next(pauses))
            was_away = True

    def within(self, size: int = 0) -> dict[str, float]:
        return {"timeout": _REQUEST_TIME + size / 2**20} if self.fs.async_impl else {}


def _may_pass(error: BaseException | None) -> bool:
    code = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(code, int) and code >= 400:
        return failures.status_may_pass(code)
    if error is None or isinstance(error, PermissionError):
        return False
    if isinstance(error, FileNotFoundError):  # which is also how fsspec reports a web server that is away
        return _may_pass(error.__cause__)
    return failures.may_pass(error) or any(_NETWORK.search(kind.__name__) for kind in type(error).__mro__)


def _result(future: Future[T]) -> T:
    """Every request has a time limit of its own, so waiting for one is not a hang."""
    while wait([future], 0.2).not_done:
        status.beat()
    return future.result()


def _stamp(info: Mapping[str, Any]) -> Stamp:
    version = str(next((info[key] for key in _VERSION_KEYS if info.get(key)), "")).strip('"')
    return Stamp(info["size"], int.from_bytes(blake2b(version.encode(), digest_size=7).digest()))


def _key(span: Span) -> tuple[Any, ...]:
    return str(span.item.folder), *span.item[1:], *span[1:]


class RemoteFolder(Folder):
    def __init__(self, store: _Store, path: str) -> None:
        self._store, self._path = store, path.rstrip("/")  # the path is without its scheme
        self.name = self._path.rpartition("/")[2]
        self._expected = store.expected

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any], retry: float) -> "RemoteFolder":
        scheme, _, path = url.partition("://")
        fsspec = extras.need("fsspec", "cloud", f"a path that starts with {scheme}://")
        if scheme in _DRIVERS:
            extras.need(_DRIVERS[scheme], "cloud", f"a path that starts with {scheme}://")
        if _DRIVERS.get(scheme) == "s3fs":  # its own retries would multiply ours
            defaults = {"max_pool_connections": CONCURRENCY, "retries": {"total_max_attempts": 1}}
            options = {"config_kwargs": defaults, **options}
        if scheme in ("http", "https"):
            from batchwell_workers.storage.web import WholePageResponse

            client = {"response_class": WholePageResponse, **options.get("client_kwargs", {})}
            options = {**options, "client_kwargs": client}
        try:
            fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        except (ValueError, TypeError, ImportError) as error:
            raise ConfigError(f"cannot open {scheme}://: {error}.") from None
        if _DRIVERS.get(scheme) == "s3fs":
            fs.retries = 1
        return cls(_Store(fs, scheme, retry), path)

    def __str__(self) -> str:
        return f"{self._store.scheme}://{self._path}"

    def show(self, name: str) -> str:
        return f"{self}/{name.partition('?')[0] if self._store.is_web else name}"  # a query may hold a signature

    def at(self, relative: str) -> "RemoteFolder":
        up = self._path.rpartition("/")[0] or self._path
        return RemoteFolder(self._store, up if relative == ".." else f"{self._path}/{relative}")

    def beside(self, path: str) -> "RemoteFolder":
        return RemoteFolder(self._store, path)

    def _url(self, name: str) -> str:
        if name.startswith("../"):
            return self.at("..")._url(name[3:])
        return f"{self}/{quote(name, '/?&=%+:') if self._store.is_web else name}"

    def _ask(self, name: str, call: Callable[[], T]) -> Future[T]:
        return _THREADS.submit(self._store.ask, self.show(name), call)

    def _listed(self, call: Callable[[], Iterable[Mapping[str, Any]]]) -> Listing:
        """Empty for a folder that is not there. The library goes through the pages of a long listing."""
        try:
            return self._by_name(_result(self._ask("", call)))
        except FileNotFoundError:
            return {}

    def _by_name(self, infos: Iterable[Mapping[str, Any]]) -> Listing:
        prefix = self._store.fs._strip_protocol(str(self)).rstrip("/") + "/"
        found = {info["name"].removeprefix(prefix): info for info in infos if info["name"].startswith(prefix)}
        if self._store.is_web:
            found = {unquote(name): info for name, info in found.items() if "?" not in name}
        return {name: found[name] for name in sorted(found) if name and not any(map(files.is_clutter, name.split("/")))}

    def subfolders(self) -> list[str]:
        found = self._listed(lambda: self._store.fs.ls(f"{self}/", detail=True))
        return sorted(name.rstrip("/") for name, info in found.items() if info["type"] == "directory")

    def _files(self) -> Listing:
        if self._store.scheme in _DRIVERS:  # these list all the keys under a prefix, with no request for each folder
            found = self._listed(lambda: self._store.fs.find(f"{self}/", detail=True).values())
        else:
            found = self._tree()
        return {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}

    def _tree(self) -> Listing:
        """Folder by folder, each with its own retries. fsspec's `find` takes a folder that fails for an empty one."""
        fs, found = self._store.fs, Listing()
        level = self._listed(lambda: fs.ls(f"{self}/", detail=True))
        for _ in range(files.MAX_FOLDER_DEPTH + 1):
            folders = {name: info for name, info in level.items() if info["type"] == "directory" and name not in found}
            found |= level
            if not folders:
                return dict(sorted(found.items()))
            asked = {name: self._ask(name, partial(fs.ls, info["name"], detail=True)) for name, info in folders.items()}
            level = {}
            try:
                for name, future in asked.items():
                    try:
                        level |= self._by_name(_result(future))
                    except FileNotFoundError:
                        raise self._not_served(name) from None
            finally:
                for future in asked.values():
                    future.cancel()
        raise ConfigError(f"{self} is more than {files.MAX_FOLDER_DEPTH} folders deep. Does a link lead in a circle?")

    def _not_served(self, name: str) -> ConfigError:
        return ConfigError(
            f"{self.show(name)} is listed, but the server does not give it, so samples would be missing. Mend it or "
            "remove it there, or name the other files in the path, as in {a,b}.tar."
        )

    def walk(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entries]]:
        found = self._files()
        chosen = [name for name in found if wanted(name.rpartition("/")[2])]
        # A web page that lists files gives neither sizes nor versions.
        stamps = self.stamps(chosen) if self._store.is_web else [_stamp(found[name]) for name in chosen]
        stamped, folders = dict(zip(chosen, stamps, strict=True)), defaultdict[str, Entries](list)
        if missing := [name for name in chosen if stamped[name] is None]:
            raise self._not_served(missing[0])
        for name in found:
            prefix, slash, base = name.rpartition("/")
            folders[prefix + slash].append((base, stamped.get(name)))
        yield from folders.items()

    def glob(self, pattern: str) -> list[str]:
        matches = re.compile(extras.need("fsspec.utils", "cloud", "a pattern").glob_translate(pattern)).match
        return [name for name in self._files() if matches(name)]

    def _stamp_of(self, name: str) -> Stamp | None:
        info = self._store.fs.info(self._url(name), **self._store.within())
        return _stamp(info) if info["type"] == "file" and info["size"] is not None else None

    def stamps(self, names: Sequence[str]) -> list[Stamp | None]:
        def look(name: str) -> Stamp | None:
            try:
                return self._store.ask(self.show(name), lambda: self._stamp_of(name))
            except FileNotFoundError:
                return None

        futures = [_THREADS.submit(look, name) for name in names]
        try:
            return [_result(future) for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _start(self, span: Span) -> Future[bytes]:
        item, start, size = span

        def fetch() -> bytes:
            limits = {} if size == item.stamp.size else {"start": start, "end": start + size}
            data: bytes = (
                self._store.fs.cat_file(self._url(item.name), **limits, **self._store.within(size)) if size else b""
            )
            if self._stamp_of(item.name) != item.stamp:  # only a look afterwards vouches for what was read
                raise files.changed(str(item))
            if len(data) > size:
                raise ConfigError(f"the server of {item} ignores ranges. Copy the file, or use a server that has them.")
            if len(data) < size:
                raise ConnectionError(f"{len(data)} of {size} bytes arrived")
            return data

        self._store.has_answered = True  # the file was listed
        return self._ask(item.name, fetch)

    def expect(self, spans: Iterable[Span]) -> None:
        for future in self._expected.values():
            future.cancel()
        self._expected.clear()
        for span in spans:
            folder = span.item.folder
            if isinstance(folder, RemoteFolder) and (key := _key(span)) not in self._expected:
                self._expected[key] = folder._start(span)

    def read(self, span: Span) -> bytes:
        try:
            return _result(self._expected.pop(_key(span)) if _key(span) in self._expected else self._start(span))
        except FileNotFoundError:
            raise files.changed(str(span.item), "has been removed") from None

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
