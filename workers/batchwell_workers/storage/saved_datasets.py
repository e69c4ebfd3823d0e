"""Handles folders written by Hugging Face's `datasets`, in which only some Arrow files hold the data set's rows."""

import posixpath

import msgspec

from batchwell.errors import ConfigError, some
from batchwell_workers.storage.folders import Folder, Item

_INFO, _STATE, _SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"


class _DataFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_DataFile] = msgspec.field(name="_data_files")


def own_files(folder: Folder, items: list[Item], others: list[str]) -> tuple[list[Item], list[str]]:
    """Return `items` and `others`, with stale Arrow files moved to `others` and the data set's metadata files dropped.

    `map` and `shuffle` leave their results beside the data as cache-*.arrow, and saving over an earlier data set leaves
    its old shards. Serving either would repeat rows.
    """
    arrow_files = {item.name for item in items if item.name.endswith(".arrow")}
    places = {posixpath.dirname(name) for name in others if posixpath.basename(name) == _INFO}
    if not (arrow_files and places):
        return items, others
    stale = set()
    for place in places:
        inside = {name for name in arrow_files if posixpath.dirname(name) == place}
        if (listed := _listed(folder, place)) is None:
            stale |= {name for name in inside if posixpath.basename(name).startswith("cache-")}
        elif missing := sorted(listed - inside):
            raise ConfigError(f"{folder} lacks {some(missing)}, which its {_STATE} lists. Copy the data set again.")
        else:
            stale |= inside - listed
    others = [name for name in others if posixpath.basename(name) not in (_INFO, _STATE, _SPLITS)]
    return [item for item in items if item.name not in stale], [*others, *sorted(stale)]


def _listed(folder: Folder, place: str) -> set[str] | None:
    """Return the files that `save_to_disk` wrote in a subfolder, or None if it did not write that folder."""
    name = posixpath.join(place, _STATE)
    if (stamp := folder.stamps([name])[0]) is None:
        return None
    try:
        state = msgspec.json.decode(Item(folder, name, stamp).whole().read(), type=_State)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{folder.show(name)} is damaged: {error}. Copy the data set again.") from None
    return {posixpath.join(place, file.filename) for file in state.files}
