"""The format of the snapshot file, which lies beside the config. docs/changes.md describes it."""

import base64
import binascii
import json
import os
import posixpath
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from batchwell._wire.address import MAX_POSITION
from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.storage.folders import is_url
from batchwell_workers.storage.text import decode_text

VERSION = 1
MAX_LOCK = 1 << 30  # bytes of the file, and of one generation's list of files when it is unpacked
MAX_GENERATIONS = 1000

_Number = Annotated[int, msgspec.Meta(ge=0, lt=MAX_POSITION)]


class Generation(msgspec.Struct, kw_only=True):
    epoch: _Number
    digest: str = ""  # of the source when this generation was taken. It is empty in a draft, which a scan completes
    classes: list[str] | None = None
    removed: list[_Number] = []  # numbers of files, which count through the `added` of all generations
    added: str  # the result of `pack_files`


class Recorded(msgspec.Struct):
    """What a scan found for one definition of a stream. It stands in when files are gone that the scan would need."""

    epoch: int
    computed: str  # the fingerprint that a scan under a snapshot arrives at
    fingerprint: str  # the one that is served: what the stream had before its first snapshot
    samples: Annotated[int, msgspec.Meta(ge=1, lt=MAX_POSITION)]
    members: _Number
    buckets: list[dict[str, Any]] | None = None


class StreamSnapshot(msgspec.Struct, kw_only=True):
    type: str
    place: list[str]  # the result of `place_of`
    digest: str = ""  # of the source over the files that are not removed
    sampled: dict[int, str] = {}  # a digest of the ends of some files, by number, which a removal leaves comparable
    types: dict[str, str] = {}
    definitions: dict[str, Recorded] = {}  # by a hash of the definition's start, keys, code and generation
    generations: Annotated[list[Generation], msgspec.Meta(min_length=1, max_length=MAX_GENERATIONS)]


class FileTable(NamedTuple):
    """All files that a stream has ever had, in the order of their samples."""

    names: list[str]
    sizes: Array
    samples: Array
    firsts: list[int]  # the number of each generation's first file, and then the number of files
    removed_in: Array  # the generation that removed each file, or MAX_GENERATIONS

    @property
    def is_live(self) -> Array:
        live: Array = self.removed_in == MAX_GENERATIONS
        return live


def _damaged(reason: object) -> ConfigError:
    return ConfigError(
        f"its snapshot, the .lock file beside it, is damaged: {reason}. Restore it from a copy. A new snapshot would "
        "number the samples afresh."
    )


def read_lock(data: bytes | None) -> dict[str, StreamSnapshot]:
    """Return the snapshot of each stream, by its name. `data` is None if there is no file."""
    if data is None:
        return {}
    try:
        document = msgspec.json.decode(decode_text(data), type=dict[str, msgspec.Raw])
        if (version := msgspec.json.decode(document["batchwell_snapshot"], type=int)) != VERSION:
            raise ConfigError(
                f"its snapshot, the .lock file beside it, has version {version}, and this release reads {VERSION}. "
                "Upgrade batchwell."
            )
        snapshots = msgspec.json.decode(document["streams"], type=dict[str, StreamSnapshot])
    except KeyError as error:
        raise _damaged(f"it lacks the key {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _damaged(error) from None
    for name, snapshot in snapshots.items():
        if (epochs := [each.epoch for each in snapshot.generations]) != sorted({0, *epochs}):
            raise _damaged(f"the generations of {name!r} start at {epochs!s:.80}, which do not rise from 0")
    return snapshots


def write_lock(snapshots: Mapping[str, StreamSnapshot]) -> bytes:
    document = {"batchwell_snapshot": VERSION, "streams": dict(sorted(snapshots.items()))}
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def pack_files(names: Sequence[str], sizes: Sequence[int], samples: Sequence[int]) -> str:
    """Return the three lists as JSON, deflated and in base64."""
    return base64.b64encode(zlib.compress(json.dumps([names, sizes, samples], separators=(",", ":")).encode())).decode()


def unpack_files(snapshot: StreamSnapshot) -> FileTable:
    names, numbers, firsts = list[str](), [], [0]
    try:
        for generation in snapshot.generations:
            inflater = zlib.decompressobj()
            text = inflater.decompress(base64.b64decode(generation.added, validate=True), MAX_LOCK)
            if not inflater.eof:
                raise ValueError("a list of files is cut short, or too long")
            # The standard library's JSON keeps a name that is not UTF-8.
            own, sizes, samples = msgspec.convert(json.loads(text), tuple[list[str], list[_Number], list[_Number]])
            numbers.append(np.array([sizes, samples], np.int64).reshape(2, len(own)))
            names += own
            firsts.append(len(names))
        removed_in = np.full(len(names), MAX_GENERATIONS)
        for number, generation in enumerate(snapshot.generations):
            removed_in[: firsts[number]][generation.removed] = number
    except (ValueError, IndexError, binascii.Error, zlib.error, RecursionError) as error:
        raise _damaged(error) from None
    all_sizes, all_samples = np.concatenate(numbers, axis=1)
    return FileTable(names, all_sizes, all_samples, firsts, removed_in)


def paths_of(source: Mapping[str, Any]) -> list[str]:
    """Return a source's `path` as a list, which is empty for a source that has no files."""
    path = source.get("path", [])
    return [each for each in (path if isinstance(path, list) else [path]) if isinstance(each, str)]


def place_of(source: Mapping[str, Any]) -> list[str]:
    """Return a source's paths and its split. Of an absolute path only the last part is the same on every machine."""
    paths = [
        posixpath.basename(path.rstrip("/")) if is_url(path) or os.path.isabs(path) else posixpath.normpath(path)
        for path in map(os.path.expanduser, paths_of(source))
    ]
    return [*paths, f"split = {source['split']}"] if source.get("split") else paths
