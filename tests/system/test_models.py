"""Nodes that are ops or models, the Open Inference Protocol's routes, and streams that pass through a graph."""

import asyncio
import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import batchwell
from batchwell import AsyncGraph, Graph, Loader
from batchwell_service.config.definitions import read_definitions
from support.graphs import NODES, graph, node, write_model
from support.inline import photo_folder
from support.service import Served, cast, eventually, free_port

OPS = [{"op": "resize", "size": 32}, {"op": "center_crop", "size": 24}, {"op": "normalize"}, {"op": "channels_first"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("models"), free_port()
    model, url = write_model(folder / "sum.onnx"), f"http://127.0.0.1:{port}"
    photos = {"source": {"type": "images", "path": photo_folder(folder / "photos")}, "shuffle": False}
    streams = {"val": photos | {"ops": OPS}, "whole": photos | {"ops": OPS[:2]}}
    streams["taught"] = streams["whole"] | {"graph": "finish"}
    graphs = {
        "prepare": graph(only={"stream": "val"}),
        "finish": graph(only={"ops": OPS[2:]}),
        "sum": graph(only={"model": model, "max_batch": 4, "max_wait": "20ms"}),
        "fixed": graph(
            only={"model": write_model(folder / "one.onnx", batch=1), "max_batch": 4, "fetch": {"y": "total"}}
        ),
        "around": graph(only=node("AroundModel", model=model, max_batch=4, max_wait="20ms")),
        "echo": graph(only=node("same")),
        "far": graph(only={"url": f"{url}/v1/graphs/sum", "fetch": ["total"]}),
        "farther": graph(only={"url": f"{url}/v2/models/sum/infer", "feed": {"x": "pair"}, "max_batch": 4}),
        "gone": graph(only={"url": f"http://127.0.0.1:{free_port()}/v1/graphs/g", "timeout": "1s"}),
    }
    served = Served(folder, streams, graphs=graphs, port=port, workers=1)
    served.photos = folder / "photos"
    yield served
    served.close()


def test_serving_prepares_an_image_as_training_does(served):
    with (
        Loader(served.url, "val") as val,
        Loader(served.url, "taught") as taught,
        Graph(served.url, "prepare") as prepare,
    ):
        batch = val[0]
        files = [(served.photos / name).read_bytes() for name in batch["path"]]
        assert all(
            np.array_equal(prepare({"image": f})["image"], row) for f, row in zip(files, batch["image"], strict=True)
        )
        assert np.array_equal(prepare({"image": files})["image"], batch["image"])
        assert np.array_equal(taught[0]["image"], batch["image"]) and taught[0]["path"] == batch["path"]
    text, expected = base64.b64encode(files[0]).decode(), batch["image"][0].tolist()
    for image in (text, f"data:image/jpeg;base64,{text}"):
        assert served.post("/v1/graphs/prepare", {"image": image, "k": [1]}) == {"image": expected, "k": [1]}
    assert served.post("/v1/graphs/prepare", files[0], headers={"Content-Type": "image/jpeg"})["image"] == expected
    assert np.shape(served.post("/v1/graphs/prepare", {"image": [[[0, 9, 255]] * 8] * 8})["image"]) == (3, 24, 24)
    for request, reason in [
        ({"img": text}, "no field 'image'"),
        ({"image": "a.jpg"}, "not its name"),
        ({"image": text[:800]}, "damaged"),
    ]:
        assert reason in served.post("/v1/graphs/prepare", request, 400)["error"]["message"]


@pytest.mark.parametrize(
    ("name", "given", "field"),
    [("sum", "x", "total"), ("fixed", "x", "y"), ("far", "x", "total"), ("farther", "pair", "total")],
)
async def test_each_request_gets_its_own_rows_of_a_model(served, name, given, field):
    inputs = [[n, 1] if n % 3 else [[n, 1]] * (1 if name == "fixed" else 1 + n % 4) for n in range(24)]
    async with AsyncGraph(served.url, name) as ask:
        *answers, wrong = await asyncio.gather(*(ask({given: x}) for x in [*inputs, [1, 2, 3]]), return_exceptions=True)
    assert [answer[field].tolist() for answer in answers] == [np.sum(x, -1, keepdims=True).tolist() for x in inputs]
    assert isinstance(wrong, batchwell.RequestError) and "not [3]" in str(wrong)
    assert name != "sum" or served.metric("graphs/sum/nodes/only/batch_size") > 1


async def test_a_model_as_a_midprocess_and_one_that_is_away(served):
    async with AsyncGraph(served.url, "around") as ask:
        assert await asyncio.gather(*(ask({"a": n, "b": 1}) for n in range(9))) == [{"sum": n + 1} for n in range(9)]
    assert "`feed`" in served.post("/v1/graphs/sum", {"y": [1, 2]}, 400)["error"]["message"]
    assert served.post("/v1/graphs/gone", {}, 500)["error"]["node"] == "only"


def test_the_inference_protocol_as_its_specification_has_it(served):
    assert served.json("/v2/health/live") == {"live": True} and served.json("/v2/health/ready")["ready"]
    assert served.json("/v2") == {
        "name": "batchwell",
        "version": batchwell.__version__,
        "extensions": ["binary_tensor_data"],
    }
    assert served.json("/v2/models/sum/versions/1/ready") == {"name": "sum", "ready": True}
    about = served.json("/v2/models/fixed")
    assert (
        about["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [1, 2]}] and about["outputs"][0]["name"] == "y"
    )
    x = {"name": "x", "shape": [2, 2], "datatype": "FP32"}
    for data in ([1, 2, 3, 4], [[1, 2], [3, 4]]):
        assert served.post(
            "/v2/models/sum/infer", {"id": "42", "inputs": [x | {"data": data}], "outputs": [{"name": "total"}]}
        ) == {
            "model_name": "sum",
            "model_version": "1",
            "id": "42",
            "outputs": [{"name": "total", "shape": [2, 1], "datatype": "FP32", "data": [3, 7]}],
        }
    head = json.dumps(
        {"inputs": [x | {"parameters": {"binary_data_size": 16}}], "parameters": {"binary_data_output": True}}
    )
    body, length = head.encode() + np.float32([1, 2, 3, 4]).tobytes(), "Inference-Header-Content-Length"
    with served.request("/v2/models/sum/infer", {length: len(head)}, "POST", body) as response:
        answer, end = response.read(), int(response.getheader(length))
    assert [output["parameters"]["binary_data_size"] for output in json.loads(answer[:end])["outputs"]] == [8, 16]
    assert np.frombuffer(answer[end:], "<f4").tolist() == [3, 7, 2, 4, 6, 8]
    for request, headers, reason in [
        ({"inputs": []}, None, "no `inputs`"),
        ({"inputs": [x | {"data": [1]}]}, None, "do not fill"),
        ({"inputs": [x | {"datatype": "FP31", "data": []}]}, None, "not one of"),
        ({"inputs": [x | {"shape": [2**40, 2**40, 0], "data": []}]}, None, "do not fill"),
        ({"inputs": [x | {"data": [1] * 4}], "outputs": [{"name": "totl"}]}, None, "Did you mean 'total'"),
        (body[:-1], {length: len(head)}, "15 bytes are left"),
        (body, {length: "9999"}, length),
        (body, None, "not the Open Inference"),
    ]:
        assert reason in served.post("/v2/models/sum/infer", request, 400, headers)["error"]
    assert "no version" in served.json("/v2/models/sum/versions/2", 404)["error"]
    assert served.metric("graphs/sum/held_bytes") == 0


@pytest.mark.slow
def test_a_stream_through_a_graph_has_the_same_bytes_whatever_happens(serve, tmp_path):
    streams, found = {"s": cast("Numbers", n=40, size=20_000) | {"graph": "g", "batch_size": 4}}, []
    for workers, env in ((1, {}), (3, {"DIE_ONCE": str(tmp_path / "died")})):
        served = serve(streams, graphs={"g": graph(a=node("teach", workers=workers))}, workers=workers, env=env)
        found.append([served.get(f"/v1/streams/s/batches/{step}") for step in range(12)])
    assert found[0] == found[1]
    eventually(lambda: served.metric("graphs/g/nodes/a/restarts") == 1)
    with Loader(served.url) as loader:
        batches = list(loader)
    assert all((b["twice"] == 2 * b["id"]).all() and b["words"] == [f"n{id}" for id in b["id"]] for b in batches)
    assert len({noise for batch in batches for noise in batch["noise"]}) == 40 and batches[0]["fill"].shape == (
        4,
        20_000,
    )
    assert served.json("/v1/streams/s")["fields"]["twice"] == {"dtype": "int64", "shape": []}


def test_a_graph_must_give_a_row_for_each_sample(serve):
    served = serve({"s": cast("Numbers") | {"graph": "g"}}, graphs={"g": graph(a=node("one_row"))}, workers=1)
    with Loader(served.url) as loader, pytest.raises(batchwell.NodeError, match="1 row for a batch of 64"):
        loader[0]
    with pytest.raises(batchwell.ConfigError, match="has a url in node 'a'"):
        read_definitions({"s": cast("Numbers") | {"graph": "g"}}, {"g": graph(a={"url": "127.0.0.1/v1/graphs/x"})})


@pytest.mark.slow
def test_code_and_models_enter_the_fingerprint_and_may_not_change(serve, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 2), np.float32))
    (tmp_path / "own.py").write_text(NODES.read_text())

    def start(weight, **keys):
        (tmp_path / "weights").unlink(missing_ok=True)
        write_model(tmp_path / "m.onnx", weight, save_as_external_data=True, location="weights", size_threshold=0)
        nodes = graph(a={"call": "own.py:same"}, b={"after": ["a"], "model": "m.onnx", **keys})
        served = serve({"s": {"source": {"path": "x.npy"}, "graph": "g"}}, graphs={"g": nodes}, workers=1)
        return served, served.json("/v1/streams/s")["fingerprint"]

    first, same, other = (start(1.0)[1], start(1.0, timeout="9s", queue=5)[1], start(2.0)[1])
    (tmp_path / "own.py").write_text(NODES.read_text() + "\nedited = True")
    served, edited = start(2.0)
    assert first == same and len({first, other, edited}) == 3
    (tmp_path / "weights").write_bytes(np.float32([5, 5]).tobytes())
    assert "weights in weights have changed" in served.post("/v1/graphs/g", {"x": [1, 2]}, 500)["error"]["message"]
    for worker in served.workers():
        worker.kill()
    assert "m.onnx has changed" in served.json("/v1/streams/s/batches/7", 500)["error"]["message"]


@pytest.mark.slow
def test_the_ensemble_example_tells_the_shapes_apart():
    script = Path(__file__).parents[2] / "examples" / "ensemble.py"
    lines = subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["circle", "circle", "square", "square"]
