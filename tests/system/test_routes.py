"""The routes, through clients that share no code with batchwell."""

import io
import json
import subprocess

import numpy as np
import pytest
import websockets
from PIL import Image

from support.inline import photo_folder
from support.service import Served, cast, eventually, frames

TRAIN_OPS = [{"op": "random_resized_crop", "size": 32}, {"op": "flip"}]


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    photos = photo_folder(tmp_path_factory.mktemp("photos"), 22)
    return {
        "train": {"source": {"type": "images", "path": photos}, "ops": TRAIN_OPS, "batch_size": 5},
        "numbers": cast("Numbers") | {"batch_size": 10},
        "nested": cast("Nested") | {"ragged": ["boxes", "tokens"], "batch_size": 4, "shuffle": False},
        "large": cast("Numbers", size=1 << 20) | {"batch_size": 40},
        "broken": cast("Faulty", fault="complain") | {"batch_size": 10, "shuffle": False},
    }


@pytest.fixture(scope="module")
def served(tmp_path_factory, streams):
    served = Served(tmp_path_factory.mktemp("service"), streams, workers=3)
    yield served
    served.close()


async def over_websocket(served, path):
    async with websockets.connect(served.ws(path), max_size=None, proxy=None) as websocket:
        messages = [message async for message in websocket]
        assert websocket.close_code == 1000
    assert all(len(frames(message, waits=True)) == 1 for message in messages)
    return frames(b"".join(messages))


async def next_message(websocket):
    while not (found := frames(await websocket.recv())):
        pass
    return found[0]


@pytest.mark.parametrize("name", ["train", "numbers"])
async def test_equal_addresses_give_equal_bytes_for_any_workers_and_any_route(served, serve, streams, name):
    lone = serve(streams, workers=1, env={"BATCHWELL_NO_MEMFD": "1"})
    assert not any("memfd" in part.path for part in lone.workers()[0].memory_maps())
    base = f"/v1/streams/{name}"
    *streamed, end = frames(served.get(f"{base}/batches?epochs=2"))
    assert end.header == {"type": "end"}
    expected = [frame.bytes for frame in streamed]
    for service in (lone, served):
        assert [service.get(f"{base}/batches/{step}") for step in reversed(range(len(expected)))] == expected[::-1]
        assert [frame.bytes for frame in frames(service.get(f"{base}/batches?epochs=2"))[:-1]] == expected
        assert [frame.bytes for frame in (await over_websocket(service, f"{base}/ws?epochs=2"))[:-1]] == expected
    ids = [[id for f in streamed if f.header["epoch"] == epoch for id in f.header["ids"]] for epoch in (0, 1)]
    assert sorted(ids[0]) == sorted(ids[1]) == list(range(served.json(base)["samples"])) and ids[0] != ids[1]


def test_descriptions(served):
    listed = {stream["name"]: stream for stream in served.json("/v1/streams")}
    train = served.json("/v1/streams/default")
    assert train == listed["train"]
    assert (train["samples"], train["batch_size"], train["classes"]) == (22, 5, ["cat", "dog"])
    assert train["fields"] == {
        "image": {"dtype": "uint8", "shape": [32, 32, 3]},
        "label": {"dtype": "int64", "shape": []},
        "path": {"dtype": "text", "shape": []},
    }
    assert listed["nested"]["fields"]["boxes"]["ragged"] is True


def test_a_batchs_header_and_nested_data(served):
    (frame,) = frames(served.get("/v1/streams/nested/batch?epoch=2&offset=5"))
    fingerprint = served.json("/v1/streams/nested")["fingerprint"]
    expected = {"stream": "nested", "fingerprint": fingerprint, "step": 2 * 26 + 1, "epoch": 2, "offset": 5}
    expected |= {"next": {"epoch": 2, "offset": 9}, "ids": [5, 6, 7, 8], "valid": [True] * 4, "replaced": []}
    assert {key: frame.header[key] for key in expected} == expected
    inputs = {"pixels": "inputs/pixels", 7: ["inputs/7/0", ["inputs/7/1/0", "inputs/7/1/1"]]}
    assert frame.header["structure"]["inputs"] == inputs
    assert [str(frame.data[f"inputs/7/{name}"].dtype) for name in ("0", "1/0", "1/1")] == ["int64", "float64", "bool"]
    assert [row.shape for row in frame.data["boxes"]] == [(2, 4), (0, 4), (1, 4), (2, 4)]


