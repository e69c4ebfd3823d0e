"""Behind a real nginx, with the location block that the docs give and everything else at its default."""

import re
from pathlib import Path

import pytest

import batchwell
from batchwell import Loader
from support.service import cast, eventually

DOCS = Path(__file__).parents[2] / "docs" / "operations.md"
MINIMAL = "location /data/ { proxy_pass http://127.0.0.1:8470/; }"
both_transports = pytest.mark.parametrize("transport", ["http", "ws"])


@pytest.fixture
def nginx(start_nginx):
    def start(served, location=None):
        location = location or re.search(r"```nginx\n(.*?)```", DOCS.read_text(), re.S)[1]
        return start_nginx(location.replace("8470", str(served.port))) + "/data"

    return start


@pytest.mark.parametrize(("transport", "location"), [("http", None), ("ws", None), ("http", MINIMAL)])
def test_backpressure_holds_and_a_restart_loses_nothing(serve, nginx, transport, location):
    streams = {"s": cast("Numbers", n=400, size=1 << 20) | {"batch_size": 16}, "other": cast("Numbers")}
    served = serve(streams, queue=4)
    url = nginx(served, location)
    with Loader(url, "s", shuffle=False, transport=transport, prefetch=1) as loader, Loader(url, "other") as other:
        batches = iter(loader)
        ids = next(batches)["id"].tolist()
        eventually(lambda: served.metric("streams/s/queue_depth") == 4)
        assert sum(len(list(other)) for _ in range(200)) == 400
        assert served.metric("streams/s/batches_served") <= 4 and served.metric("streams/s/batches_built") <= 8
        served.restart()  # meanwhile nginx answers 502
        for batch in batches:
            assert (batch["fill"] == batch["id"][:, None] % 251).all()
            ids += batch["id"].tolist()
    assert ids == list(range(400))


@both_transports
def test_wait_frames_errors_and_tokens_pass_through(serve, nginx, transport):
    streams = {"slow": cast("Numbers", n=1, delay=3), "bad": cast("Faulty", fault="complain")}
    url = nginx(serve(streams, env={"BATCHWELL_TOKEN": "secret"}))
    with Loader(url, "slow", transport=transport, token="secret", timeout=2) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[0]]
    with Loader(url, "bad", transport=transport, token="secret") as bad, pytest.raises(batchwell.SampleError):
        list(bad)
    with pytest.raises(batchwell.RequestError, match="token is missing"):
        len(Loader(url, "slow"))


def test_a_wrong_prefix_or_a_missing_upgrade_is_explained(serve, nginx):
    url = nginx(serve({"s": cast("Numbers")}), MINIMAL)
    with pytest.raises(batchwell.RequestError, match="path prefix"):
        len(Loader(url + "x"))
    with Loader(url, transport="ws") as loader, pytest.raises(batchwell.RequestError, match="Upgrade and Connection"):
        list(loader)
