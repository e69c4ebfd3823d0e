import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright

from support.service import eventually, free_port, is_listening

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def start_nginx(tmp_path):
    """Starts nginx on loopback with these lines in its server block, and gives its URL."""
    started = []

    def start(lines):
        port = free_port()
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port};\n{lines} }} }}"
        )
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        started.append(subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]))
        eventually(lambda: is_listening(port))
        return f"http://127.0.0.1:{port}"

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """No test may meet a script error, a dialog, another host or a breach of the page's own policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert not faults
