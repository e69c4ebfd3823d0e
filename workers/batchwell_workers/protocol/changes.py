"""A stream's `changes`: their validation, and the stream's keys after each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from batchwell._wire.address import MAX_POSITION, Position, whole_number
from batchwell._wire.history import show
from batchwell.errors import ConfigError, suggest
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.spec import Exclude, StreamSpec

CHANGEABLE = ("ops", "batch_ops", "outputs", "weights", "exclude")


class Change(NamedTuple):
    """One entry of `changes`, or the stream as it starts."""

    where: str  # names it in errors
    start: Position
    spec: StreamSpec | None  # the stream's keys from then on, or None if only samples are excluded
    exclude: Exclude | dict[str, Exclude] | None


def read_changes(name: str, spec: StreamSpec) -> list[Change]:
    """Return the stream's start, and then its changes. Their specs have neither `changes` nor `exclude`."""
    current = msgspec.structs.replace(spec, changes=[], exclude=None)
    changes = [Change(f"streams.{name}", Position(0, 0), current, spec.exclude)]
    for at, table in enumerate(spec.changes):
        change = _read_change(f"streams.{name}.changes[{at}]", table, current)
        if change.start <= changes[-1].start:
            earlier = f"the one before it, at {show(changes[-1].start)}" if at else "the stream's own start"
            fix = "List them in order, and join those with one start" if at else "Set those keys on the stream itself"
            raise ConfigError(f"{change.where} starts at {show(change.start)}, which is not after {earlier}. {fix}.")
        changes.append(change)
        current = change.spec or current
    return changes


def _read_change(where: str, table: Mapping[str, Any], before: StreamSpec) -> Change:
    keys = {key: value for key, value in table.items() if key not in ("epoch", "offset")}
    for key in keys.keys() - {*CHANGEABLE}:
        if key in StreamSpec.__struct_fields__:
            raise ConfigError(f"{where} sets {key}, which cannot change during a run. {', '.join(CHANGEABLE)} can.")
        raise ConfigError(f"{where} has an unknown key {key!r}. {suggest(key, ['epoch', 'offset', *CHANGEABLE])}")
    if "epoch" not in table or not keys:
        raise ConfigError(f"{where} needs an `epoch`, and at least one of {', '.join(CHANGEABLE)}.")
    start = Position(
        *(whole_number(f"{where}.{key}", table.get(key, 0), 0, MAX_POSITION - 1) for key in Position._fields)
    )
    if start.offset and keys.keys() != {"exclude"}:
        raise ConfigError(f"{where} has an offset, but only `exclude` can start within an epoch. Split it in two.")
    if keys.get("weights") is False:
        keys |= {"weights": None, "samples": None}
    # The stream's other keys are checked again with these, since some cannot go together.
    others = {key: getattr(before, key) for key in StreamSpec.__struct_fields__ if key not in keys}
    changed = parse(msgspec.to_builtins(others) | keys, StreamSpec, where)
    spec = None if keys.keys() == {"exclude"} else msgspec.structs.replace(changed, exclude=None)
    return Change(where, start, spec, changed.exclude)
