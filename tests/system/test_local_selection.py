"""`weights` and `subset` as arrays, in `local()`."""

import numpy as np
import pytest

import batchwell
from batchwell import ConfigError, StreamChanged
from batchwell._local import pickled_objects
from batchwell._local.stream_table import as_array
from batchwell_workers.protocol.spec import SENT_SUBSET, SENT_WEIGHTS
from batchwell_workers.usercode.library import Library
from support.inline import Inline

ROWS = list(range(100, 106))


@pytest.mark.slow
def test_weights_draw_as_the_same_numbers_in_a_file_do(tmp_path):
    np.save(tmp_path / "w.npy", weights := [1, 0, 0, 3, 0, 0.0])
    found = []
    for form in (weights, tmp_path / "w.npy"):
        with batchwell.local(ROWS, weights=form, samples=40, workers=1) as loader:
            found.append((loader[0].tolist(), loader.state_dict()))
    assert found[0] == found[1] and sorted(found[0][0]) == [100] * 10 + [103] * 30


def test_ids_keep_their_order_and_another_split_refuses_the_state():
    ids = np.array([4, 1, 4], np.uint8)
    with batchwell.local(ROWS, shuffle=False, subset=ids, workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[104, 101, 104]] and list(loader.info.ids) == [4, 1, 4]
        state, ids[0] = loader.state_dict(), 5
        loader.refresh()
        assert loader[0].tolist() == [105, 101, 104]
        with pytest.raises(StreamChanged):
            loader.load_state_dict(state)


@pytest.fixture
def stream(monkeypatch):
    """What a worker makes of the arrays, without the cost of a service for each."""

    def make(**given):
        objects = {"dataset": ROWS} | {key: as_array(key, value) for key, value in given.items()}
        monkeypatch.setattr(Library, "unpickle_objects", lambda self: objects)
        keys = {key: {"subset": SENT_SUBSET, "weights": SENT_WEIGHTS}[key] for key in given}
        return Inline("dataset", None, stream=keys, call=f"{pickled_objects.MODULE}:dataset")

    return make


@pytest.mark.parametrize("subset", [(1, 3, 5), range(1, 6, 2), {5, 3, 1}, [False, True] * 3, np.int16([1, 3, 5])])
def test_every_form_of_a_subset_is_the_same_stream(stream, subset):
    assert stream(subset=subset).lists() == {"data": [101, 103, 105]}
    assert stream(subset=subset).fingerprint == stream(subset=[1, 3, 5]).fingerprint


def test_weights_beside_a_subset_are_those_of_the_whole_data_set(stream):
    assert stream(subset=[5, 0, 2], weights=[1, 9, 0, 9, 9, 2]).lists() == {"data": [105, 105, 100]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"subset": []}, "holds none"),
        ({"subset": [False] * 6}, "holds none"),
        ({"subset": [0, 6]}, "row 1 of subset is 6"),
        ({"subset": [-1]}, "run from 0 to 5"),
        ({"subset": (0, 0.9)}, '"0%:90%"'),
        ({"subset": [True, False]}, "a bool for each of the source's 6"),
        ({"subset": [0, 1] * 3}, "mask as bools"),
        ({"subset": [[1], [2]]}, "flat list"),
        ({"subset": [[1], [2, 3]]}, "flat list"),
        ({"weights": [1, 2]}, "one number for each of the source's 6"),
        ({"weights": [None] * 6}, "one number for each"),
        ({"weights": [1] * 5 + [np.nan]}, "row 5 of weights is nan"),
        ({"weights": set(range(6))}, "no order"),
    ],
)
def test_a_wrong_array_is_named(stream, given, message):
    with pytest.raises(ConfigError, match=message):
        stream(**given)
