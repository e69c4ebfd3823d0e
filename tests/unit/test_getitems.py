"""A data set's `__getitems__` is preferred to its `__getitem__`, as a DataLoader prefers it."""

import random

import numpy as np
import pytest

from batchwell import SampleError
from batchwell_workers.runtime import notes
from support.inline import Inline


class Plain:
    def __len__(self):
        return 6

    def __getitem__(self, id):
        return {"n": id, "draw": random.random()}


class Batched(Plain):
    def __getitems__(self, ids):
        return [self[id] | {"n": id + 100} for id in ids]


class Dropping(Batched):
    def __getitems__(self, ids):
        return super().__getitems__([id for id in ids if id != 2])


class Collating(Plain):
    def __getitems__(self, ids):
        return {"n": np.array(ids), "draw": np.array([random.random() for _ in ids])}


class Forwarding:
    inner = Batched()

    def __len__(self):
        return 6

    def __getitem__(self, id):
        return self.inner[id] | {"n": -id}

    def __getattr__(self, name):
        return getattr(self.inner, name)


def stream(kind, **keys):
    return Inline("dataset", None, stream=keys, call=f"{__file__}:{kind}")


def test_each_row_is_asked_for_alone_under_its_own_seed():
    batched, draws = stream("Batched"), stream("Plain").lists()["draw"]
    assert batched.lists() == {"n": list(range(100, 106)), "draw": draws} and len(set(draws)) == 6
    assert batched.lists(batch_size=2, offset=3)["draw"] == draws[3:5]


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sample_that_it_leaves_out_is_a_bad_one_and_its_replacement_is_read_alike(deterministic):
    with pytest.raises(SampleError, match=r"id 2.*__getitems__ returned None"):
        stream("Dropping").all()
    frame = stream("Failing" if deterministic else "Dropping", on_error="skip", deterministic=deterministic).frame()
    assert frame.header["replaced"] == [2] and frame.data["n"].tolist() == [id + 100 for id in frame.header["ids"]]


class Failing(Batched):
    def __getitem__(self, id):
        return super().__getitem__(id) | {"inverse": 1 / (id - 2)}


def test_one_that_collates_is_passed_over_with_a_warning():
    notes.take()
    assert stream("Collating").lists() == stream("Plain").lists()
    (note,) = notes.take()
    assert "__getitems__ gave a dict" in note


def test_a_wrapper_that_forwards_names_is_not_bypassed():
    assert stream("Forwarding").lists()["n"] == [0, -1, -2, -3, -4, -5]


SOURCE = """
class Plain:
    def __len__(self):
        return 3

    def __getitem__(self, id):
        return id

class Batched(Plain):
    def __getitems__(self, ids):
        return [id + 100 for id in ids]
"""


@pytest.mark.parametrize(
    ("kind", "keys", "released", "is_same"),
    [
        ("Plain", {}, "ebebdd71bd0992e82f6ff1f3", True),
        ("Batched", {"deterministic": True}, "318bc4d1fa753dc287f53d3c", True),
        ("Batched", {}, "940716158b38203804296173", False),
        ("Batched", {"deterministic": True, "on_error": "skip"}, "27c8e19c44b5901100b85ccf", False),
    ],
)
def test_only_streams_that_are_read_otherwise_than_in_0_1_0_have_another_fingerprint(
    tmp_path, kind, keys, released, is_same
):
    (tmp_path / "batched_rows.py").write_text(SOURCE)
    found = Inline("dataset", None, stream=keys, call=f"{tmp_path}/batched_rows.py:{kind}").fingerprint
    assert (found == released) == is_same
