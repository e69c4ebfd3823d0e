"""Graphs in a real service: answers, failures and overload."""

import asyncio
import gzip
import json
import os
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import batchwell
from batchwell import AsyncGraph, Graph, NodeError
from batchwell._wire.message import pack_message
from batchwell_service.config.definitions import read_definitions
from support.graphs import graph, node, obeying
from support.inline import photo_folder
from support.service import Served, cast, eventually, free_port, run, write_config

GRAPHS = {
    "diamond": graph(
        top=obeying("top", delay=0.001),
        left=obeying("left", "top", delay=0.002, workers=2, queue=8),
        right=obeying("right", "top", delay=0.002, max_batch=8, max_wait="1ms", queue=16),
        end=node("join", "left", "right", queue=12),
    ),
    "echo": graph(only=node("same")) | {"max_request": "1MiB"},
    "kinds": graph(only=node("kinds")),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("graphs"), {}, graphs=GRAPHS)
    yield served
    served.close()


@pytest.fixture
def gate(tmp_path):
    os.mkfifo(tmp_path / "gate")
    return tmp_path / "gate"


def leftovers(served, name):
    lines = served.json("/metrics?format=json")
    kept = ("/joining", "/queue_depth", "/in_flight", "/held_bytes")
    return sum(
        line["value"]
        for line in lines
        if line["metric"].startswith(f"graphs/{name}/") and line["metric"].endswith(kept)
    )


def send(served, name, request):
    client, body = socket.create_connection(("127.0.0.1", served.port)), json.dumps(request).encode()
    client.sendall(
        f"POST /v1/graphs/{name} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    return client


@pytest.mark.slow
@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_every_caller_of_a_diamond_gets_its_own_answer_or_its_own_error(served, count):
    chance, ids, batches = random.Random(0), iter(range(count)), []
    faults = {id: chance.choice(["top", "left", "right"]) for id in chance.sample(range(count), count // 20)}

    async def caller(diamond):
        for id in ids:
            if id in faults:
                with pytest.raises(NodeError, match=f"node '{faults[id]}'.*told to fail on {id}\n") as caught:
                    await diamond({"id": id, faults.pop(id): "raise"})
                assert f"node '{caught.value.node}'" in str(caught.value)
            else:
                answer = await diamond({"id": id})
                batches.append(answer.pop("batch"))
                assert answer == {"left": id, "right": id}

    async with AsyncGraph(served.url, "diamond") as diamond:
        await asyncio.gather(*(caller(diamond) for _ in range(200)))
    assert not faults and len(batches) == count - count // 20 and 1 < max(batches) <= 8
    eventually(lambda: not leftovers(served, "diamond"))
    at = "graphs/diamond/nodes/right/"
    assert served.metric(at + "batch_size") > 1
    assert 0 < served.metric(at + "latency_p50_seconds") <= served.metric(at + "latency_p99_seconds")
    assert (
        'batchwell_node_queue_depth{graph="diamond",node="end"} 0' in served.get("/metrics?format=prometheus").decode()
    )


def test_the_description(served):
    with Graph(served.url, "diamond") as diamond:
        about = diamond.describe()
    assert sorted(about["edges"]) == [["left", "end"], ["right", "end"], ["top", "left"], ["top", "right"]]
    assert {node["name"]: node["workers"] for node in about["nodes"]} == {"top": 1, "left": 2, "right": 1, "end": 1}
    assert [each["name"] for each in served.json("/v1/graphs")] == list(GRAPHS) and about["answer"] == "end"
    assert "Did you mean 'echo'" in served.post("/v1/graphs/eco", {}, 404)["error"]["message"]


def test_an_answer_comes_in_the_form_of_its_request(served):
    request = {"n": 1, "list": [1, [2.5, None]], "nested": {"é": True}, "none": None, "empty": {}}
    assert served.post("/v1/graphs/echo", request) == request
    for encoding in ("utf-8-sig", "utf-16"):
        assert served.post("/v1/graphs/echo", json.dumps(request).encode(encoding)) == request
    assert served.post("/v1/graphs/echo", iter([b'{"a":', b"1}"])) == {"a": 1}
    assert served.post("/v1/graphs/echo", gzip.compress(b'{"a":1}'), headers={"Content-Encoding": "gzip"}) == {"a": 1}
    assert served.post("/v1/graphs/kinds", {"a": [1], "b": 1, "c": "x"}) == {"a": "list", "b": "int", "c": "str"}
    with Graph(served.url, "echo") as echo, ThreadPoolExecutor(8) as threads:
        sent = [{"x": np.full((size, 3), size, np.float32), "raw": b"\0", **request} for size in range(0, 80_000, 999)]
        for one, back in zip(sent, threads.map(echo, sent), strict=True):
            assert np.array_equal(one.pop("x"), back.pop("x")) and one == back


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "empty"),
        (b'{"a": ', 400, "neither JSON nor"),
        (b"\xff\xd8\xff\xe0", 400, "image/jpeg"),
        (b"[1]", 400, "must be a JSON object"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, 400, "nested more than 32"),
        (b'{"a":' + b"[" * 200_000, 400, "nested more than 32"),
        (pack_message({"x": np.ones(9)}).join()[:-3], 400, "malformed frame"),
        (b" " * (3 << 20), 413, "max_request"),
    ],
    ids=range(8),
)
def test_a_bad_request_is_told_why(served, body, status, reason):
    assert reason in served.post("/v1/graphs/echo", body, status)["error"]["message"]
    assert served.post("/v1/graphs/echo", {"a": 1}) == {"a": 1} and not leftovers(served, "echo")


