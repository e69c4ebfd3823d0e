"""Clients that hold connections or memory, and requests and files that are built to be too much."""

import contextlib
import errno
import io
import json
import os
import resource
import socket
import sys
import zipfile

import numpy as np
import psutil
import pytest

from batchwell import Graph, Loader, SampleError, ServiceError
from batchwell_service.runs.run_store import Runs
from crowds import IDLERS, LOW_ULIMIT, Crowd, request
from support.graphs import graph, node
from support.inline import Inline
from support.service import CAST, cast, eventually, run
from support.shards import write_tar

STREAMS = {"s": cast("Numbers", n=400, size=100_000) | {"batch_size": 4, "shuffle": False}}
GRAPHS = {"g": graph(only=node("inflate")) | {"memory": "32MiB"}}


def with_constants(module, **values):
    """A prefix for the service's command that replaces names in a module."""
    code = f"import runpy, sys, {module} as m; vars(m).update({values}); del sys.argv[:3]; "
    return [sys.executable, "-c", code + "runpy.run_module('batchwell_service', run_name='__main__')"]


def is_closed(client):
    """Whether the peer has closed, whatever it sent before."""
    state = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]
    return state != 1  # TCP_ESTABLISHED


@pytest.mark.slow
@pytest.mark.parametrize("kind", IDLERS)
def test_trainers_are_served_among_a_thousand_idlers(serve, kind):
    served = serve(STREAMS, prefix=LOW_ULIMIT)
    with Loader(served.url) as connected:
        batches = iter(connected)
        ids = next(batches)["id"].tolist()
        with Crowd(served.port, [IDLERS[kind]] * 1000, dribbles=kind != "nothing"):
            served.workers()[0].kill()  # its successor needs descriptors too
            ids += [id for batch in batches for id in batch["id"]]
            with Loader(served.url) as new:
                assert new[1]["id"].tolist() == [4, 5, 6, 7]
            eventually(lambda: served.metric("workers/restarts") == 1)
    assert ids == list(range(400)) and "cannot start" not in served.log


def test_running_out_of_descriptors_only_delays_connections(serve):
    served = serve(STREAMS)
    service = psutil.Process(served.process.pid)
    limits = service.rlimit(resource.RLIMIT_NOFILE)
    service.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with served.stall("/healthz") as client:
        eventually(lambda: "Raise `ulimit -n`" in served.log)
        service.rlimit(resource.RLIMIT_NOFILE, limits)
        assert client.recv(12) == b"HTTP/1.1 200"


def test_every_wait_for_a_client_has_a_timeout_but_a_paused_trainers(serve):
    timers = {"first request": 0.5, "progress": 0.5}
    served = serve(STREAMS, graphs=GRAPHS, timers=timers)
    unread = request("POST", "/v1/graphs/g", b'{"size": 12000000}')
    with (
        served.stall("/v1/streams/s/batches") as paused,
        Crowd(served.port, [IDLERS["nothing"], unread]) as silent,
        Crowd(served.port, [IDLERS["headers"], IDLERS["body"]], dribbles=True) as dribbling,
    ):
        assert dribbling.clients[1].recv(12) == b"HTTP/1.1 408"
        eventually(lambda: all(map(is_closed, [*silent.clients, dribbling.clients[0]])))
        assert not is_closed(paused)


