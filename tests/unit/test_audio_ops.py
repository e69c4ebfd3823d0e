"""The ops on waveforms and spectrograms. tests/integration compares `log_mel` with Whisper's."""

import numpy as np
import pytest

from batchwell import ConfigError, SampleError
from support.audio import clip_folder, decoded, encoded, sound, write
from support.inline import Inline

CLIP = decoded(encoded(sound(1)))


@pytest.fixture
def run(tmp_path):
    """Gives a field of one clip after some ops, in each of several epochs."""
    write(tmp_path / "a.flac", sound(1))

    def run(*ops, field="audio", epochs=40):
        stream = Inline("audio", tmp_path / "a.flac", ops)
        assert stream.encoded(epoch=3) == stream.encoded(epoch=3)
        return [stream.all(epoch=epoch)[field][0] for epoch in range(epochs)]

    return run


def decibels(one, other):
    return 10 * np.log10(np.square(one).sum() / np.square(other).sum())


def test_time_crop(run):
    windows = np.lib.stride_tricks.sliding_window_view(CLIP, 8)
    crops = run({"op": "time_crop", "seconds": 0.25})
    starts = [int(np.flatnonzero((windows == crop[:8]).all(1))[0]) for crop in crops]
    assert all(np.array_equal(crop, CLIP[at : at + 4000]) for crop, at in zip(crops, starts, strict=True))
    assert min(starts) < 2000 and max(starts) > 10000
    assert np.array_equal(run({"op": "time_crop", "seconds": 0.5, "crop": "center"})[0], CLIP[4000:12000])
    assert np.array_equal(run({"op": "time_crop", "seconds": 1.5})[0], np.pad(CLIP, (0, 8000)))
    assert np.array_equal(run({"op": "time_crop", "seconds": 1.5, "pad": False})[0], CLIP)


def test_a_crop_is_stacked_and_clips_are_ragged(tmp_path):
    assert Inline("audio", clip_folder(tmp_path, 3), [{"op": "time_crop", "seconds": 0.1}]).all()["audio"].shape == (
        3,
        1600,
    )
    assert list(map(len, Inline("audio", tmp_path, [{"op": "gain"}]).all()["audio"])) == [1600, 3200, 2400]


def test_gain(run):
    found = [decibels(samples, CLIP) for samples in run({"op": "gain", "db": [-10, 2]})]
    assert -10 <= min(found) < -8 and 0 < max(found) <= 2
    assert 10 < sum(np.array_equal(samples, CLIP) for samples in run({"op": "gain", "p": 0.5})) < 30


def test_speed_changes_length_and_pitch(tmp_path):
    write(tmp_path / "a.wav", np.sin(2 * np.pi * 1000 * np.arange(9900) / 16000) / 2)
    stream = Inline("audio", tmp_path, [{"op": "speed"}])
    clips = [stream.all(epoch=epoch)["audio"][0] for epoch in range(20)]
    pitches = {len(clip): round(np.abs(np.fft.rfft(clip, 16000)).argmax()) for clip in clips}
    assert pitches == {11000: 900, 9900: 1000, 9000: 1100}


def test_white_noise_has_the_ratio_asked_for(run):
    noises = [samples - CLIP for samples in run({"op": "add_noise", "snr": [5, 15]})]
    ratios = [decibels(CLIP, noise) for noise in noises]
    assert 5 <= min(ratios) < 7 and 13 < max(ratios) <= 15 and noises[0].dtype == np.float32
    assert abs(np.corrcoef(noises[0], noises[1])[0, 1]) < 0.05 > abs(np.corrcoef(noises[0][1:], noises[0][:-1])[0, 1])
    assert decibels(CLIP, run({"op": "add_noise", "snr": 3})[0] - CLIP) == pytest.approx(3, abs=1e-3)


