"""Finds this process's rank and the world size."""

import os
import sys

from batchwell._wire.address import check_choice, check_rank
from batchwell.errors import ConfigError


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size.

    They come from the arguments, or else from an initialised torch.distributed, or else from RANK and WORLD_SIZE.
    """
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _from_torch() or (_from_environment("RANK"), _from_environment("WORLD_SIZE"))
        if world_size is not None and found_size not in (None, world_size):
            raise ConfigError(
                f"world_size is {world_size}, but this job has {found_size} processes, so its ranks do not "
                "apply. Pass rank= as well."
            )
        rank = found_rank if rank is None else rank
        world_size = world_size or found_size or 1
    if rank is None and world_size > 1:
        raise ConfigError(
            f"the world size is {world_size} but this process's rank is unknown, so every process would get "
            "the same batches. Pass rank=, set RANK, or initialise torch.distributed before the first batch."
        )
    check_rank(rank or 0, world_size)
    return rank or 0, world_size


def is_first_process() -> bool:
    if found := _from_torch():
        return not found[0]
    names = ("RANK", "LOCAL_RANK", "NODE_RANK")  # Lightning's launcher sets only the last two
    return all(os.environ.get(name, "").strip() in ("", "0", "-1") for name in names)


def _from_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    try:
        value: int = check_choice(name.lower(), int(text) if text.isdecimal() else text)
    except ConfigError as error:
        raise ConfigError(f"the environment variable {name}: {error}") from None
    return value