def test_requests_cannot_pile_up_behind_one_that_is_not_read(serve):
    served = serve(STREAMS)
    with served.stall("/v1/streams/s/batches") as client, contextlib.suppress(ConnectionError):
        eventually(lambda: served.metric("streams/s/subscriptions") == 1)
        client.sendall((b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n" + b"X: %s\r\n" % (b"x" * 8000) * 50 + b"\r\n") * 8)
        eventually(lambda: is_closed(client))
    eventually(lambda: served.metric("streams/s/subscriptions") == 0)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/graphs/g", "/v2/models/g/infer"])
def test_unread_answers_stay_within_a_graphs_memory(serve, path):
    served = serve({}, graphs=GRAPHS)
    service = psutil.Process(served.process.pid)
    tensor = {"name": "size", "shape": [], "datatype": "INT64", "data": [8_000_000]}
    body = json.dumps({"inputs": [tensor]} if "v2" in path else {"size": 8_000_000}).encode()
    sizes = [service.memory_info().rss]
    with Crowd(served.port, [request("POST", path, body)] * 200) as crowd:
        eventually(lambda: sizes.append(service.memory_info().rss) or sum(map(is_closed, crowd.clients)) >= 6)
    with Graph(served.url, "g") as ask:
        assert ask({"size": 100_000})["text"] == "x" * 100_000
    assert max(sizes) - sizes[0] < 3 * (32 << 20)


@pytest.mark.slow
def test_slow_uploads_share_one_budget_and_give_way(serve, tmp_path):
    served = serve(STREAMS)
    service = psutil.Process(served.process.pid)
    before = service.memory_info().rss
    upload = request("POST", "/v1/runs/slow/pictures?step=1", bytes(7 << 20), length=8 << 20)
    with Crowd(served.port, [upload] * 40):
        assert service.memory_info().rss - before < 160 << 20

        def is_stored():
            with served.request("/v1/runs/r/metrics", None, "POST", b'{"metric": "m", "value": 1}\n' * 120_000) as sent:
                return sent.status == 200

        eventually(is_stored)


def test_an_inference_request_is_parsed_by_a_worker_alone(serve):
    prefix = with_constants("batchwell_workers.graphs.inference", _decode=None)  # in the service's process
    served = serve({}, graphs={"g": graph(first=node("same"), last=node("same", "first"))}, prefix=prefix)
    tensors = [{"name": name, "shape": [1], "datatype": "FP32", "data": [float("nan")]} for name in "ab"]
    answer = served.post("/v2/models/g/infer", {"id": "7", "inputs": tensors, "outputs": [{"name": "b"}]})
    assert (answer["id"], [tensor["name"] for tensor in answer["outputs"]]) == ("7", ["b"])


@pytest.mark.slow
def test_deep_nesting_is_refused(serve, tmp_path):
    served, deep = serve(STREAMS), b'{"x":' + b"[" * 1010
    for path in ("/v1/streams/s/trainers", "/v1/runs/r/series", "/v1/runs/r/metrics"):
        assert served.post(path, deep, 400)["error"]["code"] == "bad_request"
    for dots in (100, 5000, 1_000_000):
        (config := tmp_path / "deep.toml").write_text(f"[streams.s]\nsource{'.a' * dots} = 1\n")
        result = run("check", config)
        assert result.returncode == 2 and "quotes" in result.stderr and "Traceback" not in result.stderr


def test_an_array_member_that_expands_to_gigabytes_is_a_bad_sample(tmp_path):
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "u1", "fortran_order": False, "shape": (2**36,)}
    )
    with zipfile.ZipFile(claimed := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", head.getvalue())
    with zipfile.ZipFile(listed := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", head.getvalue())
        archive.getinfo("x.npy").file_size = 3 << 30
    for suffix, data, reason in [
        ("npz", listed, "the limit is"),
        ("npz", claimed, "is truncated"),
        ("npy", head, "is truncated"),
    ]:
        with pytest.raises(SampleError, match=reason):
            Inline("tar", write_tar(tmp_path / "a.tar", {f"0.{suffix}": data.getvalue()})).all()


def test_start_up_code_that_blocks_is_named_and_then_its_stack_is_shown(serve):
    timers = {"slow start": 0.2, "slow start stack": 0.5}
    source = {"type": "dataset", "call": f"{CAST}:WaitsForLog"}
    served = serve({"s": {"source": source}}, timers=timers, workers=1)
    assert f"busy with: calling {CAST}:WaitsForLog" in served.log and "in wait_for_own_stack" in served.log


def test_a_full_disk_leaves_no_draft(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = Runs(tmp_path).open("r")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ServiceError, match="No space"):
        run.add_picture("step", 1, b"png")
    assert not list((run.folder / "pictures").iterdir())
