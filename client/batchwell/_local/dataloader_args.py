"""Translates DataLoader's arguments for `local()`, and says what to do instead of those that do not apply."""

from collections.abc import Iterable
from typing import Any

from batchwell._wire.leaves import is_instance
from batchwell.errors import ConfigError, suggest

# These could change no batch. Batches always come in order, and are pinned for the current device.
_WITHOUT_EFFECT = ("in_order", "pin_memory_device")

_INSTEAD = {
    "worker_init_fn": "The random generators are seeded for each sample; open files on first use in __getitem__.",
    "generator": "Use seed.",
    "keep_types": "Only batchwell.local() has it, since nothing from a network is unpickled. Use transform=.",
    "num_workers": "The service has the workers: see its --workers.",
    "persistent_workers": "The service has the workers, and keeps them.",
    "collate_fn": "The service collates: set `collate` in its config, or pass transform= to change each batch here.",
    "drop_last": 'Use last="drop".',
    "prefetch_factor": "Use prefetch.",
}


def unknown_argument(owner: str, name: str, known: Iterable[str]) -> ConfigError:
    """Return the error for an argument that `owner` does not take, with a hint at what to use instead."""
    fix = _INSTEAD.get(name) or suggest(name, known)
    return _UnknownArgument(f"{owner} has no argument {name!r}. {fix}")


class _UnknownArgument(ConfigError, TypeError):
    """A ConfigError that is also a TypeError, which Python itself raises for an unknown argument."""


def translate_dataloader_args(options: dict[str, Any]) -> dict[str, Any]:
    """Replace DataLoader's arguments in `options` with their batchwell equivalents, and return `options`."""
    for name in _WITHOUT_EFFECT:
        options.pop(name, None)
    if options["timeout"] in (None, 0):  # 0 is DataLoader's own default
        del options["timeout"]
    if (generator := options.pop("generator")) is not None:
        if not is_instance(generator, "torch", "Generator"):
            raise ConfigError(f"generator is {generator!r:.80}; it must be a torch.Generator. For a number, use seed.")
        if options.get("seed") is None:
            options["seed"] = generator.initial_seed()
    workers, last = options.pop("num_workers", None), "drop" if options.pop("drop_last", False) else None
    for theirs, ours, value in (
        ("num_workers", "workers", 1 if workers == 0 else workers),
        ("drop_last", "last", last),
        ("prefetch_factor", "prefetch", options.pop("prefetch_factor", None)),
    ):
        if value is not None and options.setdefault(ours, value) != value:
            raise ConfigError(f"{theirs} contradicts {ours}. Give one or the other.")
    return options
