"""A listing that fails part of the way is retried or refused, and never served as a shorter one."""

import errno
import glob
import os
import socket
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from batchwell import ConfigError, SampleError
from batchwell_workers.storage.folders import LocalFolder
from support.inline import Inline


@pytest.fixture
def root(tmp_path):
    for at in range(32):
        (folder := tmp_path / "data" / "ab"[at // 16]).mkdir(parents=True, exist_ok=True)
        (folder / f"{at}.csv").write_text(f"n,m\n{at},0\n")
    return tmp_path / "data"


class Faulty(SimpleHTTPRequestHandler):
    """Each request for a path in the server's `faults` meets the next of its faults."""

    def log_message(self, *args):
        pass

    def send_head(self):
        fault = next(self.server.faults.get(self.path.rstrip("/"), iter(())), None)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        elif fault in ("cut", "cut without a length"):
            page = "<html>" + "".join(f'<a href="{at}.csv">x</a>' for at in range(16, 24))
            self.send_response(200)
            if fault == "cut":
                self.send_header("Content-Length", 2 * len(page))
            self.end_headers()
            self.wfile.write(page.encode())
        elif fault:
            self.send_error(fault)
        elif span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.end_headers()
            self.wfile.write(Path(self.translate_path(self.path)).read_bytes()[first : last + 1])
        else:
            return super().send_head()
        return None


@pytest.fixture
def web(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Faulty, directory=root.parent), False) as server:
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        server.faults, server.url = {}, f"http://127.0.0.1:{server.server_port}/data"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["reset", "cut", "cut without a length", 503])
@pytest.mark.parametrize("pattern", ["", "/*/*.csv"])
def test_a_web_folder_is_listed_again_after_a_fault(web, root, fault, pattern):
    web.faults["/data/b"] = faults = iter([fault] * 2)  # aiohttp itself repeats a request once
    stream = Inline("table", web.url + pattern)
    assert stream.lists()["n"] == list(range(32)) and not list(faults)
    assert stream.fingerprint == Inline("table", f"{root}{pattern}").fingerprint


@pytest.mark.parametrize("fault", ["reset", "cut without a length"])
def test_a_fault_that_lasts_is_an_error_that_names_the_folder(web, fault):
    web.faults["/data/b"] = iter(lambda: fault, None)
    with pytest.raises(SampleError, match="/data/b/ failed for"):
        Inline("table", web.url, retry="200ms")


@pytest.mark.slow
@pytest.mark.parametrize(("path", "status"), [("/data/b", 404), ("/data/b/20.csv", 404)])
def test_what_a_page_lists_and_the_server_withholds_is_named(web, path, status):
    web.faults[path] = iter(lambda: status, None)
    with pytest.raises(ConfigError, match=f"{path}/? is listed, but.*name the other files"):
        Inline("table", web.url)
    assert Inline("table", web.url + "/a/{0..15}.csv").samples == 16


def test_another_fsspec_store_is_listed_again_after_a_fault(root):
    faults = [ConnectionResetError()]

    class Flaky(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

        def ls(self, path, **options):
            if path.rstrip("/").endswith("/b") and faults:
                raise faults.pop()
            return super().ls(path, **options)

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    assert Inline("table", f"flaky://{root}").lists()["n"] == list(range(32)) and not faults


@pytest.mark.parametrize("pattern", ["", "/*/*.csv", "/**/*.csv", "/*/0.csv"])
def test_a_local_folder_that_cannot_be_read_is_named(root, monkeypatch, pattern):
    def scandir(path, real=os.scandir):  # permissions do not stop root, who may be running the tests
        if os.path.basename(path) == "b":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(ConfigError, match=f"cannot list {root}/b: Permission denied"):
        Inline("table", f"{root}{pattern}")


@pytest.mark.parametrize(
    "pattern",
    ["*", "**", "*/", "*/*", "**/1?.csv", "[ab]/[!1]*", "*//3.csv", "**/deep/*", "a/**", "*/../t*", "*/**/*", "x/*"],
)
def test_patterns_match_as_the_standard_librarys_do(root, pattern):
    (root / "a" / "deep").mkdir()
    for name in ("top.csv", "a/deep/11.csv", "a/.hidden.csv"):
        (root / name).touch()
    (root / "link").symlink_to(root / "b")
    expected = [name for name in glob.glob(pattern, root_dir=root, recursive=True) if not (root / name).is_dir()]
    assert sorted(LocalFolder(root).glob(pattern)) == sorted(expected)
