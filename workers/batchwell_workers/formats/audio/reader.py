"""Reading a source's audio as its keys `rate` and `channels` ask."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Annotated, NamedTuple, Protocol

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.audio import decode
from batchwell_workers.formats.audio.containers import BadAudio
from batchwell_workers.formats.audio.decode import AudioFile
from batchwell_workers.formats.audio.encoded import SMALL_FILE, Encoded
from batchwell_workers.formats.audio.resample import resample, resampled_length
from batchwell_workers.runtime.clock import clock
from batchwell_workers.storage import files
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed

Rate = Annotated[int, msgspec.Meta(ge=1000, le=768_000)]
Channels = Annotated[int, msgspec.Meta(ge=1, le=64)]

INSPECTED_CLIPS = 64

_ROUNDING = 0.01  # seconds by which a manifest's duration may fall short of a file, and still mean all of it
_OVERHANG = 0.1  # seconds by which a part may pass its file's end. Programs disagree that much on an MP3's length
_FIX = "Set `rate` on the source to resample all clips, as in rate = 16000."


class AudioKeys(Protocol):
    @property
    def rate(self) -> int | None: ...
    @property
    def channels(self) -> int: ...


class Part(NamedTuple):
    """A part of a file, in seconds. What is None is not stated."""

    offset: float | None = None
    duration: float | None = None


WHOLE = Part()


def check_audio_keys(keys: AudioKeys, fields: list[str] | None) -> None:
    """Refuse `rate` and `channels` on a table or on shards that decode no audio."""
    if not fields and (keys.rate or keys.channels != 1):
        raise ConfigError('rate and channels need the fields to decode, as in audio = ["audio"].')


def inspected_clips(listed: Listed) -> Iterator[tuple[str, Encoded]]:
    """Yield a few evenly spaced clips of a list of files, with their names."""
    places = [at for at in files.evenly(len(listed), INSPECTED_CLIPS) if listed[at].stamp.size >= 0]
    expect_clips(listed, places)
    return ((listed.name(at), Encoded.at(listed[at].whole(), is_needed_whole=False)) for at in places)


def expect_clips(listed: Listed, places: Sequence[int]) -> None:
    items = (listed[at] for at in places)
    listed.folder.expect(item.whole() for item in items if 0 <= item.stamp.size <= SMALL_FILE)


def choose_rate(keys: AudioKeys, clips: Iterable[tuple[str, Encoded]], index: IndexBuilder) -> None:
    """Settle the stream's sample rate. Without the key `rate`, these named clips must agree on one."""
    decode.library_versions()  # so that a missing extra is reported at the start
    rates: dict[int, str] = {}
    problems = []
    for name, encoded in () if keys.rate else clips:
        try:
            with decode.opened(encoded) as file:
                rates.setdefault(file.rate, name)
        except (BadAudio, OSError) as error:  # if others can be read, it is reported when a batch needs it
            problems.append(f" The first is {name}: {error}.")
    if len(rates) > 1:
        (one, first), (other, second), *_ = rates.items()
        raise ConfigError(f"its clips differ in their sample rate: {first} has {one} Hz, {second} {other} Hz. {_FIX}")
    if not (keys.rate or rates):
        raise ConfigError(f"none of the clips that were looked at can be read.{''.join(problems[:1])}")
    index.scan_result.audio_rate = keys.rate or next(iter(rates))


class AudioReader:
    """Decodes the audio of one source, after `choose_rate`."""

    def __init__(self, keys: AudioKeys, index: Index) -> None:
        assert index.audio_rate
        self._rate, self._resamples, self._channels = index.audio_rate, keys.rate is not None, keys.channels

    @functools.cached_property
    def version(self) -> tuple[int, list[str]]:
        """What the samples depend on, apart from the files and the keys."""
        return self._rate, decode.library_versions()

    def read(self, encoded: Encoded, part: Part = WHOLE) -> Array:
        """Return float32 samples: a flat array for one channel, and otherwise frames × channels."""
        stage = clock.switch("decode")
        with decode.opened(encoded) as file:
            start, count = self._frames_of(file, part)
            samples = file.read(start, count)
        if count is not None and len(samples) < count - _OVERHANG * file.rate:
            raise _past_end(part, None)
        if self._channels == 1:
            samples = samples[:, 0] if file.channels == 1 else functools.reduce(np.add, samples.T) / file.channels
        clock.switch("resample")
        samples = resample(samples, Fraction(self._rate, file.rate))
        clock.switch(stage)
        _check_not_empty(len(samples))
        return np.repeat(samples, self._channels, 1) if file.channels < self._channels else samples

    def length(self, encoded: Encoded, part: Part = WHOLE) -> int:
        """Return the length of what `read` gives. The file is decoded only if its header does not say."""
        with decode.opened(encoded) as file:
            _, count = self._frames_of(file, part)
        if count is None or file.frames is None:
            return len(self.read(encoded, part))
        length = resampled_length(count, Fraction(self._rate, file.rate))
        decode.check_size(max(count, length), file.channels)
        _check_not_empty(length)
        return length

    def _frames_of(self, file: AudioFile, part: Part) -> tuple[int, int | None]:
        """Check that a file fits the stream. Return the part's first frame, and its frames if that is known."""
        if file.rate != self._rate and not self._resamples:
            raise ConfigError(f"its sample rate is {file.rate} Hz, and that of other clips {self._rate} Hz. {_FIX}")
        if self._channels > 1 and file.channels not in (1, self._channels):
            raise BadAudio(f"it has {file.channels} channels, and the source has channels = {self._channels}")
        start = round((part.offset or 0) * file.rate)
        count = None if part.duration is None else round(part.duration * file.rate)
        if file.frames is None:
            return start, count
        left = file.frames - start
        if (start and left <= 0) or (count or 0) > left + _OVERHANG * file.rate:
            raise _past_end(part, file.frames / file.rate)
        if count is None or (part.offset is None and left - count <= _ROUNDING * file.rate):
            return start, left
        return start, min(count, left)


def _check_not_empty(length: int) -> None:
    if not length:
        raise BadAudio("the clip is empty: it has no samples")


def _past_end(part: Part, seconds: float | None) -> BadAudio:
    asked = " and ".join(f"{key} {value:g}" for key, value in part._asdict().items() if value is not None)
    return BadAudio(f"with {asked} it goes past the end of the file" + (f", at {seconds:.3f} s" if seconds else ""))
