"""The files that a column of a table names, one for each row."""

import os
from collections.abc import Callable

import numpy as np

from batchwell.errors import ConfigError, counted
from batchwell_workers.order.permutation import Ids
from batchwell_workers.storage import files, listing
from batchwell_workers.storage.folders import Folder, Item, is_url
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.usercode.context import Context

_BLOCK = 1 << 14


def root_folder(where: listing.Located, root: str, context: Context) -> Folder:
    """Open the folder that the key `root` names."""
    return where.folder(root if is_url(root) else str(context.path(root)))


def list_named(
    index: IndexBuilder,
    where: listing.Located,
    folder: Folder,
    field: str,
    noun: str,
    rows: int,
    names_of: Callable[[Ids], list[str]],
) -> Listed:
    """Find each row's file in `folder`, and store the list under the key "`field`/". A missing file has the size -1."""
    names: list[bytes] = []
    stamps = np.empty((rows, 2), np.int64)
    for start in range(0, rows, _BLOCK):
        index.progress(f"finding the {noun}s of {field}", start, rows)
        paths = names_of(np.arange(start, min(start + _BLOCK, rows)))
        distinct = list(dict.fromkeys(paths))  # many rows may be parts of one long recording
        found = dict(zip(distinct, folder.stamps(distinct), strict=True))
        stamps[start : start + _BLOCK] = [found[path] or (-1, 0) for path in paths]
        names += map(os.fsencode, paths)
    if (missing := np.flatnonzero(stamps[:, 0] < 0)).size:
        first = f"row {missing[0]} names {os.fsdecode(names[missing[0]])!r}, which is no file in {folder}"
        if len(missing) == rows:
            raise ConfigError(f"no {noun} of {field!r} is found: {first}. Set `root` to where the paths start.")
        index.note(f"{field!r} lacks {counted(len(missing), noun)}, and a row without one is a bad sample: {first}.")
    Listed.save(index, folder, names, stamps, f"{field}/")
    listed = Listed(index.opened(), where, f"{field}/")
    present = np.flatnonzero(stamps[:, 0] >= 0)
    listing.add_bytes_to_fingerprint(index, [listed[present[at]] for at in files.evenly(len(present), 128)], 4)
    return listed


def existing(item: Item) -> Item:
    if item.stamp.size < 0:
        raise ValueError(f"{item} did not exist when the service started")
    return item