def test_a_request_that_grows_past_the_limit_is_refused(served):
    served.post("/v1/graphs/echo", gzip.compress(b" " * (50 << 20)), 413, {"Content-Encoding": "gzip"})
    with Graph(served.url, "echo") as echo:
        with pytest.raises(batchwell.RequestError, match="max_request"):
            echo({"x": np.zeros(30 << 20, np.uint8)})
        with pytest.raises(batchwell.ConfigError, match="field 'x' is a object"):
            echo({"x": object()})
        assert echo({}) == {} and not leftovers(served, "echo")


def test_kinds_of_node(serve):
    graphs = {
        "stages": graph(only=node("Stages", args={"factor": 10})),
        "fork": graph(a=node("scribble"), b=node("same"), end=node("sums", "a", "b")),
        "none": graph(only=node("nothing")),
    }
    served = serve({}, graphs=graphs)
    assert served.post("/v1/graphs/stages", {"x": 1}) == {"x": 20, "was": 1}
    with Graph(served.url, "fork") as fork:
        assert [fork({"x": np.ones(50_000)}) for _ in range(3)] == [{"a": 100_000, "b": 50_000}] * 3
    assert "must return a dict" in served.post("/v1/graphs/none", {}, 500)["error"]["message"]


async def test_workers_draw_different_numbers(serve):
    async with AsyncGraph(serve({}, graphs={"g": graph(only=node("draw", workers=2))}).url, "g") as draw:
        answers = await asyncio.gather(*(draw({}) for _ in range(200)))
    assert len({answer["pid"] for answer in answers}) == 2 and len({answer["drawn"] for answer in answers}) == 200


@pytest.mark.slow
async def test_a_fault_is_its_own_requests_alone(serve, tmp_path):
    nodes = graph(a=obeying("a", max_batch=6, max_wait="1h", timeout="500ms"), b=obeying("b", "a"))
    served, log = serve({}, graphs={"g": nodes | {"memory": "1MiB"}}), tmp_path / "log"
    codes = {"raise": "node_failed", "refuse": "bad_request", "die": "node_crashed", "hang": "node_timeout"}
    async with AsyncGraph(served.url, "g") as ask:
        for order, code in [*codes.items(), ("object", "node_failed"), (600_000, "node_failed")]:
            log.write_text("")
            requests = [{"id": id, "log": str(log), **({"a": order} if id == 2 else {})} for id in range(6)]
            answers = await asyncio.gather(*map(ask, requests), return_exceptions=True)
            error = answers.pop(2)
            assert (error.code, error.node) == (code, "a") and [answer["id"] for answer in answers] == [0, 1, 3, 4, 5]
            assert sorted(line for line in log.read_text().splitlines() if line[0] == "b") == [
                f"b {id}" for id in "01345"
            ]
            assert order != "hang" or "in obey" in str(error)
    assert served.metric("graphs/g/nodes/a/restarts") >= 3 and not leftovers(served, "g")


