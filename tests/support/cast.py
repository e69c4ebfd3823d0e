"""User code for the tests, well behaved and otherwise. Workers import it; the tests do not."""

import ctypes
import io
import itertools
import os
import random
import subprocess
import sys
import time
import zlib
from collections import namedtuple
from pathlib import Path

import numpy as np
from PIL import Image


class Numbers:
    """Knows its id, draws from both global generators, and can be made large or slow."""

    def __init__(self, n=103, size=0, delay=0.0, calls=None):
        self.n, self.size, self.delay, self.calls = n, size, delay, calls

    def __len__(self):
        return self.n

    def __getitem__(self, id):
        if self.calls:
            with open(self.calls, "a") as file:
                file.write(f"{id}\n")
        if self.delay:
            time.sleep(self.delay)
        sample = {"id": id, "python": random.random(), "numpy": np.random.random()}
        return sample | ({"fill": np.full(self.size, id % 251, np.uint8)} if self.size else {})


class Faulty(Numbers):
    """Does `fault` at the ids `at`: always, or with `marker` only `times` times."""

    def __init__(self, fault, at=(17,), marker=None, times=1, **options):
        super().__init__(**options)
        self.fault, self.at, self.marker, self.times = fault, at, marker, times

    def __getitem__(self, id):
        if id in self.at and self._is_due():
            globals()[self.fault]()
        return super().__getitem__(id)

    def _is_due(self):
        if not self.marker:
            return True
        with open(self.marker, "a") as file:
            file.write("x")
        return Path(self.marker).stat().st_size <= self.times


def leave():
    os._exit(1)


def segfault():
    ctypes.string_at(0)


def hang():
    time.sleep(3600)


def hang_with_the_gil():
    while True:  # the signal that asks for a stack ends one sleep
        ctypes.PyDLL(None).sleep(3600)


def complain():
    raise ValueError("a bad sample")


def stop_iteration():
    raise StopIteration


def call_exit():
    sys.exit(3)


def be_cancelled():
    sys.stderr = io.StringIO()  # the tests take a traceback in the log for a fault of the service
    raise BaseException


def lose_the_network():
    try:
        raise ConnectionResetError("the storage went away")
    except OSError as error:
        raise RuntimeError("a library's own wrapper") from error


def fork_and_leave():
    if os.fork() == 0:
        time.sleep(3600)  # holding the worker's channel open
    os._exit(1)


class Gated(Numbers):
    """The ids `at` wait until the file `gate` exists, and say so by making `gate`.reached."""

    def __init__(self, gate, at=(0,), **options):
        super().__init__(**options)
        self.gate, self.at = Path(gate), at

    def __getitem__(self, id):
        while id in self.at and not self.gate.exists():
            self.gate.with_suffix(".reached").write_text(str(os.getpid()))
            time.sleep(0.01)
        return super().__getitem__(id)


class Noisy(Numbers):
    def __init__(self, **options):
        super().__init__(**options)
        print("chatter at start-up")
        self.child = subprocess.Popen(["sleep", "3600"])

    def __getitem__(self, id):
        os.write(1, b"chatter\n")
        return super().__getitem__(id)


class Fragile(Numbers):
    """Does the fault that the file `poison` names in any worker that opens it."""

    def __init__(self, poison):
        super().__init__()
        if Path(poison).exists():
            globals()[Path(poison).read_text() or "leave"]()


Pair = namedtuple("Pair", "left right")


class Nested(Numbers):
    def __getitem__(self, id):
        return {
            "inputs": {"pixels": Image.new("RGB", (4, 2), (id, 0, 0)), 7: Pair(id, [0.5 * id, id % 2 == 0])},
            "name": f"né {id}",
            "blob": bytes([id, 0]),
            "nothing": None,
            "big": np.arange(3, dtype=">i4")[::-1] + np.int32(id),
            "empty": np.zeros((0, 4), np.float32),
            "boxes": np.full((id % 3, 4), id, np.float32) if id % 3 else np.array([]),
            "tokens": list(range(id % 4)),
        }


class Tuples(Numbers):
    def __getitem__(self, id):
        return np.full((2, 2), id, np.uint8), id


class Lone(Numbers):
    def __getitem__(self, id):
        return np.array([id, id])


class Reusing(Numbers):
    """Hands out one buffer again and again."""

    buffer = np.zeros(2, np.int64)

    def __getitem__(self, id):
        self.buffer[:] = id
        return {"x": self.buffer}


class Holding(Numbers):
    """Hands out views of its own data."""

    data = np.arange(103)[:, None]

    def __getitem__(self, id):
        return {"x": self.data[id]}


