"""The dashboard's Overview in headless Chromium: bad samples, trouble, jobs, progress, mixes, padding and marks."""

import itertools
import os
import re
import subprocess
import tomllib

import pytest
from playwright.sync_api import expect

from batchwell import Loader, Reporter, SampleError
from support.browser import ODD, each_look
from support.documents import write_lines
from support.inline import photo_folder
from support.overview import CODE, code, is_reading, training_and_validating
from support.service import COMMAND, cast, eventually, free_port, is_listening, run, write_config


def card(page, name):
    return page.locator(f'.stream[data-key="{name}"]')


def downloaded(page, button, folder):
    with page.expect_download() as download:
        button.click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_a_stopped_run_resumes_with_the_download_and_the_lines_shown(serve, page, tmp_path):
    root = photo_folder(tmp_path / "photos", 24)
    names = [f"cat/{ODD}.jpg", "cat/z\n0\n.jpg", "cat/z`quoted` \"'.jpg", os.fsdecode(b"cat/z\xff.jpg")]
    for name in names:
        (root / name).write_bytes(b"")
    stream = {"source": {"path": root}, "ops": "train", "shuffle": False, "on_error": "skip", "max_bad": 3}
    served = serve({"s": stream | {"batch_size": 2}}, workers=1)
    with Loader(served.url) as loader:
        with pytest.raises(SampleError, match="max_bad"):
            list(loader)
        state = loader.state_dict()
    page.goto(served.url)
    page.get_by_text("4 bad samples", exact=True).click()
    for _ in each_look(page):
        expect(page.locator(".stream header .badge")).to_have_text("Stopped")
        expect(page.locator(".trouble")).to_contain_text(f"offset {state['offset']}")
        expect(page.locator(".trouble dd").last).to_contain_text("past its max_bad of 3")
        expect(page.locator(".trouble code")).to_have_text("cat/z\\xff.jpg")
        expect(page.locator(".bad > summary")).to_contain_text("Past max_bad of 3")
        expect(page.locator(".bad-list code")).to_have_text([*names[:3], "cat/z\\xff.jpg"])
    page.get_by_label("Search bad samples").fill("ONERROR= cat")
    expect(page.locator(".bad-list code")).to_have_text([names[0]])
    page.get_by_label("Search bad samples").fill("no such thing")
    expect(page.get_by_text("No bad sample matches.")).to_be_visible()

    downloaded(page, page.get_by_role("button", name="Download for exclude"), tmp_path)
    lines = page.locator(".recipe", has_text="To resume").locator("pre").text_content()
    write_config(tmp_path, {"s": stream | {"batch_size": 2} | tomllib.loads(lines)["streams"]["s"]}, workers=1, port=0)
    served.restart()
    with Loader(served.url) as loader:
        loader.load_state_dict(state)
        list(loader)
        assert sum(len(loader.info.replaced) for _ in loader) == 4
    assert served.json("/v1/streams/s/errors") == []
    expect(page.locator(".trouble, .bad")).to_have_count(0)


def test_the_advice_to_exclude_ends_once_a_reload_has_followed_it(serve, page, tmp_path):
    streams = {
        "s": code("Documents", n=8, bad=[3]) | {"on_error": "skip", "ragged": ["tokens"]},
        "packed": code("Documents", n=30, bad=[9]) | {"on_error": "skip", "pack": {"length": 16, "field": "tokens"}},
    }
    served = serve(streams, workers=1)
    served.get("/v1/streams/s/batches?epochs=1")
    page.goto(served.url)
    for name in streams:
        card(page, name).get_by_text("1 bad sample", exact=True).click()
    expect(card(page, "packed").locator(".excluding")).to_contain_text("they need no exclude")
    expect(card(page, "packed").locator(".recipe")).to_have_count(0)
    downloaded(page, card(page, "s").get_by_role("button", name="Download for exclude"), tmp_path)
    lines = page.locator(".recipe", has_text="under way").locator("pre").text_content()
    streams["s"] |= tomllib.loads(lines)["streams"]["s"]
    write_config(tmp_path, streams, workers=1, port=0)
    served.post("/v1/reload", None)
    for _ in each_look(page):
        expect(card(page, "s").locator(".bad > summary")).to_contain_text("1 excluded")
        expect(card(page, "s").locator(".bad-list li")).to_contain_text("· excluded")
        expect(card(page, "s").locator(".excluding")).to_have_count(0)


