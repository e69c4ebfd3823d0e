"""Seeds every generator that user code may draw from, so that the code is reproducible without changes."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchwell_workers.order.rng import Draws
from batchwell_workers.usercode import albumentations

LIBRARIES = ("torch", "cv2", "albumentations")  # seeded if the user has imported them, and again right after an import

_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 4096  # a longer list is assumed to hold data, not datasets or transforms
_SEARCH_TOTAL = 50_000

_library_seed = 0


def seed_globals(draws: Draws) -> None:
    global _library_seed
    random.seed(draws.bits() << 64 | draws.bits())
    np.random.seed(draws.seed_words())
    _library_seed = draws.bits() >> 1
    albumentations.begin(_library_seed)
    seed_libraries()


def seed_libraries() -> None:
    # torch.manual_seed would also seed every device, which costs 150 times as much.
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(_library_seed)
    if set_seed := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        set_seed(_library_seed >> 32)
    albumentations.adopt()


class Seeder:
    """Seeds the global generators, and calls the `reseed` methods that one piece of user code holds."""

    def __init__(self, target: Any) -> None:
        self._own = [each.reseed for each in search(target, _has_reseed)]

    def __call__(self, draws: Draws) -> None:
        seed_globals(draws)
        for reseed in self._own:
            reseed(draws.bits() >> 32)  # 32 bits is the widest seed that every library accepts


def _has_reseed(value: Any) -> bool:
    return bool(not inspect.isclass(value) and inspect.getattr_static(value, "reseed", None) and callable(value.reseed))


def search(target: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield `target` if it satisfies `is_wanted`, or else the objects inside it that do.

    The search finds, for example, the dataset in a Subset and the transforms in a Compose.
    """
    seen: set[int] = set()
    level = [target]
    for _ in range(_SEARCH_DEPTH):
        below = []
        for value in level:
            if isinstance(value, str | bytes | int | float) or id(value) in seen or len(seen) > _SEARCH_TOTAL:
                continue
            seen.add(id(value))
            if is_wanted(value):
                yield value
            else:
                below += _held_by(value)
        level = below


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _SEARCH_WIDTH else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        held = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                held.append(cell.cell_contents)
        return [*held, *(value.__defaults__ or ())]
    if inspect.ismodule(value) or inspect.isclass(value) or not hasattr(value, "__dict__"):
        return []
    return [
        *vars(value).values(),
        *(member for kind in type(value).__mro__[:-1] for member in vars(kind).values()),
    ]