class Reseeding(Numbers):
    def reseed(self, seed):
        self.own = random.Random(seed)

    def __getitem__(self, id):
        return self.own.random()


class Splitting(Numbers):
    """Draws as it is built."""

    def __init__(self):
        super().__init__()
        self.order = np.random.permutation(103) + random.random()

    def __getitem__(self, id):
        return self.order[id], hash(str(id))


class Clocked(Numbers):
    def __getitem__(self, id):
        return {"id": id, "when": time.time_ns()}


class Surroundings(Numbers):
    def __getitem__(self, id):
        return {"threads": os.environ["OMP_NUM_THREADS"], "token": os.environ.get("BATCHWELL_TOKEN")}


def add_in_place(sample):
    sample["x"] += 1000
    return sample


def jitter(sample, rng):
    return sample | {"jitter": rng.random()}


class Scale:
    def __init__(self, by):
        self.by = by

    def __call__(self, sample):
        return sample | {"id": sample["id"] * self.by}


def forget_to_return(sample):
    sample["id"] = 0


def noise(rng):
    return rng.normal(size=3)


def plain_noise():
    return random.random()


def pad_tokens(samples, rng):
    longest = max(len(sample["tokens"]) for sample in samples)
    tokens = np.array([sample["tokens"] + [-1] * (longest - len(sample["tokens"])) for sample in samples])
    return {"tokens": tokens, "names": [sample["name"] for sample in samples], "mix": rng.random()}


class Many(Numbers):
    def __getitem__(self, id):
        if id == 7:
            complain()
        return {"id": id, "together": 1}

    def __getitems__(self, ids):
        return [self[id] | {"together": len(ids)} for id in ids]


class Counting(Numbers):
    def __getitem__(self, id):
        self.count = getattr(self, "count", 0) + 1
        return {"id": id, "count": self.count}


class Owning(Numbers):
    own = np.random.default_rng(0)

    def __getitem__(self, id):
        return {"id": id, "own": self.own.random()}


def count(worker, workers, n=103, size=0, fault=None):
    for id in itertools.count(worker, workers) if n < 0 else range(worker, n, workers):
        if fault and id == 17:
            globals()[fault]()
        yield {"id": id, "draw": random.random(), "fill": np.full(size, id % 251, np.uint8)}


def count_in_batches(worker, workers):
    for start in range(worker * 7, 70, workers * 7):
        yield np.arange(start, start + 7), {"name": [str(id) for id in range(start, start + 7)]}


def dawdle(sample):
    time.sleep(0.004)
    return sample


def scribble(sample):
    sample["image"] //= 2
    return sample


class DiesWritingTheCache(Numbers):
    """Its first worker is killed between a record's claim and its flag."""

    def __init__(self, marker, **options):
        super().__init__(**options)
        self.marker, self.write, os.pwrite = Path(marker), os.pwrite, self.pwrite

    def pwrite(self, descriptor, data, at):
        if len(data) == self.size and data[0] == 17 and not self.marker.exists():
            self.marker.touch()
            self.write(descriptor, data[:100], at)
            os.kill(os.getpid(), 9)
        return self.write(descriptor, data, at)


def refuse_some(sample):
    """About one sample in five, by its content."""
    leaves = sample.values() if isinstance(sample, dict) else [sample]
    if zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)) % 5 == 0:
        complain()
    return sample


class WaitsForLog(Numbers):
    """Its constructor returns once the service's log, which is its stderr, shows its stack."""

    def __init__(self):
        self.wait_for_own_stack()
        super().__init__()

    def wait_for_own_stack(self):
        while "in wait_for_own_stack" not in Path("/proc/self/fd/2").read_text():
            time.sleep(0.02)


class Meeting:
    """No sample is finished until `workers` processes have each begun one."""

    def __init__(self, folder, workers, bad=()):
        self.folder, self.workers, self.bad = Path(folder), workers, bad

    def __len__(self):
        return 48

    def __getitem__(self, id):
        (self.folder / str(os.getpid())).touch()
        while len(list(self.folder.iterdir())) < self.workers:
            time.sleep(0.01)
        if id in self.bad:
            raise ValueError("broken on purpose")
        return {"id": id, "noise": np.random.rand(3), "text": f"row {id}"}


def refuse_sevenths(sample):
    if sample["x"] % 7 == 2:
        complain()
    return sample


def add_ballast(batch):
    """Makes a batch large enough to go through shared memory."""
    return batch | {"ballast": np.full(2 << 20, batch["input_ids"].sum() % 251, np.uint8)}
