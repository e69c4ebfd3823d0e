"""Each tab of the dashboard in headless Firefox. Playwright cannot drive a stock Firefox, so Selenium does."""

import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from batchwell import Loader, Reporter
from support import audio
from support.browser import LOOKS, ODD
from support.documents import write_lines
from support.graphs import graph, node
from support.inline import photo_folder
from support.service import Served

ROOT = Path(__file__).parents[2]
DRIVER = shutil.which("geckodriver") or ROOT / ".venv" / "programs" / "bin" / "geckodriver"
RECORD_ERRORS = """
window.faults = [];
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(kind, (event) => faults.push(`${kind}: ${event.message ?? event.reason ?? event.blockedURI}`));
}"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("firefox")
    photos = photo_folder(folder / "photos", 24, ("cat", ODD))
    (photos / "cat" / f"{ODD}.jpg").write_bytes(b"")
    streams = {
        "train": {"source": {"path": photos}, "ops": "train", "batch_size": 5, "on_error": "skip"},
        "speech": {"source": {"path": audio.clip_folder(folder / "speech", 8, 22050)}, "ragged": ["audio"]},
        "text": {
            "source": {"path": write_lines(folder / "a.jsonl", [{"text": ODD}] * 2)},
            "ops": [{"op": "tokenize", "tokenizer": ROOT / "examples/data/tokenizer"}],
            "pack": {"length": 128},
        },
    }
    served = Served(folder, streams, workers=1, graphs={"g": graph(a=node("same"), b=node("same", "a"))})
    with Loader(served.url, "train") as loader, Reporter(ODD, loader, logdir=folder, stdout=False) as reporter:
        for _ in loader:
            reporter.log(loss=loader.info.step)
    yield served
    served.close()


@pytest.fixture(params=LOOKS)
def firefox(request, served):
    """Firefox in one look, at the dashboard. No script may fail, and no view may be wider than the screen."""
    scheme, width = LOOKS[request.param]
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr") or shutil.which("firefox")
    options.add_argument("--headless")
    options.enable_bidi = True
    options.set_preference("network.dns.disabled", True)  # so that it reaches no other host
    options.set_preference("layout.css.prefers-color-scheme.content-override", {"dark": 0, "light": 1}[scheme])
    with webdriver.Firefox(options, webdriver.FirefoxService(str(DRIVER))) as firefox:
        # A window cannot be as narrow as a phone, but its viewport can.
        firefox.browsing_context.set_viewport(firefox.current_window_handle, {"width": width, "height": 800})
        firefox.get(served.url)
        firefox.execute_script(RECORD_ERRORS)
        assert firefox.execute_script("return innerWidth") == width
        assert firefox.execute_script(f"return matchMedia('(prefers-color-scheme: {scheme})').matches")
        yield firefox
        assert firefox.execute_script("return faults") == []


def until(firefox, condition):
    return WebDriverWait(firefox, 30, 0.05, [StaleElementReferenceException]).until(lambda _: condition())


def shown(firefox, selector, text=""):
    """Wait for a visible element that holds this text, and return it."""

    def first():
        found = firefox.find_elements(By.CSS_SELECTOR, selector)
        return next((each for each in found if each.is_displayed() and text in each.text), None)

    element = until(firefox, first)
    assert firefox.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    return element


def test_every_tab(firefox, served):
    shown(firefox, "summary", "1 bad sample").click()
    shown(firefox, ".bad-list code", f"cat/{ODD}.jpg")

    shown(firefox, "nav a", "Runs").click()
    shown(firefox, ".list b", ODD)
    shown(firefox, "[aria-label='loss by step']").send_keys(Keys.END, Keys.LEFT, Keys.ENTER)
    shown(firefox, "h2", "train, step 3")
    with Loader(served.url, "train") as loader:
        files = [each.text for each in firefox.find_elements(By.CSS_SELECTOR, ".sample code")]
        assert files == loader[3]["path"]
    shown(firefox, "[aria-label='image of row 0']").click()
    shown(firefox, "dialog", "224 × 224 px")
    ActionChains(firefox).send_keys(Keys.ESCAPE).perform()
    step = shown(firefox, "input[name=step]")
    step.clear()
    step.send_keys("1,234", Keys.ENTER)
    shown(firefox, "h2", "train, step 1,234")
    assert firefox.switch_to.active_element.get_attribute("name") == "step"

    firefox.execute_script("location.hash = 'batches?stream=text'")
    shown(firefox, ".sample", ODD)
    firefox.execute_script("location.hash = 'batches?stream=speech'")
    shown(firefox, "svg.signal")
    shown(firefox, "button", "Play").click()
    until(firefox, lambda: firefox.execute_script("return document.querySelector('audio')?.duration > 0"))

    shown(firefox, "nav a", "Graphs").click()
    shown(firefox, ".node b", "b")
