"""The dashboard's Runs tab in headless Chromium, against a running service."""

import itertools
import json
import math

import numpy as np
import pytest
from playwright.sync_api import expect

from batchwell import Loader, Reporter
from support.browser import ODD, each_look
from support.inline import photo_folder
from support.service import Served, cast

PHASES = [{"at": 0, "streams": {"train": 1}}, {"at": 30, "streams": {"train": 1, "val": 1}}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    photos = {"source": {"path": photo_folder(folder / "photos", 24, ("cat", ODD))}, "ops": "train", "batch_size": 3}
    changes = [{"epoch": 2, "exclude": [1]}]
    mix = {"source": {"type": "mix", "samples": 24, "phases": PHASES}, "batch_size": 3}
    served = Served(
        folder, {"train": photos, "val": photos, "mix": mix, "changed": photos | {"changes": changes}}, workers=1
    )
    yield served
    served.close()


def position(plot, share, y=10):
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    return box["x"] + 1 + (box["width"] - 2) * share, box["y"] + y


def click(plot, share, y=10):
    plot.page.mouse.click(*position(plot, share, y))


def expect_batch(page, stream, place, files):
    """The first rank's rows come first."""
    expect(page.get_by_role("heading", name=f"{stream}, {place}")).to_be_visible()
    for at, file in enumerate(files):
        expect(page.locator(".sample").nth(at)).to_contain_text(file)
    page.go_back()


def test_a_click_on_a_spike_or_a_nan_shows_its_batch_in_either_attempt(served, page):
    files, state = {}, None
    for world_size, steps in ((1, 13), (2, 9)):
        with Loader(served.url, "train", seed=2**63 + 1, rank=0, world_size=world_size) as loader:
            if state:
                loader.load_state_dict(state)
            with Reporter(ODD, loader, stdout=False) as reporter:
                for batch in itertools.islice(itertools.chain(loader, loader, loader), steps):
                    files[at := (world_size, loader.info.step)] = batch["path"]
                    reporter.log(
                        {ODD: 1}, loss={(1, 10): 9, (2, 6): math.nan, (2, 9): math.inf}.get(at, 3 - world_size)
                    )
            state = loader.state_dict()
    page.goto(f"{served.url}/#runs")
    card, plot = page.locator(".curve").first, page.get_by_label("loss by step")
    for _ in each_look(page):
        expect(page.locator(".list [aria-current] b")).to_have_text(ODD)
        expect(page.locator(".legend", has_text=ODD)).to_be_visible()
        expect(card.locator("path.line")).to_have_count(2)
        expect(card.locator(".mark-label")).to_have_text("restart, world size 1 → 2")
        expect(card.locator("path.not-finite")).to_have_count(1)
        click(plot, 10 / 14)
        expect_batch(page, "train", "step 10", files[1, 10])
        click(plot, 9 / 14)
        expect_batch(page, "train", "step 9", files[2, 9])
        card.get_by_role("button", name="first of attempt 2 of 2: NaN at step 6").click()
        expect_batch(page, "train", "epoch 1, offset 15", files[2, 6])  # the resume has left it between two steps
        plot.press("End")
        plot.press("ArrowLeft")
        expect(card.locator(".tip")).to_have_text("1 at step 13, attempt 2 of 2")
        plot.press("Enter")
        expect_batch(page, "train", "step 13", files[2, 13])
        expect(plot).to_be_visible()


def test_own_steps_and_validation_open_the_right_batches_or_say_why(served, page):
    with (
        Loader(served.url, "train") as train,
        Loader(served.url, "val", seed=9) as val,
        Reporter("own", train, stdout=False) as reporter,
    ):
        files = []
        for batch in train:
            files.append(batch["path"])
            reporter.log(lr=1, step=100 + len(files))
            if len(files) % 4 == 0:
                reporter.log(loss=1, step=len(files) // 4)
        held = [batch["path"] for batch in val]
        reporter.log(val_loss=9, step=2)
        reporter.log(val_accuracy=1, epoch=0, loader=val)
    page.goto(f"{served.url}/#runs?run=own")
    loss, panel = page.get_by_label("loss by step"), page.locator(".origin")
    for _ in each_look(page):
        click(page.get_by_label("lr by step"), 1)
        expect_batch(page, "train", "step 7", files[7])
        click(loss, 1, 180)
        expect(panel).to_contain_text("may cover 4 batches")
        expect(panel.get_by_role("link")).to_have_text([f"step {step}" for step in range(4, 8)])
        panel.get_by_role("link", name="step 5").click()
        expect_batch(page, "train", "step 5", files[5])
        click(page.get_by_label("val_accuracy by epoch"), 0.5)
        panel.get_by_role("link", name="step 2").click()
        expect_batch(page, "val", "step 2", held[2])
        click(loss, 1)
        expect(panel).to_contain_text("A validation value has no training batch")
        assert "#runs" in page.url


def test_changes_phases_reloads_and_a_second_run_are_marked(served, page):
    for name, stream in (("changed", "changed"), ("phased", "mix"), ("phased", "mix")):
        with Loader(served.url, stream) as loader, Reporter(name, loader, stdout=False) as reporter:
            for _ in itertools.chain(loader, loader, loader):
                reporter.log(loss=1 / (1 + loader.info.step))
                if (name, loader.info.step) == ("changed", 3):
                    assert reporter.flush(60)
                    served.post("/v1/reload", None)
    for _ in each_look(page):
        page.goto(f"{served.url}/#runs?run=changed")
        expect(page.locator(".mark-label")).to_have_text(["reload", "exclusion"])
        page.get_by_role("link", name="phased").click()
        expect(page.locator(".mark-label")).to_have_text(["restart", "phase"])
        expect(page.locator("path.line")).to_have_count(2)
        if not page.locator(".marks ol").is_visible():
            page.locator(".marks summary").click()
        listed = ["step 0: restart after step 23", "step 10: phase in stream mix, from epoch 1, offset 6"]
        expect(page.locator(".marks li")).to_have_text(listed, use_inner_text=True)


def test_many_marks_stay_apart_and_can_all_be_read(served, page):
    with Reporter("restless", served.url, stdout=False) as reporter:
        for step in (*range(0, 60, 2), 85, 100):
            reporter.log(loss=1, step=step + 1)
            reporter.log(loss=1, step=step)
    page.goto(f"{served.url}/#runs?run=restless")
    page.locator(".marks summary").click()
    for _ in each_look(page):
        expect(page.locator(".marks li")).to_have_count(32)
        expect(page.locator(".curve")).to_contain_text("Attempts 1 to 25 share one line")
        boxes = [label.bounding_box() for label in page.locator(".mark-label").all()]
        assert len(boxes) == 4 and all(a["x"] + a["width"] <= b["x"] + 1 for a, b in itertools.pairwise(boxes))


def test_every_chart_and_picture_can_be_reached(served, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reporter("wide", served.url, stdout=False) as reporter:
        reporter.log({f"layer{at}/{'norm' * 25}": at for at in range(300)}, only_nan=math.nan)
        for epoch in range(20):
            reporter.show(np.zeros((2, 200, 200, 3)), np.eye(2), epoch=epoch)
        assert reporter.flush(60)
    for _ in each_look(page):
        page.goto(f"{served.url}/#runs?run=wide")
        expect(page.locator(".run-head")).to_contain_text("Showing charts 1–24 of 301")
        for first in (24, 48):
            page.get_by_label("Later charts").first.click()
            expect(page.locator(".legend").first).to_contain_text(f"layer{first}/")
        page.get_by_label("Filter charts").press_sequentially("LAYER299")
        expect(page.locator(".legend span")).to_have_text([f"layer299/{'norm' * 25}"])
        page.get_by_label("Filter charts").fill("only")
        expect(page.locator(".legend")).to_have_text(["only_nanNaN"])
        expect(page.get_by_text("6 of 20 pictures")).to_be_visible()
        assert page.locator(".pictures img").first.bounding_box()["width"] > 270
        page.locator(".pictures button").first.click()
        page.keyboard.press("ArrowRight")
        expect(page.get_by_role("dialog")).to_contain_text("epoch 1")
        page.wait_for_function("() => document.querySelector('dialog img')?.width > 400")
        page.keyboard.press("Escape")


def test_a_second_run_shows_its_own_pictures_apart_from_the_first_runs(served, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    latest, earlier = (page.locator(".card", has_text=title) for title in ("Input and output", "Earlier attempts"))
    page.goto(f"{served.url}/#runs?run=twice")
    for rows, epochs in ((1, 3), (2, 1)):
        with Reporter("twice", served.url, stdout=False) as reporter:
            for epoch in range(epochs):
                reporter.show(np.zeros((rows, 200, 200, 3)), np.arange(rows), epoch=epoch)
            assert reporter.flush(60)
        expect(latest.locator("figcaption")).to_have_text([f"epoch {epoch}" for epoch in range(epochs)])
    for _ in each_look(page):
        expect(earlier.locator("figcaption")).to_contain_text(["epoch 0, ", "epoch 1, ", "epoch 2, "])
    heights = [card.locator("img").first.evaluate("img => img.naturalHeight") for card in (latest, earlier)]
    assert heights[0] > 1.9 * heights[1] > 0
    earlier.get_by_title("Enlarge").last.click()
    expect(page.get_by_role("dialog")).to_contain_text("Earlier attempts, epoch 2")


def test_a_million_points_are_drawn_whole_and_a_zoom_reaches_one_step(served, page):
    served.post("/v1/runs/long/series", {"stream": "train", "batch_size": 3})
    served.post("/v1/runs/long/metrics", {"metric": "loss", "value": 1, "step": 0})
    with open(served.target.parent / "batchwell-runs" / "long" / "metrics.jsonl", "a") as file:
        line = json.dumps({"metric": "loss", "value": "%d", "step": "%d"}).replace('"%d"', "%d") + "\n"
        file.writelines(line % (9 if step == 123_456 else 1 + step % 2, step) for step in range(1, 10**6))
    served.json("/v1/runs/long")
    sizes = []
    page.on("response", lambda answer: "/runs/" in answer.url and sizes.append(int(answer.headers["content-length"])))
    page.goto(f"{served.url}/#runs?run=long")
    plot, axis = page.get_by_label("loss by step"), page.locator(".curve .x span")
    with Loader(served.url, "train") as loader:
        files = {step: loader[step]["path"] for step in (123_456, 123_457)}
    for _ in each_look(page):
        expect(page.locator(".curve")).to_contain_text("of 1,000,000 values are drawn")
        expect(axis).to_have_text(["step 0", "step 999,999"])
        click(plot, 0.123456)
        expect_batch(page, "train", "step 123,456", files[123_456])
        for _ in range(4):
            low, high = (int(text[5:].replace(",", "")) for text in axis.all_text_contents())
            share = (123_456 - low) / (high - low)
            page.mouse.move(*position(plot, share - 0.05))
            page.mouse.down()
            page.mouse.move(*position(plot, share + 0.05))
            page.mouse.up()
            expect(axis.first).not_to_have_text(f"step {low:,}")
        expect(page.locator(".curve")).not_to_contain_text("values are drawn")
        low, high = (int(text[5:].replace(",", "")) for text in axis.all_text_contents())
        page.mouse.move(*position(plot, (123_456 - low) / (high - low)))
        expect(page.locator(".tip")).to_have_text("9 at step 123,456")
        plot.press("ArrowRight")
        plot.press("Enter")
        expect_batch(page, "train", "step 123,457", files[123_457])
        page.get_by_role("button", name="Show the whole run").click()
    assert max(sizes) < 50_000


def test_the_list_of_runs_says_when_it_is_cut(serve, page):
    served = serve({"s": cast("Numbers")}, workers=1)
    for at in range(101):
        served.post(f"/v1/runs/r{at}/metrics", {"metric": "m", "value": 1})
    for _ in each_look(page):
        page.goto("about:blank")
        page.goto(f"{served.url}/#runs")
        expect(page.locator(".list a")).to_have_count(100)
        page.get_by_role("button", name="Show more").click()
        expect(page.locator(".list a")).to_have_count(101)
