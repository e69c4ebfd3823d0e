"""One trainer and 32 workers, on samples that only sleep, so that it runs on any number of cores."""

import time
from functools import partial

import batchwell
import harness

WORKERS, SLEEP, BATCH = 32, 0.02, 32


class Sleeping:
    def __len__(self):
        return 1_000_000

    def __getitem__(self, id):
        time.sleep(SLEEP)
        return id


def loader_for(**keys):
    return batchwell.local(Sleeping(), BATCH, workers=WORKERS, **keys)


def rate(seconds, **keys):
    with loader_for(**keys) as loader:
        return harness.rate(map(len, loader), seconds)


def first_batches(epochs=5):
    """Milliseconds from asking for a new position to its first batch, with the workers idle."""
    waits = []
    with loader_for() as loader:
        for epoch in range(epochs):
            started = time.perf_counter()
            loader[epoch * len(loader)]
            waits.append((time.perf_counter() - started) * 1000)
    return sorted(waits)[epochs // 2]


def main():
    given = harness.arguments(__doc__).parse_args()
    print(harness.machine())
    contenders = {
        "default settings": partial(rate, given.seconds),
        "queue = 8": partial(rate, given.seconds, queue=8),
        "the ideal rate": lambda: WORKERS / SLEEP,
    }
    harness.compare(f"{WORKERS} workers on samples that sleep {SLEEP * 1000:.0f} ms", contenders, given.rounds)
    waits = {"rows shared by the workers": first_batches, "one worker's time": lambda: BATCH * SLEEP * 1000}
    harness.compare("the wait for one batch", waits, 1, "ms")


if __name__ == "__main__":
    main()
