"""The dashboard in headless Chromium, against a running service."""

import pytest
from playwright.sync_api import expect

from batchwell import Loader
from relay import Relay
from support.browser import ODD, each_look
from support.graphs import graph, node, obeying
from support.inline import photo_folder
from support.overview import training
from support.service import cast


@pytest.fixture
def photos(tmp_path):
    root = photo_folder(tmp_path / "photos", 24, ("cat", ODD))
    (root / "cat" / f"{ODD}.jpg").write_bytes(b"")
    return {"source": {"type": "images", "path": root}, "ops": "train", "batch_size": 3, "on_error": "skip"}


def test_streams_trainers_and_bad_samples_in_any_window(serve, page, photos):
    served = serve({"train": photos, "other": cast("Numbers")}, workers=1)
    page.goto(served.url)
    stream = page.locator(".stream", has_text="train").first
    expect(stream.locator(".badge")).to_have_text("Idle")
    with Loader(served.url, rank=1, world_size=2) as loader, Loader(served.url, batch_size=25) as whole:
        list(loader), list(whole)
        expect(stream.locator(".verdict")).to_contain_text("Held back by the trainer")
        expect(stream.locator(".trainers tr", has_text="1 of 2")).to_contain_text("epoch")
        expect(stream.locator(".stages")).to_contain_text("decode")
        expect(stream.locator("path.line")).to_have_count(2)
        stream.get_by_text("1 bad sample").click()
        expect(stream.locator(".bad-list code")).to_have_text(f"cat/{ODD}.jpg")
        expect(page.locator(".worker")).to_contain_text(f"pid {served.workers()[0].pid}")
        shades = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            shades.append(int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]))
        assert shades[0] > 200 and shades[1] < 40
        page.set_viewport_size({"width": 340, "height": 700})
        for tab, sign in (("Batches", ".sample"), ("Runs", ".empty"), ("Overview", ".verdict")):
            page.get_by_role("link", name=tab, exact=True).click()
            expect(page.locator(sign).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_stream_with_buckets_counts_batches_and_can_be_browsed(serve, page, tmp_path):
    source = {"path": photo_folder(tmp_path / "photos", 7)}
    buckets = {"by": "aspect", "size": 64, "multiple": 32, "rows": 3}
    served = serve({"s": {"source": source, "ops": [{"op": "fit_bucket"}], "buckets": buckets}}, workers=1)
    page.goto(served.url)
    expect(page.get_by_text("3 bucketed batches")).to_be_visible()
    page.get_by_role("link", name="Browse batches").click()
    page.get_by_label("Ranks").fill("2")
    page.get_by_label("Rank", exact=True).fill("1")
    page.get_by_role("button", name="Show").click()
    with Loader(served.url, rank=1, world_size=2) as loader:
        expect(page.locator(".sample code")).to_have_text(loader[0]["path"])
    expect(page.get_by_label("Batch size")).to_have_count(0)


def test_the_verdict_follows_a_link_that_is_throttled_and_then_free(serve, page):
    served = serve({"s": cast("Numbers", size=100_000) | {"batch_size": 8}}, workers=1)
    page.goto(served.url)
    badge, verdict = page.locator(".stream header .badge"), page.locator(".stream .verdict")
    with Relay(served.port, pause=0.05) as relay, training(relay.url, "s", 0.1, transport="ws"):
        for _ in each_look(page):
            expect(badge).to_have_text("Slow network")
            expect(verdict).to_contain_text("MB/s")
        relay.pause = 0
        expect(badge).to_have_text("Keeping up", timeout=60_000)


def test_a_graph_is_drawn_with_its_load(serve, page):
    served = serve({}, graphs={"g": graph(a=obeying("a"), b=node("same", "a"), c=node("same", "a", "b"))})
    served.post("/v1/graphs/g", {"a": "raise", "id": ODD}, 500)
    page.goto(f"{served.url}/#graphs")
    expect(page.locator(".node b")).to_have_text(["a", "b", "c"])
    expect(page.locator("path.edge")).to_have_count(3)
    expect(page.locator(".node").first).to_contain_text("1 failed")
    expect(page.locator(".graph p")).to_contain_text(f"told to fail on {ODD}")


def test_it_asks_for_the_token_and_says_when_the_service_is_away(serve, page, start_nginx):
    served = serve({"s": cast("Numbers")}, workers=1, env={"BATCHWELL_TOKEN": "secret"})
    page.goto(start_nginx(f"location /data/ {{ proxy_pass {served.url}/; }}") + "/data/")
    for token, sign in (("wrong", "That token is wrong."), ("secret", "103 samples")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(sign)).to_be_visible()
    served.kill()
    expect(page.get_by_role("alert")).to_contain_text("The service is away.")
    served.start("--port", served.port)
    expect(page.get_by_role("alert")).to_have_count(0)
