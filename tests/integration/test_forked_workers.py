"""Workers that are forked from a launcher, with the libraries that are known to break after a fork."""

import subprocess
import sys

import h5py
import numpy as np

from support.service import frames

CODE = """
import cv2
import h5py
import numpy as np
import s3fs
import torch

FILE = h5py.File("rows.h5")
FILESYSTEM = s3fs.S3FileSystem(anon=True, endpoint_url="http://127.0.0.1:9")  # starts its thread, and connects nowhere
SPLIT = torch.randperm(40).tolist()


class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, id):
        assert FILESYSTEM.loop.is_running() and not torch.cuda._is_in_bad_fork()
        image = cv2.GaussianBlur(cv2.resize(FILE["image"][SPLIT[id]], (300, 300)), (9, 9), 2)
        return image, cv2.randn(np.zeros(3), 0, 1), torch.rand(64, 64) @ torch.rand(64, 2)
"""


def test_forked_workers_give_the_bytes_of_a_lone_one_and_share_its_libraries(serve, tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("image", data=np.random.default_rng(0).random((40, 28, 28), np.float32), compression="gzip")
    (tmp_path / "rows.py").write_text(CODE)
    streams, epochs, private = {"s": {"source": {"type": "dataset", "call": "rows.py:Rows"}, "batch_size": 8}}, [], []
    for workers in (1, 3):
        served = serve(streams, workers=workers, env={"AWS_EC2_METADATA_DISABLED": "true"})
        epochs.append([frame.bytes for frame in frames(served.get("/v1/streams/s/batches?epochs=2"))])
        private.append(max(sum(part.private_dirty for part in each.memory_maps()) for each in served.workers()))
    assert epochs[0] == epochs[1] and len(epochs[0]) == 11
    assert private[1] < 0.7 * private[0]


def test_local_finds_the_libraries_of_a_scripts_own_dataset():
    script = """
import batchwell, psutil, torch

class Noise:
    def __len__(self): return 8
    def __getitem__(self, id): return torch.rand(2)

def private(workers):
    with batchwell.local(Noise(), 2, workers=workers) as loader:
        rows = [batch.tolist() for batch in loader]
        forks = psutil.Process(loader.service.pid).children()
        return rows, max(sum(part.private_dirty for part in each.memory_maps()) for each in forks)

(rows, alone), (same, forked) = private(1), private(2)
assert rows == same and forked < 0.7 * alone, (alone, forked)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
