"""`local(keep_types=True)` and `worker_init_fn`, without torch."""

import collections
import dataclasses
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import batchwell
from batchwell._local.kept_types import PicklingCollate


@pytest.mark.slow
def test_a_batch_arrives_as_it_left():
    Pair = collections.namedtuple("Pair", "ids noise")

    @dataclasses.dataclass
    class Batch:
        pair: Pair
        images: np.ndarray
        same: np.ndarray
        others: list

    def collate(samples, rng):
        images = np.ones((len(samples), 300, 300), np.float32).transpose(1, 0, 2)
        return Batch(Pair(samples, rng.random()), images, images, [{1, 2}, np.array(["a"]), np.zeros((0, 4))])

    method = Batch.__repr__
    with batchwell.local([5, 6, 7], sampler=[2, 0], collate_fn=collate, keep_types=True, workers=1) as loader:
        for _ in range(2):
            (batch,) = loader
            assert type(batch) is Batch and type(batch.pair) is Pair and Batch.__repr__ is method
            assert batch.pair.ids == [7, 5] and type(batch.pair.ids[0]) is int and type(batch.pair.noise) is float
            assert batch.images is batch.same and batch.images.shape == (300, 2, 300) and batch.images.flags.writeable
            assert batch.others[0] == {1, 2} and batch.others[1].tolist() == ["a"] and loader.collate_fn is collate
            loader.refresh()


def test_arrays_stay_out_of_the_pickle():
    fields = PicklingCollate(list)([image := np.zeros(1 << 20)])
    assert fields["pickle"].nbytes < 100 and any(field is image for field in fields.values())


def test_a_class_of_the_script_itself():
    script = """if True:
        import batchwell
        class Batch:
            def __init__(self, samples): self.samples = samples
        with batchwell.local([1, 2], 2, False, collate_fn=Batch, keep_types=True, workers=1) as loader:
            assert type(loader[0]) is Batch and loader[0].samples == [1, 2]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_only_what_its_own_workers_signed_is_unpickled(tmp_path):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    options = {"keep_types": True, "workers": 1, "with_info": True}
    with (
        batchwell.local([1], collate_fn=list, **options) as loader,
        batchwell.local([1], collate_fn=lambda samples: Marking(), **options) as other,
    ):
        assert loader[0][0] == 1 and loader[0][2].tolist() == [True]
        with pytest.raises(batchwell.ConfigError, match="pickled copy"):
            pickle.loads(saved := pickle.dumps(loader))[0]
        assert loader._present._collate.key not in saved
        token = other._remote.endpoint.headers["Authorization"].split()[1]
        assert batchwell.Loader(other.service.url, token=token)[0]["pickle"].dtype == np.uint8
        loader._remote.endpoint = other._remote.endpoint  # as if that service had taken over the port and the token
        with pytest.raises(batchwell.ProtocolError, match="was not unpickled"):
            loader[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_types": True, "ragged": ["x"]}, "ragged works on"),
        ({"keep_types": True, "changes": [{"epoch": 1, "batch_ops": [print]}]}, "batch_ops works on"),
        ({"worker_init_fn": 3}, "worker_init_fn is 3"),
        ({"worker_init_fn": lambda number: 1 / 0}, "worker_init_fn failed with ZeroDivisionError"),
        ({"generator": 3}, "must be a torch.Generator"),
        ({"batch_sampler": [[0]], "drop_last": True}, "batch_sampler decides"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(batchwell.ConfigError, match=message):
        batchwell.local([1], workers=1, **options)


def test_each_worker_calls_worker_init_fn_once_before_any_sample(tmp_path):
    class Opened(list):
        def __getitem__(self, id):
            return os.environ["OPENED"]

    def initialise(number):
        os.environ["OPENED"] = "yes"
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{number}\n")

    with batchwell.local(Opened([0] * 4), 1, num_workers=2, worker_init_fn=initialise, in_order=False) as loader:
        assert list(loader) == [["yes"]] * 4
    assert sorted(map(json.loads, (tmp_path / "calls").read_text().split())) == [0, 1]


def test_batch_ops_may_be_functions_also_in_a_change():
    def times(factor):
        return lambda batch: {"x": batch["x"][::-1] * factor}

    changes = [{"epoch": 1, "batch_ops": [times(100)]}]
    with batchwell.local([{"x": 1}, {"x": 2}], 2, False, batch_ops=[times(10)], changes=changes, workers=1) as loader:
        assert [loader[step]["x"].tolist() for step in (0, 1)] == [[20, 10], [200, 100]]
