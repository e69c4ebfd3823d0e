"""Translates DataLoader's arguments for `local()`, and says what to do instead of those that do not apply."""

from collections.abc import Iterable
from typing import Any

from batchwell.errors import ConfigError, suggest

_NOT_NEEDED = {
    "sampler": "Ranks and shuffling are built in; for others, see `weights` and `subset`.",
    "batch_sampler": "Use batch_size, or `buckets` to batch by length or shape.",
    "worker_init_fn": "The random generators are seeded for each sample; open files on first use in __getitem__.",
    "generator": "Use seed.",
}


_ON_THE_SERVICE = {
    "num_workers": "The service has the workers: see its --workers.",
    "persistent_workers": "The service has the workers, and keeps them.",
    "collate_fn": "The service collates: set `collate` in its config, or pass transform= to change each batch here.",
    "drop_last": 'Use last="drop".',
    "prefetch_factor": "Use prefetch.",
}


def unknown_argument(owner: str, name: str, known: Iterable[str]) -> ConfigError:
    """Return the error for an argument that `owner` does not take, with a hint at what to use instead."""
    fix = _NOT_NEEDED.get(name) or _ON_THE_SERVICE.get(name) or suggest(name, known)
    return _UnknownArgument(f"{owner} has no argument {name!r}. {fix}")


class _UnknownArgument(ConfigError, TypeError):
    """A ConfigError that is also a TypeError, which Python itself raises for an unknown argument."""


def translate_dataloader_args(options: dict[str, Any]) -> dict[str, Any]:
    """Replace DataLoader's arguments in `options` with their batchwell equivalents, and return `options`."""
    for name in _NOT_NEEDED:
        if options.pop(name, None) is not None:
            raise unknown_argument("local()", name, ())
    if options.get("timeout") == 0:  # DataLoader's own default
        del options["timeout"]
    workers, last = options.pop("num_workers", None), "drop" if options.pop("drop_last", False) else None
    for theirs, ours, value in (
        ("num_workers", "workers", 1 if workers == 0 else workers),
        ("drop_last", "last", last),
        ("prefetch_factor", "prefetch", options.pop("prefetch_factor", None)),
    ):
        if value is not None and options.setdefault(ours, value) != value:
            raise ConfigError(f"{theirs} contradicts {ours}. Give one or the other.")
    return options
