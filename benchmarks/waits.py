"""A source that waits rather than computes, for as long as its machine's SLOWNESS says."""

import os
import time

import numpy as np


class Waits:
    def __len__(self):
        return 10**6

    def __getitem__(self, id):
        time.sleep(0.004 * float(os.environ.get("SLOWNESS", 1)))
        return np.full(4096, id % 251, np.uint8)
