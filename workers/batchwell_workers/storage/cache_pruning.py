"""Lists the entries of the cache folder by what they are for, and removes those that are not used."""

import contextlib
import fcntl
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from batchwell_workers.storage import cache_usage, results, unpack
from batchwell_workers.storage.cache_folder import cache_folder

_UNRECORDED = "stored by release 0.1.0, or by a stream that is no longer recorded"


class Group(NamedTuple):
    """The entries that one stream was the last to use."""

    label: str
    is_held: bool
    used: float
    entries: int
    size: int


class _Use(NamedTuple):
    is_held: bool
    time: float
    label: str


def _records() -> list[Path]:
    return [path for path in (cache_folder() / cache_usage.RECORDS).glob("*") if not path.name.startswith(".")]


def _entries() -> dict[Path, tuple[_Use, dict[Path, int]]]:
    """Return each entry's last use, and the sizes of its files: its own, its lock's, and an unfinished write's."""
    root, uses = cache_folder(), dict[Path, _Use]()
    for record in _records():
        with contextlib.suppress(FileNotFoundError):
            is_held, modified = cache_usage.is_held(record), record.stat().st_mtime
            for label, named in cache_usage.read_record(record):
                use = _Use(is_held, modified, label)
                uses |= {root / name: max(use, uses.get(root / name, use)) for name in named}
    found = defaultdict[Path, dict[Path, os.stat_result]](dict)
    for kind in (unpack.FOLDER, results.FOLDER, cache_usage.TEMPORARY):  # the folder may hold other things too
        for folder, _, names in os.walk(root / kind):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[path.with_suffix("")][path] = path.lstat()
    entries = {}
    for entry, files in found.items():
        # Release 0.1.0 kept no records, but it wrote an entry's lock file at every use.
        written, use = max(status.st_mtime for status in files.values()), uses.get(entry, _Use(False, 0, _UNRECORDED))
        sizes = {path: status.st_size // status.st_nlink for path, status in files.items()}
        entries[entry] = use._replace(time=max(use.time, written)), sizes
    return entries


def list_groups(unused_since: float = math.inf) -> list[Group]:
    """Return what is stored, the largest group first. With a time, list only what has not been used since."""
    groups: dict[tuple[str, bool], Group] = {}
    for (is_held, used, label), sizes in _entries().values():
        if unused_since == math.inf or (used < unused_since and not is_held):
            known = groups.get((label, is_held), Group(label, is_held, used, 0, 0))
            total = known.size + sum(sizes.values())
            groups[label, is_held] = Group(label, is_held, max(known.used, used), known.entries + 1, total)
    return sorted(groups.values(), key=lambda group: -group.size)


def prune(unused_since: float) -> int:
    """Remove the entries that no running service holds and that were last used before then. Return their size."""
    if not cache_folder().exists():
        return 0
    with cache_usage.locked(fcntl.LOCK_EX):
        removed, mapped = 0, _mapped_by_any_process()
        for entry, (use, sizes) in _entries().items():
            is_left_over = entry.is_relative_to(cache_folder() / cache_usage.TEMPORARY)
            if not use.is_held and (use.time < unused_since or is_left_over) and os.path.realpath(entry) not in mapped:
                for path in sizes:
                    path.unlink(missing_ok=True)
                removed += sum(sizes.values())
        in_use = set()
        for record in _records():
            if cache_usage.is_held(record):
                in_use |= {
                    (cache_folder() / name).parent for _, named in cache_usage.read_record(record) for name in named
                }
            elif record.stat().st_mtime < unused_since:
                record.unlink()
        for kind in (results.FOLDER, cache_usage.TEMPORARY):
            for folder, _, _ in os.walk(cache_folder() / kind, topdown=False):
                if Path(folder) not in in_use:  # a running pass may be about to write there
                    with contextlib.suppress(OSError):
                        os.rmdir(folder)
    return removed


def _mapped_by_any_process() -> set[str]:
    """Return the files that processes on this machine have mapped, since a service of release 0.1.0 keeps no record."""
    mapped = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            mapped |= {
                line[line.find("/") :] for line in os.fsdecode(maps.read_bytes()).splitlines() if unpack.FOLDER in line
            }
    return mapped
