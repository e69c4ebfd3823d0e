"""Reading the epochs of a bucketed stream in the test's own process."""

import io
import itertools

import numpy as np

from batchwell._wire.address import Address, Position, Series
from batchwell_workers.batches.encode import encode
from batchwell_workers.pipeline.protocols import BuildHooks
from support.service import Frame


def epoch_of(stream, epoch=0, rank=0, world_size=1, last="keep", shuffle=True):
    series = Series(stream.samples, None, rank, world_size, 0, shuffle, last)
    hooks = BuildHooks(1 << 30, lambda id: None, stream.bad.append)
    frames = []
    for step in range(series.steps):
        built = encode(stream.stream.build(Address(series, Position(epoch, step * world_size)), hooks), "frame")
        built.write(out := np.full(built.size, 0xAB, np.uint8))
        frames.append(Frame(io.BytesIO(out.tobytes()).read))
    return frames


def ids_of(frames):
    return [frame.header["ids"] for frame in frames]


def flat(frames):
    return sorted(itertools.chain.from_iterable(ids_of(frames)))