@pytest.mark.slow
def test_retries_and_a_worker_that_dies_at_rest(serve, tmp_path):
    served = serve({}, graphs={"g": graph(a=obeying("a", retries=2, timeout="500ms"))})
    for id, order in enumerate(["raise", "die", "hang"]):
        assert served.post("/v1/graphs/g", {"id": id, "a": order, "log": str(tmp_path / "log"), "times": 2})["id"] == id
    served.post("/v1/graphs/g", {"id": 8, "a": "raise", "log": str(tmp_path / "log"), "times": 3}, 500)
    served.post("/v1/graphs/g", {"id": 9, "a": "refuse", "log": str(tmp_path / "log"), "times": 1}, 400)
    for number in (signal.SIGKILL, signal.SIGSTOP):
        served.workers()[0].send_signal(number)
        assert served.post("/v1/graphs/g", {"id": 1})["id"] == 1


@pytest.mark.slow
def test_a_short_timeout_does_not_limit_the_start_of_a_new_worker(serve, tmp_path):
    slow = node("SlowToRestart", args={"marker": str(tmp_path / "started")}, timeout="500ms")
    # The node's first worker does its imports while the stream is scanned, so it seems to start at once.
    served = serve({"s": cast("Fragile", poison=tmp_path / "none")}, graphs={"g": graph(a=slow)})
    for worker in served.workers():
        worker.kill()
    assert served.post("/v1/graphs/g", {"id": 1}) == {"id": 1} and served.metric("graphs/g/nodes/a/restarts") == 1


async def test_a_death_among_calls_that_were_sent_ahead_fails_only_the_one_at_fault(serve):
    async with AsyncGraph(serve({}, graphs={"g": graph(a=obeying("a"))}).url, "g") as ask:
        requests = [{"id": id, "a": "die" if id == 150 else None} for id in range(200)]
        answers = await asyncio.gather(*map(ask, requests), return_exceptions=True)
    assert answers.pop(150).code == "node_crashed" and [a["id"] for a in answers] == [*range(150), *range(151, 200)]


def test_overload_is_a_429_and_a_client_that_leaves_frees_its_place(serve, gate, tmp_path):
    served = serve({}, graphs={"g": graph(a=obeying("a", queue=2), b=obeying("b", "a", queue=1))})
    request = {"b": "gate", "gate": str(gate), "log": str(tmp_path / "log")}
    clients = []
    for id in range(4):  # one in b, one in its channel, and two in a's
        clients.append(send(served, "g", request | {"id": id}))
        eventually(lambda: served.metric("graphs/g/in_flight") == len(clients))
        eventually(lambda: served.metric("graphs/g/nodes/a/requests") == min(len(clients), 2))
    with served.request("/v1/graphs/g", method="POST", body="{}") as response:
        assert (response.status, response.getheader("Retry-After")) == (429, "1") and b"queue" in response.read()
    with Graph(served.url, "g", timeout=0.1) as impatient, pytest.raises(batchwell.Unavailable, match="overloaded"):
        impatient({})
    with Graph(served.url, "g") as patient, ThreadPoolExecutor() as threads:
        answer = threads.submit(patient, {"id": 9})
        for client in reversed(clients):
            client.close()
        eventually(lambda: served.metric("graphs/g/nodes/a/requests") >= 3 and served.metric("graphs/g/in_flight") == 1)
        gate.write_text("")
        assert answer.result()["id"] == 9
    assert "b 1" not in (tmp_path / "log").read_text() and not leftovers(served, "g")


def test_memory_stays_bounded_under_large_requests(serve, gate):
    served = serve({}, graphs={"g": graph(a=obeying("a")) | {"memory": "4MiB"}})
    process, body = psutil.Process(served.process.pid), {"pad": " " * 1_000_000}
    clients = [send(served, "g", body | {"a": "gate", "gate": str(gate)}) for _ in range(4)]
    eventually(lambda: served.metric("graphs/g/in_flight") == 4)
    before = process.memory_info().rss
    for _ in range(100):
        assert "memory" in served.post("/v1/graphs/g", body, 429)["error"]["message"]
    assert process.memory_info().rss - before < 20 << 20
    for client in clients:
        client.close()