def test_100000_bad_samples_are_paged_searched_and_downloaded(serve, page, tmp_path):
    stream = code("MostlyBad", n=100_010) | {
        "pack": {"length": 8, "field": "tokens"},
        "on_error": "skip",
        "max_bad": 200_000,
    }
    served = serve({"s": stream}, workers=1)
    assert len(served.get("/v1/status")) < 30_000
    page.goto(served.url)
    page.get_by_text("100,000 bad samples").click()
    expect(page.locator(".pager")).to_contain_text("1–20 of 100,000")
    page.get_by_label("Go to sample").fill("99,981")
    page.keyboard.press("Enter")
    for _ in each_look(page):
        expect(page.locator(".bad-list li").last).to_contain_text(f"row 100009 is {ODD}")
        expect(page.locator(".bad-list li")).to_have_count(20)
    page.get_by_label("Search bad samples").press_sequentially("76543")
    expect(page.get_by_role("status")).to_have_text("1 match")
    file = downloaded(page, page.get_by_role("button", name="Download for exclude"), tmp_path)
    assert [int(line) for line in file.read_text().splitlines() if line[0] != "#"] == list(range(10, 100_010))


def test_a_stalled_sample_is_named_until_it_is_read(serve, page, tmp_path):
    root, gate = photo_folder(tmp_path / "photos", 4, (ODD,)), tmp_path / "gate"
    ops = [{"op": "call", "call": f"{CODE}:Gate", "args": {"gate": gate}}, {"op": "center_crop", "size": 8}]
    served = serve({"s": {"source": {"path": root}, "ops": ops, "shuffle": False}}, workers=1, timers={"stall": 0.5})
    page.goto(served.url)
    with is_reading(served.url, gate):
        for _ in each_look(page):
            expect(page.locator(".stream header .badge")).to_have_text("Stalled")
            expect(page.locator(".trouble")).to_contain_text(re.compile(r"on one sample for [\d.]+ s"))
            expect(page.locator(".trouble code").first).to_have_text(f"{ODD}/{min(os.listdir(root / ODD))}")
        expect(page.locator(".figure", has_text="Workers busy").locator("strong")).to_have_text(re.compile(r"\d\d%"))
    expect(page.locator(".trouble")).to_have_count(0)


def test_a_job_with_two_loaders_is_one_trainer_with_one_verdict(serve, page, monkeypatch):
    monkeypatch.setenv("BATCHWELL_JOB", ODD)
    streams = {"train": cast("Numbers", n=400), "val": cast("Numbers", n=400, delay=0.005)}
    served = serve({name: stream | {"batch_size": 8} for name, stream in streams.items()})
    page.goto(served.url)
    with training_and_validating(served.url):
        for _ in each_look(page):
            expect(page.locator(".job h2")).to_have_text(ODD)
            expect(page.locator(".job .verdict")).to_contain_text("The job waits for stream val")
            expect(page.locator(".figure").first).to_contain_text("to 1 trainer")
            expect(card(page, "train").locator(".verdict")).to_contain_text("Stream val does")
            expect(page.get_by_text("speed up its step")).to_have_count(0)


def test_measuring_shows_its_progress_at_the_start_and_in_a_reload(page, tmp_path):
    def measured(gate):
        return code("Documents", n=3000, gate=tmp_path / gate, at=2500) | {"pack": {"length": 16, "field": "tokens"}}

    port = free_port()
    url, config = f"http://127.0.0.1:{port}", write_config(tmp_path, {"s": measured("first")}, workers=1, port=port)
    with subprocess.Popen([*COMMAND, "serve", config], stdout=subprocess.DEVNULL) as service:
        try:
            eventually(lambda: is_listening(port))
            page.goto(url)
            for _ in each_look(page):
                expect(page.locator(".progress h2")).to_have_text("Starting")
                expect(page.get_by_role("progressbar", name="measuring s")).to_have_attribute(
                    "aria-valuenow", re.compile(r"^[1-8]\d$")
                )
                expect(page.get_by_role("alert")).to_have_count(0)
            (tmp_path / "first").touch()
            expect(card(page, "s").locator(".summary")).to_contain_text("padding:")
            write_config(tmp_path, {"s": measured("first"), "t": measured("second")}, workers=1, port=port)
            with subprocess.Popen([*COMMAND, "reload", url], stdout=subprocess.DEVNULL) as reload:
                try:
                    for _ in each_look(page):
                        expect(page.locator(".progress h2")).to_have_text("Reloading")
                        expect(page.get_by_role("progressbar", name="measuring t")).to_be_visible()
                finally:
                    (tmp_path / "second").touch()
            assert reload.returncode == 0
            expect(page.locator(".progress")).to_have_count(0)
        finally:
            service.terminate()


