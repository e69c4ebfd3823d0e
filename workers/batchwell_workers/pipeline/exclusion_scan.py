"""Turns the value of an `exclude` into ids, during the scan."""

import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.errors import ConfigError, suggest
from batchwell_workers.order.permutation import Ids
from batchwell_workers.protocol.spec import Exclude
from batchwell_workers.sources.base import Source
from batchwell_workers.storage.text import decode_text
from batchwell_workers.usercode.context import Context

MAX_FILE = 256 << 20
_SUGGESTED_FROM = 10_000


def excluded_ids(exclude: Exclude, source: Source[Any], samples: int, context: Context) -> Ids:
    """Return the sorted ids that a list, or a file with an item on each line, stands for."""
    items = _read(exclude, context) if isinstance(exclude, str) else exclude
    ids = [item for item in items if isinstance(item, int)]
    if odd := [id for id in ids if not 0 <= id < samples]:
        raise ConfigError(f"exclude has the id {odd[0]}; the source's ids run from 0 to {samples - 1}.")
    runs = _runs_of([item for item in items if isinstance(item, str)], source, samples)
    return np.unique(np.concatenate([np.array(ids, np.int64), *(np.arange(run.start, run.stop) for run in runs)]))


def _read(name: str, context: Context) -> list[int | str]:
    try:
        path = context.path(name)
        if not path.is_file() or path.stat().st_size > MAX_FILE:
            raise ConfigError(f"{path} must be a file of at most {MAX_FILE:,} bytes.")
        lines = [line.strip() for line in decode_text(path.read_bytes()).rstrip("\x1a").splitlines()]
    except (ConfigError, OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"exclude names a text file with an id or a path on each line, but: {str(error).rstrip('.')}. To exclude "
            f'one file of samples, write a list, as in ["{name}"].'
        ) from None
    items = (line for line in lines if line and not line.startswith("#"))
    return [int(item) if item.isascii() and item.isdigit() and len(item) < 20 else item for item in items]


def _runs_of(paths: Sequence[str], source: Source[Any], samples: int) -> list[range]:
    wanted = {posixpath.normpath(path.replace("\\", "/")): path for path in paths}
    runs, found, examples = [], set(), list[str]()
    for name, run in source.named_runs(samples) if paths else ():
        if len(examples) < _SUGGESTED_FROM:
            examples.append(name)
        if (plain := os.path.normpath(name)) in wanted:
            runs.append(run)
            found.add(plain)
    if unknown := [path for plain, path in wanted.items() if plain not in found]:
        fix = suggest(unknown[0], examples) if examples else "Its samples are not named by files, so give ids."
        raise ConfigError(f"exclude has the path {unknown[0]!r}, which is no file of the source. {fix}")
    return runs
