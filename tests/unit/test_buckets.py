"""Batches by length and by a number."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell import ConfigError, SampleError
from batchwell_workers.order.bucket_edges import Capacity, Shapes, choose_edges
from batchwell_workers.order.buckets import Buckets
from batchwell_workers.runtime import notes
from support.audio import clip_folder, sound, write
from support.buckets import epoch_of, flat, ids_of
from support.documents import write_lines
from support.inline import Inline, photo, save

PAD = {"op": "pad", "field": "x"}
CODE = """
import numpy as np
def double(sample): return sample | {"x": np.tile(sample["x"], 2)}
def double_in_a_row(sample): return sample | {"x": np.tile(sample["x"], 2)[None]}
def move(sample): return {"y": sample["x"]}
def split(sample): return sample | {"words": np.arange(len(sample["text"].split()))}
def is_even(sample): return sample["n"] % 2 == 0
def fail_some(sample):
    if sample["n"] % 10 == 3:
        raise ValueError("a three")
    return sample
def noise(sample): return sample | {"draw": np.random.random()}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps.py").write_text(CODE)


def call(name, **keys):
    return {"op": "call", "call": f"steps.py:{name}", **keys}


def lengths_of(count, seed=0):
    return np.random.default_rng(seed).integers(1, 101, count).tolist()


def table(tmp_path, lengths, name="a.jsonl"):
    rows = (
        {"x": [n] * length, "n": n, "seconds": length / 10, "text": "a " * length} for n, length in enumerate(lengths)
    )
    return write_lines(tmp_path / name, rows)


