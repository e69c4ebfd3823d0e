import contextlib
import http.client
import json
import socket
import ssl

import pytest
import trustme
import websockets

import batchwell
from batchwell import Loader
from support.service import Served, cast, eventually, run, write_config

TOKEN = "open-sesame-123"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
STREAMS = {"s": cast("Numbers", size=100_000), "surroundings": cast("Surroundings")}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    allowed = {"allowed_hosts": ["data.example"], "allowed_origins": ["https://notebook.example"]}
    served = Served(tmp_path_factory.mktemp("service"), STREAMS, env={"BATCHWELL_TOKEN": TOKEN + "\n"}, **allowed)
    yield served
    served.close()
    assert TOKEN not in served.log


@pytest.mark.parametrize("path", ["/metrics", "/v1/streams", "/v1/streams/s/batches/0", "/v1/streams/s/ws", "/nothing"])
@pytest.mark.parametrize("offered", [None, "Bearer wrong", f"Basic {TOKEN}", TOKEN, "Bearer é"])
def test_routes_need_the_token(served, path, offered):
    assert served.json(path, 401, {"Authorization": offered} if offered else None)["error"]["code"] == "unauthorized"


def test_health_needs_none(served):
    assert served.json("/healthz") and served.json("/readyz")


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_the_loader_takes_the_token_from_its_argument_or_the_environment(served, monkeypatch, transport):
    with pytest.raises(batchwell.RequestError, match="token is wrong"):
        len(Loader(served.url, "s", token="other"))
    with Loader(served.url, "s", token=TOKEN, transport=transport) as loader:
        assert len(list(loader)) == 2
    monkeypatch.setenv("BATCHWELL_TOKEN", TOKEN)
    with Loader(served.url, "surroundings", transport=transport) as loader:
        assert loader[0]["token"][0] is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "evil.example"}, 403),
        ({"Host": "127.0.0.1.evil.example:8470"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:8470"}, 200),
        ({"Host": "Data.Example:443"}, 200),
        ({"Origin": "https://notebook.example"}, 200),
    ],
)
def test_foreign_hosts_and_origins(served, headers, status):
    assert served.get("/v1/streams/s?fields=false", status, BEARER | headers)


async def test_a_websocket_from_a_foreign_origin(served):
    with pytest.raises(websockets.InvalidStatus, match="403"):
        await websockets.connect(
            served.ws("/v1/streams/s/ws"), origin="http://evil.example", additional_headers=BEARER, proxy=None
        )


def test_oversized_requests_are_refused_by_name_and_not_logged(served):
    assert b"8190" in served.get("/v1/streams", 400, {"Authorization": f"Bearer {TOKEN}" + "x" * 9000})
    error = served.json("/v1/streams", 413, BEARER | {"Content-Length": str(1 << 30)})["error"]
    assert "the limit is 1048576" in error["message"]
    with served.request("/v1/streams", BEARER, "POST") as response:
        assert response.status == 405


def test_another_address_needs_a_token_or_no_auth(tmp_path):
    result = run("serve", write_config(tmp_path, STREAMS), "--host", "0.0.0.0")
    assert result.returncode == 2 and "BATCHWELL_TOKEN" in result.stderr and "--no-auth" in result.stderr


@pytest.mark.parametrize(("token", "no_auth"), [("secret", False), (None, True)])
def test_with_either_the_address_is_accepted(monkeypatch, token, no_auth):
    from batchwell_service.config.settings import Server
    from batchwell_service.http.listener import Listener

    bind = socket.create_server  # the rule is tested; the socket itself stays on loopback
    monkeypatch.setattr(socket, "create_server", lambda address, **options: bind(("127.0.0.1", 0)))
    listener = Listener(Server(host="0.0.0.0", no_auth=no_auth), token)
    with listener.socket:
        assert not listener.on_loopback and listener.url.startswith("http://0.0.0.0:")


def test_past_the_connection_limit_comes_a_503_that_names_it(serve):
    served = serve(STREAMS, connections=2)
    with served.stall("/v1/streams/s/batches"), served.stall("/v1/streams/s/batches"):
        eventually(lambda: served.metric("streams/s/subscriptions") == 2)
        error = served.json("/v1/streams/s/batches/0", 503)["error"]
        assert error["code"] == "too_many_connections" and "server.connections" in error["message"]
        assert served.json("/healthz")
    with Loader(served.url, "s") as loader:
        assert len(loader[0]["id"]) == 64


def test_tls(serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    served = serve(STREAMS, tls_cert="cert.pem", tls_key="key.pem")
    assert served.url.startswith("https://")
    for transport in ("http", "ws"):
        with Loader(served.url, "s", ca=tmp_path / "ca.pem", transport=transport) as loader:
            batches = [batch for _ in range(3) for batch in loader]
            assert len(batches) == 6 and all((batch["fill"] == batch["id"][:, None]).all() for batch in batches)
    trusting = ssl.create_default_context(cafile=tmp_path / "ca.pem")

    def subscriptions():
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", served.port, context=trusting)) as connection:
            connection.request("GET", "/metrics?format=json")
            return next(m["value"] for m in json.load(connection.getresponse()) if "s/subscriptions" in m["metric"])

    eventually(lambda: subscriptions() == 0)
    assert "SSL" not in served.log
    with pytest.raises(batchwell.ConfigError, match="not trusted"):
        len(Loader(served.url, "s"))
