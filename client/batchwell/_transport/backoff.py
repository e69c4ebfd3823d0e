"""Exponential backoff between retries."""

import random
from collections.abc import Iterator

_JITTER = random.Random()  # drawing from the global generator would disturb the user's seeded sequence


def backoff(first: float, longest: float) -> Iterator[float]:
    """Yield pauses that double from `first` up to `longest`.

    Each is shortened at random, so that clients that failed together do not all retry together.
    """
    while True:
        yield first * _JITTER.uniform(0.5, 1)
        first = min(first * 2, longest)
