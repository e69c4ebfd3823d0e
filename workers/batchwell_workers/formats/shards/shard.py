"""One tar file: its members grouped by key as WebDataset groups them, and access to their bytes."""

import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import IO

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.storage import files
from batchwell_workers.storage.compressed import opened
from batchwell_workers.storage.folders import Item

_BLOCK = 4 << 20
_MAX_MEMBER = 1 << 40  # a larger size is damage, and a file system may refuse to seek that far


class Contents(msgspec.Struct, array_like=True):
    """The cached index of one shard."""

    size: int  # without compression
    keys: list[bytes]
    extensions: list[bytes]
    packed: bytes

    @property
    def members(self) -> Array:
        """A row for each member: the number of its key, the number of its extension, its start and its size."""
        return np.frombuffer(self.packed, "<i8").reshape(-1, 4)


def blocks(item: Item, progress: Callable[[int], None]) -> Iterator[bytes]:
    with opened(item) as file:
        while block := file.read(_BLOCK):
            progress(file.tell())
            yield block


def list_contents(item: Item, progress: Callable[[int], None]) -> Contents:
    places: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    with opened(item) as file:
        last = "its start"
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    progress(member.offset)
                    path, last = posixpath.normpath(member.name), f"the member {member.name!r}"
                    if not 0 <= member.size < _MAX_MEMBER:
                        raise tarfile.ReadError(f"a header claims {member.size} bytes")
                    if member.issparse():
                        raise ConfigError(f"{last} of {item} is sparse. Make the shard again without --sparse.")
                    if member.isdir():
                        continue
                    if path in places or path in links:
                        raise ConfigError(f"{item} holds {path!r} twice. Make the shard again with one of them.")
                    if member.islnk() or member.issym():
                        start = posixpath.dirname(path) if member.issym() else ""
                        links[path] = posixpath.normpath(posixpath.join(start, member.linkname))
                    places[path] = (member.offset_data, member.size)
                end = archive.offset
            file.seek(end)
            _check_end(file)
        except ConfigError:
            raise
        except (tarfile.TarError, OverflowError, MemoryError, ValueError) as error:  # tarfile trusts a header's size
            raise ConfigError(
                f"{item} is truncated, damaged or no tar file: {error}, at or after {last}. Copy it again."
            ) from None
    for path, target in links.items():
        if target not in places or target in links:
            raise ConfigError(f"{path!r} in {item} links to {target!r}, which is not in it. Make it with tar -h.")
        places[path] = places[target]
    return _grouped(places, end)


def _check_end(file: IO[bytes]) -> None:
    """Check that the archive really ends here. tarfile silently treats truncation or a bad header as the end."""
    rest = file.read(1 << 20)
    if len(rest) < 512:
        raise tarfile.ReadError("it stops without an end mark")
    if rest.strip(b"\0"):
        raise tarfile.ReadError("more follows what should be its end")
    while file.read(_BLOCK):  # a compressed file's checksum comes last
        pass


def _grouped(places: dict[str, tuple[int, int]], size: int) -> Contents:
    keys: dict[bytes, int] = {}
    extensions: dict[bytes, int] = {}
    members = []
    for path, place in places.items():
        if not any(files.is_clutter(part) and part != ".." for part in path.split("/")):
            folder, slash, base = path.encode("utf-8", "surrogateescape").rpartition(b"/")
            stem, _, extension = base.partition(b".")
            key = keys.setdefault(folder + slash + stem, len(keys))
            members.append((key, extensions.setdefault(extension.lower(), len(extensions)), *place))
    return Contents(size, list(keys), list(extensions), np.array(members, "<i8").tobytes())
