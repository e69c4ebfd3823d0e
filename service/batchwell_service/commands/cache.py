"""`batchwell cache`: list what the cache folder holds, and remove what is not used."""

import time
from argparse import Namespace

from batchwell.errors import ConfigError, counted
from batchwell_service.runtime.console import plain
from batchwell_workers.protocol.units import parse_duration, show_duration, show_size
from batchwell_workers.storage import cache_pruning
from batchwell_workers.storage.cache_folder import cache_folder
from batchwell_workers.storage.cache_pruning import Group


def run(arguments: Namespace) -> int:
    if arguments.older_than is not None and arguments.older_than.strip().isdecimal() and int(arguments.older_than):
        raise ConfigError(f"--older-than is {arguments.older_than}; give it a unit, as in 30d or 12h.")
    age = 0 if arguments.older_than is None else parse_duration("--older-than", arguments.older_than)
    before, folder = time.time() - age if age else float("inf"), cache_folder()
    try:
        if arguments.prune:
            removed, groups = cache_pruning.prune(before), cache_pruning.list_groups()
        else:
            groups = cache_pruning.list_groups(before)
    except OSError as error:
        raise ConfigError(f"cannot {'prune' if arguments.prune else 'list'} {folder}: {error}.") from None
    for group in groups:
        print(plain(f"{show_size(group.size):>10}  {_state(group):24}  {group.label}"))
    if arguments.prune:
        print(f"Removed {show_size(removed)}.")
    which = f" that was last used over {show_duration(age)} ago" if age and not arguments.prune else ""
    entries = counted(sum(group.entries for group in groups), "file")
    print(plain(f"{folder} holds {show_size(sum(group.size for group in groups))}{which}, in {entries}."))
    return 0


def _state(group: Group) -> str:
    return "in use" if group.is_held else f"last used {show_duration(time.time() - group.used)} ago"
