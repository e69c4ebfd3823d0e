"""What a stream's first op tells the decoder, so that it can do less."""

from collections.abc import Callable
from typing import NamedTuple

from batchwell._wire.frame import Array

Lines = Callable[[int, int], int]  # of an image's height and width: how many lines from the top will be looked at


class Shrink(NamedTuple):
    """A resize that follows the decoding, which the decoder may do itself."""

    size: Callable[[int, int], tuple[int, int]]  # of an upright image's height and width: what they become
    resample: Callable[[Array, tuple[float, float], tuple[int, int]], Array]  # of pixels, the part to take, and a size


Hint = Lines | Shrink