def test_a_stop_finishes_the_requests_in_flight(serve, gate):
    nodes = graph(a=obeying("a"), b=obeying("b", "a", max_batch=8, max_wait="1h"))
    served = serve({}, graphs={"g": nodes}, grace="30s")
    with Graph(served.url, "g") as ask, ThreadPoolExecutor() as threads:
        first = threads.submit(ask, {"id": 1, "a": "gate", "gate": str(gate), "b": 30 << 20})
        with open(gate, "w"):
            second = threads.submit(ask, {"id": 2})
            eventually(lambda: served.metric("graphs/g/in_flight") == 2)
            served.process.terminate()
            eventually(lambda: "stopping" in served.log)
            assert served.post("/v1/graphs/g", {}, 503)["error"]["code"] == "shutting_down"
        assert first.result()["grown"].size == 30 << 20 and second.result()["id"] == 2
    assert served.process.wait() == 0


async def test_clients_bear_a_restart_and_name_an_absence(serve):
    served = serve({}, graphs={"g": graph(a=node("same"))}, env={"BATCHWELL_TOKEN": "secret"})
    with Graph(served.url, "g", token="secret") as ask:
        assert ask({"a": 1}) == {"a": 1}
        served.restart()
        assert ask({"a": 2}) == {"a": 2}
    async with AsyncGraph(served.url, "g") as ask:
        with pytest.raises(batchwell.RequestError, match="token is missing"):
            await ask({})
    async with AsyncGraph(f"127.0.0.1:{free_port()}", "g", timeout=0.1) as ask:
        with pytest.raises(batchwell.Unavailable, match="did not take the request"):
            await ask({})


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (
            {"a": node("same", "b"), "b": node("same", "a"), "c": node("same", "b")},
            "nodes (a -> b -> a|b -> a -> b) form",
        ),
        ({"a": node("same", "a")}, "a -> a form a cycle"),
        ({"first": node("same"), "b": node("same", "frist")}, "'b' is after 'frist'.*Did you mean 'first'"),
        ({"a": node("same"), "b": node("same", "a"), "c": node("same", "a")}, "nothing follows 'b' or 'c'"),
        ({"a": {"workers": 2}}, "nodes.a: it has nothing to run"),
        ({"a": {"ops": [], "model": "m.onnx"}}, "ops and model"),
        ({"a": node("same", max_bach=2)}, "Did you mean 'max_batch'"),
        ({"a": node("same", device="cuda")}, "device goes with model"),
        ({"a": {"model": "m.onnx", "device": "gpu0"}}, "cuda:N"),
        ({"a": {"stream": "val"}}, "'val', which is no stream"),
        ({"a/b": node("same")}, "node name 'a/b'"),
        ({}, "0 nodes"),
    ],
)
def test_a_wrong_shape_is_named(nodes, reason):
    with pytest.raises(batchwell.ConfigError, match=reason):
        read_definitions({}, {"g": {"nodes": nodes}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (node("same", "a"), "cycle"),
        (node("sane"), "Did you mean 'same'"),
        (node("waits"), "plain function"),
        (node("Stages"), "factor"),
        ({"model": "absent.onnx"}, "cannot open path 'absent.onnx'"),
        ({"model": "config.toml"}, "cannot load config.toml"),
        ({"model": "config.toml", "device": "cuda:99"}, "cuda:99|cannot load"),
        ({"ops": [{"op": "resize"}]}, "needs the key 'size'"),
        ({"url": "http://127.0.0.1:1/predict"}, "must end in"),
    ],
    ids=range(9),
)
def test_a_node_that_cannot_run_stops_the_start(tmp_path, keys, reason):
    result = run("serve", write_config(tmp_path, {}, {"g": graph(a=keys)}, port=0))
    assert result.returncode == 2 and re.search(reason, result.stderr) and re.search("nodes.a", result.stderr)


def test_a_graphs_node_refuses_a_stream_whose_batch_ops_it_would_leave_out(tmp_path):
    stream = {"source": {"path": photo_folder(tmp_path)}, "batch_ops": [{"op": "mixup"}, {"op": "normalize"}]}
    config = {"streams": {"s": stream}, "graphs": {"g": {"nodes": {"prepare": {"stream": "s"}}}}}
    with pytest.raises(batchwell.ConfigError, match="its stream has batch_ops, which a node does not run"):
        batchwell.serve(config, workers=1)
