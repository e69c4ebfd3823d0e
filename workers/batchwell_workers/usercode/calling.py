"""Calls the user's functions and constructors, with seeded random number generators."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from batchwell.errors import ConfigError, counted
from batchwell_workers.order.rng import Draws
from batchwell_workers.runtime import status
from batchwell_workers.runtime.failures import describe_failure
from batchwell_workers.usercode import seeding

T = TypeVar("T")
_RNG_NAME = re.compile(r"_*(.*rng.*|rand.*|gen|generator|rnd|r|g|)")


def construct(what: str, make: Callable[[], T], args: Mapping[str, Any] | None = None) -> T:
    """Run the user's start-up code `make`, and convert its failure into a ConfigError.

    All workers and streams use the same seed for it, so they agree on any random split that it makes.
    """
    seeding.seed_globals(Draws(b"construct"))
    try:
        with status.running(what):
            return make()
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        given = "" if args is None else f" with args = {args}"  # shown only in errors: args may hold secrets
        raise ConfigError(f"{what}{given} failed with {describe_failure(error)}") from error


class UserFunction:
    """A user's function that takes `arity` positional arguments and optionally `rng`.

    If `target` is a class, it is instantiated once with `args`, and the instance is called.
    """

    def __init__(self, call: str, target: Any, args: Mapping[str, Any], arity: int) -> None:
        if inspect.isclass(target):
            kind, given = target, args
            target, args = construct(f"building {call}", lambda: kind(**given)), {}
        if not callable(target):
            raise ConfigError(f"{call} is a {type(target).__name__}, which cannot be called.")
        self.target, self._args = target, args
        self.seed = seeding.Seeder(target)
        self._rng = _rng_parameter(call, target, args, arity)

    def __call__(self, draws: Draws, *values: Any) -> Any:
        self.seed(draws)
        if self._rng is None:
            return self.target(*values, **self._args)
        if self._rng:
            return self.target(*values, **self._args, **{self._rng: draws.generator()})
        return self.target(*values, draws.generator(), **self._args)


def _rng_parameter(call: str, target: Any, args: Mapping[str, Any], arity: int) -> str | None:
    """Return how to pass the random generator: a keyword's name, "" for by position, or None for not at all."""
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return None  # some built-ins have no signature
    problem, spare = None, "".join(list(signature.parameters)[arity : arity + 1])
    # An extra parameter gets the generator only if its name suggests so. It may be one that `args` left out.
    ways = ["rng", None] if "rng" in signature.parameters else [None]
    for way in [*ways, ""] if _RNG_NAME.fullmatch(spare) else ways:
        try:
            signature.bind(*[None] * (arity + (way == "")), **args, **({way: None} if way else {}))
        except TypeError as error:
            problem = problem or error
        else:
            return way
    raise ConfigError(
        f"{call}{signature} cannot be called with {counted(arity, 'argument')}, an optional rng and "
        f"args = {dict(args)}: {problem}."
    )
