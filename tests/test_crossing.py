"""Every source with every way of reading it gives the samples that a plain loader gives."""

import itertools
from pathlib import Path

import h5py
import numpy as np
import pytest

from batchwell import Loader
from support.service import CAST, Served, cast

DATA = Path(__file__).parents[1] / "examples" / "data"
CROP = [{"op": "random_resized_crop", "size": 16}]
SOURCES = {
    "images": {"source": {"path": DATA / "photos" / "train"}, "ops": CROP},
    "arrays": {"source": {"path": DATA / "signals.npz", "window": 8, "stride": 8}},
    "hdf5": {"source": {"path": "rows.h5"}},
    "table": {"source": {"path": DATA / "shapes.csv", "fields": {"image": "file"}, "images": ["image"]}, "ops": CROP},
    "tar": {"source": {"path": DATA / "shards", "fields": {"image": "png"}}, "ops": CROP},
    "tokens": {"source": {"type": "tokens", "path": DATA / "tokens.bin", "dtype": "uint16", "length": 50}},
    "frames": {
        "source": {"type": "frames", "path": DATA / "clips", "window": 2, "masks": "{stem}_mask.png"},
        "ops": CROP,
    },
    "dataset": cast("Faulty", fault="complain", n=23),
    "function": {"source": {"type": "function", "call": f"{CAST}:noise", "samples": 21}},
}
STREAMS = {name: table | {"subset": "0%:90%", "on_error": "skip"} for name, table in SOURCES.items()}
STREAMS["mix"] = {"source": {"type": "mix", "streams": {"tar": 1, "table": 2}}}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """One service without the cache, and one with it."""
    with h5py.File((folder := tmp_path_factory.mktemp("crossing")) / "rows.h5", "w") as file:
        file["x"] = np.arange(66).reshape(22, 3)
    started = [Served(folder, STREAMS, workers=1, cache=size) for size in ("0", "8MiB")]
    yield [served.url for served in started]
    for served in started:
        served.close()


def rows(loader, batch):
    fields = batch.values() if isinstance(batch, dict) else [batch]
    return [
        (id, [np.asarray(rows[at]).tobytes() for rows in fields])
        for at, id in enumerate(loader.info.ids)
        if loader.info.valid[at]
    ]


def steps(url, name, state=None, **options):
    """To the end of the second epoch: each step's valid rows, and the state after it."""
    with Loader(url, name, **{"batch_size": 6, **options}) as loader:
        if state:
            loader.load_state_dict(state)
        return [(rows(loader, batch), loader.state_dict()) for _ in range(loader.epoch, 2) for batch in loader]


WAYS = {
    "http": lambda urls: {"url": urls[0], "transport": "http"},
    "ws": lambda urls: {"url": urls[0], "transport": "ws"},
    "cached and compressed": lambda urls: {"url": urls[1], "compress": True},
    "replicas": lambda urls: {"url": urls},
}


@pytest.mark.parametrize(("name", "way"), list(itertools.product(STREAMS, WAYS)))
def test_resumed_on_three_ranks(urls, name, way):
    (_, state), *expected = steps(urls[0], name)
    ranks = [
        steps(name=name, state=state, batch_size=2, rank=rank, world_size=3, **WAYS[way](urls)) for rank in range(3)
    ]
    assert [([row for rows, _ in step for row in rows], step[2][1]) for step in zip(*ranks, strict=True)] == expected
