"""Ranks train while workers are killed and stopped, connections are cut and the service is restarted.

What they received must equal, by digest, what an undisturbed service gives.
"""

import argparse
import contextlib
import hashlib
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import batchwell
import harness
from relay import Relay

RANKS = 4
DATASET = """
import random, time
import numpy as np

class Data:
    def __len__(self):
        return 1003

    def __getitem__(self, id):
        if id % 250 == 17:
            raise ValueError("a bad sample")
        time.sleep(0.0005)
        return {"id": id, "draw": random.random(), "noise": np.random.randint(0, 256, 4000 + id * 40, np.uint8)}
"""
CONFIG = """
[server]
memory = "8MiB"
sample_timeout = "1s"
grace = "1s"

[streams.train]
source = { type = "dataset", call = "chaos_data.py:Data" }
batch_size = 8
ragged = ["noise"]
on_error = "skip"
"""


class Rank:
    def __init__(self, url, rank):
        self.loader = batchwell.Loader(url, rank=rank, world_size=RANKS, transport=("http", "ws")[rank % 2])
        self.steps, self.digest, self.stepped = 0, hashlib.sha256(), threading.Event()

    def train(self, more):
        with self.loader as loader:
            for batch in itertools.takewhile(lambda _: more(self), harness.epochs(loader)):
                for part in (repr(loader.info).encode(), batch["id"], batch["draw"], *batch["noise"]):
                    self.digest.update(part)
                self.steps += 1
                self.stepped.set()


class Chaos(contextlib.ExitStack):
    def __init__(self, config, chance):
        super().__init__()
        self.config, self.chance, self.port = config, chance, 0
        self._start()
        self.relay = self.enter_context(Relay(self.port))

    def _start(self):
        flags = ("--port", self.port, "--workers", self.chance.randint(1, 3))
        self.process, url = self.enter_context(harness.command_line_service(self.config, *flags))
        self.port = int(url.rpartition(":")[2])

    def _signal_a_worker(self, method):
        """False if there was none to hit."""
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            running = [p for p in psutil.Process(self.process.pid).children() if p.status() in ("running", "sleeping")]
            method(self.chance.choice(running))
            return True
        return False

    def kill_worker(self):
        return self._signal_a_worker(psutil.Process.kill)

    def stop_worker(self):
        return self._signal_a_worker(psutil.Process.suspend)

    def cut_connections(self):
        return self.relay.cut() > 0

    def kill_service(self):
        self.process.kill()
        return self._restart()

    def terminate_service(self):
        self.process.terminate()
        return self._restart()

    def _restart(self):
        self.process.wait()
        self._start()
        return True


FAULTS = ["kill_worker", "stop_worker", "cut_connections", "kill_service", "terminate_service"]


def run(faults, seed):
    """The faults that landed, the steps of each rank, and the digests with and without the faults."""
    chance, landed, done = random.Random(seed), Counter(), threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RANKS) as pool:
        config = Path(folder, "chaos.toml")
        config.write_text(CONFIG)
        Path(folder, "chaos_data.py").write_text(DATASET)
        with Chaos(config, chance) as chaos:
            ranks = [Rank(chaos.relay.url, rank) for rank in range(RANKS)]
            training = [pool.submit(rank.train, lambda rank: not done.is_set()) for rank in ranks]
            try:
                while landed.total() < faults and not any(future.done() for future in training):
                    for _ in range(chance.randint(1, 12)):  # the faults land between, and in, real work
                        (rank := chance.choice(ranks)).stepped.clear()
                        rank.stepped.wait(5)
                    unseen = [fault for fault in FAULTS if not landed[fault]]
                    fault = unseen[0] if unseen else chance.choices(FAULTS, [8, 3, 7, 1, 1])[0]
                    landed[fault] += getattr(chaos, fault)()
            finally:
                done.set()
            for future in training:
                future.result()
        with harness.command_line_service(config, "--port", 0, "--workers", 2) as (_, url):
            calm = [Rank(url, rank) for rank in range(RANKS)]
            list(pool.map(lambda ours, theirs: ours.train(lambda _: ours.steps < theirs.steps), calm, ranks))
    digests = ([rank.digest.hexdigest() for rank in group] for group in (ranks, calm))
    return landed, [rank.steps for rank in ranks], *digests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    given, started = parser.parse_args(), time.monotonic()
    landed, steps, disturbed, calm = run(given.faults, given.seed)
    print(f"{landed.total()} faults in {time.monotonic() - started:.0f} s: {dict(landed)}; steps by rank: {steps}")
    print("digests are equal" if disturbed == calm else f"DIGESTS DIFFER: {disturbed} {calm}")
    raise SystemExit(disturbed != calm)


if __name__ == "__main__":
    main()
