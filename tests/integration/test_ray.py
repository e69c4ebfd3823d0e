"""Replicas on a real Ray cluster, which these fixtures keep on loopback."""

import hashlib
import http.client
import itertools
import json
import os
import ssl
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme
from playwright.sync_api import expect

from batchwell import Graph, Loader, Reporter
from support.browser import each_look
from support.documents import random_documents, write_lines
from support.graphs import graph
from support.histories import snapshot
from support.service import eventually, free_port, is_gone, run, write_config

CODE = """
import os, time
import numpy as np
from helper import SCALE

class Rows:
    def __init__(self):
        self.rows = np.load(os.environ.get("ROWS", "rows.npy"))
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, id):
        time.sleep(0.002)
        return self.rows[id] * SCALE + np.random.random()

def scale(request):
    return {"x": request["x"] * SCALE}
"""
STREAMS = {"s": {"source": {"type": "dataset", "call": "rows.py:Rows"}, "batch_size": 8}}

pytestmark = pytest.mark.timeout(400)


class Cluster:
    def __init__(self, home):
        # Without that file Ray asks cloud metadata addresses; the variables keep it quiet and on 127.0.0.1.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        quick = {
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_failure_threshold": "3",
        }
        command = [sys.executable, Path(__file__).with_name("cluster.py")]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | self.env | quick
        )
        started = json.loads(self.process.stdout.readline())
        self.address, self.env["RAY_AUTH_MODE"] = started["address"], started["auth"]
        assert self.address.startswith("127.0.0.1:")

    def order(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline()).get("id")

    def ours(self):
        """The actors, the services and their workers."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            try:
                found += [process] * any(word in " ".join(process.cmdline()) for word in ("ray::Replica", "batchwell_"))
            except psutil.Error:
                continue
        return found


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # short, for its sockets' paths
        cluster = Cluster(Path(home))
        with cluster.process:
            for _ in range(2):
                cluster.order(num_cpus=2)
            yield cluster


@pytest.fixture
def project(tmp_path):
    (tmp_path / "rows.py").write_text(CODE)
    (tmp_path / "helper.py").write_text("SCALE = 2")
    np.save(tmp_path / "rows.npy", np.arange(40_000))
    return tmp_path


def digests(loader):
    return (hashlib.sha256(batch).hexdigest() for _ in itertools.count() for batch in loader)


def test_the_digest_holds_while_replicas_and_nodes_come_and_go(cluster, serve, project):
    single, doomed = serve(STREAMS), cluster.order(num_cpus=1)
    served = serve(STREAMS, workers=1, flags=["--ray", cluster.address, "--replicas", 3], env=cluster.env)
    listed = served.json("/v1/replicas")
    assert len({replica["node"] for replica in listed}) == 3
    (project / "helper.py").write_text("SCALE = 3")  # from here on, only the shipped code is the right one
    with Loader(single.url) as one, Loader(served.url) as spread:
        pairs = zip(digests(one), digests(spread), strict=True)

        def train_until_all_serve(count, gone=()):
            def all_serve():
                assert all(ours == theirs for ours, theirs in itertools.islice(pairs, 10))
                live = [replica for replica in served.json("/v1/status")["replicas"] if replica["samples_per_second"]]
                return len(live) == count and not {replica["url"] for replica in live} & set(gone)

            eventually(all_serve, 120)

        train_until_all_serve(3)
        victim = next(replica["url"] for replica in listed if doomed not in replica["node"])
        port = int(victim.rpartition(":")[2])
        next(
            p for p in cluster.ours() if any(c.laddr.port == port and c.status == "LISTEN" for c in p.net_connections())
        ).kill()
        train_until_all_serve(3, [victim])
        on_doomed = [replica["url"] for replica in served.json("/v1/replicas") if doomed in replica["node"]]
        cluster.order(remove=doomed)
        train_until_all_serve(3, on_doomed)
        assert on_doomed and run("scale", served.url, 4).returncode == 0
        train_until_all_serve(4)
        assert served.metric("replicas/alive") == served.metric("workers/alive") == 4
        scraped = served.get("/metrics?format=prometheus")
        assert b'batchwell_workers_alive{replica="3"} 1' in scraped and b"batchwell_replicas_wanted 4" in scraped
        assert (
            run("status", served.url).stdout.count("samples/s") == 5
            and "do not fit" in run("scale", served.url, 5).stderr
        )
        served.post("/v1/replicas", {"replicas": 2})
        train_until_all_serve(2)
        assert spread.info.epoch == 0
    with served.request("/v1/streams/s/batches/3?seed=1") as response:
        assert response.status == 307 and response.getheader("Location").endswith("/v1/streams/s/batches/3?seed=1")
    assert served.json("/v1/streams/s/batches/3?format=json")["step"] == 3
    served.post("/v1/streams/s/batch", {"ids": [1]}, 307)
    assert served.post("/v1/streams/s/batch?format=json", {"ids": [1], "epoch": 2})["epoch"] == 2
    with Loader(single.url, sampler=range(99, 0, -1)) as one, Loader(served.url, sampler=range(99, 0, -1)) as spread:
        assert [batch.tolist() for batch in one] == [batch.tolist() for batch in spread]
    running = cluster.ours()
    served.close()
    assert "SIGTERM" not in served.log and served.process.returncode == 0 and len(running) >= 6
    eventually(lambda: all(map(is_gone, running)), 10)


def test_a_reload_ships_the_config_and_the_snapshot_also_to_later_replicas(cluster, serve, tmp_path):
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data/b.npz", x=np.arange(400))
    streams = {"s": {"source": {"path": "data"}, "batch_size": 8}}
    snapshot(config := write_config(tmp_path, streams))
    np.savez(tmp_path / "data/a.npz", x=np.arange(400, 440))
    served = serve(streams, workers=1, flags=["--ray", cluster.address, "--replicas", 2], env=cluster.env)
    with Loader(served.url) as loader:
        first = next(batches := iter(loader))
        snapshot(config, "--epoch", 1)
        assert served.post("/v1/reload", None)["streams"]["s"]["state"] == "changed"
        assert sorted(x for batch in [first, *batches] for x in batch["x"]) == list(range(400))
        served.post("/v1/replicas", {"replicas": 3})
        eventually(lambda: len(served.json("/v1/replicas")) == 3, 120)
        assert sorted(x for batch in loader for x in batch["x"]) == list(range(440))
    for replica in served.json("/v1/replicas"):
        with Loader(replica["url"]) as loader:
            assert loader.fetch(104)[1].epoch == 1
    status = eventually(lambda: (found := served.json("/v1/status"))["reloads"] and found)
    assert [mark["kind"] for mark in status["streams"][0]["marks"]][:1] == ["snapshot"]
    assert served.json("/v1/streams/default/errors?search=x") == []
    assert served.get("/v1/streams/s/errors?format=exclude").startswith(b"# Bad samples")
    served.get("/v1/streams/other/errors", 404)


def test_tokens_tls_graphs_and_runs_and_a_kill_that_leaves_nothing(cluster, serve, project):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(project / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(project / "tls.pem")
    flags, graphs = ["--ray", cluster.address, "--replicas", 2], {"g": graph(a={"call": "rows.py:scale"})}
    served = serve(
        STREAMS,
        graphs=graphs,
        workers="auto",
        flags=flags,
        tls_cert="tls.pem",
        env=cluster.env | {"BATCHWELL_TOKEN": "t"},
    )
    url, access = f"https://localhost:{served.port}", {"token": "t", "ca": project / "ca.pem"}
    context = ssl.create_default_context(cafile=access["ca"])

    def get(port, path, **headers):
        with closing(http.client.HTTPSConnection("localhost", port, context=context)) as connection:
            connection.request("GET", path, headers=headers)
            return json.load(connection.getresponse())

    with (
        Loader(url, **access) as loader,
        Graph(url, "g", **access) as scale,
        Reporter("r", loader, stdout=False) as reporter,
    ):
        assert len(set(itertools.islice(digests(loader), 50))) == 50 and scale({"x": 4}) == {"x": 8}
        reporter.log(loss=1)
    (chart,) = get(served.port, "/v1/runs/r/charts", Authorization="Bearer t")["charts"]
    assert chart["curves"][0]["last"][:2] == [loader.info.step, 1]
    listed = get(served.port, "/v1/replicas", Authorization="Bearer t")
    assert [replica["workers"] for replica in listed] == [2, 2] and (project / "batchwell-runs" / "r").exists()
    for port in (served.port, int(listed[0]["url"].rpartition(":")[2])):
        assert get(port, "/v1/streams")["error"]["code"] == "unauthorized"
    running = cluster.ours()
    served.kill()
    eventually(lambda: all(map(is_gone, running)), 60)


def test_what_cannot_work_is_an_error_that_names_the_node(cluster, project):
    def refusal(address, replicas, **server):
        done = run(
            "serve",
            write_config(project, STREAMS, port=0, **server),
            "--ray",
            address,
            "--replicas",
            replicas,
            env=os.environ | cluster.env,
        )
        assert done.returncode == 2 and not done.stdout and "Traceback" not in done.stderr.partition("In the worker")[0]
        return done.stderr

    assert "no Ray cluster can be reached" in refusal(f"127.0.0.1:{free_port()}", 1)
    assert refusal(cluster.address, 1, workers=3).count(") has 2") == 2
    np.save(project / "other.npy", np.arange(39_999))
    for file, reason in (("absent.npy", "No such file"), ("other.npy", "fingerprints")):
        odd = cluster.order(num_cpus=2, env_vars={"ROWS": file})
        last = refusal(cluster.address, 3, workers=2).partition("error: the replica on")[2]
        assert odd in last and reason in last
        cluster.order(remove=odd)
    eventually(lambda: not cluster.ours())


def test_prepare_spreads_the_pass_over_the_nodes(cluster, serve, tmp_path):
    # No job can end before both nodes, and the command itself, have each begun one.
    (tmp_path / "noting.py").write_text(
        "import os, time\n"
        "def note(sample):\n"
        f"    with open({str(tmp_path / 'calls')!r}, 'a+') as file:\n"
        "        print(os.getppid(), file=file, flush=True)\n"
        "        while file.seek(0) == 0 and len(set(file)) < 3:\n"
        "            time.sleep(0.05)\n"
        "    return sample\n"
    )
    write_lines(tmp_path / "a.jsonl", ({"input_ids": ids} for ids in random_documents(1000, 60)))
    ops = [{"op": "call", "call": "noting.py:note", "deterministic": True}]
    streams = {"s": {"source": {"path": "a.jsonl"}, "ops": ops, "pack": {"length": 128}}}
    cache = {"BATCHWELL_CACHE_DIR": str(tmp_path / "cache")}
    cluster.order(remove=cluster.order(num_cpus=1))  # Ray lists a killed node as alive for some seconds more
    done = run(
        "prepare", write_config(tmp_path, streams), "--ray", cluster.address, env=os.environ | cluster.env | cache
    )
    assert done.returncode == 0 and "1,000 kept" in done.stdout and "on 2 nodes, with 4 workers" in done.stderr
    assert done.stdout.startswith("stream s:")  # Ray's news of the dead node goes to stderr
    shared = serve(streams, env=cache).get("/v1/streams/s/batches/0")
    calls = (tmp_path / "calls").read_text().split()
    assert len(calls) == 1000 and len(set(calls)) == 3
    assert serve(streams, env={"BATCHWELL_CACHE_DIR": str(tmp_path / "own")}).get("/v1/streams/s/batches/0") == shared
    eventually(lambda: not cluster.ours())


def test_the_dashboard_shows_a_replica_that_dies_and_comes_back(cluster, serve, project, page):
    doomed = cluster.order(num_cpus=2)  # the other nodes have no room for its replica
    served = serve(STREAMS, workers=2, flags=["--ray", cluster.address, "--replicas", 3], env=cluster.env)
    page.goto(served.url)
    card = page.locator(".card", has=page.get_by_role("heading", name="Replicas"))
    expect(card.locator(".badge")).to_have_text(["Serving"] * 3)
    cluster.order(remove=doomed)
    for _ in each_look(page):
        expect(card.locator("tr", has_text=doomed).locator(".badge")).to_have_text("Away")
        expect(card.locator("tr", has_text=doomed).locator(".wrap")).not_to_be_empty()
        expect(card.get_by_text("Serving")).to_have_count(2)
        expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_role("link", name="Browse batches").click()
    expect(page.get_by_role("heading", name="s, step 0")).to_be_visible()
    page.go_back()
    spare = cluster.order(num_cpus=2)
    expect(card.locator("tr", has_text=spare).locator(".badge")).to_have_text("Serving", timeout=120_000)
    served.close()
    cluster.order(remove=spare)
