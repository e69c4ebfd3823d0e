"""Small audio files in the layouts that people have."""

import io

import numpy as np
import soundfile

FORMATS = {"wav": ("WAV", None), "flac": ("FLAC", None), "mp3": ("MP3", None), "ogg": ("OGG", "VORBIS")}
FORMATS |= {"opus": ("OGG", "OPUS"), "aiff": ("AIFF", None), "sph": ("NIST", None), "rf64": ("RF64", None)}


def sound(seconds=0.5, rate=16000, seed=0, channels=1):
    """A rising tone over noise, so that no two stretches of it are alike."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate))[:, None] / rate
    tone = 0.4 * np.sin(2 * np.pi * (rng.uniform(200, 400, channels) + 20 * time) * time)
    samples = (tone + rng.normal(0, 0.02, tone.shape)).astype(np.float32)
    return samples[:, 0] if channels == 1 else samples


def encoded(samples, kind="flac", rate=16000, subtype=None):
    format, usual = FORMATS[kind]
    soundfile.write(file := io.BytesIO(), samples, rate, subtype or usual, format=format)
    return file.getvalue()


def decoded(data):
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        return file.read(dtype="float32")


def write(path, data, rate=16000):
    """`data` is the file's bytes, or its samples."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else encoded(data, path.suffix[1:].lower(), rate))
    return path


def clip_folder(root, count=12, rate=16000):
    for at in range(count):
        write(root / ("no", "yes")[at % 2] / f"{at}.flac", sound(0.1 + 0.05 * at, rate, at), rate)
    return root
