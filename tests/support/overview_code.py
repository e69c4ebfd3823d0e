"""User code for the tests of what the service tells about its streams."""

import os
import time
from pathlib import Path

import numpy as np

from batchwell import SampleError


def wait_for(gate):
    while not Path(gate).exists():
        time.sleep(0.01)


class Documents:
    """Documents of 1 to 7 tokens. The one `at` waits until the file `gate` exists, and the `bad` ones raise."""

    def __init__(self, n, gate=None, at=0, bad=()):
        self.n, self.gate, self.at, self.bad = n, gate, at, bad

    def __len__(self):
        return self.n

    def __getitem__(self, id):
        if self.gate and id % 500 == 0:
            time.sleep(0.11)  # a worker reports its progress at most ten times a second
        if self.gate and id == self.at:
            wait_for(self.gate)
        if id in self.bad:
            raise ValueError("broken on purpose")
        return {"tokens": np.arange(1, id % 7 + 2)}


class Gate:
    def __init__(self, gate):
        self.gate = gate

    def __call__(self, sample):
        wait_for(self.gate)
        return sample


class MostlyBad(Documents):
    def __getitem__(self, id):
        if id >= 10:
            raise SampleError(f"row {id} is <img src=x onerror=alert(1)>&amp;")  # quick, since it gets no traceback
        return super().__getitem__(id)


def refuse_row_3(sample):
    if sample["n"] == 3:
        raise ValueError("a reason with\r4\u20285\x856 other line breaks")
    return sample


def crash_on_row_3(sample):
    return os._exit(1) if sample["n"] == 3 else sample


def hang_on_row_3(sample):
    return time.sleep(3600) if sample["n"] == 3 else sample
