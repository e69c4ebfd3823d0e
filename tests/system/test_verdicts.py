"""Each bottleneck, staged for real, gets its verdict; and the metrics and logs that tell of it."""

import json
import re
import time

import numpy as np
import pytest

from batchwell import Loader
from batchwell_service.metrics.verdict import Setup, Window, judge
from relay import Relay
from support.inline import photo_folder
from support.overview import training
from support.service import CAST, Served, cast, eventually, run

SLOW_OP = [{"op": "call", "call": f"{CAST}:dawdle"}]
STREAMS = {
    "op": cast("Numbers") | {"ops": SLOW_OP, "batch_size": 8},
    "storage": cast("Numbers", delay=0.004) | {"batch_size": 8},
    "trainer": cast("Numbers") | {"batch_size": 8},
    "network": cast("Numbers", size=100_000) | {"batch_size": 8},
    "replica": cast("Numbers", size=100_000) | {"batch_size": 8},
    "pulled": cast("Numbers") | {"ops": SLOW_OP},
    "made": {
        "source": {"type": "generator", "call": f"{CAST}:count", "args": {"n": -1}, "workers": 1},
        "ops": SLOW_OP,
        "batch_size": 8,
    },
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("verdicts"), STREAMS, workers=1)
    yield served
    served.close()


def settled(served, name, reports=2):
    """The stream's status, once its trainer has told of its waits."""
    eventually(lambda: served.metric(f"streams/{name}/subscriptions"))
    seen = set()

    def told():
        stream = next(stream for stream in served.json("/v1/status")["streams"] if stream["name"] == name)
        seen.update(trainer["wait_ratio"] for trainer in stream["trainers"])
        time.sleep(0.1)  # or asking would be the load
        return len(seen - {None}) >= reports and stream

    return eventually(told)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step", "cause", "words"),
    [
        ("op", 0.01, "op", r"the op cast.py:dawdle \(ops\[0\]\).* \d+ workers would keep up"),
        ("storage", 0.01, "storage", "waiting for reads.*workers would keep up"),
        ("trainer", 0.2, "trainer", "the trainer, which waits for data [0-4]% "),
        ("made", 0.0, "op", "dawdle"),
    ],
)
def test_a_bottleneck_is_named(served, name, step, cause, words):
    for at in range(4 * (name == "storage")):  # readers that have gone must not sway it
        served.get(f"/v1/streams/storage/batches/{at % 2}?seed={at // 2 + 1}")
    with training(served.url, name, step):
        stream = settled(served, name, 3 if name == "trainer" else 2)
        described, printed = served.json(f"/v1/streams/{name}")["verdict"], run("status", served.url).stdout
        assert served.metric(f"streams/{name}/held_back_by/{cause}") == 1
        assert re.search(
            f'own_wait_ratio{{stream="{name}",trainer=".+"}} [0-9]', served.get("/metrics?format=prometheus").decode()
        )
    assert stream["verdict"]["cause"] == described["cause"] == cause and re.search(words, described["text"])
    assert re.search(f"stream {name}: .*\n  .*{words}.*\n  time: .*\n  rank 0 of 1 at 127.0.0.1", printed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["network", "replica"])
def test_a_throttled_link_is_named(served, name):
    with Relay(served.port, pause=0.01) as relay:
        urls = [relay.url, relay.url.replace("127.0.0.1", "localhost")][: 1 + (name == "replica")]
        with training(urls, name, transport="ws"):
            verdict = settled(served, name)["verdict"]
    assert verdict["cause"] == "network" and "MB/s" in verdict["text"]
    assert served.metric("streams/network/blocked_on_trainers_seconds") > served.metric(
        "streams/network/blocked_on_workers_seconds"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("server", "cause"), [({"memory": "200KiB"}, "memory"), ({"queue": 1}, "queue")])
