"""Compares a snapshot with what the folders hold now, and drafts its next generation."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np

from batchwell.errors import ConfigError, counted, printable, some
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.snapshots.lock_file import (
    MAX_GENERATIONS,
    Generation,
    StreamSnapshot,
    pack_files,
    paths_of,
    place_of,
    unpack_files,
)
from batchwell_workers.sources import make_source, with_type
from batchwell_workers.storage import layout
from batchwell_workers.storage.cache_usage import Usage
from batchwell_workers.storage.index import IndexBuilder, Progress
from batchwell_workers.storage.pinned import FilesFound, resized
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library


class Listing(NamedTuple):
    type: str
    sizes: dict[str, int]  # by the file's name, in the source's order


class Difference(NamedTuple):
    added: dict[str, int]
    removed: dict[str, int]  # each one's number in the snapshot
    returned: list[str]  # removed earlier, and there again

    def __str__(self) -> str:
        kinds = (("new file", self.added), ("removed file", self.removed))
        return " and ".join(f"{counted(len(own), noun)} ({some(list(own))})" for noun, own in kinds if own)


def can_have_snapshot(spec: StreamSpec) -> bool:
    """A source in code has no files, and a signed link's name is a secret that changes with each signing."""
    paths = paths_of(spec.source)
    return bool(paths) and not any(path.startswith(("http:", "https:")) and "?" in path for path in paths)


def list_files(name: str, spec: StreamSpec, root: Path, progress: Progress) -> Listing:
    """List a stream's files as its source does, and stop its scan there."""

    def no_pass(*_: object) -> NoReturn:
        raise AssertionError("a source lists its files before it reads them")

    with tempfile.TemporaryFile() as file, failures.at(f"streams.{name}.source"):
        table = with_type(spec.source, context := Context(Library(root), spec))
        index = IndexBuilder(file.fileno(), progress, no_pass, Usage(), name)
        context.only_lists = True
        try:
            make_source(table, context, f"streams.{name}.source").scan(index)
        except FilesFound as found:
            return Listing(table["type"], {item.name: item.stamp.size for item in found.items})
    raise AssertionError("every source with a path lists its files")


def difference(snapshot: StreamSnapshot, listing: Listing) -> Difference:
    """Raise ConfigError if a file of the snapshot has another size."""
    files, added = unpack_files(snapshot), dict(listing.sizes)
    removed, sizes = {}, files.sizes.tolist()
    for at in np.flatnonzero(files.is_live).tolist():
        if (size := added.pop(name := files.names[at], None)) is None:
            removed[name] = at
        elif size != sizes[at]:
            raise resized(printable(name), size, sizes[at])
    # Such a file may have been put back for the epochs before its removal.
    earlier = {(files.names[at], sizes[at]) for at in np.flatnonzero(~files.is_live).tolist()}
    returned = [name for name, size in added.items() if (name, size) in earlier]
    return Difference({name: size for name, size in added.items() if (name, size) not in earlier}, removed, returned)


def _added(sizes: dict[str, int]) -> str:
    return pack_files(list(sizes), list(sizes.values()), [0] * len(sizes))


def first_draft(spec: StreamSpec, listing: Listing, classes: list[str] | None = None) -> StreamSnapshot:
    """`classes` are those of another split, whose numbers this one must share."""
    first = Generation(epoch=0, classes=classes, added=_added(listing.sizes))
    return StreamSnapshot(type=listing.type, place=place_of(spec.source), generations=[first])


def draft_like(spec: StreamSpec, listing: Listing, other: StreamSnapshot) -> StreamSnapshot:
    """Draft a stream over the files of another, with that one's generations."""
    generations = [msgspec.structs.replace(each, digest="") for each in other.generations]
    return StreamSnapshot(type=listing.type, place=place_of(spec.source), generations=generations)


def _frame_folders(names: Iterable[str]) -> set[str]:
    return {name.rpartition("/")[0] for name in names if layout.suffix(name) in layout.IMAGE_SUFFIXES}


def next_draft(snapshot: StreamSnapshot, found: Difference, epoch: int) -> StreamSnapshot:
    if epoch <= (last := snapshot.generations[-1]).epoch:
        raise ConfigError(f"its last generation starts with epoch {last.epoch}, so give a later --epoch than {epoch}.")
    if len(snapshot.generations) == MAX_GENERATIONS:
        raise ConfigError(f"it has {MAX_GENERATIONS} generations, which is the limit.")
    files = unpack_files(snapshot)
    staying = {files.names[at] for at in np.flatnonzero(files.is_live).tolist()} - found.removed.keys()
    if snapshot.type == "frames" and (both := _frame_folders(staying) & _frame_folders([*found.added, *found.removed])):
        raise ConfigError(
            f"the frames in {printable(min(both)) or '.'!r} have changed, which would change its earlier windows. Add "
            "and remove whole folders."
        )
    if not staying:
        raise ConfigError(
            "none of the snapshot's files is left under its old name. If `path` has changed, its files must still be "
            "named from the same folder."
        )
    draft = Generation(epoch=epoch, classes=last.classes, removed=[*found.removed.values()], added=_added(found.added))
    return msgspec.structs.replace(snapshot, generations=[*snapshot.generations, draft])


def moved_draft(snapshot: StreamSnapshot, epoch: int) -> StreamSnapshot:
    """Return the snapshot with its last generation starting at `epoch`."""
    *earlier, last = snapshot.generations
    if epoch <= (start := earlier[-1].epoch):
        raise ConfigError(f"the generation before starts with epoch {start}, so give a later --epoch than {epoch}.")
    return msgspec.structs.replace(snapshot, generations=[*earlier, msgspec.structs.replace(last, epoch=epoch)])
