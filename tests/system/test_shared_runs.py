"""Services that share a `runs` folder each serve all that any of them has stored."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from batchwell_service.runs.run_store import Runs
from support.inline import photo
from support.service import cast
from support.shards import encoded


def point(step):
    return {"metric": "loss", "value": step, "step": step}


@pytest.mark.slow
def test_each_service_reads_what_both_have_written(serve, tmp_path):
    one, other = both = [serve({"s": cast("Numbers")}, workers=1, runs=str(tmp_path / "runs")) for _ in range(2)]

    def post(served, run, step):
        served.post(f"/v1/runs/{run}/metrics", json.dumps(point(step)).encode())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda step: post(both[step % 2], "r", step), range(200)))
    for served in both:
        assert sorted(each["step"] for each in served.json("/v1/runs/r/metrics?format=json")) == list(range(200))

    post(one, "r", 200)
    assert other.metric("runs/r/loss") == 200
    post(one, "named", 1)
    assert other.json("/v1/runs/named")["points"] == 1
    post(one, "listed", 1)
    assert {run["name"]: run["points"] for run in other.json("/v1/runs")} == {"r": 201, "named": 1, "listed": 1}

    one.post("/v1/runs/r/pictures?epoch=1", png := encoded(photo(), "PNG"))
    assert other.get("/v1/runs/r/pictures/epoch-1.png") == png
    one.post("/v1/runs/r/pictures?epoch=2", png)
    one.post("/v1/runs/r/series", b'{"seed": 3}')
    about = other.json("/v1/runs/r")
    assert [each["epoch"] for each in about["pictures"]] == [1, 2] and about["series"][0]["loader"] == {"seed": 3}


def test_a_run_that_several_begin_at_once_gets_one_folder(tmp_path):
    names, together = [f"run{at}" for at in range(20)], threading.Barrier(4)

    def report(step):
        runs = Runs(tmp_path)
        for name in names:
            together.wait(60)
            runs.open(name).append([point(step)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(report, range(4)))
    (kept := Runs(tmp_path)).read()
    assert {run.name: run.points for run in kept.recent()} == dict.fromkeys(names, 4)


def test_names_that_differ_by_case_lie_in_the_same_folders_for_all(tmp_path):
    one, other = Runs(tmp_path), Runs(tmp_path)
    one.open("Run")
    assert other.open("run").folder == one.open("run").folder != other.open("Run").folder


def test_a_run_that_0_1_0_split_over_two_folders_can_be_read_whole(tmp_path, caplog):
    (saved,) = (Path(__file__).parents[1] / "released" / "0.1.0" / "runs").iterdir()
    for folder in ("first", "second"):
        shutil.copytree(saved, tmp_path / folder)
    runs = Runs(tmp_path)
    runs.read()
    runs.read()
    assert {run.name: run.points for run in runs.recent()} == {"a run": 4, "second": 4}
    assert caplog.text.count("is served as 'second'") == 1
