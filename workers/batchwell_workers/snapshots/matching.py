"""Matches the streams of a config with those of its snapshot."""

from collections.abc import Mapping

from batchwell.errors import ConfigError
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.snapshots.lock_file import StreamSnapshot, have_same_files, place_of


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
                if have_same_files(spec.source, specs[other].source):
                    raise ConfigError(
                        f"streams.{name} is not in the snapshot, and has the path of {other!r}, which is. Their "
                        "subsets could overlap, so run `batchwell snapshot CONFIG` to add it."
                    )
        elif (place := place_of(spec.source)) != snapshots[name].place:
            raise ConfigError(
                f"streams.{name} now has the path {place!s:.200}, and had {snapshots[name].place!s:.200} in the "
                "snapshot. Take the difference in with `batchwell snapshot CONFIG --epoch N`. To start afresh, delete "
                "the .lock file beside the config."
            )
