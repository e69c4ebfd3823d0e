"""The pauses between tries."""

import random
from collections.abc import Iterator

_JITTER = random.Random()  # the global generator belongs to the user's own seed


def backoff(first: float, longest: float) -> Iterator[float]:
    """Doubling, and each cut short at random, so that those who failed together do not return together."""
    while True:
        yield first * _JITTER.uniform(0.5, 1)
        first = min(first * 2, longest)
