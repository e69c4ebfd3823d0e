"""Decodes an audio file, or a part of it, with libsndfile. The format is told by the bytes, never by a file's name."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats.audio import containers
from batchwell_workers.formats.audio.containers import BadAudio
from batchwell_workers.formats.audio.encoded import Encoded, VirtualFile
from batchwell_workers.runtime import extras

MAX_VALUES = 2**28  # frames × channels in one clip, which is 1 GiB as float32

_UNKNOWN = 2**63 - 1  # libsndfile's length for a stream that states none
_BLOCK = 1 << 18  # frames
_MP3_PREROLL = 1 << 15  # frames. An MP3 frame borrows bits from earlier ones, so decoding must start before a seek
# libsndfile guesses an MP3's missing length from the first bit rate, and never reads past its guess. The bit rates of
# one file differ by at most 40 times, so with the file's size multiplied by this the guess is always too long.
_SIZE_FACTOR = 64


@functools.cache
def _sound_file() -> Any:
    class Sequential(extras.need("soundfile", "audio", "decoding audio").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # or `read` would seek after each call, which is slow in FLAC and inexact in MP3

    return Sequential


def library_versions() -> list[str]:
    soundfile = extras.need("soundfile", "audio", "decoding audio")
    return [soundfile.__version__, soundfile.__libsndfile_version__]


def check_size(frames: int, channels: int) -> None:
    if frames * channels > MAX_VALUES:
        raise BadAudio(
            f"it has {frames * channels:,} or more samples; the limit for a clip is {MAX_VALUES:,}. Serve parts of it, "
            "through a manifest with offset and duration"
        )


class AudioFile:
    """An open file. `frames` is its length, or None if only decoding all of it can tell. Make one with `opened`."""

    def __init__(self, sound: Any, container: containers.Container, frames: int) -> None:
        self._sound, self._container = sound, container
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels
        self.frames = None if container.hides_length or frames == _UNKNOWN else frames

    def read(self, start: int, count: int | None) -> Array:
        """Return `count` frames from `start` on as frames × channels, or fewer if the file ends. None means all."""
        self._move_to(start)
        if self.frames is not None:
            samples = self._read_stated(start, self.frames - start if count is None else count, self.frames)
        else:
            samples = self._read_on(count)
        if self._sound.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise BadAudio("some of its samples are NaN or infinite")
        return samples

    def _decode(self, frames: int) -> Array:
        check_size(frames, self.channels)
        samples: Array = self._sound.read(frames, "float32", always_2d=True)
        return samples

    def _read_stated(self, start: int, count: int, stated: int) -> Array:
        samples = self._decode(count)
        if len(samples) < count:
            raise BadAudio(
                f"it is truncated or damaged, or its header's length is wrong: the header states "
                f"{stated / self.rate:.3f} s, and the audio ends at {(start + len(samples)) / self.rate:.3f} s"
            )
        if start + count == stated and self._container.without_length and self._has_more():
            raise BadAudio(
                f"its header's length is wrong: it states {stated / self.rate:.3f} s, and more audio follows"
            )
        return samples

    def _has_more(self) -> bool:
        with contextlib.suppress(RuntimeError):  # what follows is no audio, but a tag
            return len(self._decode(1)) > 0
        return False

    def _read_on(self, count: int | None) -> Array:
        if count is not None:
            return self._decode(count)
        blocks = [self._decode(_BLOCK)]
        while len(blocks[-1]) == _BLOCK:
            check_size(len(blocks) * _BLOCK, self.channels)
            blocks.append(self._decode(_BLOCK))
        return np.concatenate(blocks)

    def _move_to(self, start: int) -> None:
        target = max(0, start - _MP3_PREROLL) if self._container.is_mp3 else start
        if target and self._sound.subtype == "OPUS":
            # If a stream's clock starts above 0, libsndfile reads from its start but seeks by its clock.
            shift = re.search(r"Granule pos offset *: *([1-9])", self._sound.extra_info)
            target = 0 if shift else target
        if target:
            self._sound.seek(target)
        for at in range(target, start, _BLOCK):
            self._decode(min(_BLOCK, start - at))


@contextlib.contextmanager
def opened(encoded: Encoded) -> Iterator[AudioFile]:
    """Open a file. A failure to decode it is raised as BadAudio, and a failure to fetch its bytes as what it is."""
    sound_file, container = _sound_file(), containers.check(encoded)
    patch = container.without_length
    file = VirtualFile(encoded, encoded.size * (_SIZE_FACTOR if container.hides_length else 1), patch)
    try:
        with sound_file(file) as sound:
            stated = sound.frames
            if patch:  # it hides a FLAC's length, which has 36 bits and is 0 if unknown, from the decoder
                stated = int.from_bytes(encoded.read(patch.start, 5)) % 2**36 or _UNKNOWN
            yield AudioFile(sound, container, stated)
    except RuntimeError as error:  # the base class of soundfile's errors
        reason = getattr(error, "error_string", str(error)).removeprefix("Error : ").rstrip(".")
        raise BadAudio(f"it is truncated or damaged, or in a codec that cannot be read: {reason}") from None
    finally:
        if file.error:
            raise file.error
