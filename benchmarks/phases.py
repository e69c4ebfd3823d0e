"""What a step of a mix costs after 100 phases over 1,000 children, beside its first step. Also a snapshot's size."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import batchwell
from batchwell_workers.snapshots.lock_file import pack_files

CHILDREN, PHASES, ROWS, STEPS_A_PHASE, REPEATS = 1000, 100, 256, 1000, 60


def seconds(loader: batchwell.Loader, step: int) -> float:
    started = time.perf_counter()
    loader[step]
    return time.perf_counter() - started


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), np.arange(100_000))
        streams = {f"c{at}": {"source": {"type": "arrays", "path": str(path)}} for at in range(CHILDREN)}
        weights = rng.integers(1, 100, (PHASES + 1, CHILDREN)).tolist()
        phases = [
            {"at": at * STEPS_A_PHASE * ROWS, "streams": dict(zip(streams, own, strict=True))}
            for at, own in enumerate(weights)
        ]
        streams["mix"] = {"source": {"type": "mix", "samples": 10**9, "phases": phases}}
        with (
            batchwell.serve({"streams": streams}, workers=1) as service,
            batchwell.Loader(service.url, "mix", batch_size=ROWS) as loader,
        ):
            timed = functools.partial(seconds, loader)
            # Each step is asked for once, and never after its predecessor, so none is cached or built ahead.
            pairs = [(timed(2 * at), timed(PHASES * STEPS_A_PHASE + 2 * at)) for at in range(REPEATS)]
    first, late = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"first phase: {first * 1e3:.1f} ms; after {PHASES} phases: {late * 1e3:.1f} ms; ratio {late / first:.2f}")
    names = [f"n{at // 1000:08}/n{at // 1000:08}_{id}.JPEG" for at, id in enumerate(rng.integers(0, 10**5, 10**6))]
    packed = pack_files(sorted(names), rng.integers(20_000, 300_000, len(names)).tolist(), [1] * len(names))
    print(f"a snapshot's list of {len(names):,} files: {len(packed) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
