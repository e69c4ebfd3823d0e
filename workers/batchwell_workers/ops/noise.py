"""The `add_noise` op, which adds white noise, or a part of a recording of noise."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Annotated

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.audio import decode
from batchwell_workers.formats.audio.containers import BadAudio
from batchwell_workers.formats.audio.encoded import Encoded
from batchwell_workers.formats.audio.resample import resample
from batchwell_workers.ops.waveform import RandomAudioOp, decibel_range
from batchwell_workers.order.rng import Draws
from batchwell_workers.storage import layout, listing
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.usercode.context import Context


class AddNoise(RandomAudioOp, kw_only=True):
    """Adds noise at a signal-to-noise ratio that is drawn from the range `snr`, in decibels."""

    snr: float | Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)] = msgspec.field(
        default_factory=lambda: [10.0, 30.0]
    )
    path: str | None = None

    def __post_init__(self) -> None:
        self._range = decibel_range("snr", self.snr if isinstance(self.snr, list) else [self.snr, self.snr])
        self._recordings: Listed | None = None

    @property
    def keys_without_effect(self) -> Collection[str]:
        return ("path",)  # `scan` puts the files that it stands for into the fingerprint

    def open(self, context: Context) -> None:
        super().open(context)
        self._context = context

    def scan(self, index: IndexBuilder | None, place: str) -> str:
        if self.path is None:
            return ""
        if index is None:
            raise ConfigError("a graph cannot add recorded noise. Use a stream without this op.")
        items = listing.find(listing.Located(path=self.path), self._context, index, layout.AUDIO_SUFFIXES, remote=True)
        listing.add_to_fingerprint(index, items)
        Listed.save_items(items, index, f"{place}/")
        return "recorded noise"

    def attach(self, index: Index, place: str) -> None:
        super().attach(index, place)
        if self.path is not None:
            self._recordings = Listed(index, listing.Located(path=self.path), f"{place}/")

    def change(self, samples: Array, draws: Draws) -> Array:
        ratio = 10 ** (-draws.uniform(*self._range) / 10)
        if self._recordings is None:
            noise = _white(samples.shape, draws)
        else:
            noise = self._recorded(self._recordings, len(samples), draws).reshape(-1, *[1] * (samples.ndim - 1))
        power = _power(noise)
        return samples + noise * np.float32(math.sqrt(ratio * _power(samples) / power) if power else 0)

    def _recorded(self, recordings: Listed, length: int, draws: Draws) -> Array:
        """Return `length` samples from a random place in a random recording. A shorter one is repeated."""
        item = recordings[draws.integer(0, len(recordings) - 1)]
        try:
            with decode.opened(Encoded.at(item.whole(), is_needed_whole=False)) as file:
                ratio = Fraction(self.sample_rate, file.rate)
                needed = math.ceil(length / ratio)
                start = draws.integer(0, max((file.frames or 0) - needed, 0))
                samples = file.read(start, min(needed, file.frames or needed))
            if not len(samples):
                raise BadAudio("it has no samples")
        except BadAudio as error:  # not the sample's fault, so it must not be skipped
            raise ConfigError(f"the noise {item} cannot be used: {error}. Fix it or remove it.") from None
        return np.resize(resample(samples.mean(1), ratio), length)


def _power(samples: Array) -> float:
    return float(np.square(samples).mean(dtype=np.float64))


def _white(shape: tuple[int, ...], draws: Draws) -> Array:
    """Return white noise that is nearly Gaussian: each value is the sum of four uniform ones."""
    parts = draws.many_bits(math.prod(shape)).view("<i2").reshape(4, *shape)
    noise: Array = parts.sum(0, np.float32) + np.float32(2)  # each part has the mean -1/2
    return noise
