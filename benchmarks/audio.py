"""Audio beside Lhotse: the padding of buckets, the rate on FLAC with resampling, and a resume. It needs lhotse."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr

import batchwell
import data
import harness

RATE, BUDGET = 16_000, 200  # the budget is in seconds
CLIPS = 600


def lengths_of(shape):
    rng = np.random.default_rng(0)
    seconds = rng.uniform(1, 30, 20_000) if shape == "uniform" else rng.lognormal(1.9, 0.65, 20_000).clip(1, 30)
    return (seconds * RATE).astype(np.int64)


def cuts_of(lengths):
    from lhotse import CutSet, MonoCut

    return CutSet.from_cuts(MonoCut(str(id), 0, length / RATE, 0) for id, length in enumerate(lengths.tolist()))


def sampler_of(cuts, buckets=30):
    """As Lhotse's own recipes for speech recognition set it up."""
    from lhotse.dataset import DynamicBucketingSampler

    return DynamicBucketingSampler(cuts, max_duration=BUDGET, num_buckets=buckets, shuffle=True, buffer_size=20_000)


def lengths_stream(given, shape):
    def make(out):
        out.write_text("".join(json.dumps({"length": length}) + "\n" for length in lengths_of(shape).tolist()))

    source = {"path": str(data.made(given.data / f"lengths-{shape}.jsonl", make))}
    return harness.one_stream(source, buckets={"by": "length", "budget": BUDGET * RATE})


def padding(given):
    print(f"\n{'20,000 clips, a budget of 200 s':40} batches  padding  audio / budget  largest padded / budget")
    for shape in ("uniform", "skewed"):
        lengths = lengths_of(shape)
        with harness.serve(lengths_stream(given, shape)) as service, batchwell.Loader(service.url) as loader:
            epochs = {"batchwell": [batch["length"] for batch in loader]}
        for buckets in (10, 30, 60):
            batches = sampler_of(cuts_of(lengths), buckets)
            epochs[f"Lhotse, {buckets} buckets"] = [lengths[[int(cut.id) for cut in batch]] for batch in batches]
        for name, batches in epochs.items():
            assert sum(map(len, batches)) == len(lengths)
            padded, room = [len(batch) * batch.max() for batch in batches], BUDGET * RATE
            print(
                f"  {shape:8} {name:29} {len(batches):7,}  {1 - lengths.sum() / sum(padded):7.1%}  "
                f"{lengths.sum() / len(batches) / room:14.1%}  {max(padded) / room:23.1%}"
            )


def resume(given):
    print("\nFrom a saved state to the next batch of 20,000 clips, without their audio")
    with harness.serve(lengths_stream(given, "uniform")) as service:
        for steps in (10, 1500):
            with batchwell.Loader(service.url) as loader:
                started = time.perf_counter()
                loader.load_state_dict(loader.state_dict() | {"epoch": 1, "offset": steps})
                next(iter(loader))
                ours = time.perf_counter() - started
            sampler, resumed = (sampler_of(cuts_of(lengths_of("uniform"))) for _ in range(2))
            list(itertools.islice(sampler, steps))
            started = time.perf_counter()
            resumed.load_state_dict(sampler.state_dict())
            next(iter(resumed))
            print(f"  after {steps:5,} batches: batchwell {ours:.3f} s, Lhotse {time.perf_counter() - started:.3f} s")


def corpus(given, rate):
    """Clips of 1 to 30 s as 16-bit FLAC, cut from the recordings in a folder."""

    def make(out):
        out.mkdir()
        paths = sorted(path for path in given.sounds.rglob("*") if path.suffix in (".wav", ".flac", ".ogg", ".oga"))
        read = (soundfile.read(path, dtype="float32", always_2d=True) for path in paths)
        sound = np.concatenate([soxr.resample(samples.mean(1), own, rate) for samples, own in read])
        rng = np.random.default_rng(0)
        for at, length in enumerate((lengths_of("uniform")[:CLIPS] * rate // RATE).tolist()):
            clip = sound.take(rng.integers(len(sound)) + np.arange(length), mode="wrap")
            soundfile.write(out / f"{at}.flac", clip.clip(-1, 1), rate)

    return data.made(given.data / f"flac-{given.sounds.resolve().name}-{rate}", make)


def speech(folder):
    source = {"type": "audio", "path": str(folder), "rate": RATE}
    buckets = {"by": "audio", "budget": BUDGET * RATE}
    return harness.one_stream(source, ops=[{"op": "pad", "field": "audio"}], buckets=buckets)


class Waveforms:
    def __getitem__(self, cuts):
        from lhotse.dataset import AudioSamples

        return AudioSamples()(cuts)


def lhotse_batches(folder, backend):
    """Yield an epoch's lengths at a time, for ever."""
    import lhotse
    from torch.utils.data import DataLoader

    lhotse.set_current_resampling_backend(backend)
    cuts = lhotse.CutSet.from_manifests(lhotse.RecordingSet.from_dir(folder, "*.flac")).resample(RATE).to_eager()
    sampler = sampler_of(cuts, 10)
    # This process was spawned, which would make the DataLoader spawn its workers too. On Linux it usually forks them.
    options = {"num_workers": harness.WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Waveforms(), None, sampler=sampler, **options)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield (lengths for _, lengths in loader)


def our_batches(folder, transport):
    with harness.serve(speech(folder)) as service, batchwell.Loader(service.url, transport=transport) as loader:
        while True:
            yield (batch["audio_length"] for batch in loader)


def seconds_of_audio(epochs, folder, option, seconds):
    batches = itertools.chain.from_iterable(source := epochs(folder, option))
    found = harness.rate((int(lengths.sum()) / RATE for lengths in batches), seconds)
    source.close()
    return found


def cold_epoch(epochs, folder, option):
    """Return the seconds from nothing stored to the first batch, and to the last."""
    shutil.rmtree(os.environ["BATCHWELL_CACHE_DIR"], ignore_errors=True)
    started, source = time.perf_counter(), epochs(folder, option)
    times = [time.perf_counter() - started for _ in next(source)]
    source.close()
    return times[0], times[-1]


def rates(given):
    ways = {"batchwell, through memory": (our_batches, "auto"), "batchwell, HTTP": (our_batches, "http")}
    ways |= {"Lhotse, resampling with SoX": (lhotse_batches, "sox"), "Lhotse": (lhotse_batches, "default")}
    for rate in (44_100, 48_000):
        folder = corpus(given, rate)

        def contender(epochs, option, folder=folder):
            return lambda: harness.in_own_process(seconds_of_audio, epochs, folder, option, given.seconds)

        contenders = {name: contender(*way) for name, way in ways.items()}
        harness.compare(f"FLAC at {rate} Hz, to {RATE} Hz", contenders, given.rounds, "s of audio/s")
    for name, (epochs, option) in ways.items():
        first, last = harness.in_own_process(cold_epoch, epochs, folder, option)
        print(f"  {name:38} from a cold start: first batch {first:.1f} s, whole epoch {last:.1f} s")


if __name__ == "__main__":
    parser = harness.arguments(__doc__)
    parser.add_argument("sounds", type=Path, help="any folder of real .wav, .flac or .ogg files")
    harness.run_parts(parser, padding, resume, rates)