def test_a_mix_shows_shares_repeats_padding_and_marks(serve, page):
    phases = [{"at": 0, "streams": {"web": 1, "books": 1}}, {"at": 40, "streams": {"web": 3, "books": 1}}]
    mix = {"source": {"type": "mix", "phases": phases, "samples": 80}, "batch_size": 4}
    mix |= {"ops": [{"op": "pad", "length": 10}], "changes": [{"epoch": 1, "exclude": {"web": [0]}}]}
    served = serve({"mix": mix, "web": code("Documents", n=100), "books": code("Documents", n=5)}, workers=1)
    with Loader(served.url, "mix", transport="ws") as loader:
        list(loader), list(loader)
        served.post("/v1/reload", None)
    page.goto(served.url)
    status = served.json("/v1/status")["streams"][0]
    (padding,), (books, _) = status["padding"], status["mix"]["children"]
    card(page, "mix").get_by_label("Marks: 3").first.click()
    for _ in each_look(page):
        stream = card(page, "mix")
        expect(stream.locator(".mix h3")).to_contain_text("phase 2 of 2")
        expect(stream.locator(".child .share")).to_have_text(["75% weight 75%", "25% weight 25%"])
        expect(stream.locator(".child .repeats").last).to_have_text(f"{books['repeats']:.3g}× so far, 4× an epoch")
        expect(stream.locator(".padding")).to_contain_text(f"tokens{padding['padding'] / padding['items'] * 100:.3g}%")
        expect(stream.locator("path.mark")).to_have_count(2)
        expect(stream.locator(".marks").first.locator("li")).to_have_text(
            ["Phase 2, from epoch 0, offset 40", "Exclusion, from epoch 1", "Reload: this stream was unchanged"]
        )


def test_a_mix_and_its_child_each_tell_what_holds_for_their_bad_samples(serve, page):
    mix = {"source": {"type": "mix", "streams": {"web": 1, "books": 1}, "samples": 16}, "ragged": ["tokens"]}
    web = code("Documents", n=8, bad=[3]) | {"on_error": "skip", "ragged": ["tokens"]}
    served = serve({"mix": mix | {"max_bad": 5}, "web": web, "books": code("Documents", n=8)}, workers=1)
    for name in ("mix", "web"):
        with Loader(served.url, name) as loader:
            assert sum(len(loader.info.replaced) for _ in loader) == 1
    page.goto(served.url)
    for name in ("mix", "web"):
        card(page, name).get_by_text("1 bad sample", exact=True).click()
    card(page, "web").get_by_text("The whole error").click()
    for _ in each_look(page):
        expect(card(page, "mix").locator(".bad > summary")).to_contain_text("1 of the 5 that max_bad allows")
        expect(card(page, "mix").locator(".recipes")).to_contain_text("[[streams.mix.changes]]")
        expect(card(page, "web").locator(".recipes")).to_contain_text("A mix's child cannot have changes")
        expect(card(page, "web").locator(".recipe pre")).to_have_count(1)
        expect(card(page, "web").locator(".traceback pre")).to_contain_text("__getitem__", use_inner_text=True)


def test_new_data_is_marked_and_browsing_keeps_the_trainers_ranks(serve, page, tmp_path):
    (rows := tmp_path / "rows").mkdir()
    write_lines(rows / "a.jsonl", ({"n": n} for n in range(8)))
    served = serve({"s": {"source": {"path": rows}, "batch_size": 2}}, workers=1)
    assert run("snapshot", served.target).returncode == 0
    write_lines(rows / "b.jsonl", ({"n": n} for n in range(8, 12)))
    assert run("snapshot", served.target, "--epoch", 1).returncode == 0
    served.post("/v1/reload", None)
    with Loader(served.url, rank=0, world_size=2, transport="ws") as loader:
        with Reporter("grown", loader, stdout=False) as reporter:
            for _ in itertools.chain(loader, loader):
                reporter.log(loss=1)
        page.goto(served.url)
        page.locator(".marks summary").first.click()
        expect(page.locator(".marks li").last).to_have_text("New data, from epoch 1")
        page.get_by_role("link", name="Browse batches").click()
        expect(page.locator(".step")).to_contain_text("the global batch: 4 rows on 2 ranks")
    page.get_by_role("link", name="Runs").click()
    page.locator(".curve .marks summary").click()
    for _ in each_look(page):
        expect(page.locator(".marks li")).to_have_text(["step 2: new data in stream s, from epoch 1"])
