"""What the service tells of bad samples, stops and stalls, jobs, mixes and padding."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from batchwell import Loader, SampleError
from batchwell._loader.wait_reporter import WaitReporter
from batchwell.errors import Unavailable
from batchwell_service.cluster.bad_samples import GatheredBadSamples
from batchwell_service.cluster.fleet import Fleet
from batchwell_service.cluster.merge import combine, merged_status
from batchwell_service.cluster.shipment import Shipment
from batchwell_service.metrics.meter import Meter
from batchwell_service.metrics.trainers import Identity, Trainer
from batchwell_service.metrics.training_jobs import TrainingJobs
from batchwell_service.metrics.verdict import Setup, Verdict, Window, judge
from support.inline import photo_folder
from support.overview import CODE, code, is_reading
from support.service import cast, eventually, frames, run, write_config


def status_of(served, name):
    return next(stream for stream in served.json("/v1/status")["streams"] if stream["name"] == name)


def epoch_of(served, name):
    return frames(served.get(f"/v1/streams/{name}/batches?epochs=1"))[:-1]


def rows_with(op, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(8)))
    ops = [{"op": "call", "call": f"{CODE}:{op}"}]
    return {"source": {"path": "rows.jsonl"}, "ops": ops, "shuffle": False, "batch_size": 2}


@pytest.mark.slow
def test_the_download_excludes_the_bad_samples_and_no_other(serve, tmp_path):
    root = tmp_path / "flat"
    root.mkdir()
    for at, photo in enumerate(photo_folder(tmp_path / "photos", 20).glob("*/*")):
        photo.rename(root / f"good{at}.jpg")
    plain = ["12.jpg", "a b.jpg", "q\"'.jpg", "é猫.jpg"]
    awkward = ["#1.jpg", " space.jpg", "a\n3\nb.jpg", "a\r4.jpg", "a\u20285.jpg", "back\\slash.jpg"]
    for name in [*plain, *awkward, os.fsdecode(b"\xff.jpg")]:
        (root / name).write_bytes(b"")
    (photo_folder(tmp_path / "signed", 2, ("a",)) / "a" / "0.jpg?key=1.jpg").write_bytes(b"")
    skip = {"on_error": "skip"}
    streams = {
        "signed": {"source": {"path": "signed"}, "ops": "train"} | skip,
        "photos": {"source": {"type": "images", "path": root}, "ops": "train"} | skip,
        "rows": rows_with("refuse_row_3", tmp_path) | skip,
        "packed": code("Documents", n=30, bad=[9]) | {"pack": {"length": 16, "field": "tokens"}} | skip,
        "a": cast("Faulty", fault="complain", at=[1], n=9),
        "b": cast("Faulty", fault="complain", at=[2], n=9),
        "mix": {"source": {"type": "mix", "streams": {"a": 1, "b": 1}}} | skip,
    }
    served, items, by_row = serve(streams, workers=1), {}, ("photos", "signed", "rows", "mix")
    replaced = {name: [f.header["replaced"] for f in epoch_of(served, name)] for name in by_row}
    whole = ("photos", "signed", "rows", "packed")
    for name, query in [*((name, "") for name in whole), ("mix", "&origin=a"), ("mix", "&origin=b")]:
        (file := tmp_path / f"{name}{query[-1:]}.txt").write_bytes(
            served.get(f"/v1/streams/{name}/errors?format=exclude{query}")
        )
        items[file.stem] = [line for line in file.read_text().splitlines() if not line.startswith("#")]
    photos = items.pop("photos")
    assert items.pop("signed")[0].isdigit()
    assert sorted(item for item in photos if not item.isdigit()) == sorted(plain) and len(photos) == 11
    assert items == {"rows": ["3"], "packed": ["9"], "mixa": ["1"], "mixb": ["2"]}
    assert status_of(served, "packed")["left_out"] == 1 and status_of(served, "mix")["excludable"] == {"a": 1, "b": 1}
    assert len(served.json("/v1/streams/photos/errors?offset=9&limit=5")) == 2
    assert [bad["file"] for bad in served.json("/v1/streams/photos/errors?search=%C3%89")] == ["é猫.jpg"]
    for query in ("limit=2001", "format=exclude", "origin=c", "format=csv", f"search={'a' * 201}", "page=1"):
        served.get(f"/v1/streams/mix/errors?{query}", 400)

    for name in whole:
        streams[name] |= {"exclude": f"{name}.txt"}
    streams["mix"] |= {"exclude": {"a": "mixa.txt", "b": "mixb.txt"}}
    served = serve(streams, workers=1)
    for name, before in replaced.items():
        assert [frame.header["replaced"] for frame in epoch_of(served, name)] == before
        assert served.json(f"/v1/streams/{name}/errors") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "code", "reason"),
    [
        ("refuse_row_3", "sample_failed", "a reason with"),
        ("crash_on_row_3", "sample_crashed", "3 workers were lost"),
        ("hang_on_row_3", "sample_timeout", "no progress"),
    ],
)
def test_a_stream_that_has_stopped_says_so_until_it_serves_again(serve, tmp_path, op, code, reason):
    served = serve({"s": rows_with(op, tmp_path)}, workers=1, sample_timeout="1s", timers={"stall": 0.3})
    with ThreadPoolExecutor() as pool, Loader(served.url) as loader:
        epoch = pool.submit(list, loader)
        if code == "sample_timeout":
            eventually(lambda: "sample id 3 (rows.jsonl) for" in status_of(served, "s")["verdict"]["text"])
        assert isinstance(epoch.exception(), SampleError)
    trouble = status_of(served, "s")["trouble"]
    assert [trouble[key] for key in ("state", "code", "id", "file")] == ["stopped", code, 3, "rows.jsonl"]
    assert reason in trouble["reason"] and served.metric("streams/s/held_back_by/stopped") == 1
    assert "Stopped at epoch 0, offset 2, by sample id 3 (rows.jsonl): " in run("status", served.url).stdout
    served.get("/v1/streams/s/batches/0")  # a look at one batch proves nothing
    assert status_of(served, "s")["trouble"]
    served.get("/v1/streams/s/batches?start_step=2&steps=2")
    assert status_of(served, "s")["trouble"] is None


def test_a_stalled_row_has_its_file_before_any_worker_is_lost(serve, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.csv").write_text("n\n1\n2\n")
    ops = [{"op": "call", "call": f"{CODE}:Gate", "args": {"gate": (gate := tmp_path / "gate")}}]
    stream = {"source": {"path": "*.csv"}, "ops": ops, "subset": "50%:100%", "batch_size": 1}
    served = serve({"s": stream}, workers=1, timers={"stall": 0.2})
    with is_reading(served.url, gate):
        trouble = eventually(lambda: status_of(served, "s")["trouble"])
    assert (trouble["state"], trouble["file"]) == ("stalled", "ab"[trouble["id"] // 2] + ".csv")


@pytest.mark.slow
def test_bad_samples_that_are_excluded_say_so(serve, tmp_path):
    def excluded(name):
        listed = [bad["id"] for bad in served.json(f"/v1/streams/{name}/errors") if bad["excluded"]]
        assert status_of(served, name)["excluded"] == len(listed)
        return listed

    skip = {"on_error": "skip", "shuffle": False}
    streams = {
        "packed": code("Documents", n=30, bad=[9, 11]) | {"pack": {"length": 16, "field": "tokens"}} | skip,
        "a": cast("Faulty", fault="complain", at=[1], n=9),
        "b": cast("Faulty", fault="complain", at=[1], n=9),
        "mix": {"source": {"type": "mix", "streams": {"a": 1, "b": 1}}} | skip,
    }
    served = serve(streams, workers=1)
    epoch_of(served, "mix")
    assert excluded("packed") == excluded("mix") == []
    streams["packed"] |= {"changes": [{"epoch": 5, "exclude": [9]}]}
    streams["mix"] |= {"changes": [{"epoch": 5, "exclude": {"b": [1]}}]}
    write_config(tmp_path, streams, workers=1, port=0)
    served.post("/v1/reload", None)
    assert (excluded("packed"), excluded("mix")) == ([9], [1])
    assert "2 left out by measuring, 1 excluded" in run("status", served.url).stdout
    served.restart()
    epoch_of(served, "mix")
    assert (excluded("packed"), excluded("mix")) == ([9], [1])


def test_one_rank_that_has_stopped_is_not_hidden_by_the_others(serve, tmp_path):
    made = {"source": {"type": "generator", "call": cast("count")["source"]["call"], "args": {"fault": "complain"}}}
    served = serve({"s": rows_with("refuse_row_3", tmp_path), "made": made}, workers=1)
    for rank in (1, 0):
        served.get(f"/v1/streams/s/batches?epochs=1&world_size=2&rank={rank}")
    served.get("/v1/streams/made/batches")
    assert [status_of(served, name)["verdict"]["cause"] for name in ("s", "made")] == ["stopped", "stopped"]


def test_padding_shares_and_marks_are_those_of_the_batches_sent(serve, tmp_path):
    packed = code("Documents", n=60) | {"pack": {"length": 16, "field": "tokens"}, "batch_size": 4}
    streams = {
        "packed": packed | {"exclude": [5, 6]},
        "alone": code("Documents", n=9) | {"ragged": ["tokens"]},
        "small": packed | code("Documents", n=9),
        "mix": {"source": {"type": "mix", "streams": {"packed": 2, "small": 1}, "samples": 30}, "batch_size": 4},
        "bucketed": code("Documents", n=60)
        | {"ops": [{"op": "pad"}], "buckets": {"by": "tokens", "edges": [4, 7], "rows": 8}},
    }
    served = serve(streams, workers=1)
    for name, field in (("packed", "input_ids"), ("bucketed", "tokens"), ("mix", "input_ids")):
        sent = epoch_of(served, name)
        tokens = np.concatenate([frame.data[field].ravel() for frame in sent])
        assert (padding := np.count_nonzero(tokens == 0)) > 0
        assert status_of(served, name)["padding"] == [{"field": field, "padding": padding, "items": len(tokens)}]
    origins = [origin for frame in sent for origin in frame.header["origins"]]
    for child in status_of(served, "mix")["mix"]["children"]:
        assert child["rows"] == origins.count(child["name"])
        assert child["repeats"] == pytest.approx(child["rows"] / served.json(f"/v1/streams/{child['name']}")["samples"])
    assert "child small: 33.3% of the rows, weight 33.3%" in run("status", served.url).stdout

    streams["alone"] |= {"changes": [{"epoch": 2, "exclude": [0]}, {"epoch": 4, "exclude": [1]}]}
    write_config(tmp_path, streams, workers=1, port=0)
    served.post("/v1/reload", None)
    for _ in range(2):  # a run that resumes after the first change passes only the second
        served.get("/v1/streams/alone/batches?epoch=3&epochs=2")
    alone = status_of(served, "alone")
    assert [change["epoch"] for change in alone["changes"]] == [2, 4]
    assert [(mark["epoch"], mark["kind"]) for mark in alone["marks"]] == [(4, "exclusion")]
    assert served.json("/v1/status")["reloads"][0]["streams"]["alone"] == "changed"


def test_the_head_joins_what_its_replicas_have_met(serve):
    streams = {
        "a": code("Documents", n=80, bad=[1, 46]) | {"ops": [{"op": "pad"}]},
        "mix": {"source": {"type": "mix", "streams": {"a": 1}}, "on_error": "skip", "batch_size": 40, "shuffle": False},
    }
    replicas = {served.url: served for served in (serve(streams, workers=1), serve(streams, workers=1))}

    async def get(url, path):
        return replicas[url].json(path)

    async def listed():
        await gathered.update(Mock(live=list(replicas.values()), get=get))
        return sorted(bad.id for bad in gathered.samples.listed)

    gathered = GatheredBadSamples("mix", "")
    for step, served in enumerate(replicas.values()):
        served.get(f"/v1/streams/mix/batches/{step}")
        assert asyncio.run(listed()) == [1, 46][: step + 1]
    served.get("/v1/streams/a/batches?epochs=1")
    a, mix = merged_status(dict(enumerate(served.json("/v1/status") for served in replicas.values())))["streams"]
    assert a["verdict"]["cause"] == a["trouble"]["state"] == "stopped"
    assert (mix["bad_samples"], mix["mix"]["children"][0]["rows"], mix["mix"]["children"][0]["repeats"]) == (2, 80, 1)
    reloaded, missed = (served.json("/v1/status") for served in replicas.values())
    del reloaded["streams"][0]
    sent = {each["name"]: each["batches_served"] for each in merged_status({0: reloaded, 1: missed})["streams"]}
    assert sent == {"a": missed["streams"][0]["batches_served"], "mix": 2}


def test_the_head_adds_up_a_stream_whatever_its_name():
    assert combine("streams/latency_logs/batches_served", [1, 2]) == 3
    assert combine("graphs/g/latency_p99_seconds", [1, 2]) == 2


def test_the_head_may_reload_again_after_it_has_found_no_live_replica(monkeypatch):
    async def reload_twice():
        shipment = Shipment({}, "", {"workers": 1}, {}, {}, None, None)
        fleet = Fleet(Mock(), shipment, Mock(graphs={}))
        async with fleet.session:
            for _ in range(2):
                with pytest.raises(Unavailable, match="no replica is live"):
                    await fleet.reload(shipment, False)

    monkeypatch.setitem(sys.modules, "batchwell_service.cluster.replica", Mock())  # which needs Ray
    asyncio.run(reload_twice())


@pytest.mark.slow
def test_a_stream_that_a_reload_puts_in_anothers_place_counts_from_zero(serve, tmp_path):
    served = serve({"s": code("Documents", n=8) | {"batch_size": 1}}, workers=1, timers={"reader gone": 0})
    epoch_of(served, "s")
    sent_at = served.json("/v1/status")["time"]
    eventually(lambda: served.json("/v1/status?history=1")["streams"][0]["history"][0][0] > sent_at + 0.1)
    write_config(tmp_path, {"s": code("Documents", n=9) | {"batch_size": 1}}, workers=1, port=0)
    assert served.post("/v1/reload", None)["streams"]["s"]["state"] == "changed"

    def is_polled_since_the_reload():
        status = served.json("/v1/status?history=1")
        assert status["service"]["workers/busy_ratio"] >= 0
        assert status["streams"][0]["verdict"]["cause"] == "idle"
        return status["streams"][0]["history"][0][0] > status["reloads"][0]["time"] + 0.1

    eventually(is_polled_since_the_reload)


def test_a_loader_is_paused_for_validation_but_not_in_a_zip():
    def paused_after(turns):
        reporters = {name: WaitReporter() for name in turns}
        for name in turns:
            with reporters[name]:
                pass
        return {name for name, reporter in reporters.items() if reporter._pauses.seconds}

    assert paused_after("abababab") == paused_after("abcabcabc") == set()
    assert paused_after("tttvvv") == {"t"}


def test_time_in_another_loader_does_not_dilute_a_wait():
    meter, trainer = Meter(), Trainer(0, Identity("a"), 0, 1)
    for second in range(1, 11):  # it is read for two seconds, and waits for most of them
        trainer.report(0.9 * min(second, 2), second, max(second - 2, 0), meter)
    assert trainer.is_paused and meter.trainers_waited / meter.trainers_elapsed == pytest.approx(0.9)
    busy = {"seconds": 10, "attended": 10, "starved": 1.8, "built": 9, "samples": 90, "building": 4, "pool_building": 4}
    window = Window(**busy, trainers_waited=1.8, trainers_elapsed=2, trainers_paused=8, stages={"decode": 4})
    assert judge(window, Setup(1, 2, 4, 8, 1 << 30)).cause == "op"
    assert judge(window._replace(trainers_elapsed=0), Setup(1, 2, 4, 8, 1 << 30)).cause == "idle"
    assert judge(window, Setup(1, 8, 8, 1, 1 << 30)).cause == "queue"
    assert judge(window, Setup(1, 8, 8, 1, 1 << 30, has_queues=False)).cause == "op"


@pytest.mark.parametrize(("val_wait", "cause"), [(0.3, "op"), (0.01, "trainer")])
def test_the_ranks_of_a_job_get_one_verdict_for_all_their_streams(val_wait, cause):
    def loader(process, world_size):
        return Mock(process=process, identity=Identity(), world_size=world_size, connected_at=0.0)

    trainers = {"train": [loader("p0", 2), loader("p1", 2)], "val": [loader("p0", 1)], "other": [loader("old", 1)]}
    verdicts = {"train": Verdict("trainer", "Speed up."), "val": Verdict("op", "Slow.", 9), "other": Verdict("op", "")}
    jobs = TrainingJobs()
    for second in range(1, 30):
        jobs.hear(trainers["val"][0], "val", val_wait)
        jobs.look(trainers, verdicts, second, 1.0)
    job, other = jobs.all
    assert (len(job.processes), job.verdict.cause, other.verdict) == (2, cause, verdicts["other"])
    assert job.waits["val"] == pytest.approx(val_wait / 2, rel=0.05)
    assert job.verdict_for("val", verdicts["val"]) == job.verdict
    assert "Speed up." not in job.verdict_for("train", verdicts["train"]).text
