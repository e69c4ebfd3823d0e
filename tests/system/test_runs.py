"""The reporter, and the runs that the service keeps."""

import io
import json
import pickle
import subprocess
import sys
from unittest.mock import Mock
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from batchwell import ConfigError, Loader, Reporter
from batchwell_service.runs import formats, run_files, run_store
from support.service import Served, cast, free_port

STREAMS = {"s": cast("Numbers")}
GOOD = b'{"metric": "loss", "value": 1, "step": 0}\n'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("runs"), STREAMS, workers=1)
    served.runs = served.target.parent / "batchwell-runs"
    yield served
    served.close()


def lines(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_lines_are_valid_json_on_stdout_and_at_the_service(served, capsys, caplog):
    with Loader(served.url) as loader, Reporter("first", loader) as reporter:
        reporter.log(
            loss=np.float32(0.5), val_loss=None, lr=float("nan"), big=10**400, text="x", rows=np.ones(2), epoch=3
        )
        reporter.log({"lr": float("inf"), 'a "b"': True}, step=np.int64(7))
        for _ in loader:
            reporter.log(loss=2)
    printed = lines(capsys.readouterr().out)
    assert printed == [
        {"metric": "loss", "value": 0.5, "epoch": 3},
        {"metric": 'a "b"', "value": 1, "step": 7},
        {"metric": "loss", "value": 2, "step": 0},
        {"metric": "loss", "value": 2, "step": 1},
    ]
    assert [record.getMessage().split("'")[1] for record in caplog.records] == ["val_loss", "lr", "big", "text", "rows"]
    assert (
        lines(served.get("/v1/runs/first/metrics").decode())
        == served.json("/v1/runs/first/metrics?format=json")
        == printed
    )
    assert {"metric": "runs/first/loss", "value": 2, "step": 1} in served.json("/metrics?format=json")
    assert b'batchwell_run_value{run="first",metric="a \\"b\\""} 1\n' in served.get("/metrics?format=prometheus")
    _, series = served.json("/v1/runs/first")["series"]
    assert lines(served.get(f"/v1/runs/first/metrics?after={series['from_byte']}").decode()) == printed[2:]
    assert series["loader"]["stream"] == "s" and series["loader"]["batch_size"] == 64


def test_only_the_first_rank_reports(capsys, monkeypatch):
    for name in ("RANK", "LOCAL_RANK"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            Reporter().log(loss=1)
    pickle.loads(pickle.dumps(Reporter())).log(loss=2)
    assert lines(capsys.readouterr().out) == [{"metric": "loss", "value": 2, "step": 0}]


@pytest.mark.parametrize(
    "line",
    [
        b"loss=1",
        b"[1]",
        b'{"metric": "a"}',
        b'{"metric": "a", "value": NaN}',
        b'{"metric": "a", "value": 1e999}',
        b'{"metric": "a", "value": "1"}',
        b'{"metric": "a", "value": true}',
        b'{"metric": "a", "value": 1, "step": 1.5}',
        b'{"metric": "a", "value": 1, "epoch": -1}',
        b'{"metric": "a", "value": 1, "epcoh": 1}',
        b'{"metric": "a\\nb", "value": 1}',
        b'{"metric": "\xff", "value": 1}',
        b'{"metric": "%s", "value": 1}' % (b"a" * 129),
        b"[" * 100_000,
    ],
    ids=range(14),
)
def test_a_malformed_line_is_named_and_nothing_is_stored(served, line):
    assert served.post("/v1/runs/bad/metrics", GOOD + b"\n" + line + b"\n" + GOOD, 400)["error"]["message"].startswith(
        "line 3: "
    )
    served.get("/v1/runs/bad/metrics", 404)
    assert not (served.runs / "bad").exists()


def test_lines_as_people_save_them(served):
    text = GOOD.decode() * 2
    for body in (
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").encode(),
        text.strip().encode(),
    ):
        assert served.post("/v1/runs/saved/metrics", body) == {"stored": 2}
    assert (
        served.get("/v1/runs/saved/metrics") == GOOD * 8
        and served.get(f"/v1/runs/saved/metrics?after={len(GOOD) * 7}") == GOOD
    )


def test_a_name_stays_in_its_folder_and_apart_from_the_others(served):
    for name in ("../out", "a/b", "a\\b", ".hidden", " a", "a\0", "a" * 129):
        served.post(f"/v1/runs/{quote(name, safe='')}/metrics", GOOD, 400)
        with pytest.raises(ConfigError, match="a run's name"):
            Reporter(name)
    names = ["Case", "case", "a b", "a_b", "<i>{x}%2F", "日本語" * 40, "lr=0.1,b:2"]
    for value, name in enumerate(names):
        served.post(f"/v1/runs/{quote(name, safe='')}/metrics", {"metric": "m", "value": value})
    latest = {run["name"]: run["latest"][0]["value"] for run in served.json("/v1/runs")}
    assert [latest[name] for name in names] == list(range(len(names)))
    logs = list(served.target.parent.rglob("metrics.jsonl"))
    assert {log.parents[1] for log in logs} == {served.runs} and len({str(log).lower() for log in logs}) == len(latest)


def test_limits(served):
    many = "".join(json.dumps({"metric": f"m{at}", "value": 0}) + "\n" for at in range(1001))
    assert "1000 different metrics" in served.post("/v1/runs/many/metrics", many, 413)["error"]["message"]
    served.post("/v1/runs/many/metrics", GOOD * 110_000, 413)
    served.post("/v1/runs/many/metrics", b"", 400)
    served.post("/v1/runs/many/pictures?epoch=1", b"<svg/>", 400)
    served.get("/v1/runs/many", 404)


def test_acknowledged_points_survive_a_kill_and_reports_wait_out_an_absence(serve, tmp_path, caplog):
    served, log = serve(STREAMS, workers=1, runs="kept"), tmp_path / "kept" / "r" / "metrics.jsonl"
    with Reporter("r", served.url, stdout=False) as reporter:
        for step in range(8000):  # past a summary
            reporter.log(loss=step, step=step)
        assert reporter.flush(60)
        served.kill()
        with open(log, "ab") as file:
            file.write(b'{"metric": "lo')
        reporter.log(loss=8000, step=8000)
        assert not reporter.flush(0.1)
        served.start("--port", served.port)
        assert reporter.flush(60)
    assert [point["value"] for point in lines(log.read_text())] == list(range(8001))
    served.restart()
    assert served.metric("runs/r/loss") == 8000 and served.json("/v1/runs")[0]["points"] == 8001


def test_an_absent_service_stops_nothing_and_a_script_needs_no_close(served):
    script = "import sys, batchwell; r = batchwell.Reporter('script', sys.argv[1]); r.log(loss=1); r.log(loss=2)"
    for url in (f"127.0.0.1:{free_port()}", served.url):
        done = subprocess.run([sys.executable, "-c", script, url], capture_output=True, text=True, check=True)
        assert len(lines(done.stdout)) == 2 and ("did not reach" in done.stderr) == (url != served.url)
    assert served.metric("runs/script/loss") == 2


def test_a_full_disk_stores_nothing_of_a_request(tmp_path, monkeypatch):
    run = run_store.Runs(tmp_path).open("r")
    run.append(formats.parse_lines(GOOD))
    monkeypatch.setattr(run_files.os, "fsync", Mock(side_effect=OSError(28, "No space left")))
    with pytest.raises(run_files.ServiceError, match="No space left"):
        run.append(formats.parse_lines(GOOD * 3))
    assert run.log.read_bytes() == GOOD


@pytest.mark.parametrize(
    "outputs",
    [
        np.ones((4, 3, 16, 24)),
        np.ones((4, 16, 24), np.int64),
        np.ones((4, 7, 16, 24)),
        np.eye(4),
        np.arange(4),
        np.full((4, 2, 16, 24, 1), np.nan),
    ],
    ids=range(6),
)
def test_pictures_of_any_output(served, tmp_path, monkeypatch, caplog, outputs):
    monkeypatch.chdir(tmp_path)
    inputs = np.zeros((4, 16, 24, 3), np.uint8) + np.uint8([200, 10, 30])
    with Loader(served.url) as loader, Reporter("seen", loader, limit_images=2, preview_every=2) as reporter:
        for epoch in range(3):
            reporter.preview(loader, lambda batch: (inputs, outputs), epoch=epoch)
        assert loader.info is None and loader.state_dict()["offset"] == 0 and not caplog.records
    (saved,) = tmp_path.glob("batchwell-previews/seen-*/*.png")
    assert saved.name == "epoch-0001.png" and served.get("/v1/runs/seen/pictures/epoch-1.png") == saved.read_bytes()
    picture = Image.open(io.BytesIO(saved.read_bytes()))
    assert picture.height == 2 * 85 + 4 and picture.width > 256 and picture.getpixel((5, 5)) == (200, 10, 30)


def test_a_restart_sets_aside_the_pictures_that_it_goes_back_over(served, tmp_path, monkeypatch):
    def shades(key):
        pictures = served.json("/v1/runs/again")[key]
        pngs = [served.get(f"/v1/runs/again/pictures/{each['file']}") for each in pictures]
        pixels = [Image.open(io.BytesIO(png)).getpixel((5, 5)) for png in pngs]
        return [(each["epoch"], pixel[0]) for each, pixel in zip(pictures, pixels, strict=True)]

    def attempt(*shown):
        with Reporter("again", served.url) as reporter:
            for epoch, shade in shown:
                reporter.show(np.full((1, 16, 16, 3), shade, np.uint8), np.arange(1), epoch=epoch)
            assert reporter.flush(60)

    monkeypatch.chdir(tmp_path)
    attempt((0, 10), (1, 11), (2, 99), (2, 12))
    attempt((3, 23))
    assert (shades("pictures"), shades("earlier_pictures")) == ([(0, 10), (1, 11), (2, 12), (3, 23)], [])
    attempt((2, 32))
    assert (shades("pictures"), shades("earlier_pictures")) == ([(0, 10), (1, 11), (2, 32)], [(2, 12), (3, 23)])
    attempt((0, 40))
    assert shades("pictures") == [(0, 40)]
    assert shades("earlier_pictures") == [(2, 12), (3, 23), (0, 10), (1, 11), (2, 32)]


def test_steps_are_tied_to_a_loader_only_where_they_are_its_own(served):
    with Loader(served.url, batch_size=10) as loader, Reporter("tied", loader, stdout=False) as reporter:
        for _ in loader:
            reporter.log(loss=1)
            reporter.log(lr=1, step=500)
            reporter.log(val_loss=1, epoch=0.5)
    with Reporter("tied", served.url, stdout=False) as reporter:
        reporter.log(loss=1)
    assert [series["loader"].get("except") for series in served.json("/v1/runs/tied")["series"]] == [[], ["lr"], None]
    assert served.json("/v1/runs/tied/metrics?format=json&after=3")[0]["metric"] == "lr"
    served.post("/v1/runs/tied/metrics", b"\xff\xfe{", 400)


def test_two_services_that_share_a_run_keep_each_others_reports(tmp_path):
    both = [run_store.Runs(tmp_path).open("shared") for _ in range(2)]
    for seed, run in enumerate(both * 2):
        run.add_series({"seed": seed})
        run.append([{"metric": "loss", "value": 1, "step": 0}])
    (kept := run_store.Runs(tmp_path)).read()
    assert kept["shared"].series == [{"from_byte": at * len(GOOD), "loader": {"seed": at}} for at in range(4)]


def test_a_reporter_that_has_been_used_can_be_pickled(serve):
    served = serve({"s": cast("Numbers")}, workers=1)
    with Reporter("r", served.url, stdout=False) as reporter:
        reporter.log(step=1, loss=0.5)
        with pickle.loads(pickle.dumps(reporter)) as copy:
            copy.log(step=2, loss=0.25)
    assert served.json("/v1/runs/r")["points"] == 2


def test_a_value_without_a_name_is_explained():
    with pytest.raises(ConfigError, match="needs a name"):
        Reporter().log(0.5)


@pytest.mark.slow
def test_a_forked_child_does_not_wait_for_its_parents_reports(serve):
    served = serve({"s": cast("Numbers")})
    served.close()
    script = f"""if True:
        import os, batchwell
        reporter = batchwell.Reporter("r", {served.url!r})
        reporter.log(loss=1)
        if not os.fork():
            os._exit(0 if reporter.flush(0) else 1)
        assert os.wait()[1] == 0 and not reporter.flush(0)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