def bucketed(path, ops=(PAD,), stream=None, **buckets):
    return Inline(None, path, ops, {"buckets": {"by": "x", **buckets}, **(stream or {})})


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=1, max_size=6),
    st.integers(0, 2**64 - 1),
    st.booleans(),
)
def test_the_order_gives_each_sample_once_in_full_batches_and_one_short(sizes, seed, shuffle):
    counts, rows = zip(*sizes, strict=True)
    bucket_of = np.repeat(np.arange(len(counts)), counts)
    order = Buckets(np.arange(sum(counts)), counts, rows, bucket_of)
    batches = [order.picks(seed, shuffle, 5, range(at, at + 1))[1] for at in range(order.samples)]
    assert sorted(np.concatenate(batches)) == list(range(sum(counts)))
    assert order.count_rows(seed, shuffle, 5, range(order.samples // 2, order.samples)) == sum(
        map(len, batches[order.samples // 2 :])
    )
    for bucket, (count, full) in enumerate(sizes):
        own = [batch for batch in batches if bucket_of[batch[0]] == bucket]
        assert all((bucket_of[batch] == bucket).all() for batch in own)
        assert sorted(map(len, own), reverse=True) == [full] * (count // full) + [count % full] * (count % full > 0)
        other = order.replacement(seed, 0, bad := int(own[0][0]), 0)
        assert count == 1 or (other != bad and bucket_of[other] == bucket)


def test_golden_vectors(tmp_path):
    lengths = [n * n * 7919 % 97 + 1 for n in range(300)]
    stream = bucketed(table(tmp_path, lengths), budget=300)
    expected = [(10, 30), (19, 15), (28, 10), (37, 8), (50, 6), (55, 5), (74, 4), (87, 3), (97, 3)]
    assert [(each["edge"], each["rows"]) for each in stream.plan.scan_result.buckets] == expected
    assert ids_of(epoch_of(stream, 2))[:3] == [[293, 68, 226, 126], [165, 196, 262, 2, 192], [270, 215, 282]]
    large = Buckets(np.arange(30_000), [10_000, 20_000], [2, 3], np.zeros(0))
    assert [large.picks(7, True, 3, range(at, at + 1))[1].tolist() for at in (0, 11_666)] == [
        [1018, 7821],
        [21433, 16162, 19174],
    ]
    wide = [(1024, 1024), (960, 1088), (896, 1152), (832, 1216), (768, 1344), (704, 1472), (640, 1600), (576, 1792)]
    assert Shapes(1024, 64).listed[8:] == [*wide, (512, 2048)]


@pytest.mark.parametrize("seconds", [100, 200, 600])
@pytest.mark.parametrize("shape", ["uniform", "skewed"])
def test_default_edges_on_20000_clips(shape, seconds):
    rng, budget = np.random.default_rng(0), seconds * 16000
    drawn = rng.uniform(1, 30, 20_000) if shape == "uniform" else rng.lognormal(1.9, 0.65, 20_000).clip(1, 30)
    lengths = np.sort((drawn * 16000).astype(np.int64))
    edges = choose_edges(lengths, lambda edge: Capacity(edge, budget // edge), budget)
    bucket_of = np.searchsorted(edges, lengths)
    order = Buckets(np.arange(20_000), np.bincount(bucket_of), [budget // edge for edge in edges], bucket_of)
    batches = [lengths[order.picks(0, True, 0, range(at, at + 1))[1]] for at in range(order.samples)]
    padded = [len(batch) * batch.max() for batch in batches]
    assert max(padded) <= budget and lengths.sum() / sum(padded) > 0.95 and lengths.sum() / len(batches) > 0.85 * budget


def test_epochs_ranks_and_filler(tmp_path):
    stream = bucketed(table(tmp_path, lengths_of(400, 1)), budget=500)
    first, second = epoch_of(stream), epoch_of(stream, 1)
    assert flat(first) == flat(second) == list(range(400)) and len(first) == len(second) == stream.samples
    assert len(set(map(frozenset, ids_of(first))) & set(map(frozenset, ids_of(second)))) < 2
    assert all(frame.data["x"].size <= 500 and (frame.data["x"][:, 0] == frame.header["ids"]).all() for frame in first)
    for world_size in (3, 8):
        assert stream.samples % world_size
        for last in ("keep", "pad", "drop"):
            ranks = [epoch_of(stream, 0, rank, world_size, last) for rank in range(world_size)]
            frames = [frame for step in zip(*ranks, strict=True) for frame in step]
            real = stream.samples - stream.samples % world_size * (last == "drop")
            assert ids_of(frames[:real]) == ids_of(first[:real]) and len(frames) % world_size == 0
            assert [set(frame.header["valid"]) for frame in frames] == [{at < real} for at in range(len(frames))]
            step_rows = None if last == "drop" else sum(sum(frame.header["valid"]) for frame in frames[-world_size:])
            assert frames[-1].header.get("step_rows") == step_rows


def test_rows_follow_the_edges_the_limit_and_the_multiple_of_pad(tmp_path):
    def rows(ops=(PAD,), **keys):
        stream = bucketed(table(tmp_path, range(1, 101)), ops, edges=[10, 30, 100], **keys)
        assert max(map(len, ids_of(epoch_of(stream, shuffle=False))[1:])) <= stream.plan.scan_result.buckets[1]["rows"]
        return [each["rows"] for each in stream.plan.scan_result.buckets]

    assert rows(budget=300) == [30, 10, 3] and rows(budget=300, rows=12) == [12, 10, 3] and rows(rows=4) == [4, 4, 4]
    assert rows([PAD | {"multiple": 16}], budget=320) == [20, 10, 2] and rows(budget=330, stretch=1.1) == [30, 10, 3]
    assert rows([PAD | {"length": 50, "truncate": True}], budget=300) == [6, 6, 6]
    stream = bucketed(table(tmp_path, range(1, 101)), edges=[10, 80], rows=4)
    assert "a bucket up to 100 is added, for 20 samples" in stream.notes and flat(epoch_of(stream)) == list(range(100))


def test_by_a_number_by_text_and_by_a_field_that_an_op_makes(tmp_path):
    path = table(tmp_path, lengths := lengths_of(100))
    for frame in epoch_of(bucketed(path, by="seconds", budget=25.5)):
        assert len(frame.header["ids"]) * frame.data["seconds"].max() <= 25.5
    assert bucketed(path, by="text", rows=2).plan.scan_result.buckets[-1]["edge"] == 2 * max(lengths)
    stream = bucketed(
        path, [call("split", deterministic=True), {"op": "pad", "field": "words"}], by="words", budget=300
    )
    assert max(frame.data["words"].size for frame in epoch_of(stream)) in range(250, 301)
    with pytest.raises(
        ConfigError, match=r"no field 'words'.*ops.0. .call. makes it, that must be marked deterministic"
    ):
        bucketed(path, [call("split")], by="words", budget=300)


def test_a_sample_above_the_budget(tmp_path):
    path = table(tmp_path, [5, 90, 7, 60])
    with pytest.raises(
        ConfigError, match="2 samples above the budget of 50.*id 1 .a.jsonl, line 2.*to 90 or more.*drop"
    ):
        bucketed(path, budget=50)
    with pytest.raises(ConfigError, match="measures 90, and up to 96 with stretch and padding"):
        bucketed(path, [PAD | {"multiple": 8}], budget=90)
    stream = bucketed(path, budget=60, overflow="drop")
    assert flat(epoch_of(stream)) == [0, 2, 3] and "dropped 1 sample above" in stream.notes


def test_user_code_may_stretch_only_as_far_as_declared(tmp_path):
    path = table(tmp_path, lengths_of(60))
    for stream in ({}, {"on_error": "skip"}):
        with pytest.raises(ConfigError, match=r"sample id \d+ .a.jsonl, line.*stretch is 1.5.*at least (2|1.9)"):
            epoch_of(bucketed(path, [call("double"), PAD], stream, budget=600, stretch=1.5))
    renamed = [{"op": "rename", "fields": {"x": "y"}}, {"op": "pad", "field": "y"}]
    with pytest.raises(ConfigError, match="field 'y' has"):
        epoch_of(bucketed(path, [call("double"), *renamed], budget=600))
    for ops, keys in (([call("double")], {"stretch": 2}), ([call("double", deterministic=True)], {})):
        assert max(f.data["x"].size for f in epoch_of(bucketed(path, [*ops, PAD], budget=600, **keys))) in range(
            500, 601
        )


def test_what_would_pass_the_budget_unseen_is_refused_or_warned_of(tmp_path):
    path = table(tmp_path, lengths_of(60))
    with pytest.raises(ConfigError, match="stretch is 1"):
        epoch_of(bucketed(path, [call("double_in_a_row")], {"ragged": ["x"]}, budget=600))
    notes.take()
    epoch_of(bucketed(path, [call("move"), {"op": "pad", "field": "y"}], budget=600))
    assert "nothing checks that your code keeps within `stretch`" in notes.take()[0]
    assert "measures 1 in every sample" in bucketed(path, [call("double_in_a_row", deterministic=True)], rows=2).notes
    for pads in ([PAD | {"length": 100}], [call("split"), {"op": "pad", "field": "words"}, PAD | {"multiple": 64}]):
        counted = write_lines(tmp_path / "b.jsonl", ({"x": [1] * n, "n": n, "text": "a"} for n in lengths_of(60)))
        assert max(frame.data["x"].size for frame in epoch_of(bucketed(counted, pads, by="n", budget=300))) <= 300
    texts = write_lines(tmp_path / "c.jsonl", [{"x": "29.0"}, {"x": "3"}])
    assert "is a number written as text" in bucketed(texts, [], budget=30).notes
    save(tmp_path / "p" / "0.png", photo())
    aspect = {"by": "aspect", "size": 64, "budget": 10_000}
    for ops in ([], [{"op": "fit_bucket"}, {"op": "resize", "size": 256}]):
        with pytest.raises(ConfigError, match='cannot keep to the budget, since no . op = "fit_bucket"'):
            bucketed(tmp_path / "p", ops, **aspect)
    with pytest.raises(ConfigError, match="has the time last"):
        bucketed(
            clip_folder(tmp_path / "clips", 2), [{"op": "log_mel", "time_last": True}], by="input_features", rows=2
        )


def test_the_summary_counts_what_the_ops_leave(tmp_path):
    stream = bucketed(
        clip_folder(tmp_path / "clips", 8), [{"op": "time_crop", "seconds": 0.1}], by="audio", budget=6400
    )
    assert {"padding: at most 0.0%", "budget: 100.0% of it holds data"} < {*stream.plan.scan_result.summary}


def test_built_in_ops_declare_their_stretch(tmp_path):
    root, speed = clip_folder(tmp_path / "clips", 30), {"op": "speed", "factors": [0.7, 1.3]}
    stream = bucketed(root, [speed, {"op": "pad", "field": "audio", "multiple": 100}], by="audio", budget=80_000)
    assert max(f.data["audio"].size for epoch in range(5) for f in epoch_of(stream, epoch)) in range(70_000, 80_001)
    mel = [speed, {"op": "log_mel"}, {"op": "pad", "field": "input_features", "multiple": 16}]
    frames = epoch_of(bucketed(root, mel, by="audio", budget=80_000))
    assert max(frame.data["input_features"].size // 80 * 160 for frame in frames) in range(60_000, 80_001)
    with pytest.raises(ConfigError, match=r"ops.1. .log_mel. makes, but measuring must stop before ops.0. .speed"):
        bucketed(root, mel, by="input_features", budget=500)
    for by, budget in (("audio", 80_000), ("input_features", 500)):
        assert (
            max(f.data["input_features"].size // 80 for f in epoch_of(bucketed(root, mel[1:], by=by, budget=budget)))
            <= 500
        )
    cropped = bucketed(root, [{"op": "time_crop", "seconds": 0.5, "pad": False}], by="audio", budget=16_000)
    assert cropped.plan.scan_result.buckets[-1]["rows"] == 2
    manifest = write_lines(root / "a.json", [{"audio_filepath": "no/0.flac", "duration": 0.1}] * 9)
    assert (
        Inline("audio", manifest, [speed], {"buckets": {"by": "duration", "budget": 1}}).plan.scan_result.buckets[0][
            "rows"
        ]
        == 7
    )


def test_subset_filter_and_replacements(tmp_path):
    path = table(tmp_path, lengths := lengths_of(200))
    members = Inline(None, path, stream={"subset": "0%:50%"}).frame().header["ids"]
    stream = bucketed(path, stream={"subset": "0%:50%", "filter": "steps.py:is_even"}, budget=400)
    assert flat(epoch_of(stream)) == [id for id in members if id % 2 == 0]
    with pytest.raises(SampleError, match="a three"):
        epoch_of(bucketed(path, [call("fail_some"), PAD], rows=8))
    frames = epoch_of(bucketed(path, [call("fail_some"), PAD], {"on_error": "skip"}, rows=8, edges=[30, 60, 100]))
    assert sum(len(frame.header["replaced"]) for frame in frames) == 20 and not any(id % 10 == 3 for id in flat(frames))
    assert all(len({(lengths[id] > 30) + (lengths[id] > 60) for id in ids}) == 1 for ids in ids_of(frames))
    left_out = bucketed(path, [call("fail_some", deterministic=True), PAD], {"on_error": "skip"}, rows=8)
    assert flat(epoch_of(left_out)) == [id for id in range(200) if id % 10 != 3]


def test_each_row_has_its_own_draws_also_in_a_mix(tmp_path):
    children = {
        name: {
            "source": {"path": str(table(tmp_path, lengths_of(count), f"{name}.jsonl"))},
            "ops": [call("noise"), PAD],
        }
        | {"buckets": {"by": "x", "budget": budget}}
        for name, count, budget in (("a", 90, 400), ("b", 50, 200))
    }
    mix = Inline("mix", None, others=children, streams={"a": 3, "b": 1}, samples=120)
    frames = epoch_of(mix)
    assert Counter(origin for frame in frames for origin in set(frame.header["origins"])) == {"a": 90, "b": 30}
    draws = [draw for frame in frames for draw in frame.data["draw"].tolist()]
    assert len(set(draws)) == len(draws) == pytest.approx(mix.plan.bucketed_rows, 0.05)
    for name, count, budget in (("a", 90, 400), ("b", 50, 200)):
        own = [frame for frame in frames if frame.header["origins"][0] == name]
        seen = Counter(flat(own))
        assert (
            len(seen) == count
            and max(seen.values()) - min(seen.values()) <= 1
            and max(f.data["x"].size for f in own) <= budget
        )
    ranks = [epoch_of(mix, 0, rank, 7) for rank in range(7)]
    assert [frame.header["ids"] for step in zip(*ranks, strict=True) for frame in step][:120] == ids_of(frames)
    assert ranks[3][-1].header["step_rows"] == len(frames[-1].header["ids"])


def test_a_mix_keeps_its_childrens_budgets_and_rate(tmp_path):
    child = {"source": {"path": str(table(tmp_path, lengths_of(40)))}, "buckets": {"by": "x", "budget": 300}}

    def mix(*ops, other=child):
        return Inline("mix", None, ops, others={"a": child, "b": other}, streams={"a": 1, "b": 1})

    assert max(frame.data["x"].size for frame in epoch_of(mix(PAD))) <= 300
    with pytest.raises(ConfigError, match="past that stream's budget"):
        mix(PAD | {"multiple": 64})
    with pytest.raises(ConfigError, match="stretch is 1"):
        epoch_of(mix(call("double"), PAD))
    with pytest.raises(ConfigError, match="'a' has buckets, and 'b' has none"):
        mix(other={"source": child["source"]})
    rates = {
        f"r{rate}": {"source": {"path": str(write(tmp_path / f"{rate}.wav", sound(), rate))}} for rate in (8000, 16000)
    }
    with pytest.raises(ConfigError, match="8000 Hz.*16000 Hz. Give their sources the same `rate`"):
        Inline("mix", None, others=rates, streams=dict.fromkeys(rates, 1))


def test_the_fingerprint_covers_the_lengths_and_the_keys(tmp_path):
    (tmp_path / "data.py").write_text(
        "import os\ndef rows(): return [{'x': [1] * int(n)} for n in os.environ['LENGTHS']]"
    )

    def fingerprint(lengths, **keys):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LENGTHS", lengths)
            stream = {"buckets": {"by": "x", "rows": 4, **keys}, "deterministic": True}
            return Inline("dataset", None, stream=stream, call="data.py:rows").fingerprint

    assert fingerprint("123") == fingerprint("123", stretch=1)
    assert len({fingerprint("123"), fingerprint("213"), fingerprint("123", budget=99)}) == 3


@pytest.mark.parametrize(
    ("buckets", "others", "reason"),
    [
        ({"by": "x"}, {}, "needs `budget`"),
        ({"by": "y", "rows": 2}, {}, "no field 'y'"),
        ({"by": "x", "rows": 0}, {}, "rows is 0"),
        ({"by": "x", "rows": 2, "edges": [5, 5]}, {}, "must be above 0 and rise"),
        ({"by": "x", "rows": 2, "stretch": 0.5}, {}, "stretch is 0.5"),
        ({"by": "x", "rows": 2, "size": 64}, {}, 'go with by = "aspect"'),
        ({"by": "aspect", "rows": 2}, {}, "needs a size"),
        ({"by": "odd", "rows": 2}, {}, "line 2.*'odd' is nan"),
        ({"by": "x", "rows": 2}, {"weights": "balanced"}, "weights cannot go with buckets"),
        ({"by": "x", "rows": 2}, {"pack": {"length": 8}}, "pack makes rows of one length"),
        ({"by": "x", "rows": 2}, {"ops": [{"op": "fit_bucket"}]}, 'needs buckets = . by = "aspect"'),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, buckets, others, reason):
    path = write_lines(tmp_path / "a.jsonl", [{"x": [1], "odd": 1}, {"x": [1, 2], "odd": None}])
    with pytest.raises(ConfigError, match=reason):
        Inline(None, path, stream={"buckets": buckets, **others})
