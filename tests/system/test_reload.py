"""A run that changes while trainers read it: reloads, states, `skip`, and the sample route."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchwell
from batchwell import Loader, StreamChanged
from support.histories import shard, snapshot, table
from support.service import Served, cast, eventually, frames, run, write_config

SERVER = {"workers": 2, "port": 0, "queue": 2}
SLOW = """
import pathlib, time
pathlib.Path("began").touch()
time.sleep(100)
"""


def as_floats(epoch):
    return {"epoch": epoch, "ops": [{"op": "cast", "field": "x", "dtype": "float32"}]}


def seen(batch):
    return batch["x"].tolist(), batch["x"].dtype.name, batch["group"]


@pytest.mark.slow
def test_four_ranks_go_through_three_reloads_and_a_workers_death(serve, tmp_path):
    data = shard(tmp_path / "data/b.jsonl", range(200)).parent
    stream = table(data, batch_size=2, last="pad")
    snapshot(config := write_config(tmp_path, {"s": stream}, **SERVER))
    served = serve({"s": stream}, queue=2)

    def change_ops():
        write_config(tmp_path, {"s": stream | {"changes": [as_floats(1)]}}, **SERVER)

    def add_data():
        shard(data / "a.jsonl", range(200, 240))
        snapshot(config, "--epoch", 2)

    def exclude():
        changes = [as_floats(1), {"epoch": 2, "offset": 203, "exclude": ["a.jsonl"]}]
        write_config(tmp_path, {"s": stream | {"changes": changes}}, **SERVER)

    def train(url, edits):
        with contextlib.ExitStack() as stack:
            ranks = [stack.enter_context(Loader(url, rank=rank, world_size=4, transport="ws")) for rank in range(4)]
            found = [len(ranks[0])]
            for epoch in range(4):
                for step, batches in enumerate(zip(*ranks, strict=True)):
                    found += [
                        (*seen(batch), rank.info.step, list(rank.info.ids))
                        for batch, rank in zip(batches, ranks, strict=True)
                    ]
                    if step == 1 and epoch in edits:
                        edits[epoch]()
                        assert served.post("/v1/reload", None)["streams"]["s"]["state"] == "changed"
                    if (epoch, step) == (1, 9) and edits:
                        max(served.workers(), key=lambda worker: worker.create_time()).kill()
                found.append((len(ranks[0]), ranks[0].state_dict()))
            return found

    live = train(served.url, dict(enumerate([change_ops, add_data, exclude])))
    assert live == train(serve(config).url, {})
    assert [each[0] for each in live[1:] if len(each) == 2] == [25, 30, 30, 30]


@pytest.mark.slow
def test_a_reload_that_fails_or_changes_the_past_leaves_the_streams(serve, tmp_path):
    stream = table(shard(tmp_path / "a.jsonl", range(40)), batch_size=4)
    served = serve({"s": stream, "old": stream}, timers={"reader gone": 1}, queue=2)

    def reload(streams, status=200, **server):
        write_config(tmp_path, streams, **SERVER | server)
        answer = served.post("/v1/reload", None, status)
        return answer if status == 200 else answer["error"]["message"]

    with Loader(served.url, "s", transport="ws") as loader:
        first = list(map(seen, loader))
        batches = iter(loader)
        next(batches)
        assert "epoch = 2 or later" in reload({"s": stream | {"changes": [as_floats(1)]}}, 409)
        assert "put new code in a new file" in reload({"s": stream | {"subset": "0%:50%"}}, 409)
        assert "be removed" in reload({"old": stream}, 409)
        assert "keep serving" in reload({"s": stream | {"changes": [as_floats(5), as_floats(4)]}}, 400)
        wrong_op = {"epoch": 5, "ops": [{"op": "cast", "field": "y", "dtype": "int8"}]}
        assert "from epoch 5 on" in reload({"s": stream | {"changes": [wrong_op]}}, 400)
        (tmp_path / "config.lock").write_text("{")
        assert "is damaged" in reload({"s": stream}, 400)
        (tmp_path / "config.lock").unlink()
        assert "no body" in served.post("/v1/reload", {"streams": {}}, 400)["error"]["message"]
        served.post("/v1/reload", None, 403, {"Origin": "http://example.com"})

        answer = reload({"s": stream, "new": stream}, queue=3)
        states = {name: each["state"] for name, each in answer["streams"].items()}
        assert states == {"s": "unchanged", "new": "added", "old": "removed"} and answer["ignored"] == ["server.queue"]
        assert len(list(batches)) == 9 and seen(loader[0]) == first[0]
    served.get("/v1/streams/old", 404)
    write_config(tmp_path, {"s": stream | {"changes": [as_floats(1)]}}, **SERVER)
    eventually(lambda: run("reload", served.url).returncode == 0)
    assert len(served.json("/v1/streams/s")["history"]) == 2
    eventually(lambda: len(served.workers()) == 2)


def test_a_reload_needs_the_token_and_runs_alone(serve, tmp_path):
    served = serve({"s": cast("Numbers")}, env={"BATCHWELL_TOKEN": (token := "t" * 32)})
    served.post("/v1/reload", None, 401)
    (tmp_path / "slow.py").write_text(SLOW)
    write_config(
        tmp_path,
        {"s": cast("Numbers"), "t": {"source": {"type": "dataset", "call": "slow.py:rows"}}},
        workers=2,
        port=0,
    )
    headers = {"Authorization": f"Bearer {token}"}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(served.post, "/v1/reload", None, 503, headers)
        eventually((tmp_path / "began").exists)
        assert served.post("/v1/reload", None, 409, headers)["error"]["code"] == "reload_running"
        served.process.terminate()
        assert first.result()["error"]["code"] == "shutting_down"
    served.process.wait(30)


@pytest.mark.slow
def test_replicas_reload_only_if_they_agree(tmp_path):
    stream = table(shard(tmp_path / "a.jsonl", range(200)), batch_size=4)
    changed = {"s": stream | {"changes": [as_floats(1)]}}
    with contextlib.ExitStack() as stack:
        folders = [tmp_path / name for name in "ab"]
        for folder in folders:
            folder.mkdir()
        urls = [stack.enter_context(contextlib.closing(Served(each, {"s": stream}, **SERVER))).url for each in folders]
        loader = stack.enter_context(Loader(urls))
        next(batches := iter(loader))
        write_config(folders[0], changed, **SERVER)
        refused = run("reload", *urls)
        assert refused.returncode == 2 and "would differ in stream 's'" in refused.stderr
        write_config(folders[1], changed, **SERVER)
        assert "stream s: changed; its last change is at epoch 1" in run("reload", *urls).stdout
        assert [batch["x"].dtype.kind for batch in itertools.chain(batches, loader)] == ["i"] * 49 + ["f"] * 50


@pytest.mark.slow
def test_states_before_a_change_load_and_an_old_client_is_told_to_upgrade(serve, tmp_path, caplog):
    stream = table(shard(tmp_path / "a.jsonl", range(8)), batch_size=4)
    with Loader(serve({"s": stream}).url) as loader:
        states = [loader.state_dict() for _ in range(2) for _ in loader]
    served = serve({"s": stream | {"changes": [as_floats(1)]}})
    with Loader(served.url) as loader, Loader(served.url, strict=False) as lenient:
        for state in states[:2]:
            loader.load_state_dict(state)
        with pytest.raises(StreamChanged, match="now has a change at epoch 1"):
            loader.load_state_dict(states[2])
        lenient.load_state_dict(states[2])
        assert all(risk in caplog.text for risk in ("repeat", "subset", "class"))
    path = f"/v1/streams/s/batches?steps=4&fingerprint={served.json('/v1/streams/s')['fingerprint']}"
    old = frames(served.get(path))
    assert [frame.type for frame in old] == ["batch", "batch", "error"] and "Upgrade" in str(old[-1].header)
    assert [frame.type for frame in frames(served.get(path, headers={"Batchwell-History": "1"}))].count("batch") == 4


def with_place(sample):
    info = batchwell.sample_info()
    return {"x": sample, "place": np.array([info.epoch, info.offset, info.id])}


def test_skip_sample_info_and_changes_in_local():
    changes = [{"epoch": 1, "exclude": [0]}, {"epoch": 2, "ops": [lambda x: {"x": -x}]}]
    options = {"batch_size": 2, "shuffle": False, "workers": 1}
    with batchwell.local(list(range(10)), ops=[with_place], changes=changes, **options) as loader:
        got = []
        for batch in loader:
            got.append(batch["x"].tolist())
            loader.skip(2)
        assert got == [[0, 1], [6, 7]] and [loader.state_dict()[key] for key in ("epoch", "offset")] == [1, 2]
        assert loader[6]["place"].tolist() == [[1, 2, 2], [1, 3, 3]]
        assert 0 not in loader[5]["x"] and loader[10]["x"].tolist()[1] == -1


def test_the_sample_route_agrees_with_reading_the_epoch(serve, tmp_path):
    plain = table(shard(tmp_path / "a.jsonl", range(1, 31)))
    phases = [{"at": 0, "streams": {"plain": 1}}, {"at": 50, "streams": {"plain": 2, "subset": 1}}]
    streams = {
        "plain": plain,
        "subset": plain | {"subset": "0%:50%"},
        "weights": plain | {"weights": "balanced:group", "samples": 70},
        "pack": plain | {"pack": {"length": 8}},
        "buckets": plain | {"buckets": {"by": "input_ids", "budget": 24}},
        "phases": {"source": {"type": "mix", "samples": 45, "phases": phases}},
        "mix": {"source": {"type": "mix", "streams": {"plain": 2, "subset": 1}, "samples": 70}},
    }
    served = serve(streams)
    for name in streams:
        samples, size = served.json(f"/v1/streams/{name}")["samples"], "" if name == "buckets" else "&batch_size=1"
        read = frames(served.get(f"/v1/streams/{name}/batches?epoch=1&seed=5&steps={samples}{size}"))
        headers = [frame.header for frame in read if frame.type == "batch"]
        for id in range(0, 30, 3):
            origin = "&origin=plain" if "origins" in headers[0] else ""
            found = served.json(f"/v1/streams/{name}/samples/{id}?epoch=1&seed=5{origin}")
            holding = (each for each in headers if id in each.get("documents", [each["ids"]])[0])
            offsets = [each["offset"] for each in holding if each.get("origins", ["plain"]) == ["plain"]]
            assert (found["offsets"], found["file"], found["line"]) == (offsets, "a.jsonl", id + 1), name
    served.get("/v1/streams/plain/samples/30", 404)
    served.get("/v1/streams/mix/samples/3", 400)


@pytest.mark.slow
def test_a_near_loader_does_not_fill_its_socket_and_late_data_is_moved(serve, tmp_path):
    data = shard(tmp_path / "data/b.jsonl", range(40)).parent
    stream = table(data, batch_size=2)
    snapshot(config := write_config(tmp_path, {"s": stream}, **SERVER))
    served = serve({"s": stream}, queue=2)
    with Loader(served.url) as loader:
        first = list(loader)
        shard(data / "a.jsonl", range(40, 60))
        snapshot(config, "--epoch", 1)
        assert "--move 1 --epoch N" in served.post("/v1/reload", None, 409)["error"]["message"]
        snapshot(config, "--move", 1, "--epoch", 4)  # a socket has room for dozens of these epochs
        assert served.post("/v1/reload", None)["streams"]["s"]["state"] == "changed"
        assert [len(first)] + [sum(1 for _ in loader) for _ in range(4)] == [20, 20, 20, 20, 30]
