"""The launcher that forks the workers, and how a lone trainer keeps many of them busy."""

import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import batchwell
from batchwell import Loader
from batchwell._wire.frame import GROUPS_HEADER, read_frame
from batchwell_service.config.settings import Document, Server, configure
from support.service import COMMAND, cast, eventually, frames, is_gone, write_config

RECORD = "import os\nwith open({log!r}, 'a') as log:\n    print(os.getpid(), file=log)\n"
DATASET = """
import os
import timm

class Pids:
    def __len__(self):
        return 30
    def __getitem__(self, id):
        return os.getpid()
"""


@pytest.fixture
def library(tmp_path):
    """Installs a stand-in for one of the libraries that are shared, which records each process that imports it."""

    def install(code="", before=""):
        (tmp_path / "site-packages").mkdir()
        (tmp_path / "site-packages" / "timm.py").write_text(RECORD.format(log=str(tmp_path / "imports")) + code)
        (tmp_path / "code.py").write_text(before + DATASET)
        streams = {"s": {"source": {"type": "dataset", "call": "code.py:Pids"}}}
        return streams, {"PYTHONPATH": f"{tmp_path / 'site-packages'}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}

    return install


def importers(tmp_path):
    return set(map(int, (tmp_path / "imports").read_text().split()))


def test_a_library_is_imported_once_and_the_workers_are_the_services_own_children(serve, tmp_path, library):
    streams, env = library()
    served = serve(streams, env=env, workers=3)
    workers = {worker.pid for worker in served.workers()}
    assert len(workers) == 3 and len(importers(tmp_path) - workers) == len(importers(tmp_path)) == 1
    assert all(os.getpgid(pid) == pid for pid in workers)
    assert len({len(worker.open_files()) + worker.num_fds() for worker in served.workers()[1:]}) == 1
    psutil.Process(min(workers)).kill()
    eventually(lambda: "was killed by SIGKILL" in served.log and served.metric("workers/alive") == 3)
    with Loader(served.url, batch_size=1) as loader:
        assert {int(batch[0]) for batch in loader} <= {worker.pid for worker in served.workers()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "before"),
    [
        ("import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()", ""),
        ("device = open(os.devnull)", ""),
        ("assert os.environ['SET_FIRST']", "import os\nos.environ['SET_FIRST'] = '1'\n"),
    ],
    ids=["a thread", "an open device", "a variable"],
)
def test_each_worker_imports_afresh_what_a_fork_would_break(serve, tmp_path, library, code, before):
    streams, env = library(code, before)
    served = serve(streams, env=env, workers=2)
    assert {worker.pid for worker in served.workers()} <= importers(tmp_path)


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_the_launcher_ends_with_the_service(tmp_path, library, stop):
    streams, env = library("import time\ntime.sleep(600)")
    config = write_config(tmp_path, streams, workers=2, port=0)
    with subprocess.Popen([*COMMAND, "serve", config], env=os.environ | env, stderr=subprocess.PIPE) as service:
        (pid,) = eventually(lambda: (tmp_path / "imports").exists() and importers(tmp_path))
        launcher = psutil.Process(pid)
        getattr(service, stop)()
        assert b"Traceback" not in service.stderr.read()
    eventually(lambda: is_gone(launcher))


def test_a_launcher_that_crashes_is_reported(tmp_path, library, monkeypatch):
    streams, env = library("os.abort()")
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    with pytest.raises(batchwell.ConfigError, match="(?s)was killed by SIGABRT while it opened.*timm.py"):
        batchwell.serve(write_config(tmp_path, streams), workers=2)


def meeting(folder, workers, **args):
    folder.mkdir()
    return cast("Meeting", folder=folder, workers=workers, **args)


def test_a_lone_trainer_keeps_more_workers_busy_than_the_declared_queue(serve, tmp_path):
    assert Server().queue == 8
    with Loader(serve({"s": meeting(tmp_path / "met", 12)}, workers=12).url, batch_size=1) as loader:
        assert sorted(int(batch["id"][0]) for batch in loader) == list(range(48))


@pytest.mark.slow
def test_idle_workers_share_an_awaited_batch_and_give_the_same_bytes(serve, tmp_path):
    path, results = "/v1/streams/s/batches/0?batch_size=48", []
    for workers in (1, 4):
        stream = meeting(tmp_path / f"met{workers}", workers, bad=[3, 40]) | {"on_error": "skip"}
        served = serve({"s": stream}, workers=workers)
        (frame,) = frames(served.get(path))
        results.append(({**frame.header, "fingerprint": None}, frame.data["noise"].tobytes()))
        assert sorted(bad["id"] for bad in served.json("/v1/streams/s/errors")) == [3, 40]
        assert served.metric("streams/s/batches_built") == 1
    assert results[0] == results[1] and len(results[0][0]["replaced"]) == 2


def test_a_shared_batch_is_built_even_if_its_parts_find_no_room(serve):
    served = serve({"s": cast("Numbers", size=8000)}, workers=3, memory="1MiB")
    with Loader(served.url, batch_size=60, shuffle=False) as loader:
        assert [id for batch in loader for id in batch["id"]] == list(range(103))


def test_queue_and_memory_take_auto():
    def server(**keys):
        streams = {"s": cast("Numbers")}
        return configure(Document({"server": keys, "streams": streams}, Path(), ""), {}).server

    assert (server(workers=32).most_queue, server(workers=32, queue=8).most_queue) == (50, 8)
    assert server(workers=32, queue="auto").least_queue == 8
    quarter = psutil.virtual_memory().total // 4
    assert server(workers=2, memory="auto").memory_bytes <= min(1 << 30, quarter)
    assert server(workers=2, memory="auto").memory_bytes <= server(workers=64, memory="auto").memory_bytes <= quarter


def test_small_batches_go_in_groups_only_to_a_client_that_asks(serve, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(4000).reshape(-1, 2))
    served, path = serve({"s": {"source": {"path": "rows.npy"}, "batch_size": 4}}), "/v1/streams/s/batches?epochs=1"
    wanted = [frame.data["rows"].tolist() for frame in frames(served.get(path))[:-1]]
    with served.request(path, {GROUPS_HEADER: "1"}) as response:
        found = []
        while (frame := read_frame(response.readinto, 1 << 30, True)).header["type"] != "end":
            found.append(frame.fields.get("frames", [frame] if frame.fields else []))
    assert max(map(len, found)) > 1
    assert [frame.fields["rows"].tolist() for group in found for frame in group] == wanted
