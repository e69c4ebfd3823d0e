"""`changes`, `phases`, `exclude` and `subset_by`."""

import collections
import itertools
import math
from hashlib import blake2b
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell import ConfigError
from batchwell._wire.address import Position, Series
from batchwell._wire.history import History, Period
from batchwell_workers.order.phases import Phase
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.snapshots import drafting
from batchwell_workers.snapshots.lock_file import write_lock
from support.histories import epoch, opened, raw, shard, table, values
from support.inline import photo_folder


@pytest.fixture(scope="module")
def children(tmp_path_factory):
    folder = tmp_path_factory.mktemp("children")
    sizes = {"a": range(13), "b": range(100, 107), "c": range(200, 205)}
    return {name: table(shard(folder / f"{name}.jsonl", own)) for name, own in sizes.items()}


def mix(children, phases, samples=12, **keys):
    listed = [{"at": at, "streams": streams} for at, streams in phases]
    return opened({**children, "test": {"source": {"type": "mix", "samples": samples, "phases": listed}, **keys}})


def test_steps_and_addresses_agree_across_epochs_of_different_lengths():
    history = History([Period(0, 0, "a", 10), Period(2, 0, "b", 17), Period(2, 5, "c", 17), Period(3, 0, "d", 4)])
    address = history.address(series := Series(10, 2, 0, 2, 0, True, "pad"), Position(0, 0))
    seen = []
    for step in range(14):
        assert history.step_of(address) == step and history.address_of(series, step) == address
        seen.append(history.of_step(address))
        address = history.following(address)
    assert "".join(seen) == "aaaaaabccccddd"
    assert [history.before(Position(*at)) for at in [(0, 0), (2, 0), (2, 1), (2, 5), (2, 6)]] == list("aabbc")


def test_the_order_of_a_phase_is_pinned():
    phase = Phase(0, {"web": 5, "code": 3, "math": 2})
    assert "".join(phase.names[phase.draw(at)[0]][0] for at in range(20)) == "wwwcmwcwmc" * 2


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(0, 10**9), st.integers(1, 300))
def test_any_run_of_a_phase_is_close_to_the_shares(weights, start, length):
    phase = Phase(0, {f"{at:02}": weight for at, weight in enumerate(weights)})
    counts = collections.Counter(phase.draw(at)[0] for at in range(start, start + length))
    bound = math.ceil(math.log2(len(weights)))
    assert all(abs(counts[at] - length * weight / sum(weights)) <= bound for at, weight in enumerate(weights))


WEIGHTS = st.dictionaries(st.sampled_from("abc"), st.sampled_from([0, 0.5, 1, 3]), min_size=1).filter(
    lambda weights: any(weights.values())
)
EVENTS = st.one_of(
    st.tuples(st.just("phase"), WEIGHTS),
    st.tuples(st.just("exclude"), st.integers(0, 12)),
    st.tuples(st.just("ops"), st.sampled_from(["float32", "int32"])),
)


