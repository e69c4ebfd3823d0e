"""User code as a config names it."""

import numpy as np


class Sentences:
    """A dataset of token lists that differ in length."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, id):
        return {"tokens": np.arange(1, 3 + id % 9), "label": id % 2}


def line(rng):
    """A function source: one made-up sample a call."""
    x = rng.uniform(-1, 1)
    return {"x": x, "y": 3 * x + rng.normal(0, 0.1)}


def walks(worker, workers):
    """A generator. Each worker takes its own part."""
    for number in range(worker, 100, workers):
        yield {"number": number, "walk": np.random.normal(size=16).cumsum()}


def add_noise(image, rng, deviation=0.1):
    """An op on one field."""
    return image + rng.normal(0, deviation, image.shape).astype(image.dtype)


def is_long(sample):
    """A filter."""
    return len(sample["text"]) > 100
