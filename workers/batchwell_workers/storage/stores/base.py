"""The base class of stores, with its retry logic, and the generic store for any fsspec file system."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from hashlib import blake2b
from typing import Any, NamedTuple, TypeVar

from batchwell._transport.backoff import backoff
from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers.runtime import extras
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.stores import failures

T = TypeVar("T")
Answer = tuple[bytes, Stamp | None]  # the result of a read: the bytes, and the stamp of the file that they came from

CONCURRENCY = 32  # requests in flight in one worker
_REQUEST_TIME = 30.0  # timeout in seconds, plus one second for each MiB
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_FIRST_CONTACT = 5.0  # retry limit in seconds for a store that has never answered, since its URL is likely wrong


class Entry(NamedTuple):
    """A file or a folder in a listing."""

    name: str  # relative to the folder that was listed
    is_folder: bool = False
    stamp: Stamp | None = None  # None for a folder, and where the listing does not give it


def to_stamp(size: int, version: object) -> Stamp:
    digest = blake2b(str(version or "").strip('"').encode(), digest_size=7).digest()
    return Stamp(size, int.from_bytes(digest))


def time_limit(size: int = 0) -> float:
    """Return the timeout, in seconds, of one request for `size` bytes."""
    return _REQUEST_TIME + size / 2**20


def range_header(start: int, size: int) -> str:
    return f"bytes={start}-{start + size - 1}"


def range_unless_whole(start: int, size: int, file: Stamp) -> dict[str, str]:
    """Return the Range header for a read, or no header if the read is of the whole file."""
    return {} if size == file.size else {"Range": range_header(start, size)}


class Store(ABC):
    """One kind of storage behind URLs. Any thread may call it.

    A missing file or folder is a FileNotFoundError. Only `all_files` retries by itself; callers wrap the other
    requests in `retrying`.
    """

    refusal_advice = "Check the credentials."

    def __init__(self, scheme: str, retry: float) -> None:
        self.scheme, self._retry = scheme, retry
        self.has_answered = False
        self.notes: list[str] = []  # for the user, at start-up
        self._not_before = 0.0  # a Retry-After on one request delays all requests until this time

    def pin(self, path: str) -> str:
        """Return the path, without its scheme, in a form that will mean the same files in every worker."""
        return path

    @abstractmethod
    def children(self, url: str) -> list[Entry]:
        """List the files and folders directly in a folder."""

    def all_files(self, url: str) -> list[Entry] | None:
        """List every file under a folder, or return None if the store has to be listed folder by folder."""
        return None

    @abstractmethod
    def stamp(self, url: str) -> Stamp | None:
        """Return a file's size and version, or None for a folder."""

    @abstractmethod
    def read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        """Return a range of a file's bytes, and the file's stamp if the response includes it."""

    def start_read(self, url: str, start: int, size: int, expected: Stamp) -> Future[Answer] | None:
        """Start one attempt at `read` without using a thread, which is cheaper.

        Returns None if the store cannot do that, or must wait for a Retry-After first.
        """
        return None

    def read_with_stamp(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        """Make one attempt at `read`. If the response has no stamp, fetch the stamp with a second request."""
        self._wait_for_retry_after()
        data, stamp = self.read(url, start, size, expected)
        return data, stamp or self.stamp(url)

    def _wait_for_retry_after(self) -> None:
        if (pause := self._not_before - time.monotonic()) > 0:
            time.sleep(pause)

    def retrying(self, what: str, request: Callable[[], T]) -> T:
        """Make a request, and retry it while its failures are transient. `what` names its subject in errors."""
        started, pauses, has_failed = time.monotonic(), backoff(_FIRST_PAUSE, _LONGEST_PAUSE), False
        while True:
            self._wait_for_retry_after()
            try:
                result = request()
            except Error:
                raise
            except Exception as error:
                asked = failures.requested_pause(error)
                limit = self._retry if self.has_answered or asked else min(self._retry, _FIRST_CONTACT)
                took = time.monotonic() - started
                is_late = took + max(asked, 0) > limit
                if isinstance(error, FileNotFoundError) and not failures.is_transient(error):
                    if is_late or not has_failed:  # a restarting store may briefly report its files missing
                        raise
                elif not failures.is_transient(error):
                    raise self._permanent_failure(what, error) from None
                elif is_late:
                    more = f" The server asks for a pause of {asked:.0f} s; raise `retry`." if asked > 0 else ""
                    message = f"reading {what} failed for {took:.0f} s, last with {_describe(error)}{more}"
                    raise SampleError(message, "read_failed") from None
                self._not_before = max(self._not_before, time.monotonic() + asked)
            else:
                self.has_answered = True
                return result
            time.sleep(next(pauses))
            has_failed = True

    def _permanent_failure(self, what: str, error: Exception) -> ConfigError:
        if failures.is_refusal(error):
            return ConfigError(f"access to {what} was refused ({_describe(error)}). {self.refusal_advice}")
        if failures.is_untrusted(error):
            return ConfigError(
                f"the certificate of the server of {what} is not trusted ({_describe(error)}). If your own authority "
                "signed it, name that authority's PEM file in the variable SSL_CERT_FILE."
            )
        return ConfigError(f"cannot read {what}: {_describe(error)}. Check the URL. {self.refusal_advice}")


def _describe(error: BaseException) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {cause}"


class FsspecStore(Store):
    """A store that uses fsspec's generic interface, whose reads do not report the file's version."""

    version_keys: tuple[str, ...] = ("ETag", "etag", "generation", "Last-Modified", "mtime")

    def __init__(self, scheme: str, options: Mapping[str, Any], retry: float, driver: str = "fsspec") -> None:
        super().__init__(scheme, retry)
        fsspec = extras.need("fsspec", "cloud", f"a path that starts with {scheme}://")
        extras.need(driver, "cloud", f"a path that starts with {scheme}://")
        try:
            self.fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        except (ValueError, TypeError, ImportError) as error:
            raise ConfigError(f"cannot open {scheme}://: {error}.") from None

    def children(self, url: str) -> list[Entry]:
        return self._entries(url, self.fs.ls(f"{url}/", detail=True))

    def stamp(self, url: str) -> Stamp | None:
        return self._stamp_in(self.fs.info(url, **self._timeout()))

    def read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        return self.fs.cat_file(url, start=start, end=start + size, **self._timeout(size)), None

    def _timeout(self, size: int = 0) -> dict[str, float]:
        return {"timeout": time_limit(size)} if self.fs.async_impl else {}

    def _entries(self, url: str, infos: Any) -> list[Entry]:
        prefix = self.fs._strip_protocol(url).rstrip("/") + "/"
        return [
            Entry(info["name"].removeprefix(prefix), info["type"] == "directory", self._stamp_in(info))
            for info in infos
            if info["name"].startswith(prefix)
        ]

    def _stamp_in(self, info: Mapping[str, Any]) -> Stamp | None:
        if info["type"] != "file" or info["size"] is None:
            return None
        return to_stamp(info["size"], next((info[key] for key in self.version_keys if info.get(key)), ""))