@settings(max_examples=20)
@given(st.dictionaries(st.integers(1, 47), EVENTS, min_size=1, max_size=4))
def test_a_random_history_keeps_its_past_and_no_child_repeats_or_skips_a_draw(children, events):
    events = sorted({-(-at // 12) * 12 if each[0] == "ops" else at: each for at, each in events.items()}.items())

    def build(events):
        phases = [(0, {"a": 2, "b": 1}), *((at, what) for at, (kind, what) in events if kind == "phase")]
        changes = [
            {"epoch": at // 12, "offset": at % 12, "exclude": {"a": [what]}}
            if kind == "exclude"
            else {"epoch": at // 12, "ops": [{"op": "cast", "field": "x", "dtype": what}]}
            for at, (kind, what) in events
            if kind != "phase"
        ]
        return mix(children, phases, changes=changes)

    shorter, full, last = build(events[:-1]), build(events), events[-1][0]
    assert raw(full, *range(4))[: last // 4] == raw(shorter, *range(4))[: last // 4]
    for position in (Position(*divmod(at, 12)) for at in range(last + 2)):
        is_past = position <= divmod(last, 12)
        assert (full.plan.history.before(position) == shorter.plan.history.before(position)) == is_past

    def draws(stream, epochs):
        found = collections.defaultdict(list)
        for header in (frame.header for number in range(epochs) for frame in epoch(stream, number)):
            for row, (origin, id) in enumerate(zip(header["origins"], header["ids"], strict=True)):
                found[origin].append(None if row in header["replaced"] else id)
        return found

    for name, ids in draws(full, 4).items():
        alone = draws(mix(children, [(0, {name: 1})]), 4)[name]
        assert all(id in (None, expected) for id, expected in zip(ids, alone, strict=False))
        size = {"a": 13, "b": 7, "c": 5}[name]
        assert sorted(alone[:size]) == list(range(size))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 99), st.booleans(), st.booleans()), min_size=2, max_size=3))
def test_random_generations_and_changes_keep_every_earlier_batch_and_state(tmp_path_factory, events):
    data, live = tmp_path_factory.mktemp("data"), {"50.jsonl": range(1, 9), "60.jsonl": range(9, 20)}
    for name, rows in live.items():
        shard(data / name, rows)
    keys, start = table(data, changes=[]), 0
    spec = parse(keys, StreamSpec, "test")

    def listed():
        return drafting.Listing("table", {name: (data / name).stat().st_size for name in live})

    stream = opened({"test": keys}, lock=write_lock({"test": drafting.first_draft(spec, listed())}))
    for number, (step, name, removes, changes) in enumerate(events, 1):
        past, history = raw(stream, *range(start := start + step)), stream.plan.history
        rows = range(100 * number, 100 * number + 7)
        live[shard(data / f"{name}-{number}.jsonl", rows).name] = rows
        if removes:
            del live[min(live)]
        if changes:
            keys["changes"].append({"epoch": start, "ops": [{"op": "cast", "field": "x", "dtype": "int32"}]})
        old = stream.snapshots["test"]
        draft = drafting.next_draft(old, drafting.difference(old, listed()), start)
        completed = opened({"test": keys}, lock=write_lock({"test": draft})).snapshots
        stream = opened({"test": keys}, lock=write_lock(completed))
        assert raw(stream, *range(start)) == past and stream.plan.history.first_difference(history) == (start, 0)
        assert sorted(values(stream, start)) == sorted(x for rows in live.values() for x in rows)


def test_images_grow_from_an_epoch_on(tmp_path):
    first = {
        "source": {"type": "images", "path": photo_folder(tmp_path)},
        "ops": [{"op": "random_resized_crop", "size": 16}],
    }
    changed = opened({"test": first | {"changes": [{"epoch": 2, "ops": [{"op": "random_resized_crop", "size": 24}]}]}})
    later = opened({"test": first | {"ops": [{"op": "random_resized_crop", "size": 24}]}})
    assert raw(changed, 0, 1) == raw(opened({"test": first}), 0, 1)
    assert np.array_equal(values(changed, 2, "image"), values(later, 2, "image"))


def test_weights_change(tmp_path):
    np.save(tmp_path / "w.npy", np.arange(8) < 2)
    changes = [{"epoch": 1, "weights": str(tmp_path / "w.npy")}, {"epoch": 2, "weights": False}]
    stream = opened({"test": table(shard(tmp_path / "a.jsonl", range(8)), changes=changes)})
    assert [sorted(values(stream, at)) for at in range(3)] == [[*range(8)], [0] * 4 + [1] * 4, [*range(8)]]


@pytest.mark.parametrize("keys", [{}, {"buckets": {"by": "input_ids", "budget": 24}}], ids=["rows", "buckets"])
@pytest.mark.parametrize("in_file", [False, True])
def test_excluded_rows_are_replaced_and_no_other_row_moves(tmp_path, keys, in_file):
    for name, own in {"a": range(30), "b": range(30, 35)}.items():
        shard(tmp_path / f"data/{name}.jsonl", own)
    (tmp_path / "bad.txt").write_text("# spikes\r\n3\r\nb.jsonl\r\n", "utf-16")
    exclude, bad = str(tmp_path / "bad.txt") if in_file else [3, "b.jsonl"], {3, *range(30, 35)}
    plain = opened({"test": table(tmp_path / "data", **keys)})
    stream = opened({"test": table(tmp_path / "data", changes=[{"epoch": 1, "exclude": exclude}], **keys)})
    assert raw(stream, 0) == raw(plain, 0)
    for ours, theirs in zip(epoch(stream, 1), epoch(plain, 1), strict=True):
        moved = [row for row, id in enumerate(theirs.header["ids"]) if id != ours.header["ids"][row]]
        assert moved == ours.header["replaced"] == [row for row, id in enumerate(theirs.header["ids"]) if id in bad]
        assert not bad & set(ours.data["x"].tolist())


def test_an_excluded_document_becomes_padding_where_it_lies(tmp_path):
    keys = table(shard(tmp_path / "a.jsonl", range(1, 30)), pack={"length": 16})
    plain, stream = (opened({"test": keys | more}).all() for more in ({}, {"exclude": [17]}))
    was = plain["input_ids"] == 18
    assert was.sum() == 5 and np.array_equal(stream["input_ids"], np.where(was, 0, plain["input_ids"]))
    assert np.array_equal(stream["labels"], np.where(was, -100, plain["labels"]))


def test_subset_by_follows_the_documented_hash_whatever_else_there_is(tmp_path):
    def side(x):
        return int.from_bytes(blake2b(f"g{x % 7}".encode()).digest()[:8], "little") / 2**64 < 0.5

    for count, (subset, is_low) in itertools.product([20, 50], [("0%:50%", True), ("50%:100%", False)]):
        path = shard(tmp_path / f"{count}.jsonl", range(count))
        stream = opened({"test": table(path, subset=subset, subset_by="group")})
        assert sorted(values(stream, 0)) == [x for x in range(count) if side(x) == is_low]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"changes": [{"epoch": 3, "ops": []}, {"epoch": 2, "ops": []}]}, "List them in order"),
        ({"changes": [{"epoch": 0, "ops": []}]}, "on the stream itself"),
        ({"changes": [{"epoch": 1, "subset": "0%:5%"}]}, "subset, which cannot change"),
        ({"changes": [{"epoch": 1, "opps": []}]}, "unknown key 'opps'"),
        ({"changes": [{"epoch": 1, "offset": 2, "ops": []}]}, "only `exclude` can start within"),
        ({"changes": [{"epoch": 1, "offset": 13, "exclude": [1]}]}, "that epoch ends at 13"),
        ({"changes": [{"epoch": 1, "ops": [{"op": "nope"}]}]}, r"changes\[0\]"),
        ({"exclude": [13]}, "ids run from 0 to 12"),
        ({"exclude": ["a.json"]}, "no file of the source"),
        ({"subset_by": "group"}, "Add a share"),
    ],
)
def test_a_wrong_change_is_refused(children, keys, message):
    with pytest.raises(ConfigError, match=message):
        opened({"test": children["a"] | keys})


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([(1, {"a": 1})], "first must be 0"),
        ([(0, {"a": 1}), (0, {"b": 1})], "must rise"),
        ([(0, {"a": 1}), (5, {"a": 0})], r"phases\[1\]"),
    ],
)
def test_a_wrong_phase_is_refused(children, phases, message):
    with pytest.raises(ConfigError, match=message):
        mix(children, phases)


def test_a_stored_snapshot_means_the_same_samples_and_fingerprints(tmp_path):
    shard(tmp_path / "data/b.jsonl", range(8))
    shard(tmp_path / "data/a.jsonl", range(12, 20))
    lock = Path(__file__).with_name("snapshot_version_1.json").read_bytes()
    stream = opened({"test": table(tmp_path / "data", subset="0%:75%")}, lock=lock)
    assert [period[:4] for period in stream.plan.history.periods] == [
        (0, 0, "db803605f419413465cff907", 9),
        (2, 0, "d50c82dc0ac758290f8bd3ab", 13),
    ]
    assert values(stream, 2) == [13, 2, 19, 12, 0, 14, 4, 18, 3, 7, 1, 17, 6]
