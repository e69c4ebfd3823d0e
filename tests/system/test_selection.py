"""`subset`, `weights` and `mix`."""

import itertools
from collections import Counter

import numpy as np
import pytest

import batchwell
from batchwell import ConfigError, Loader
from support.inline import Inline, photo_folder
from support.service import cast, frames

# Saved states mean these samples. If one differs, mend the code, never the numbers.

LABELS = np.repeat([0, 1, 2], [900, 90, 10])


def test_balancing_images_and_datasets(tmp_path):
    class Labelled(list):
        targets = LABELS.tolist()

    with batchwell.local(Labelled(LABELS), weights="balanced", samples=90, batch_size=90, workers=1) as loader:
        assert 29 <= min(np.bincount(loader[0])) <= 30
    stream = {"weights": "balanced", "ragged": ["image"]}
    assert Counter(Inline("images", photo_folder(tmp_path, 12, "aaaaab"), stream=stream).lists()["label"]) == {
        0: 6,
        1: 6,
    }


def test_a_mix_through_the_service(serve):
    streams = {
        "mix": {"source": {"type": "mix", "streams": {"a": 1, "b": 1}, "samples": 41}},
        "a": cast("Numbers", n=5),
        "b": cast("Faulty", fault="complain", at=[2], n=4) | {"on_error": "skip"},
        "deadly": {"source": {"type": "mix", "streams": {"a": 1, "c": 1}}},
        "c": cast("Faulty", fault="leave", at=[3], n=9),
    }
    served = serve(streams)
    (whole,) = frames(served.get("/v1/streams/mix/batches/0"))
    assert len(set(whole.data["python"])) == 41 and {
        whole.header["origins"][at] for at in whole.header["replaced"]
    } == {"b"}
    halves = [Loader(served.url, "mix", rank=rank, world_size=2) for rank in (0, 1)]
    assert np.concatenate([next(iter(half))["python"] for half in halves]).tolist() == [
        *whole.data["python"],
        whole.data["python"][0],
    ]
    assert halves[0].info.origins == whole.header["origins"][:21]
    assert [(bad["origin"], bad["id"]) for bad in served.json("/v1/streams/mix/errors")] == [("b", 2)]
    with (
        Loader(served.url, "deadly") as loader,
        pytest.raises(batchwell.SampleError, match="'c', sample id 3") as caught,
    ):
        list(itertools.chain(loader, loader))
    assert (caught.value.origin, caught.value.id) == ("c", 3)


@pytest.mark.parametrize(
    ("named", "complaint"), [({"aa": 1}, "Did you mean 'a'"), ({"mix": 1}, "a mix"), ({"a": -1}, "not negative")]
)
def test_a_bad_mix(named, complaint):
    with pytest.raises(ConfigError, match=complaint):
        batchwell.serve(
            {"streams": {"a": cast("Numbers"), "mix": {"source": {"type": "mix", "streams": named}}}}, workers=1
        )
