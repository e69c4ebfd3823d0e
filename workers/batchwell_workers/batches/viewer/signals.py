"""Signals as outlines to plot, and audio as a WAV file."""

import io
import wave

import numpy as np

from batchwell._wire.frame import BFLOAT16, Array, widen_bfloat16
from batchwell.errors import RequestError
from batchwell_workers.batches.viewer.cells import Cell, View, span
from batchwell_workers.batches.viewer.values import exact

_BRIEF_POINTS, _POINTS, _BRIEF_CHANNELS, _CHANNELS = 200, 1200, 4, 16
_HEIGHT = 1000
_MAX_SOUND = 2**24  # values in one WAV file
_MOST_PLAYED_CHANNELS = 8


def _by_time(cell: Cell) -> tuple[Array, range]:
    """Return the signal as time × channels, and the times that are not padding."""
    array = cell.value.T if cell.time_axis else cell.value.reshape(len(cell.value), -1)
    return array, range(len(array)) if cell.time_axis else cell.real


def signal(cell: Cell, start: int, is_brief: bool) -> View:
    (array, real), rate = _by_time(cell), cell.rate
    page, points = (_BRIEF_CHANNELS, _BRIEF_POINTS) if is_brief else (_CHANNELS, _POINTS)
    return span("channel", start, page, array.shape[1]) | {
        "channels": [_outline(channel, points, bool(rate)) for channel in array.T[start : start + page]],
        "length": len(array),
        "axis": cell.time_axis,
        "real": [real.start, real.stop],
        "rate": rate,
        "playable": min(len(real), _MAX_SOUND // array.shape[1]) if rate else 0,
    }


def _outline(channel: Array, points: int, is_centred: bool) -> View:
    """Return the lowest and highest value in each of `points` stretches, so that no spike is lost."""
    stored, channel = channel.dtype, widen_bfloat16(channel)
    is_finite = np.isfinite(channel)
    if not (finite := int(np.count_nonzero(is_finite))):
        return {"lows": [], "highs": [], "min": None, "max": None, "not_finite": len(channel)}
    channel = channel if finite == len(channel) else np.where(is_finite, channel, np.nan)
    edges = np.arange(points := min(points, len(channel))) * len(channel) // points
    lows, highs = np.fmin.reduceat(channel, edges), np.fmax.reduceat(channel, edges)
    ends = np.array([np.fmin.reduce(lows), np.fmax.reduce(highs)])
    low, high = ends.astype(np.float64) / 2  # halved, so that their difference cannot overflow
    if is_centred:
        low = -(high := max(-low, high))

    def heights(values: Array) -> list[int | None]:
        shares = (values.astype(np.float64) / 2 - low) / (high - low) if high > low else values * 0 + 0.5
        return [round(share * _HEIGHT) if share == share else None for share in shares.tolist()]

    least, most = exact((ends.view("<u4") >> 16).astype("<u2").view(stored) if stored == BFLOAT16 else ends)
    return {
        "lows": heights(lows),
        "highs": heights(highs),
        "min": least,
        "max": most,
        "not_finite": len(channel) - finite,
    }


def sound(cell: Cell, start: int) -> bytes:
    """Return audio without its padding, from sample `start` on. Audio that would clip is made quieter."""
    if not (rate := cell.rate):
        raise RequestError(f"field {cell.name!r} is not audio with a known sample rate. Use part=signal.")
    array, real = _by_time(cell)
    samples = np.nan_to_num(array[real.start : real.stop][start:][: _MAX_SOUND // array.shape[1]].astype(np.float32))
    samples /= max(1.0, float(np.abs(samples).max(initial=0)), 32768.0 if array.dtype == np.int16 else 0)
    if samples.shape[1] > _MOST_PLAYED_CHANNELS:
        samples = samples.mean(1, keepdims=True)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        writer.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())
    return file.getvalue()