def test_recorded_noise(run, tmp_path):
    for name, hertz, seconds in (("long", 500, 3), ("short", 3000, 0.2)):
        write(
            tmp_path / "noise" / f"{name}.wav", np.sin(2 * np.pi * hertz * np.arange(seconds * 8000) / 8000) / 2, 8000
        )
    op = {"op": "add_noise", "snr": 10, "path": str(tmp_path / "noise")}
    noises = [samples - CLIP for samples in run(op)]
    assert {int(np.abs(np.fft.rfft(noise)).argmax()) for noise in noises} == {500, 3000}
    assert decibels(CLIP, noises[0]) == pytest.approx(10, abs=1e-3)
    before = Inline("audio", tmp_path / "a.flac", [op]).fingerprint
    write(tmp_path / "noise" / "short.wav", b"")
    assert Inline("audio", tmp_path / "a.flac", [op]).fingerprint != before
    with pytest.raises(ConfigError, match="the noise .*short.wav cannot be used: the file is empty"):
        run(op)


def test_log_mel_shapes_and_padding(run, tmp_path):
    (plain,) = run({"op": "log_mel"}, field="input_features", epochs=1)
    found = Inline("audio", tmp_path, [{"op": "log_mel", "seconds": 3, "time_last": True}]).all()
    assert plain.shape == (100, 80) and found["input_features"].shape == (1, 80, 300) and "audio" not in found
    assert np.allclose(found["input_features"][0].T[:98], plain[:98]) and found["input_features_length"] == [100]
    assert "audio" in Inline("audio", tmp_path, [{"op": "log_mel", "keep": True}]).all()
    with pytest.raises(SampleError, match="a.flac.*1.00 s, over seconds = 0.5"):
        run({"op": "log_mel", "seconds": 0.5})


@pytest.mark.parametrize("time_last", [False, True])
def test_spec_augment_masks_bands_and_real_frames(run, time_last):
    mel = {"op": "log_mel", "seconds": 4, "time_last": time_last}
    (plain,) = run(mel, field="input_features", epochs=1)
    widths = []
    for masked in run(
        mel, {"op": "spec_augment", "value": 9, "frequency_masks": 1, "time_masks": 1}, field="input_features"
    ):
        assert np.array_equal(masked[masked != 9], plain[masked != 9])
        is_masked = (masked.T if time_last else masked) == 9
        bands, frames = is_masked[:100].all(0), is_masked[:100].all(1)
        assert np.array_equal(is_masked[:100], bands | frames[:, None]) and not is_masked[100:].any()
        widths.append((bands.sum(), frames.sum()))
    assert (np.max(widths, 0) <= (27, 20)).all() and (np.max(widths, 0) >= (23, 17)).all()


def test_spec_augment_passes_over_padding_on_the_left(run):
    ops = {"op": "log_mel"}, {"op": "pad", "field": "input_features", "length": 300, "side": "left"}
    masked = np.array(run(*ops, {"op": "spec_augment", "value": 9}, field="input_features")) == 9
    assert masked[:, 200:].any() and not masked[:, :200].any()


def test_pad_takes_several_fields(tmp_path):
    ops = [{"op": "log_mel", "keep": True}, {"op": "pad", "field": ["audio", "input_features"], "multiple": 7}]
    found = Inline("audio", clip_folder(tmp_path, 2), ops).all()
    assert (found["audio"].shape, found["input_features"].shape) == ((2, 2401), (2, 21, 80))
    assert (found["audio_length"].tolist(), found["input_features_length"].tolist()) == ([1600, 2400], [10, 15])
    assert not found["audio"][0, 1600:].any() and not found["input_features"][0, 10:].any()


def test_the_draws_are_pinned(run):
    ops = {"op": "speed"}, {"op": "time_crop", "seconds": 0.5}, {"op": "gain"}, {"op": "add_noise"}
    assert [float(samples[100]) for samples in run(*ops, epochs=4)] == pytest.approx(
        [0.487, -0.1422, 0.124, 0.6584], abs=2e-4
    )


def test_other_sources_need_floats_and_a_rate(tmp_path):
    np.savez(tmp_path / "a.npz", audio=np.ones((2, 800), np.float32), pcm=np.ones((2, 800), np.int16))
    assert Inline(None, tmp_path, [{"op": "time_crop", "seconds": 0.01, "rate": 8000}]).all()["audio"].shape == (2, 80)
    with pytest.raises(ConfigError, match="needs the audio's sample rate"):
        Inline(None, tmp_path, [{"op": "log_mel"}]).all()
    with pytest.raises(ConfigError, match="int16 .800,.. Audio is floats"):
        Inline(None, tmp_path, [{"op": "gain", "field": "pcm"}]).all()
