"""Data on a web server, as servers really behave."""

import contextlib
import email.utils
import select
import socket
import ssl
import time

import pytest
import trustme

from batchwell import ConfigError, SampleError, StreamChanged
from support.inline import Inline, photo, photo_folder, save
from support.service import run
from support.shards import encoded, write_tar
from support.web import Files, web_server

SIGNED = "X-Amz-Credential=key%2F2026%2Fs3&sig=a/b*%2B%3D&X-Amz-Signature=5ecre7"


@pytest.fixture
def web(tmp_path):
    photo_folder(tmp_path / "photos", classes=("cat", "dog é 100%"))
    (tmp_path / "a.csv").write_text("n,m\n1,2\n")
    members = {f"{at}.{kind}": data for at in range(12) for kind, data in [("png", encoded(photo())), ("cls", b"1")]}
    write_tar(tmp_path / "a.tar", members)
    with web_server(tmp_path) as server:
        yield server


@pytest.mark.parametrize("path", ["photos", "a.tar"])
def test_a_sample_takes_one_request_that_cannot_be_compressed(web, tmp_path, path):
    ops = [{"op": "resize", "size": [8, 8]}] if path == "photos" else []
    stream = Inline(None, f"{web.url}/{path}", ops)
    assert {headers["Accept-Encoding"] for *_, headers in web.requests} == {"identity"}
    web.requests.clear()
    assert stream.encoded(shuffle=True) == Inline(None, tmp_path / path, ops).encoded(shuffle=True)
    assert [method for method, *_ in web.requests] == ["GET"] * 12


def test_that_one_request_shows_a_change(web, tmp_path):
    stream = Inline(None, f"{web.url}/photos")
    (path := tmp_path / "photos" / "cat" / "000.jpg").write_bytes(path.read_bytes()[::-1])
    with pytest.raises(StreamChanged, match="000.jpg has changed"):
        stream.all(batch_size=1)


@pytest.mark.parametrize("name", ["a.csv", "a.tar"])
def test_a_signed_link_is_sent_as_given_and_only_by_get(web, tmp_path, name):
    web.intercept = lambda request: None if request.command == "GET" and request.path.endswith(SIGNED) else [403]
    assert Inline(None, f"{web.url}/{name}?{SIGNED}").encoded() == Inline(None, tmp_path / name).encoded()
    assert {path for _, path, _ in web.requests} == {f"/{name}?{SIGNED}"}


def test_a_redirects_signature_is_sent_as_given(web):
    web.intercept = lambda request: [302, {"Location": f"/a.csv?{SIGNED}"}] if request.path == "/b.csv" else None
    assert Inline(None, f"{web.url}/b.csv").lists() == {"n": [1], "m": [2]}
    assert {path for _, path, _ in web.requests} == {"/b.csv", f"/a.csv?{SIGNED}"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refused", "missing", "notes", "bad sample"])
def test_a_signature_is_never_printed(web, tmp_path, fault):
    (tmp_path / "a.csv").write_text("n,m\n1,2\n,\n3,4\n")
    write_tar(tmp_path / "a.tar", {"0.cls": b"one"})
    web.intercept = lambda request: [403] if fault == "refused" else None
    name = {"missing": "b.csv", "bad sample": "a.tar"}.get(fault, "a.csv")
    result = run("check", f"{web.url}/{name}?{SIGNED}", "--workers", 1)
    shown = result.stdout + result.stderr
    assert name in shown and "5ecre7" not in shown and "2026" not in shown and "Traceback" not in shown, shown


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("path", ["a.csv", "photos"])
def test_a_refusal_is_no_missing_file_and_its_advice_works(web, status, path):
    web.intercept = lambda request: None if request.headers["Authorization"] == "Bearer 1" else [status]
    with pytest.raises(ConfigError, match=f"access to .*{path}/? was refused.*Authorization"):
        Inline(None, f"{web.url}/{path}")
    assert Inline(None, f"{web.url}/{path}", options={"headers": {"Authorization": "Bearer 1"}}).samples


@pytest.mark.parametrize("as_date", [False, True])
def test_a_pause_that_the_server_asks_for_is_kept(web, as_date):
    times = []

    def intercept(request):
        times.append(time.time())
        until = email.utils.formatdate(times[0] + 2, usegmt=True) if as_date else 1
        return [429, {"Retry-After": until}] if len(times) == 1 else None

    web.intercept = intercept
    assert Inline(None, f"{web.url}/a.csv").samples == 1 and times[1] - times[0] >= 0.99


def test_a_pause_beyond_retry_is_named(web):
    web.intercept = lambda request: [429, {"Retry-After": 3600}]
    with pytest.raises(SampleError, match="a pause of 3600 s; raise `retry`"):
        Inline(None, f"{web.url}/a.csv")


class Tunnel(Files):
    """A proxy that sends every CONNECT to the one server that it is for."""

    def do_CONNECT(self):
        self.server.requests.append(self.path)
        with socket.create_connection(self.server.root) as target, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (source := select.select([target, self.connection], [], [])[0][0]).recv(65536):
                (self.connection if source is target else target).sendall(data)
        self.close_connection = True


@pytest.mark.slow
def test_https_with_an_own_authority_and_through_a_proxy(tmp_path, serve):
    save(tmp_path / "photos" / "a.png", photo())
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    expected = Inline(None, tmp_path / "photos").encoded()
    with web_server(tmp_path, tls=context) as web, web_server(web.server_address, Tunnel) as proxy:
        with pytest.raises(ConfigError, match="not trusted.*SSL_CERT_FILE"):
            Inline(None, f"{web.url}/photos")
        for env in ({}, {"HTTPS_PROXY": proxy.url}):
            streams = {"test": {"source": {"path": f"{web.url}/photos"}, "batch_size": 1, "shuffle": False}}
            served = serve(streams, env={"SSL_CERT_FILE": str(tmp_path / "ca.pem"), **env}, workers=1)
            assert served.get("/v1/streams/test/batches/0") == expected and bool(proxy.requests) == bool(env)