def test_curl_and_np_load(served, tmp_path):
    for name in ("train", "nested"):
        url = f"{served.url}/v1/streams/{name}/batches/3?format=npz"
        subprocess.run(["curl", "-sSf", "-o", tmp_path / f"{name}.npz", url], check=True)
    (frame,) = frames(served.get("/v1/streams/train/batches/3"))
    with np.load(tmp_path / "train.npz") as batch:
        assert all((batch[name] == rows).all() for name, rows in frame.data.items())
        assert (batch["ids"].tolist(), batch["step"]) == (frame.header["ids"], 3)
    with np.load(tmp_path / "nested.npz") as batch:
        assert batch["blob/0"].tobytes() == bytes([12, 0]) and batch["tokens/3"].tolist() == [0, 1, 2]
    assert Image.open(io.BytesIO(served.get("/v1/streams/train/batches/3?format=png"))).format == "PNG"


@pytest.mark.parametrize(
    ("query", "positions"),
    [
        ("start_step=10&steps=2", [(0, 100), (1, 0)]),
        ("epoch=4&offset=88&epochs=1", [(4, 88), (4, 98)]),
        ("offset=88&epochs=1&last=drop", [(0, 88)]),
        ("offset=98&steps=1&last=drop", [(1, 0)]),
        ("steps=0", []),
        ("start_step=1000000000&steps=1", [(90909090, 100)]),
    ],
)
def test_where_a_stream_starts_and_stops(served, query, positions):
    *batches, end = frames(served.get(f"/v1/streams/numbers/batches?{query}"))
    assert [(frame.header["epoch"], frame.header["offset"]) for frame in batches] == positions and end.type == "end"


@pytest.mark.parametrize(
    ("path", "status", "complaint"),
    [
        ("numbers/batches/0?batchsize=3", 400, "Did you mean 'batch_size'"),
        ("numbers/batches/0?batch_size=0", 400, "from 1 to 1048576"),
        ("numbers/batches/0?batch_size=2000000", 400, "from 1 to 1048576"),
        ("numbers/batches/0?batch_size=", 400, "batch_size"),
        ("numbers/batches/0?seed=1&seed=2", 400, "twice"),
        ("numbers/batches/0?seed=-1", 400, "seed"),
        ("numbers/batches/0?shuffle=maybe", 400, "true or false"),
        ("numbers/batches/0?last=wrap", 400, "'keep', 'pad' or 'drop'"),
        ("numbers/batches/0?rank=2&world_size=2", 400, "ranks count from 0"),
        ("numbers/batches/0?world_size=2", 400, "without rank"),
        ("numbers/batches/0?last=drop&batch_size=200", 400, "no step"),
        ("numbers/batches/0?format=pickle", 400, "frame, npz, png"),
        ("numbers/batches/0?epoch=1", 400, "unknown"),
        ("numbers/batches/0?call=os:system", 400, "unknown"),
        ("numbers/batches/0?format=png", 400, "holds images"),
        ("numbers/batches/-1", 400, "step"),
        ("numbers/batches/1e3", 400, "step"),
        (f"numbers/batches/{2**58}", 400, "step"),
        (f"numbers/batches/{2**52}", 400, "2^53"),
        ("numbers/batch?offset=103", 400, "from 0 to 102"),
        ("numbers/batch?offset=98&last=drop", 400, "tail"),
        ("numbers/batches?start_step=1&epoch=1", 400, "contradicts"),
        ("numbers/batches?steps=1&epochs=1", 400, "contradicts"),
        ("numbers/batches?credit=1", 400, "unknown"),
        ("numbers/ws?credit=9999999", 400, "from 0 to 1000000"),
        ("numbers/ws", 400, "websocket handshake"),
        ("numbers/batches?fingerprint=abc", 409, "has changed"),
        ("numbres", 404, "Did you mean 'numbers'"),
        ("..%2F..%2Fetc%2Fpasswd/batches/0", 404, "no stream"),
        ("numbers/nothing", 404, "no route"),
        ("large/batches/0?batch_size=1000000&last=pad", 413, "memory = "),
    ],
)
def test_a_bad_request_says_why(served, path, status, complaint):
    error = served.json(f"/v1/streams/{path}", status)["error"]
    codes = {400: "bad_request", 404: "not_found", 409: "stream_changed", 413: "frame_too_large"}
    assert error["code"] == codes[status] and complaint in error["message"]


