"""The dashboard's Batches tab in headless Chromium, for every kind of batch."""

import base64
import io
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from batchwell import Loader
from support import audio
from support.browser import ODD, each_look
from support.documents import write_lines
from support.exhibits import HUGE_ID, MARKUP, exhibit
from support.inline import photo, photo_folder, save
from support.service import Served, write_config
from support.video import write_video

TOKENIZER = Path(__file__).parents[2] / "examples/data/tokenizer"
TOKEN = "secret"


def chat(number):
    answer = f"Answer {number} 🙂 " + ("and so on " * 150 + "the end" if number == 2 else ODD)
    return {"messages": [{"role": "user", "content": f"Question {number}"}, {"role": "assistant", "content": answer}]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    photos = photo_folder(folder / "photos", 21, ("cat", ODD))
    save(folder / "large" / f"{ODD}.png", photo(900, 1600))
    save(folder / "large" / "small.png", photo(12, 16))
    write_video(folder / "clip.mp4", count=50)
    speech = {"type": "audio", "path": audio.clip_folder(folder / "speech", 8, 22050)}
    chats = write_lines(folder / "chats.jsonl", map(chat, range(3)))
    plain = {"shuffle": False, "batch_size": 2}
    streams = {
        "mixed": {
            "source": {"path": photos},
            "ops": [{"op": "resize", "size": [32, 32]}],
            "batch_ops": [{"op": "mixup"}],
            "batch_size": 3,
        },
        "large": {"source": {"type": "images", "path": folder / "large"}, "ops": [], "ragged": ["image"], **plain},
        "video": {"source": {"type": "frames", "path": folder / "clip.mp4", "window": 20}, "ops": [], **plain},
        "speech": {
            "source": speech,
            "ops": [{"op": "log_mel", "keep": True}, {"op": "pad", "field": "audio"}],
            **plain,
        },
        "chats": {
            "source": {"path": chats},
            "ops": [{"op": "chat", "tokenizer": TOKENIZER}],
            "pack": {"length": 2048, "method": "fit"},
            **plain,
        },
        "signals": exhibit("Signals"),
        "wide": exhibit("Wide"),
        "heavy": exhibit("Heavy"),
    }
    served = Served(folder, streams, workers=1, env={"BATCHWELL_TOKEN": TOKEN})
    yield served
    served.close()


@pytest.fixture
def show(served, page):
    """Opens the tab at an address. The service needs a token, so nothing that is shown can rely on a plain link."""
    page.goto(served.url)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    return lambda query: page.goto(f"{served.url}/#batches?{query}")


def batch_of(served, stream, step=0, **address):
    with Loader(served.url, stream, token=TOKEN, **address) as loader:
        return loader[step]


def pixels_of(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2]))))


def test_a_picture_opens_at_full_size(served, page, show):
    show("stream=large")
    batch, dialog = batch_of(served, "large"), page.get_by_role("dialog")
    for _ in each_look(page):
        page.get_by_role("button", name="image of row 0").click()
        expect(dialog).to_contain_text("1600 × 900 px")
        expect(dialog).to_contain_text(f"{ODD}.png")
        assert dialog.locator("img").bounding_box()["width"] == 1600
        assert np.array_equal(pixels_of(dialog.locator("img")), batch["image"][0])
        page.keyboard.press("ArrowRight")
        expect(dialog).to_contain_text("16 × 12 px")
        dialog.get_by_label("Zoom in").click()
        assert dialog.locator("img").bounding_box()["width"] == 32
        page.keyboard.press("Escape")
        expect(page.get_by_role("button", name="image of row 0")).to_be_focused()


def test_a_window_is_stepped_through(served, page, show):
    window, dialog = batch_of(served, "video")["image"][1], page.get_by_role("dialog")
    for _ in each_look(page):
        show("stream=video")
        frame = page.get_by_role("button", name="image of row 1, frame 15")
        assert frame.bounding_box()["width"] >= 120
        frame.click()
        for key, number in (("ArrowRight", 16), ("End", 19), ("ArrowLeft", 18)):
            page.keyboard.press(key)
            expect(dialog).to_contain_text(f"{number + 1} of 20")
            expect(dialog).to_contain_text("64 × 48 px")
            assert np.array_equal(pixels_of(dialog.locator("img")), window[number])
        page.keyboard.press("Escape")
        page.get_by_role("link", name="4 more frames").last.click()
        expect(page.locator(".field .thumbnail")).to_have_count(20)


