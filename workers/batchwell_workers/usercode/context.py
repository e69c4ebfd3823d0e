"""The services that a source or an op can use while it is set up: paths, user code and the stream's settings."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from batchwell._wire.frame import MAX_FRAME
from batchwell.errors import ConfigError
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.storage import placeholders
from batchwell_workers.storage.pinned import Pinned
from batchwell_workers.usercode.calling import UserFunction
from batchwell_workers.usercode.library import Library


class Needed(NamedTuple):
    """The fields of a sample that some code looks at."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


class Context:
    """One stream's access to its worker. It records which user code the stream loads, for the fingerprint."""

    def __init__(self, library: Library, spec: StreamSpec) -> None:
        self._library = library
        self.deterministic, self.skips = spec.deterministic, spec.on_error == "skip"
        self.annotations: Mapping[str, str] = spec.followers
        self.names_annotations = spec.annotations is not None
        self.window = spec.source.get("window", 1 if spec.kind == "frames" else None)
        self.annotated = "image"  # the field whose geometry the annotations follow
        self.tracks_visibility = False  # whether geometric ops record how much of each box they have cut away
        self.code: list[str] = []
        self._calls: list[str] = []
        self.is_measured, self.buckets = spec.is_measured, spec.buckets
        self.audio_rate = spec.source.get("rate")
        self.reads_once = spec.pack is not None  # whether the samples are read only by the measuring pass, in order
        self.needed: Needed | None = None  # the only fields that the stream needs of its source, if they are known
        self.frame_limit = MAX_FRAME
        self.pinned: Pinned | None = None  # set while a source that has a snapshot is scanned
        self.only_lists = False  # whether a scan ends with FilesFound as soon as it has the source's files

    def check_size(self, size: int) -> None:
        """Reject a huge batch before it fills the worker's memory.

        The threshold is 8 times the frame limit, because ops may still shrink the batch.
        """
        if size > self.frame_limit * 8:
            raise failures.too_large(size, self.frame_limit)

    def path(self, text: str) -> Path:
        """Resolve a path from the config. Raise ConfigError unless it is an existing file or folder."""
        if not text.strip() or "\0" in text:
            raise ConfigError(f"path is {text!r}; it must name a file or a folder.")
        path = self.locate(text)
        try:
            path.stat()
        except OSError as error:
            if description := placeholders.describe_absent(path):
                raise ConfigError(f"{path} {description}.") from None
            hint = "" if Path(text).is_absolute() else f" A relative path starts at {self._library.root}."
            hint += " Write / between folders." if "\\" in text else ""
            raise ConfigError(f"cannot open path {text!r}: {error.strerror}.{hint}") from None
        return path

    def locate(self, text: str) -> Path:
        return self._library.root / os.path.expanduser(text)

    def resolve(self, call: str) -> Any:
        target, identity = self._library.resolve(call)
        self.code.append(identity)
        self._calls.append(call)
        return target

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Provide a list which, after the block, holds the `call` of all user code that was loaded in it."""
        calls: list[str] = []
        before = len(self._calls)
        yield calls
        calls += self._calls[before:]

    def describe_code(self, call: str) -> str:
        """Return a text that changes when the code behind `call` does."""
        return self._library.describe_code(call)

    def sent(self, name: str) -> Any:
        """Return data that `local()` sent.

        Unlike code, the data is not added to the fingerprint here. The caller adds what it derives from the data.
        """
        return self._library.resolve(name)[0]

    def function(self, call: str, args: Mapping[str, Any], arity: int) -> UserFunction:
        return UserFunction(call, self.resolve(call), args, arity)