def test_workers_that_may_not_build_are_explained(serve, server, cause):
    """A batch has one row, since the idle workers would share the rows of a larger one, and then not be idle."""
    served = serve({"s": cast("Numbers", size=80_000, delay=0.04) | {"batch_size": 1}}, workers=4, **server)
    with training(served.url, "s"):
        verdict = settled(served, "s")["verdict"]
    assert verdict["cause"] == cause and f"Raise `{cause}`" in verdict["text"]


def test_pull_prints_the_verdict(served):
    assert served.json("/v1/streams/pulled")["verdict"]["cause"] == "idle"
    speed, verdict = run("pull", served.url, "pulled").stdout.splitlines()
    assert "103 samples" in speed and "dawdle" in verdict


def test_the_workers_needed_follow_from_the_wait():
    busy = {
        "seconds": 10,
        "attended": 10,
        "starved": 9,
        "built": 50,
        "samples": 500,
        "building": 20,
        "pool_building": 20,
    }
    window = Window(**busy, trainers_waited=7.5, trainers_elapsed=10, stages={"read": 15, "decode": 5})
    verdict = judge(window, Setup(1, 2, 4, 8, 1 << 30))
    assert (
        (verdict.cause, verdict.workers_needed) == ("op", 9)
        and "the source" in verdict.text
        and "4 CPUs" in verdict.text
    )
    assert judge(window._replace(blocked=14), Setup(1, 2, 4, 8, 1 << 30)).cause == "storage"
    assert judge(window._replace(starved=0, service_cpu=9.5), Setup(1, 2, 4, 8, 1 << 30)).cause == "service"


def test_every_stage_is_timed_and_the_lines_go_to_stdout(serve, tmp_path):
    served = serve(
        photo_folder(tmp_path / "photos"), flags=["--log-metrics", "100ms", "--log-format", "json"], workers=1
    )
    with Loader(served.url) as loader:
        assert len([*loader, *loader, *loader]) == 3 and loader.waited > 0
    stages = ["order", "read", "decode", "ops[0] random_resized_crop", "ops[1] flip", "collate", "send"]
    wanted = {f"streams/default/stages/{stage}/seconds" for stage in stages} | {
        "workers/cpu_seconds",
        "service/private_bytes",
    }
    deadline = time.monotonic() + 30
    while wanted:
        assert time.monotonic() < deadline, wanted
        line = json.loads(served.process.stdout.readline())
        assert line.keys() == {"metric", "value"}
        wanted -= {line["metric"]} if line["value"] > 0 else set()
    assert {json.loads(line)["level"] for line in served.log.splitlines()} == {"info"}


def test_a_files_name_cannot_forge_a_line_of_the_log(serve, tmp_path):
    photos = photo_folder(tmp_path / "photos")
    (photos / "cat" / "a\x1b[2J\nbatchwell: error: forged.jpg").write_bytes(b"")
    (photos / "b\nbatchwell: error: forged.txt").write_bytes(b"")
    served = serve(photos, workers=1)
    served.get("/v1/streams/default/batches/0", 500)
    for text in (served.log, run("status", served.url).stdout):
        assert "\x1b" not in text and not re.search("^batchwell: error: forged", text, re.M)


def test_a_batch_as_json_counts_as_nobodys(serve, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(40.0).reshape(4, 10), label=np.arange(4))
    served = serve({"s": {"source": {"path": "a.npz"}, "shuffle": False}}, workers=1)
    for step in range(3):
        rows = served.json(f"/v1/streams/s/batches/{step}?format=json&batch_size=3&last=pad")["rows"]
    assert rows[0]["fields"] == {"x": "[0, 1, 2, 3, 4, 5, 6, 7, … (10)]", "label": "0"} and rows[0]["picture"] is None
    assert served.metric("streams/s/batches_served") == served.metric("streams/s/subscriptions") == 0
    served.post("/v1/streams/s/trainers", {"id": "a", "waited": -1, "elapsed": 1}, 400)
