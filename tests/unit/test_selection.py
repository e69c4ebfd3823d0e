"""`subset`, `weights` and `mix`."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell import ConfigError
from batchwell_workers.order.mix import quotas
from support.inline import Inline
from support.service import cast

# Saved states mean these samples. If one differs, mend the code, never the numbers.
GOLDEN_SUBSET, GOLDEN_WEIGHTS, GOLDEN_MIX = [19, 20, 37, 55, 80], [967, 995, 993, 32, 962], "baaaaaabaababaab"

LABELS = np.repeat([0, 1, 2], [900, 90, 10])


@pytest.fixture
def rows(tmp_path):
    np.savez(tmp_path / "a.npz", id=np.arange(1000), label=LABELS)
    return lambda **keys: Inline("arrays", tmp_path / "a.npz", stream=keys)


def ids(stream, **address):
    return stream.frame(**address).header["ids"]


def test_subsets_are_disjoint_scattered_and_the_same_for_any_seed(rows):
    train, val = rows(subset="0%:90%"), rows(subset="90%:100%", seed=5)
    assert sorted(ids(train) + ids(val)) == list(range(1000)) and val.samples == 100
    assert sorted(ids(val, shuffle=True, seed=9, epoch=3)) == ids(val) == val.lists()["id"]
    assert 80 < Counter(val.lists()["label"])[0] < 100
    assert ids(val)[:5] == GOLDEN_SUBSET


def test_a_subset_of_a_billion_needs_no_list():
    train, val = (
        Inline(None, None, stream=cast("Numbers", n=10**9) | {"subset": s}) for s in (":99.9999%", "99.9999%:")
    )
    assert (train.samples, val.samples) == (10**9 - 1000, 1000) and not train.plan.scan_result.arrays
    assert not set(ids(val)) & set(ids(train, batch_size=2000, shuffle=True)) and len(set(ids(val))) == 1000


def test_a_bad_sample_is_replaced_from_its_own_subset():
    stream = cast("Faulty", fault="complain", at=list(range(0, 103, 3))) | {"subset": "0%:30%", "on_error": "skip"}
    members = ids(Inline(None, None, stream=cast("Numbers") | {"subset": "0%:30%"}))
    header = Inline(None, None, stream=stream).frame().header
    assert len(header["replaced"]) > 5 and set(header["ids"]) <= set(members)


def test_balanced_weights_give_each_class_its_share_of_every_epoch(rows):
    stream = rows(weights="balanced", samples=300)
    epochs = [stream.lists(shuffle=True, epoch=epoch) for epoch in range(60)]
    assert all(abs(count - 100) <= 1 for epoch in epochs for count in Counter(epoch["label"]).values())
    assert len({id for epoch in epochs for id in epoch["id"]}) > 990 and epochs[0]["id"][:5] == GOLDEN_WEIGHTS


def test_weights_from_a_file_are_by_the_sources_id(rows, tmp_path):
    np.save(tmp_path / "w.npy", np.where(LABELS == 0, 0, LABELS**3))
    stream, members = rows(weights=str(tmp_path / "w.npy"), subset="0%:50%", samples=5000), ids(rows(subset="0%:50%"))
    counts = Counter(ids(stream, shuffle=True))
    assert set(counts) == {id for id in members if id >= 900} and 7.5 < counts[max(counts)] / counts[min(counts)] < 8.5
    before = stream.fingerprint
    np.save(tmp_path / "w.npy", LABELS)
    assert rows(weights=str(tmp_path / "w.npy"), subset="0%:50%", samples=5000).fingerprint != before


@pytest.mark.parametrize(
    ("keys", "weights", "complaint"),
    [
        ({"subset": "90%"}, None, "write it like"),
        ({"subset": "60%:50%"}, None, "write it like"),
        ({"subset": "0%:0.01%"}, None, "holds none"),
        ({"samples": 5}, None, "needs weights"),
        ({"weights": "balance"}, None, 'not "balanced"'),
        ({"weights": "balanced:lable"}, None, "Did you mean 'label'"),
        ({}, np.ones(999), "each of the source's 1000"),
        ({}, np.arange(1000) - 1, "row 0 .* is -1"),
        ({}, np.zeros(1000), "weight 0"),
    ],
)
def test_bad_selections(rows, tmp_path, keys, weights, complaint):
    np.save(tmp_path / "w.npy", weights)
    with pytest.raises(ConfigError, match=complaint):
        rows(**keys or {"weights": str(tmp_path / "w.npy")})


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), st.integers(1, 10**12))
def test_quotas_are_the_largest_remainders(weights, samples):
    counts = quotas(weights, samples)
    errors = [count * sum(weights) - weight * samples for count, weight in zip(counts, weights, strict=True)]
    assert sum(counts) == samples and max(errors) - min(errors) <= sum(weights)


@pytest.mark.parametrize(("samples", "expected"), [(None, [704, 302, 1]), (10_001, [6993, 2997, 11])])
def test_each_child_of_a_mix_runs_through_its_own_epochs_without_gaps(tmp_path, samples, expected):
    children = {}
    for name, size in (("a", 1000), ("b", 6), ("c", 1)):
        np.savez(tmp_path / f"{name}.npz", id=np.arange(size))
        children[name] = {"source": {"path": str(tmp_path / f"{name}.npz")}}
    mix = Inline("mix", None, others=children, streams={"a": 0.7, "b": 0.3, "c": 0.0011}, samples=samples)
    drawn = {name: [] for name in children}
    for epoch in range(3):
        frame = mix.frame(shuffle=True, epoch=epoch)
        origins = frame.header["origins"]
        assert [origins.count(name) for name in children] == expected and frame.data["id"].tolist() == frame.header[
            "ids"
        ]
        assert 50 < origins[:100].count("a") < 90
        assert (
            mix.frame(shuffle=True, epoch=epoch, offset=500, batch_size=9).header["ids"] == frame.header["ids"][500:509]
        )
        for origin, id in zip(origins, frame.header["ids"], strict=True):
            drawn[origin].append(id)
    for name in "ab":
        child = Inline("arrays", tmp_path / f"{name}.npz")
        own = [
            id for epoch in range(len(drawn[name]) // child.samples + 1) for id in ids(child, shuffle=True, epoch=epoch)
        ]
        assert drawn[name] == own[: len(drawn[name])]
    assert samples or "".join(origins[:16]) == GOLDEN_MIX
