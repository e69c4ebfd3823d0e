"""What each loader's script shares: its job, the work as OpenCV does it, and the timing. It needs only NumPy."""

import json
import math
import os
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

JOB = SimpleNamespace(**json.loads(os.environ["JOB"]))
WORKERS = 2
WARM_UP = 3.0
CHECKED = 3  # batches


def files():
    return sorted(map(str, Path(JOB.path).rglob("*.jpg")))


def crop_box(height, width, chance=random):
    """torchvision's random resized crop."""
    for _ in range(10):
        area, aspect = (
            height * width * chance.uniform(0.08, 1),
            math.exp(chance.uniform(math.log(3 / 4), math.log(4 / 3))),
        )
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if rows <= height and columns <= width:
            return chance.randint(0, height - rows), chance.randint(0, width - columns), rows, columns
    return 0, 0, height, width


def with_opencv(data):
    """As fast as it goes: plain bilinear, which aliases, and for phone photos the area filter that its docs advise."""
    import cv2

    cv2.setNumThreads(0)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    if JOB.work == "phone":
        return np.ascontiguousarray(cv2.resize(image, (341, 256), interpolation=cv2.INTER_AREA)[16:240, 58:282])
    top, left, rows, columns = crop_box(*image.shape[:2])
    image = cv2.resize(image[top : top + rows, left : left + columns], (224, 224))
    return cv2.flip(image, 1) if random.random() < 0.5 else image


def stored():
    """The tensors or the rows, as something to index."""
    if JOB.work == "tensors":
        return np.load(JOB.path, mmap_mode="r")
    import h5py

    return h5py.File(JOB.path)["image"]


class Samples:
    """Each with its id. A file is opened by the process that reads it."""

    def __init__(self):
        self.files, self.rows = files() if JOB.work in ("photos", "phone") else None, None

    def __len__(self):
        return JOB.samples

    def __getitem__(self, id):
        if self.files:
            return with_opencv(Path(self.files[id]).read_bytes()), id
        self.rows = stored() if self.rows is None else self.rows
        return np.array(self.rows[id]), id


def for_ever(epoch):
    while True:
        yield from epoch


def drive(batches):
    """Takes (images, ids) as a trainer would, and tells compare.py when the timed part starts and stops."""
    batches, seen, started = iter(batches), 0, None
    if JOB.epochs:
        while seen < JOB.epochs * JOB.samples:
            seen += len(next(batches)[1])
        return _tell(0)
    while not started or time.perf_counter() - started < WARM_UP or seen < JOB.warm_samples:
        seen, started = seen + len(next(batches)[1]), started or time.perf_counter()
    images, ids = zip(*(map(np.array, next(batches)) for _ in range(CHECKED)), strict=True)
    np.savez(JOB.out, images=np.concatenate(images), ids=np.concatenate(ids))
    _tell(0)
    seen, started = 0, time.perf_counter()
    while (took := time.perf_counter() - started) < JOB.seconds:
        seen += len(next(batches)[1])
    return _tell(seen / took)


def _tell(rate):
    print(f"benchmark: {rate}", flush=True)
    sys.stdin.readline()
