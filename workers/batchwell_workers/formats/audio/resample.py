"""Changing the sample rate of audio, with the band-limited resampler of SoX."""

import math
from fractions import Fraction

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats.audio.decode import check_size
from batchwell_workers.runtime import extras


def resampled_length(frames: int, ratio: Fraction) -> int:
    """Return how many frames `resample` makes of these. `ratio` is the new rate over the old one."""
    return math.floor(frames * ratio + Fraction(1, 2))


def resample(samples: Array, ratio: Fraction) -> Array:
    """Return float32 audio, with time first, at `ratio` times its rate."""
    if ratio == 1:
        return samples
    length = resampled_length(len(samples), ratio)
    check_size(length, math.prod(samples.shape[1:]))
    soxr = extras.need("soxr", "audio", "resampling audio")
    changed: Array = soxr.resample(samples, ratio.denominator, ratio.numerator, "HQ")
    if len(changed) < length:  # soxr rounds in floating point, and buckets rely on the exact length
        return np.concatenate([changed, np.zeros((length - len(changed), *changed.shape[1:]), changed.dtype)])
    return changed[:length]
