"""SPDL, with threads in the trainer's process. The system's FFmpeg decodes, crops, resizes and flips in one call."""

import random

import numpy as np
import spdl.io
from common import JOB, WORKERS, crop_box, drive, files
from spdl.pipeline import PipelineBuilder

FILES = files()


def ids():
    while True:
        yield from random.sample(range(len(FILES)), len(FILES))


def decode(id):
    packets = spdl.io.demux_image(FILES[id])
    top, left, rows, columns = crop_box(packets.codec.height, packets.codec.width)
    steps = [f"crop={columns}:{rows}:{left}:{top}", "scale=224:224:flags=bilinear"]
    steps += ["hflip"] if random.random() < 0.5 else []
    return spdl.io.decode_packets(packets, filter_desc=",".join([*steps, "format=pix_fmts=rgb24"])), id


def collate(samples):
    frames, ids = zip(*samples, strict=True)
    return spdl.io.to_numpy(spdl.io.convert_frames(list(frames))), np.array(ids)


builder = PipelineBuilder().add_source(ids()).pipe(decode, concurrency=WORKERS).aggregate(JOB.batch).pipe(collate)
pipeline = builder.add_sink(4).build(num_threads=WORKERS, max_failures=0)
with pipeline.auto_stop():
    drive(pipeline)
