"""Matches the streams of a config with those of its snapshot."""

import itertools
import posixpath
from collections.abc import Mapping
from typing import Any

from batchwell.errors import ConfigError
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.snapshots.lock_file import StreamSnapshot, paths_of, place_of, unpack_files
from batchwell_workers.storage import layout


def have_same_files(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Return whether two sources name the same files. Their streams then share their generations, or subsets leak."""
    ours, theirs = ([posixpath.normpath(path) for path in paths_of(each)] for each in (one, other))
    return bool(ours) and (ours, one.get("split")) == (theirs, other.get("split"))


def share_classes(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Return whether two sources have the same files, or are splits of one data set such as train/ and val/."""
    parts = [posixpath.split(posixpath.normpath(path)) for each in (one, other) for path in paths_of(each)[:1]]
    are_splits = len(parts) == 2 and parts[0][0] == parts[1][0] and all(layout.split_of(name) for _, name in parts)
    return are_splits or have_same_files(one, other)


def _divides_by_count(spec: StreamSpec) -> bool:
    return spec.subset is not None and spec.subset_by is None and bool(paths_of(spec.source))


def check_subsets(specs: Mapping[str, StreamSpec], snapshots: Mapping[str, StreamSnapshot]) -> None:
    """Raise ConfigError if two streams take a subset of the same files, but have them in different generations."""
    tables = {
        name: unpack_files(snapshots[name]) for name in specs if name in snapshots and _divides_by_count(specs[name])
    }
    for (one, ours), (other, theirs) in itertools.combinations(tables.items(), 2):
        if (ours.firsts[2:] or theirs.firsts[2:]) and (ours.names, ours.firsts) != (theirs.names, theirs.firsts):
            files, others = (set(zip(each.names, each.sizes.tolist(), strict=True)) for each in (ours, theirs))
            if files & others:
                raise ConfigError(
                    f"streams {one!r} and {other!r} would have the same files in different generations, so their "
                    "subsets would overlap. Write the same `path` in both."
                )


def check_match(specs: Mapping[str, StreamSpec], snapshots: Mapping[str, StreamSnapshot]) -> None:
    """Raise ConfigError where the snapshot would give a stream other files than its config means."""
    for name, spec in specs.items() if snapshots else ():
        for child in spec.children:
            if child in snapshots and snapshots[child].generations[1:]:
                raise ConfigError(
                    f"streams.{name}: its child {child!r} has several generations in the snapshot, but a mix reads "
                    "through a child's epochs at its own pace. Make new data a new child, in a new phase."
                )
        if name not in snapshots:
            for other in snapshots.keys() & specs.keys():
                if (
                    have_same_files(spec.source, specs[other].source)
                    or (_divides_by_count(spec) and _divides_by_count(specs[other]))
                    or (snapshots[other].generations[-1].classes and share_classes(spec.source, specs[other].source))
                ):
                    raise ConfigError(
                        f"streams.{name} is not in the snapshot, and {other!r} is. Their labels could differ, or their "
                        "subsets could overlap, so run `batchwell snapshot CONFIG` to add it."
                    )
        elif (place := place_of(spec.source)) != snapshots[name].place:
            raise ConfigError(
                f"streams.{name} now has the path {place!s:.200}, and had {snapshots[name].place!s:.200} in the "
                "snapshot. Take the difference in with `batchwell snapshot CONFIG --epoch N`. To start afresh, delete "
                "the .lock file beside the config."
            )
