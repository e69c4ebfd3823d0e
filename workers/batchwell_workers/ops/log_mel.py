"""The `log_mel` op, which turns a waveform into the log-mel spectrogram that Whisper takes."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import LengthLimit, with_fields
from batchwell_workers.ops.pad import length_field
from batchwell_workers.ops.waveform import AudioOp, Seconds
from batchwell_workers.order.rng import Draws

_BLOCK = 128  # frames that are transformed at once, so that they stay in the processor's cache
_SILENCE = 1e-10  # the least power
_RANGE = 8.0  # powers of ten below the loudest value that are kept


class LogMel(AudioOp, kw_only=True):
    """Replaces the waveform with its spectrogram, as frames × bands. With `seconds`, it first pads with silence."""

    into: Annotated[str, msgspec.Meta(min_length=1)] = "input_features"
    mels: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 80
    window: Annotated[int, msgspec.Meta(ge=16, le=1 << 15)] = 400
    hop: Annotated[int, msgspec.Meta(ge=16, le=1 << 15)] = 160
    seconds: Seconds | None = None
    time_last: bool = False
    keep: bool = False

    def __post_init__(self) -> None:
        if self.into == self.field:
            raise ConfigError("into names the waveform's own field. Give the spectrogram a name of its own.")

    @property
    def new_fields(self) -> Collection[str]:
        return (self.into, length_field(self.into)) if self.seconds else (self.into,)

    @property
    def ragged_fields(self) -> Collection[str]:
        return () if self.seconds else (self.into,)

    def renamed(self, name: str) -> str | None:
        return None if name == self.field and not self.keep else name

    def changes(self, field: str) -> bool:
        return field in self.new_fields

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        super().track(display_hints)
        display_hints[self.into] = DisplayHints(is_time_last=self.time_last, is_spectrogram=True)

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        if limit.field != self.field or self.keep:
            return limit
        frames = (self.frames_in(self.seconds) if self.seconds else limit.items) // self.hop
        return LengthLimit(self.into, frames, limit.unit * self.hop, axis=int(self.time_last))

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, samples = self.waveform(sample)
        if samples.ndim > 1 and samples.shape[1] > 1:
            raise ConfigError(f"field {self.field!r} has {samples.shape[1]} channels; a spectrogram is made of one.")
        length = self.frames_in(self.seconds) if self.seconds else len(samples)
        if len(samples) > length:
            raise ValueError(
                f"the clip has {len(samples) / self.sample_rate:.2f} s, over seconds = {self.seconds:g}. Cutting it "
                "would part it from its transcript: leave it out with a filter, or put a time_crop first"
            )
        if length < self.hop:
            raise ValueError(f"the clip has {counted(length, 'sample')}, too few for one frame of hop = {self.hop}")
        features = self._spectrogram(samples.reshape(-1), length)
        added: dict[str, Any] = {self.into: features.T if self.time_last else features}
        if self.seconds:
            added[length_field(self.into)] = min(-(-len(samples) // self.hop), len(features))
        return with_fields(sample if self.keep else _without(sample, path), added, "Name another with `into`.")

    def _spectrogram(self, samples: Array, length: int) -> Array:
        """Return the spectrogram of `samples`, followed by silence up to `length`."""
        heard = min(length, len(samples) + 2 * self.window)  # frames after this are silent, and need no transform
        # In float64, since float32's rounding shows in the quiet bands beside a loud tone.
        padded = np.pad(np.pad(samples.astype(np.float64), (0, heard - len(samples))), self.window // 2, "reflect")
        frames = sliding_window_view(padded, self.window)[:: self.hop][: heard // self.hop + 1][: length // self.hop]
        power = np.zeros((length // self.hop, self.mels), np.float32)
        window, filters = _hann(self.window), _mel_filters(self.sample_rate, self.window, self.mels)
        for at in range(0, len(frames), _BLOCK):
            spectrum = np.fft.rfft(frames[at : at + _BLOCK] * window)
            power[at : at + len(spectrum)] = (spectrum.real**2 + spectrum.imag**2).astype(np.float32) @ filters
        logs = np.log10(np.maximum(power, _SILENCE, out=power), out=power)
        features: Array = (np.maximum(logs, logs.max() - _RANGE) + 4) / 4
        return features


def _without(sample: Any, path: list[Any]) -> Any:
    """Return a sample without the field at `path`."""
    if not path:
        return {}
    parent = tree.get(sample, path[:-1])
    if isinstance(parent, Mapping):
        return tree.put(sample, path[:-1], {key: child for key, child in parent.items() if key != path[-1]})
    raise ConfigError("it replaces a named field, and this sample is a tuple. Name its parts first, with `rename`.")


@functools.cache
def _hann(length: int) -> Array:
    return np.hanning(length + 1)[:-1]  # the periodic window


@functools.cache
def _mel_filters(rate: int, window: int, mels: int) -> Array:
    """Return Slaney's triangular filters, as frequencies × bands. They reach half the rate, and have equal areas."""
    # The scale is linear up to 1 kHz, which is 15 mel, and then logarithmic.
    step, nyquist = math.log(6.4) / 27, rate / 2
    scale = np.linspace(0, 15 + math.log(nyquist / 1000) / step if nyquist > 1000 else nyquist * 0.015, mels + 2)
    corners = np.where(scale < 15, scale / 0.015, 1000 * np.exp(step * (scale - 15)))
    low, middle, high, hertz = corners[:-2], corners[1:-1], corners[2:], np.fft.rfftfreq(window, 1 / rate)[:, None]
    triangles = np.maximum(0, np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)))
    filters: Array = (triangles * 2 / (high - low)).astype(np.float32)
    return filters
