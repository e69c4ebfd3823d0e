"""Seeds albumentations pipelines, which have their own random number generators.

A pipeline is seeded when a sample first calls it, so it does not matter where it is kept or when it was built.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from batchwell_workers.order.rng import words

_BUILT_WITH, _SEEDED_IN = "_batchwell_built_with", "_batchwell_seeded_in"


class _Turn:
    """The seeding state for one call of user code."""

    def __init__(self, seed: int) -> None:
        self.seed, self.unseeded, self.is_inside = seed, 0, False


_turn = _Turn(0)
_adopted = False


def begin(seed: int) -> None:
    """Start a new call of user code. Pipelines that it calls derive their seeds from `seed`."""
    global _turn
    _turn = _Turn(seed)


def adopt() -> None:
    """Patch the classes of albumentations so that they are seeded on use. Do nothing until the user imports it."""
    global _adopted
    library: Any = sys.modules.get("albumentations")
    # Before version 2, pipelines drew from the global generators.
    if not _adopted and hasattr(library, "BasicTransform") and hasattr(library.BasicTransform, "set_random_seed"):
        _adopted = True
        kinds = [library.BaseCompose, library.BasicTransform]
        for kind in kinds:
            kinds += [child for child in kind.__subclasses__() if child not in kinds]
            for name, wrap in (("__call__", _seeding), ("set_random_seed", _noting)):
                if name in vars(kind):
                    setattr(kind, name, wrap(vars(kind)[name]))


def _seeding(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def seed_and_call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        turn = _turn
        if turn.is_inside:
            return call(pipeline, *args, **kwargs)
        turn.is_inside = True
        try:
            if vars(pipeline).get(_SEEDED_IN) is not turn:
                # Two pipelines that were built with the same seed must draw the same numbers.
                built_with = vars(pipeline).get(_BUILT_WITH)
                turn.unseeded += built_with is None
                own = (0, turn.unseeded) if built_with is None else (1, int(built_with) % 2**64)
                pipeline.set_random_seed(words(b"pipeline", turn.seed, *own)[0] >> 32)
                vars(pipeline)[_SEEDED_IN] = turn
            return call(pipeline, *args, **kwargs)
        finally:
            turn.is_inside = False

    return seed_and_call


def _noting(set_seed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_seed)
    def note_and_set(pipeline: Any, seed: int | None) -> Any:
        if not _turn.is_inside:
            if sys._getframe(1).f_globals.get("__name__", "").startswith("albumentations"):
                vars(pipeline).setdefault(_BUILT_WITH, seed)
            elif seed is not None:  # a seed that the user sets stays in force for the rest of this sample
                vars(pipeline)[_SEEDED_IN] = _turn
        return set_seed(pipeline, seed)

    return note_and_set