def test_signals_are_plots(page, show):
    for _ in each_look(page):
        show("stream=signals")
        first = page.locator(".sample").first
        expect(first.locator("svg.signal")).to_have_count(5)
        expect(first.locator(".channel").first).to_contain_text("to 7.25")  # one value in 5,000
        expect(first.locator(".channel").nth(1)).to_contain_text("500 NaN or infinite")
        assert first.locator("path.trace").nth(1).get_attribute("d").count("M") == 2
        expect(first).to_contain_text(f"meta/serial: {HUGE_ID}")
        first.get_by_role("link", name="16 more channels").click()
        leads = page.locator(".field[data-key=leads]")
        leads.get_by_label("Later channels").click()
        expect(leads.get_by_label("leads, channel 19")).to_be_visible()
        leads.get_by_role("button", name="Values").click()
        leads.get_by_label("Go to value").fill("1,23")
        page.keyboard.press("Enter")
        expect(leads.locator("input:invalid")).to_have_count(1)
        leads.get_by_label("Go to value").fill("1,234")
        page.keyboard.press("Enter")
        expect(leads.locator("tbody tr").first).to_contain_text("[0, 1230]")
        expect(leads.locator("td").nth(4)).to_have_text("7.25")
        show("stream=signals&row=1")  # another row starts afresh
        expect(page.get_by_label("leads, channel 0")).to_be_visible()


def test_audio_has_a_waveform_and_plays(page, show):
    for step, _ in enumerate(each_look(page), 1):
        show(f"stream=speech&step={step}")
        expect(page.get_by_role("heading", name=f"speech, step {step}")).to_be_visible()
        seconds, clip = (0.3, 0.15, 0.35)[step - 1], page.locator(".sample").first
        expect(clip).to_contain_text(f"{seconds} s at 22,050 Hz, padded to {seconds + 0.1:g} s")
        expect(clip.locator("svg.signal rect.padded")).to_have_count(1)
        expect(clip.locator(".spectrogram img")).to_be_visible()
        clip.get_by_role("button", name="Play").click()
        player = clip.locator("audio").element_handle()
        page.wait_for_function("player => player.ended", arg=player)
        assert player.evaluate("player => player.duration") == pytest.approx(seconds, abs=0.001)


def test_a_table_scrolls_shows_exact_values_and_says_what_it_leaves_out(page, show):
    for _ in each_look(page):
        show("stream=wide&batch_size=40")
        cells = page.locator("tbody tr").first.locator("td")
        expect(cells.nth(2)).to_have_text("0.30000000000000004")
        assert cells.all_text_contents()[3:6] == ["0.33333334", str(HUGE_ID), "nan"]
        expect(page.get_by_text("Showing rows 0–31 of 40")).to_be_visible()
        page.get_by_role("columnheader", name="c200").scroll_into_view_if_needed()
        assert page.get_by_label("Rows", exact=True).evaluate("sheet => sheet.scrollLeft") > 1000
        page.get_by_label("Later fields").click()
        expect(page.get_by_role("columnheader", name="c293")).to_be_attached()
        page.get_by_label("Earlier fields").click()
        expect(page.get_by_text("Showing fields 0–255 of 301")).to_be_visible()
        page.get_by_role("link", name="more characters").first.click()
        story = page.locator(".field[data-key=story]")
        expect(story.locator("p")).to_contain_text(f"{MARKUP} word")
        story.get_by_label("Later characters").click()
        expect(story.locator("p")).to_contain_text("word the end")
        show("stream=wide&row=1")
        expect(page.locator(".field[data-key=big]")).to_contain_text(str(HUGE_ID - 1))


def test_tokens_are_text_with_their_documents_and_the_loss(served, page, show):
    learnt = np.count_nonzero(batch_of(served, "chats")["labels"][0] != -100)
    for _ in each_look(page):
        show("stream=chats")
        expect(page.locator(".sample").first).to_contain_text(f"loss on {learnt:,}")
        page.get_by_role("link", name="more tokens").first.click()
        tokens = page.locator(".field[data-key=input_ids]")
        expect(tokens.locator(".segment")).to_have_count(4)
        expect(tokens.locator(".segment").last).to_contain_text("padding")
        for number in range(3):
            document = tokens.locator(".segment", has_text=f"document {number} · chats.jsonl, line {number + 1}")
            expect(document.locator(".unlearnt").first).to_contain_text(f"Question {number}")
            expect(document.locator("mark")).to_contain_text(chat(number)["messages"][1]["content"])
            expect(document.locator("mark")).not_to_contain_text("Question")
        tokens.get_by_role("link", name="document 1").click()
        expect(page.locator(".whereabouts dd")).to_have_text(["1", "chats.jsonl", "2", "1", "0", "0"])


