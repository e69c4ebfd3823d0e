"""Throughput from several replicas, and what a slow one costs the others."""

import contextlib
import os
from pathlib import Path
from unittest.mock import patch

import harness

CONFIG = harness.one_stream({"type": "dataset", "call": f"{Path(__file__).with_name('waits.py')}:Waits"}, batch_size=16)


def rate(slownesses, seconds):
    with contextlib.ExitStack() as stack:
        urls = []
        for slowness in slownesses:
            with patch.dict(os.environ, SLOWNESS=str(slowness)):
                urls.append(stack.enter_context(harness.serve(CONFIG)).url)
        return harness.in_own_process(harness.pull, urls, seconds)


def scaling(given):
    fleets = {"4 replicas": [1] * 4, "1 replica": [1]}
    harness.compare(
        "replicas of 2 workers", {name: lambda f=f: rate(f, given.seconds) for name, f in fleets.items()}, given.rounds
    )


def straggler(given):
    fleets = {"3, and one at a tenth of the speed": [1, 10, 1, 1], "3 replicas": [1] * 3}
    harness.compare(
        "a slow replica", {name: lambda f=f: rate(f, given.seconds) for name, f in fleets.items()}, given.rounds
    )


if __name__ == "__main__":
    harness.run_parts(harness.arguments(__doc__), scaling, straggler)
