"""Workers that die, hang or stop, and a service that is killed or stopped."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import batchwell
from batchwell import Loader
from batchwell_service.config.cgroups import usable_cpus
from support.service import COMMAND, cast, eventually, frames, free_port, is_gone, next_frame, write_config


def epoch_ids(served, name="s", **options):
    with Loader(served.url, name, batch_size=10, **options) as loader:
        return sorted(id for batch in loader for id in batch["id"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["leave", "segfault", "hang", "fork_and_leave", "lose_the_network"])
def test_a_fault_that_passes_loses_nothing(serve, tmp_path, fault):
    stream = cast("Faulty", fault=fault, marker=tmp_path / "marker", times=2) | {"on_error": "skip"}
    served = serve({"s": stream}, sample_timeout="1s")
    assert epoch_ids(served) == list(range(103))
    eventually(lambda: served.metric("workers/alive") == 2)
    assert served.metric("workers/restarts") == (0 if fault == "lose_the_network" else 2)
    assert len(psutil.Process(served.process.pid).children(recursive=True)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("leave", "sample_crashed", "exited with status 1"),
        ("be_cancelled", "sample_crashed", "exited with status 1"),
        ("segfault", "sample_crashed", "SIGSEGV.*in segfault"),
        ("hang", "sample_timeout", "sample_timeout.*in hang.*in __getitem__"),
        ("hang_with_the_gil", "sample_timeout", "in hang_with_the_gil"),
        ("lose_the_network", "read_failed", "failed 4 times.*the storage went away"),
    ],
)
def test_a_fault_that_stays_names_its_id_and_is_never_skipped(serve, fault, code, words):
    streams = {"s": cast("Faulty", fault=fault) | {"on_error": "skip"}, "other": cast("Numbers")}
    served = serve(streams, sample_timeout="1s" if "hang" in fault else "60s")
    with pytest.raises(batchwell.SampleError, match=f"(?s)id 17.*{words}") as caught:
        epoch_ids(served)
    assert (caught.value.code, caught.value.id) == (code, 17)
    assert epoch_ids(served, "other") == list(range(103))
    assert [bad["id"] for bad in served.json("/v1/streams/s/errors")] == [17]


def test_a_guilty_sample_is_not_given_to_more_workers(serve):
    served = serve({"s": cast("Faulty", fault="leave") | {"shuffle": False}})
    for batch_size in (20, 21, 22):
        assert served.json(f"/v1/streams/s/batches/0?batch_size={batch_size}", 500)["error"]["id"] == 17
    eventually(lambda: served.metric("workers/alive") == 2)
    assert served.metric("workers/restarts") == 3


def test_other_streams_flow_while_a_sample_hangs(serve, tmp_path):
    served = serve({"stuck": cast("Gated", gate=tmp_path / "gate", at=[17]), "s": cast("Numbers")})
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(served.get, "/v1/streams/stuck/batches?epochs=9&shuffle=false")
        eventually((tmp_path / "gate.reached").exists)
        try:
            assert epoch_ids(served) == list(range(103))
        finally:
            (tmp_path / "gate").touch()
        assert len(frames(stuck.result())) == 19


@pytest.mark.parametrize(("fault", "name"), [("stop_iteration", "StopIteration"), ("call_exit", "SystemExit")])
def test_exceptions_that_look_like_an_end_are_errors(serve, fault, name):
    with pytest.raises(batchwell.SampleError, match=f"(?s)id 17.*{name}.*in {fault}"):
        epoch_ids(serve({"s": cast("Faulty", fault=fault)}, workers=1))


def test_a_stopped_worker_is_killed_before_its_space_is_reused(serve, tmp_path):
    served = serve(
        {"s": cast("Gated", gate=tmp_path / "gate", at=[50], size=50_000)}, sample_timeout="2s", memory="2MiB"
    )
    with ThreadPoolExecutor() as pool, Loader(served.url, batch_size=5, shuffle=False) as loader:
        batches = pool.submit(list, loader)
        reached = tmp_path / "gate.reached"
        stopped = psutil.Process(int(eventually(lambda: reached.exists() and reached.read_text())))
        stopped.suspend()
        (tmp_path / "gate").touch()
        assert np.concatenate([batch["id"] for batch in batches.result()]).tolist() == list(range(103))
        assert not stopped.is_running() and all((b["fill"] == b["id"][:, None]).all() for b in batches.result())


def test_skipping_past_the_ceiling_is_an_error(serve):
    stream = cast("Faulty", fault="complain", at=list(range(0, 103, 10))) | {"on_error": "skip"}
    served = serve({"s": stream | {"max_bad": "5%"}, "lenient": stream})
    assert len(epoch_ids(served, "lenient")) == 103
    with pytest.raises(batchwell.SampleError, match="past its max_bad of 5") as caught:
        epoch_ids(served)
    assert caught.value.code == "too_many_bad_samples"


@pytest.mark.slow
def test_workers_that_cannot_start_are_reported_and_the_pool_recovers(serve, tmp_path):
    served = serve({"s": cast("Fragile", poison=tmp_path / "poison")}, workers=1)
    (tmp_path / "poison").touch()
    served.workers()[0].kill()
    with pytest.raises(batchwell.Unavailable, match="exited with status 1"):
        epoch_ids(served, timeout=2)
    assert served.json("/readyz", 503)["error"]["code"] == "no_workers" and served.metric("workers/restarts") < 12
    (tmp_path / "poison").unlink()
    assert epoch_ids(served) == list(range(103))


def test_a_killed_service_leaves_nothing(serve, tmp_path):
    (tmp_path / "tmp").mkdir()
    streams = {"s": cast("Noisy"), "stuck": cast("Faulty", fault="hang_with_the_gil", at=[0], marker=tmp_path / "hung")}
    served = serve(streams, env={"TMPDIR": str(tmp_path / "tmp"), "BATCHWELL_NO_MEMFD": "1"})
    assert epoch_ids(served) == list(range(103)) and "chatter" in served.log
    with served.stall("/v1/streams/stuck/batches/0?shuffle=false"):
        eventually((tmp_path / "hung").exists)
        family = psutil.Process(served.process.pid).children(recursive=True)
        served.process.kill()
        assert len(family) == 4 and eventually(lambda: all(map(is_gone, family)), timeout=5)
    assert served.process.stdout.read() == "" and not list((tmp_path / "tmp").iterdir())
    served.restart()
    assert epoch_ids(served) == list(range(103))


def test_a_worker_that_is_stopped_as_it_starts_dies_with_the_service(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, signal\nif os.path.exists({str(tmp_path / 'stop')!r}):\n    os.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    served = serve({"s": cast("Numbers")}, workers=1, env={"PYTHONPATH": str(tmp_path)})
    (tmp_path / "stop").touch()
    (first,) = served.workers()
    first.kill()
    eventually(lambda: served.metric("workers/restarts") == 1)
    (second,) = served.workers()
    eventually(lambda: second.status() == psutil.STATUS_STOPPED)
    served.kill()
    assert eventually(lambda: is_gone(second), timeout=5)


def test_a_worker_dies_with_its_service_without_linuxs_signal():
    script = "import fcntl, time; del fcntl.F_SETSIG\n"
    script += "from batchwell_workers.runtime import parent_watch; parent_watch.hold(0); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, start_new_session=True) as worker:
        worker.stdin.close()
        assert worker.wait(30) == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_clean_stop_with_full_queues_and_connected_clients(serve, number):
    streams = {"s": cast("Noisy", size=1 << 20) | {"batch_size": 16}, "stuck": cast("Faulty", fault="hang", at=[0])}
    served = serve(streams, grace="4s", queue=2)
    with (
        served.stall("/v1/streams/s/batches?seed=1"),
        served.request("/v1/streams/s/batches") as reading,
        served.request("/v1/streams/stuck/batches?shuffle=false") as waiting,
        Loader(served.url, "s", transport="ws", seed=2) as paused,
    ):
        next(iter(paused))
        eventually(lambda: served.metric("streams/s/queue_depth") == 6)
        family = psutil.Process(served.process.pid).children(recursive=True)
        served.process.send_signal(number)
        assert next_frame(waiting.read).header["code"] == "shutting_down"
        assert served.json("/readyz", 503)["error"]["code"] == "shutting_down"
        *batches, last = frames(reading.read())
        assert (last.header["code"], last.header["retry"]) == ("shutting_down", True)
        assert batches and all((frame.data["fill"] == frame.data["id"][:, None]).all() for frame in batches)
        assert served.process.wait(30) == 0
    assert all(map(is_gone, family))


def test_a_stop_while_the_streams_are_opening(tmp_path):
    (tmp_path / "slow.py").write_text("import pathlib, time\npathlib.Path('importing').touch()\ntime.sleep(999)\n")
    port = free_port()
    config = write_config(tmp_path, {"s": {"source": {"type": "dataset", "call": "slow.py:x"}}}, port=port)
    with subprocess.Popen([*COMMAND, "serve", config], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            eventually((tmp_path / "importing").exists)
            with pytest.raises(batchwell.Unavailable, match="still opening"):
                len(Loader(f"127.0.0.1:{port}", timeout=0.5))
            family = psutil.Process(process.pid).children()
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"", 0) and all(map(is_gone, family))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            64,
        ),
        ({}, 64),
    ],
)
def test_auto_workers_respect_a_quota_among_64_cpus(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected


@pytest.mark.slow
def test_a_low_ulimit_with_many_shards_and_many_batches_kept(serve, tmp_path):
    (tmp_path / "shards").mkdir()
    for at in range(1000):
        np.savez(tmp_path / "shards" / f"{at}.npz", x=np.arange(5 * at, 5 * at + 5))
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
    served = serve({"s": {"source": {"type": "arrays", "path": "shards"}}}, prefix=limited)
    script = (
        f"import batchwell; kept = list(batchwell.Loader({served.url!r}, batch_size=1))\n"
        "assert sorted(batch['x'][0] for batch in kept) == list(range(5000))"
    )
    assert subprocess.run([*limited, sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["complain", "hang"])
def test_a_new_worker_that_cannot_open_is_replaced_and_fails_no_batch(serve, tmp_path, fault):
    served = serve({"s": cast("Fragile", poison=tmp_path / "poison")}, sample_timeout="1s", timers={"open": 2})
    (tmp_path / "poison").write_text(fault)
    served.workers()[0].kill()
    eventually(lambda: served.metric("workers/restarts") >= 2, timeout=90)
    assert epoch_ids(served) == list(range(103)) and served.metric("workers/alive") == 1
    (tmp_path / "poison").unlink()
    eventually(lambda: served.metric("workers/alive") == 2, timeout=90)
    served.log_path.write_text("")  # it holds the user's traceback


def test_bursts_of_brief_builds_survive_deaths_and_frames_that_outgrow_their_space(serve, tmp_path):
    names = [str(id) * (1 + 60 * (id % 7 == 0)) for id in range(3000)]
    np.savez(tmp_path / "a.npz", id=np.arange(3000), name=names)
    served, ids = serve({"s": {"source": {"path": "a.npz"}}}), []
    with Loader(served.url, batch_size=2, transport="ws") as loader:
        for step, batch in enumerate(loader):
            assert batch["name"] == [names[id] for id in batch["id"]]
            ids += batch["id"].tolist()
            if step in (300, 900):
                served.workers()[0].kill()
    assert sorted(ids) == list(range(3000))


@pytest.mark.slow
def test_a_million_paths_cost_workers_no_memory_of_their_own_and_none_in_dev_shm(serve, tmp_path):
    (tmp_path / "a.csv").write_text("path\n" + "".join(f"photos/{id % 1000}/{id}.dat\n" for id in range(10**6)))
    served = serve({"s": {"source": {"path": "a.csv"}, "batch_size": 1000}}, workers=4, memory="8MiB")
    processes = [psutil.Process(served.process.pid), *served.workers()]

    def own_memory():
        return np.array([sum(each.anonymous for each in process.memory_maps()) for process in processes[1:]])

    with Loader(served.url) as loader:
        batches = iter(loader)
        paths = {path for batch in itertools.islice(batches, 100) for path in batch["path"]}
        before = own_memory()
        paths.update(path for batch in batches for path in batch["path"])
        assert len(paths) == 10**6 and (own_memory() - before < 8 << 20).all()  # as Python's strings they take 80 MB
        files = [file.path for process in processes for file in (*process.memory_maps(), *process.open_files())]
    assert any("memfd:batchwell" in file for file in files) and not any("/dev/shm" in file for file in files)