def test_a_failing_sample_comes_in_step_order_and_the_service_stays_up(served):
    first, error = frames(served.get("/v1/streams/broken/batches"))
    assert (first.type, error.type, error.header["code"], error.header["retry"]) == (
        "batch",
        "error",
        "sample_failed",
        False,
    )
    assert "id 17" in error.header["message"] and "in complain" in error.header["message"]
    assert served.json("/v1/streams/broken/batches/1", 500)["error"]["id"] == 17
    assert frames(served.get("/v1/streams/broken/batches/2"))[0].header["ids"][0] == 20


async def test_a_40_mb_batch_is_sent_whole_and_uncompressed(served):
    async with websockets.connect(served.ws("/v1/streams/large/ws?steps=1"), max_size=None, proxy=None) as websocket:
        assert "Sec-WebSocket-Extensions" not in websocket.response.headers
        frame = await next_message(websocket)
    assert frame.bytes == served.get("/v1/streams/large/batches/0") and len(frame.bytes) > 40 << 20
    assert (frame.data["fill"] == frame.data["id"][:, None]).all()


async def test_credit_bounds_what_is_sent_and_the_queue_what_is_built(serve):
    served = serve({"s": cast("Numbers")}, queue=3)
    async with websockets.connect(served.ws("/v1/streams/s/ws?credit=2&batch_size=2"), proxy=None) as websocket:
        for sent, granted in ((0, 2), (2, 3), (5, 1)):
            assert [(await next_message(websocket)).header["step"] for _ in range(granted)] == list(
                range(sent, sent + granted)
            )
            eventually(lambda: served.metric("streams/s/queue_depth") == 3)
            await (await websocket.ping())
            assert served.metric("streams/s/batches_served") == sent + granted
            assert served.metric("streams/s/batches_built") == sent + granted + 3
            await websocket.send(json.dumps({"credit": {2: 3, 3: 1, 1: 0}[granted]}))
    eventually(lambda: served.metric("streams/s/subscriptions") == 0)


@pytest.mark.parametrize("message", ["more", '{"credit": -1}', '{"credit": 1.5}', "[1]", b"x", '{"credit": 1000001}'])
async def test_a_bad_credit_message_is_an_error_frame(served, message):
    async with websockets.connect(served.ws("/v1/streams/numbers/ws?credit=0"), proxy=None) as websocket:
        await websocket.send(message)
        assert (await next_message(websocket)).header["code"] == "bad_request"


def test_one_get_builds_one_batch_and_a_run_of_gets_is_read_ahead_for(serve):
    served = serve({"s": cast("Numbers") | {"batch_size": 50}}, queue=4)
    served.get("/v1/streams/s/batches/0")
    assert (served.metric("streams/s/batches_built"), served.metric("streams/s/subscriptions")) == (1, 0)
    for step in range(1, 6):
        assert frames(served.get(f"/v1/streams/s/batches/{step}"))[0].header["step"] == step
        eventually(lambda: served.metric("streams/s/queue_depth") == 4)
        assert served.metric("streams/s/batches_built") == step + 5


def test_metrics_are_live_and_in_floydhubs_form(served):
    before = served.metric("streams/numbers/batches_served")
    served.get("/v1/streams/numbers/batches?steps=7")
    with served.request("/metrics") as response:
        assert response.headers["Content-Type"] == "application/x-ndjson"
        lines = [json.loads(line, parse_constant=pytest.fail) for line in response.read().splitlines()]
    assert all(line.keys() == {"metric", "value"} and type(line["value"]) in (int, float) for line in lines)
    values = {line["metric"]: line["value"] for line in lines}
    assert values["streams/numbers/batches_served"] == before + 7 and values["streams/numbers/samples_per_second"] > 0
    assert (values["workers/alive"], values["workers/restarts"]) == (3, 0) and values["memory/bytes"] > 0
    assert {f"streams/train/{name}" for name in ("batches_built", "queue_depth", "bad_samples")} <= values.keys()
    scraped = served.get("/metrics", headers={"Accept": "text/plain;version=0.0.4;q=0.5,*/*;q=0.1"}).decode()
    assert f'\nbatchwell_batches_served_total{{stream="numbers"}} {before + 7}\n' in scraped


def test_health(served):
    assert served.json("/healthz") == {"status": "alive"} and served.json("/readyz") == {"status": "ready"}
