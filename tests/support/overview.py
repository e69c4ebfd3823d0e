"""Streams and trainers for the tests of what the service tells about its streams."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchwell import Loader

CODE = Path(__file__).with_name("overview_code.py")


def code(name, **args):
    """A stream over one of overview_code.py's datasets."""
    return {"source": {"type": "dataset", "call": f"{CODE}:{name}", "args": args, "deterministic": True}}


@contextlib.contextmanager
def is_reading(url, gate):
    """A trainer reads an epoch. It is held up until the block ends, which opens the gate."""
    with ThreadPoolExecutor() as pool, Loader(url) as loader:
        epoch = pool.submit(list, loader)
        try:
            yield
        finally:
            gate.touch()
        assert epoch.result()


@contextlib.contextmanager
def training_and_validating(url, step=0.03):
    """One thread takes turns with an epoch of `train`, whose steps take time, and one of `val`."""
    stop = threading.Event()

    def run():
        with Loader(url, "train") as train, Loader(url, "val") as val:
            while not stop.is_set():
                any(stop.wait(step) for _ in train)
                any(stop.is_set() for _ in val)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run)
        try:
            yield
        finally:
            stop.set()
        running.result()


@contextlib.contextmanager
def training(url, stream, step=0.0, **options):
    stop = threading.Event()

    def train():
        with Loader(url, stream, **options) as loader:
            while not stop.is_set():
                any(stop.wait(step) for _ in loader)

    (thread := threading.Thread(target=train)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
