"""The ops that change a waveform: a crop in time, gain and speed."""

import math
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.batches.columns import Padding
from batchwell_workers.formats.audio.decode import MAX_VALUES
from batchwell_workers.formats.audio.reader import Rate
from batchwell_workers.formats.audio.resample import resample, resampled_length
from batchwell_workers.ops.base import LengthLimit, Op, Spread, array_at, ends
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability
from batchwell_workers.runtime import notes
from batchwell_workers.storage.index import Index
from batchwell_workers.usercode.context import Context

MAX_DECIBELS = 200

Seconds = Annotated[float, msgspec.Meta(ge=0.001, le=86_400)]
Factor = Annotated[float, msgspec.Meta(ge=0.1, le=10)]


class AudioOp(Op, kw_only=True):
    """An op on a field of audio. `rate` is needed only if the source does not decode the audio itself."""

    field: str = "audio"
    rate: Rate | None = None

    def open(self, context: Context) -> None:
        super().open(context)
        self._source_rate = context.audio_rate

    def attach(self, index: Index, place: str) -> None:
        self._source_rate = index.audio_rate
        if self.rate and index.audio_rate not in (None, self.rate):
            notes.add(
                f"{place} has rate = {self.rate}, and the source gives {index.audio_rate} Hz. That key does not "
                "resample: set `rate` on the source for that."
            )

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        hints = display_hints.get(self.field, DisplayHints())
        display_hints[self.field] = hints._replace(is_audio=True, rate=self.rate or hints.rate)

    @property
    def sample_rate(self) -> int:
        if not (rate := self.rate or self._source_rate):
            raise ConfigError("it needs the audio's sample rate, which is not known here. Add it, as in rate = 16000.")
        return rate

    def frames_in(self, seconds: float) -> int:
        if (frames := round(seconds * self.sample_rate)) > MAX_VALUES:
            raise ConfigError(f"seconds is {seconds:g}, which is {frames:,} samples; the limit is {MAX_VALUES:,}.")
        return frames

    def waveform(self, sample: Any) -> tuple[list[Any], Array]:
        """Return the path to the field, and its samples as float32."""
        path = tree.path_to(sample, self.field)
        leaf = tree.get(sample, path)
        if isinstance(leaf, bytes | dict):
            raise ConfigError(f'field {self.field!r} is not decoded. Set audio = ["{self.field}"] on the source.')
        samples = np.array(leaf) if isinstance(leaf, list) else array_at(sample, self.field)[1]
        if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or math.prod(samples.shape[1:]) > 64:
            raise ConfigError(
                f"field {self.field!r} is {samples.dtype} {samples.shape}. Audio is floats from -1 to 1, with the time "
                "first: samples, or samples × channels."
            )
        if not samples.size:
            raise ValueError(f"field {self.field!r} has no samples")
        return path, samples.astype(np.float32, copy=False)

    def change(self, samples: Array, draws: Draws) -> Array:
        raise NotImplementedError

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, samples = self.waveform(sample)
        return tree.put(sample, path, self.change(samples, draws))


class RandomAudioOp(AudioOp, kw_only=True):
    """An op that acts with the probability `p`."""

    applies_p: ClassVar[bool] = True
    p: Probability = 1.0

    @property
    def random(self) -> bool:
        return True

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, samples = self.waveform(sample)
        return tree.put(sample, path, self.change(samples, draws) if draws.uniform() < self.p else samples)


def decibel_range(name: str, spread: Spread) -> tuple[float, float]:
    low, high = ends(name, spread, 0, -MAX_DECIBELS)
    if high > MAX_DECIBELS:
        raise ConfigError(f"{name} is {spread}; the limit is {MAX_DECIBELS} dB.")
    return low, high


class TimeCrop(AudioOp, kw_only=True):
    """Cuts out `seconds`. A shorter clip gets silence at its end, or with `pad = false` stays as it is."""

    costly: ClassVar[bool] = False
    seconds: Seconds
    crop: Literal["random", "center"] = "random"
    pad: bool = True
    p: Probability = 1.0

    @property
    def random(self) -> bool:
        return super().random or self.crop == "random"

    def renamed(self, name: str) -> str | None:
        return None if name == self.field and self.pad and self.p == 1 else name

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        if limit.field != self.field:
            return limit
        length = self.frames_in(self.seconds)
        cropped = length if self.pad else min(length, limit.items)
        return limit._replace(items=cropped if self.p == 1 else max(cropped, limit.items))

    def change(self, samples: Array, draws: Draws) -> Array:
        length = self.frames_in(self.seconds)
        if (spare := len(samples) - length) <= 0:
            return Padding(0, 1, False).stack([samples], length)[0] if self.pad else samples
        start = draws.integer(0, spare) if self.crop == "random" else spare // 2
        return samples[start : start + length].copy()  # a view would keep the whole clip alive until the batch is done


class Gain(RandomAudioOp, kw_only=True):
    """Makes a clip louder or quieter, by decibels that are drawn from a range. Nothing is clipped."""

    db: Spread = 6.0

    def __post_init__(self) -> None:
        self._range = decibel_range("db", self.db)

    def change(self, samples: Array, draws: Draws) -> Array:
        return samples * np.float32(10 ** (draws.uniform(*self._range) / 20))


class Speed(RandomAudioOp, kw_only=True):
    """Plays a clip faster or slower by one of `factors`, which changes its pitch too, as Kaldi's perturbation does."""

    factors: Annotated[list[Factor], msgspec.Meta(min_length=1, max_length=1000)] = msgspec.field(
        default_factory=lambda: [0.9, 1.0, 1.1]
    )

    def __post_init__(self) -> None:
        self._ratios = [1 / Fraction(str(factor)).limit_denominator(10_000) for factor in self.factors]

    @property
    def stretch(self) -> Fraction:
        unchanged = [Fraction(1)] if self.p < 1 else []
        return max([*self._ratios, *unchanged])

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        return limit._replace(items=resampled_length(limit.items, self.stretch)) if limit.field == self.field else limit

    def change(self, samples: Array, draws: Draws) -> Array:
        return resample(samples, self._ratios[draws.integer(0, len(self._ratios) - 1)])
