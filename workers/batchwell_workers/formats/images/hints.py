"""Hints from a stream's first op to the image decoder, which let the decoder skip work."""

from collections.abc import Callable
from typing import NamedTuple

from batchwell._wire.frame import Array

Lines = Callable[[int, int], int]  # maps an image's height and width to the number of top lines that are needed


class Shrink(NamedTuple):
    """A resize that follows the decoding, which the decoder may do itself."""

    size: Callable[[int, int], tuple[int, int]]  # maps an upright image's height and width to the new size
    resample: Callable[[Array, tuple[float, float], tuple[int, int]], Array]  # takes pixels, the part to use and a size


Hint = Lines | Shrink