def test_each_rank_has_the_rows_that_its_loader_gets(served, page, show):
    ranks = [batch_of(served, "mixed", 1, rank=rank, world_size=2) for rank in range(2)]
    for _ in each_look(page):
        show("stream=mixed&step=1&world_size=2")
        expect(page.get_by_role("status")).to_have_text("epoch 0 · the global batch: 6 rows on 2 ranks")
        for rank, batch in enumerate(ranks):
            expect(page.locator(".rank", has_text=f"Rank {rank}").locator("code")).to_have_text(batch["path"])
        page.get_by_role("button", name="image of row 0").last.click()  # mixed with its own rank's last row
        assert np.array_equal(pixels_of(page.locator("dialog img")), ranks[1]["image"][0])
        page.keyboard.press("Escape")
        page.locator(".source").last.click()
        expect(page.get_by_role("heading", name="Row 2 of rank 1")).to_be_visible()
        expect(page.locator(".whereabouts dd").nth(1)).to_have_text(ranks[1]["path"][2])
        expect(page.locator(".whereabouts dd").last).to_have_text("11")
        page.get_by_role("link", name="All rows").click()
        expect(page.locator(".source").last).to_be_focused()
        page.get_by_label("Rank", exact=True).fill("1")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("epoch 0 · only rank 1 of 2: 3 rows")
        expect(page.locator(".sample code")).to_have_text(ranks[1]["path"])
    show("stream=mixed&world_size=2&epoch=0&offset=9")  # between two steps, as after a resume
    expect(page.get_by_role("heading", name="mixed, epoch 0, offset 9")).to_be_visible()
    expect(page.locator(".rank").first.locator("code")).to_have_text(ranks[1]["path"])
    show("stream=mixed&world_size=10&last=pad")
    expect(page.get_by_role("status")).to_have_text("epoch 0 · only 8 of 10 ranks: 24 rows")
    page.get_by_label("Later ranks").click()
    expect(page.locator(".rank", has_text="Rank 9").get_by_text("filler")).to_have_count(3)


def test_a_batch_of_500_mb_holds_up_neither_the_page_nor_the_service(served, page, show):
    with page.expect_response(lambda response: "format=view" in response.url) as answer:
        show("stream=heavy&batch_size=40")
    assert len(answer.value.body()) < 1 << 20
    for _ in each_look(page):
        expect(page.locator(".sample")).to_have_count(40)
    page.get_by_role("button", name="image of row 39").click()
    expect(page.get_by_role("dialog")).to_contain_text("2048 × 2048 px")
    assert psutil.Process(served.process.pid).memory_info().rss < 250 << 20  # the batch never left its worker


def test_it_follows_a_reload_and_a_restart_and_keeps_the_focus(serve, page, tmp_path):
    def numbers(*changes, **keys):
        return {"s": {"source": {"path": "a.jsonl"}, "shuffle": False, "batch_size": 5, "changes": changes, **keys}}

    write_lines(tmp_path / "a.jsonl", ({"n": n} for n in range(10)))
    served = serve(numbers(), workers=1)
    page.goto(f"{served.url}/#batches")
    step, heads = page.get_by_label("Step"), page.locator("thead th")
    for number, _ in enumerate(each_look(page), 1234):
        step.fill(f"{number:,}")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=f"s, step {number:,}")).to_be_visible()
        expect(step).to_be_focused()
    for typed in ("x", "1,23"):
        step.fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(f"step is '{typed}'; it must be a whole number")
        expect(page.locator(".step")).to_have_count(0)
    step.fill("1 234")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="s, step 1,234")).to_be_visible()
    step.fill("77")
    change = {"epoch": 100, "ops": [{"op": "rename", "fields": {"n": "reloaded"}}]}
    write_config(tmp_path, numbers(change), workers=1, port=0)
    served.post("/v1/reload", None)
    expect(heads.last).to_contain_text("reloaded")
    expect(step).to_be_focused()
    expect(step).to_have_value("77")
    page.locator(".source").first.focus()
    write_config(tmp_path, numbers(ops=[{"op": "rename", "fields": {"n": "restarted"}}]), workers=1, port=0)
    served.restart()
    expect(heads.last).to_contain_text("restarted")
    expect(page.locator(".source").first).to_be_focused()
    page.goto(f"{served.url}/#batches?stream=s&fingerprint={ODD.replace('&', '')}")
    expect(page.get_by_role("alert")).to_contain_text("<img src=x")
    page.get_by_role("link", name="as it is served today").click()
    expect(page.get_by_role("heading", name="s, step 0")).to_be_visible()
