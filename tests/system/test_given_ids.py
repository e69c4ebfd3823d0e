"""The route that serves given ids, as a client without batchwell sees it."""

import io
import json
import socket

import numpy as np
import pytest
from websockets.sync.client import connect

from support.graphs import graph, node
from support.histories import shard, snapshot, table
from support.service import CAST, Served, cast, eventually, frames, write_config

AS_FLOATS = [{"op": "cast", "field": "x", "dtype": "float32"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    data = shard(folder / "a.jsonl", range(40))
    changes = [{"epoch": 1, "ops": AS_FLOATS}, {"epoch": 2, "offset": 4, "exclude": [7]}]
    streams = {
        "s": cast("Numbers", n=40, size=1000),
        "part": cast("Numbers", n=40) | {"subset": "0%:25%", "shuffle": False},
        "skips": cast("Faulty", fault="complain") | {"on_error": "skip"},
        "changing": table(data, changes=changes),
        "packed": table(data, pack={"length": 16}),
        "mix": {"source": {"type": "mix", "streams": {"s": 1}, "samples": 10}},
        "weighted": table(data, weights="balanced:group"),
        "later": table(data, changes=[{"epoch": 9, "weights": "balanced:group"}]),
        "buckets": table(data, buckets={"by": "input_ids", "rows": 4}, ragged=["input_ids"]),
        "made": {"source": {"type": "generator", "call": f"{CAST}:count"}},
    }
    streams["changing"]["ragged"] = ["input_ids"]
    served = Served(folder, streams, memory="16MiB")
    yield served
    served.close()


def ask(served, stream, ids, query="", **body):
    (frame,) = frames(served.post(f"/v1/streams/{stream}/batch{query}", {"ids": ids, **body}))
    return frame


def test_equal_requests_share_one_build_and_each_part_of_the_key_counts(served):
    built = served.metric("streams/s/batches_built")
    first = ask(served, "s", [5, 5, 39], epoch=2, offset=100)
    assert ask(served, "s", [5, 5, 39], "?epoch=2&offset=100&world_size=1").bytes == first.bytes
    assert served.metric("streams/s/batches_built") == built + 1
    assert first.header["ids"] == first.data["id"].tolist() == [5, 5, 39] and first.header["valid"] == [True] * 3
    assert first.header["next"] == {"epoch": 2, "offset": 103}
    assert ask(served, "s", [5, 39], epoch=2, offset=101).data["numpy"].tolist() == first.data["numpy"][1:].tolist()
    others = [{"epoch": 3}, {"offset": 200}, {"seed": 1}, {"rank": 1}, {"rank": 2}]
    draws = [ask(served, "s", [5, 5, 39], **{"epoch": 2, "offset": 100} | other).data["numpy"] for other in others]
    assert len(set(np.concatenate([first.data["numpy"], *draws]))) == 18
    assert ask(served, "s", [6, 5, 39], epoch=2, offset=100).data["id"].tolist() == [6, 5, 39]


def test_the_draws_of_a_rank_never_change(served):
    assert ask(served, "s", [0], epoch=1, offset=2, seed=3, rank=4).data["python"].tolist() == [0.7164362851533598]


@pytest.mark.parametrize("stream", ["part", "packed"])
def test_ids_number_the_members(served, stream):
    (whole,) = frames(served.get(f"/v1/streams/{stream}/batches/0?shuffle=false"))
    given = ask(served, stream, list(range(len(whole.header["ids"]))))
    assert given.header["ids"] == whole.header["ids"] and given.header.get("documents") == whole.header.get("documents")
    assert all(np.array_equal(given.data[name], rows) for name, rows in whole.data.items())


def test_formats_compression_and_keepalive(served):
    plain = ask(served, "s", [1, 2])
    assert np.load(io.BytesIO(served.post("/v1/streams/s/batch?format=npz", {"ids": [1, 2]})))["id"].tolist() == [1, 2]
    assert served.post("/v1/streams/s/batch?format=json", {"ids": [1, 2]})
    assert len(served.post("/v1/streams/s/batch?compress=zstd", {"ids": [1, 2]})) < len(plain.bytes) / 2
    batch, end = frames(served.post("/v1/streams/s/batch?keepalive=true", {"ids": [1, 2]}))
    assert (batch.bytes, end.type) == (plain.bytes, "end")


def test_a_websocket_takes_the_ids_in_its_query(served):
    with connect(served.ws("/v1/streams/s/ws?ids=4,0,4&epoch=1&rank=2")) as websocket:
        batch, end = frames(b"".join(websocket))
    assert (batch.bytes, end.type) == (ask(served, "s", [4, 0, 4], epoch=1, rank=2).bytes, "end")
    for query, message in (("ids=1,x", "the id 'x'"), ("ids=", "the id ''"), ("ids=1&steps=2", "unknown")):
        assert message in served.json(f"/v1/streams/s/ws?{query}", 400)["error"]["message"]


def test_a_bad_sample_is_replaced(served):
    header = ask(served, "skips", [3, 17]).header
    assert (header["replaced"], header["valid"]) == ([1], [True, False]) and header["ids"][1] != 17


def test_the_definition_goes_by_epoch_and_an_exclusion_by_offset(served):
    history = [period["fingerprint"] for period in served.json("/v1/streams/changing")["history"]]
    found = [ask(served, "changing", [7, 7], epoch=e, offset=o) for e, o in [(0, 90), (1, 0), (2, 0), (2, 3), (2, 90)]]
    assert [frame.data["x"].dtype.name for frame in found] == ["int64", *["float32"] * 4]
    assert [frame.header["replaced"] for frame in found] == [[], [], [], [1], [0, 1]]
    assert [history.index(frame.header["fingerprint"]) for frame in found] == [0, 1, 1, 2, 2]
    refused = served.post(f"/v1/streams/changing/batch?fingerprint={history[0]}", {"ids": [1], "epoch": 1}, 409)
    assert refused["error"]["code"] == "stream_changed"


@pytest.mark.slow
def test_a_snapshot_decides_the_range_of_each_epoch(serve, tmp_path):
    stream = table(shard(tmp_path / "data/b.jsonl", range(10)).parent, ragged=["input_ids"])
    snapshot(config := write_config(tmp_path, {"s": stream}))
    shard(tmp_path / "data/a.jsonl", range(10, 15))
    snapshot(config, "--epoch", 2)
    served = serve(config, workers=1)
    assert ask(served, "s", [0, 14], epoch=2).data["x"].tolist() == [0, 14]
    assert "from 0 to 9" in served.post("/v1/streams/s/batch", {"ids": [14], "epoch": 1}, 400)["error"]["message"]


@pytest.mark.parametrize(
    ("stream", "body", "status", "message"),
    [
        ("part", {"ids": [0, 10]}, 400, "the id 10 is not a whole number from 0 to 9"),
        *(
            ("s", {"ids": [0, id]}, 400, f"the id {id!r} is not a whole number from 0 to 39")
            for id in (-1, 1.5, 2.0, True, None, "3", 2**63, 2**70)
        ),
        ("s", {"ids": []}, 400, "from 1 to 1048576"),
        ("s", {"ids": [0] * (2**20 + 1)}, 400, "from 1 to 1048576"),
        ("s", {"ids": [0] * 20_000}, 413, "memory"),
        ("s", {"ids": [[1]]}, 400, "the body must be JSON"),
        ("s", {"ids": [1], "shuffle": True}, 400, "shuffle"),
        ("s", {"ids": [1], "offset": -1}, 400, "offset is -1"),
        ("s", {"ids": [1], "offset": 2**53 - 1}, 400, "offset is"),
        ("s", {"ids": [1], "epoch": 2**52}, 400, "out of range"),
        ("s", {"ids": [1], "rank": 2**20}, 400, "rank is"),
        ("s", {}, 400, "ids"),
        pytest.param("s", "[" * 100_000, 400, "the body must be", id="deep"),
        pytest.param("s", " " * (13 << 20), 413, "limit", id="long"),
        ("mix", {"ids": [0]}, 400, "it is a mix"),
        ("weighted", {"ids": [0]}, 400, "its weights choose"),
        ("later", {"ids": [0]}, 400, "its weights choose"),
        ("buckets", {"ids": [0]}, 400, "its buckets choose"),
        ("made", {"ids": [0]}, 400, "it is a generator"),
        ("none", {"ids": [0]}, 404, "no stream"),
    ],
)
def test_refusals(served, stream, body, status, message):
    assert message in served.post(f"/v1/streams/{stream}/batch", body, status)["error"]["message"]


def test_the_query_may_not_contradict_the_body(served):
    for query in ("seed=2", "batch_size=1", "keepalive=true&format=npz"):
        served.post(f"/v1/streams/s/batch?{query}", {"ids": [1], "seed": 1}, 400)


def test_a_graph_draws_from_the_same_key(serve):
    streams = {"s": cast("Numbers") | {"graph": "g"}}
    served = serve(streams, graphs={"g": graph(only=node("teach"))}, workers=1)
    first, other = (ask(served, "s", [4, 2], offset=500, rank=rank) for rank in (0, 1))
    assert first.header["ids"] == [4, 2] and first.data["twice"].tolist() == [8, 4]
    assert not np.array_equal(first.data["noise"], other.data["noise"])


def test_access_rules(serve):
    served, path = serve({"s": cast("Numbers")}, env={"BATCHWELL_TOKEN": "secret"}, workers=1), "/v1/streams/s/batch"
    served.post(path, {"ids": [1]}, 401)
    for status, more in ((200, {}), (403, {"Origin": "http://site.example"}), (403, {"Host": "site.example"})):
        served.post(path, {"ids": [1]}, status, {"Authorization": "Bearer secret", **more})


def test_clients_that_never_read_do_not_keep_the_memory(serve):
    served, clients = serve({"s": cast("Numbers", size=1 << 20)}, memory="32MiB", workers=1), []
    for offset in range(3):
        clients.append(client := socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", served.port))
        body = json.dumps({"ids": [0] * 14, "offset": offset})
        head = f"POST /v1/streams/s/batch HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
    eventually(lambda: served.metric("streams/s/batches_built") >= 2)
    assert ask(served, "s", [1] * 14).header["ids"] == [1] * 14
    for client in clients:
        client.close()
