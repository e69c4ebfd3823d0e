"""What the service makes of a run: its attempts, its marks, and the batches behind each value."""

import itertools
import json
import math
import shutil

import pytest

from batchwell import Loader, Reporter
from batchwell._report import report_sender
from batchwell_service.runs import charts, formats, run_store
from support.charts import curves, ids_at, origins
from support.release import RELEASES
from support.service import Served, cast, write_config

PHASES = [{"at": 0, "streams": {"s": 1}}, {"at": 50, "streams": {"s": 1, "held": 1}}]
STREAMS = {
    "s": cast("Numbers"),
    "held": cast("Numbers", n=20),
    "mix": {"source": {"type": "mix", "samples": 40, "phases": PHASES}},
    "made": {"source": {"type": "generator", "call": "made.py:rows"}},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("charts")
    (folder / "made.py").write_text("def rows(worker, workers):\n    yield from ({'id': id} for id in range(8))\n")
    shutil.copytree(RELEASES / "0.1.0" / "runs", folder / "batchwell-runs")
    served = Served(folder, STREAMS, workers=1)
    yield served
    served.close()


def test_a_trainer_with_its_own_steps_gets_the_batches_that_it_trained_on(served):
    groups, group = [], []
    with Loader(served.url, "s", batch_size=16, seed=3) as loader, Reporter("own", loader, stdout=False) as reporter:
        for _ in itertools.chain(loader, loader):
            group.append(list(loader.info.ids))
            if loader.info.step == 1:
                loader.skip(2)
            if len(group) == 3:
                reporter.log(loss=1, step=len(groups))
                groups, group = [*groups, group], []
        reporter.log(loss=1, step=100)
    *found, late = origins(served, "own", "loss")
    assert [[ids_at(served, **batch) for batch in each["batches"]] for each in found] == groups
    assert [batch["step"] for batch in found[0]["batches"]] == [0, 1, 4] and late["code"] == "no_new_batch"
    assert [batch["step"] for batch in origins(served, "own", "loss", before=2)[0]["batches"]] == [0]


def test_a_resume_on_another_world_size_keeps_both_curves_and_their_batches(served):
    seen, state = [], None
    for world_size in (1, 2):
        with Loader(served.url, "s", batch_size=8, rank=0, world_size=world_size) as loader:
            if state:
                loader.load_state_dict(state)
            with Reporter("resumed", loader, stdout=False) as reporter:
                for _ in itertools.islice(loader, 5):
                    reporter.log(loss=math.nan if len(seen) == 6 else world_size)
                    seen.append(list(loader.info.ids))
            state = loader.state_dict()
    loss = curves(served, "resumed")["loss"]
    assert [[point[:2] for point in line["points"]] for line in loss["lines"]] == [
        [[step, 1] for step in range(5)],
        [[2, 2], [3, "nan"], [4, 2], [5, 2]],
    ]
    (mark,) = loss["marks"]
    assert (mark["x"], mark["kind"], mark["after"], mark["differences"]) == (2, "restart", 4, {"world_size": [1, 2]})
    assert [ids_at(served, **each["batches"][0]) for each in origins(served, "resumed", "loss")] == seen
    assert "nan" not in served.get("/v1/runs/resumed/metrics").decode().lower()


def test_a_value_without_a_batch_says_why(served):
    with (
        Loader(served.url, "s") as train,
        Loader(served.url, "held", batch_size=8) as held,
        Reporter("why", train, stdout=False) as reporter,
    ):
        next(iter(train))
        ids = [list(held.info.ids) for _ in held]
        reporter.log({"val_loss": 1, "eval/f1": 1, "valAcc": 1, "interval": 1}, loader=7)
        reporter.log(mean=1, epoch=0)
        reporter.log(val_own=1, epoch=0, loader=held)
    for name, loader in (("sampled", Loader(served.url, "s", sampler=[3, 1])), ("made", Loader(served.url, "made"))):
        with loader, Reporter("why", loader, stdout=False) as reporter:
            next(iter(loader))
            reporter.log({name: 1})
    with Reporter("why", served.url, stdout=False) as reporter:
        reporter.log(alone=1)
    found = {metric: origins(served, "why", metric)[0] for metric in curves(served, "why")}
    assert [ids_at(served, **batch) for batch in found.pop("val_own")["batches"]] == ids
    assert {metric: each.get("code") for metric, each in found.items()} == {
        **dict.fromkeys(["val_loss", "eval/f1", "valAcc"], "validation"),
        "interval": None,
        "loader": None,
        "mean": "epoch",
        "sampled": "sampler",
        "made": "generator",
        "alone": "no_loader",
    }


@pytest.mark.slow
def test_marks_are_at_the_runs_own_steps_and_outlive_the_config(serve, tmp_path):
    streams = {name: STREAMS[name] for name in ("s", "held", "mix")}
    served = serve(streams, workers=1)
    with (
        Loader(served.url, "mix", batch_size=2, rank=0, world_size=2) as loader,
        Reporter("r", loader, stdout=False) as reporter,
    ):
        for _ in itertools.chain(loader, loader):
            if (step := loader.info.step) % 5 == 0:
                reporter.log(loss=1)
                reporter.log(lr=1, step=1000 + step)
            if step == 5:
                assert reporter.flush(60)
                served.post("/v1/reload", None)
            if step == 0:
                assert reporter.flush(60)
                served.post("/v1/reload?dry_run=true", None)
    write_config(tmp_path, {"s": STREAMS["s"]}, workers=1, port=0)
    served.restart()
    marks = {name: [(m["x"], m.get("what", m["kind"])) for m in c["marks"]] for name, c in curves(served, "r").items()}
    assert marks == {"loss": [(10, "reload"), (12, ["phase"])], "lr": [(1010, "reload"), (1015, ["phase"])]}


def test_a_run_of_the_first_release_is_drawn_and_goes_on(served):
    assert [point[:2] for point in curves(served, "a run")["loss"]["lines"][0]["points"]] == [
        [20, 2.5],
        [21, 1.5],
        [22, 1],
    ]
    (batch,) = origins(served, "a run", "loss")[1]["batches"]
    assert (batch["stream"], batch["step"], batch["batch_size"], batch["seed"]) == ("plain", 21, 4, "5")
    served.post("/v1/runs/a%20run/entries", {"values": {"loss": "-inf"}, "step": 21, "reporter": "x"})
    served.post("/v1/runs/a%20run/metrics", {"metric": "loss", "value": 3, "step": 0})
    lines = curves(served, "a run")["loss"]["lines"]
    assert [[point[1] for point in line["points"]] for line in lines] == [[2.5, 1.5, 1], ["-inf"], [3]]


def test_bad_entries_and_questions_are_refused(served):
    history = {"stream": "s", "history": [[1, 0, "f", 5]]}
    for entry in ({}, {"values": {"a": "x"}}, {"values": {"a\n": 1}}, {"values": {"a": 1}, "loader": history}, b"[1]"):
        assert served.post("/v1/runs/bad/entries", entry, 400)["error"]["message"].startswith("line 1: ")
    served.post("/v1/runs/bad/entries", b'{"values": {"a": 1e999}}', 400)
    served.post("/v1/runs/bad/entries", b'{"values": {"a": 1}, "b": ' + b"[" * 100_000, 400)
    served.get("/v1/runs/bad/charts", 404)
    for query in ("charts?from=2&to=1", "charts?unit=day", "batches?metric=loss&point=x"):
        served.get(f"/v1/runs/a%20run/{query}", 400)
    for point in (-3, 10**15, -(10**15)):
        served.get(f"/v1/runs/a%20run/batches?metric=loss&point={point}", 404)


def test_entries_count_once_after_a_kill_or_a_second_sending(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "_READ_AT_ONCE", 100)
    run = run_store.Runs(tmp_path).open("r")
    for number in (0, 1, 1, 2):
        entry = {"reporter": "a", "number": number, "values": {"loss": number}, "step": number}
        run.append(
            formats.parse_lines(b'{"metric": "lr", "value": 1}'), formats.parse_entries(json.dumps(entry).encode())
        )
        if not number:
            with open(run.entry_log, "ab") as file:
                file.write(b'{"repor')
    read = charts.Charts(run)
    assert sum(1 for _ in iter(read.read_on, 1)) > 1
    loss, lr = (chart["curves"][0] for chart in read.page("", 0, charts.Zoom(None, None, None))["charts"])
    assert [point[:2] for point in loss["lines"][0]["points"]] == [(0, 0), (1, 1), (2, 2)] and not loss["marks"]
    assert lr["lines"][0]["count"] == 4


def test_many_attempts_keep_every_point(served):
    body = "".join(json.dumps({"metric": "m", "value": at, "step": at % 2}) + "\n" for at in range(60))
    served.post("/v1/runs/often/metrics", body)
    curve = curves(served, "often")["m"]
    assert sorted(point[1] for line in curve["lines"] for point in line["points"]) == list(range(60))
    assert curve["lines"][0]["attempts"] == [1, 22] and len(curve["marks"]) == 29


def test_a_reporter_falls_back_where_a_service_takes_no_entries(serve, caplog, monkeypatch):
    """A service of release 0.1.0 answers as this one does for any route that it lacks."""
    send = report_sender.ReportSender.send
    monkeypatch.setattr(
        report_sender.ReportSender,
        "send",
        lambda self, report: send(self, report._replace(path=report.path.replace("/entries", "/unknown"))),
    )
    served = serve({"s": STREAMS["s"]}, workers=1)
    with Loader(served.url) as loader, Reporter("r", loader, stdout=False) as reporter:
        for _ in loader:
            reporter.log(loss=1)
            assert reporter.flush(60)
            reporter.log(loss=math.nan)
    assert [each["batches"][0]["step"] for each in origins(served, "r", "loss")] == [0, 1]
    assert ["not finite" in record.getMessage() for record in caplog.records] == [True]
