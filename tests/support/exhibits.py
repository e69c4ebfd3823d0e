"""Data sets with the kinds of field that the batch viewer must show."""

import numpy as np

MARKUP = "<img src=x onerror=alert(1)>&amp;"
HUGE_ID = 2**63 - 1


def exhibit(name):
    return {"source": {"type": "dataset", "call": f"{__file__}:{name}"}, "shuffle": False, "batch_size": 2}


class Signals:
    def __len__(self):
        return 4

    def __getitem__(self, id):
        time = np.arange(5000, dtype=np.float32) / 100
        leads = np.sin(time * np.arange(1, 21, dtype=np.float32)[:, None] / 4 + id)
        leads[0, 1234], leads[1, 2000:2500] = 7.25, np.nan
        return {"leads": leads, "pulse": np.cos(time[:64] * 20), "meta": {"serial": HUGE_ID - id, "note": MARKUP}}


class Wide:
    """A table of 300 columns, with numbers that five digits do not hold and a long text."""

    def __len__(self):
        return 600

    def __getitem__(self, id):
        numbers = {"double": 0.1 + 0.2, "single": np.float32(1 / 3), "big": HUGE_ID - id, "odd": [np.nan, -np.inf]}
        long = {"story": f"{MARKUP} " + "word " * 30_000 + "the end", "counts": np.arange(2500) + id}
        return numbers | long | {f"c{at}": at for at in range(294)}


class Heavy:
    """A batch of 40 has 503 MB."""

    def __len__(self):
        return 40

    def __getitem__(self, id):
        image = np.zeros((2048, 2048, 3), np.uint8)
        image[: 50 * id, :, 1] = 200
        return {"image": image}


def flatten(samples):
    return {"input_ids": np.concatenate([sample["pulse"][:5] > 2 for sample in samples])[None].astype(np.int64)}
