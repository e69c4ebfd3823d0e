"""Batches out of the service's own memory, and compressed ones."""

import io

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import batchwell
from batchwell import Loader
from batchwell._transport import shared_memory
from batchwell._wire import compression
from batchwell._wire.frame import pack_head, read_frame
from relay import Relay
from support.service import CAST, Served, cast, eventually, frames

STREAMS = {
    "s": cast("Numbers", size=150_000) | {"batch_size": 4},
    "made": {"source": {"type": "generator", "call": f"{CAST}:count", "args": {"size": 150_000}}, "batch_size": 4},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("transports"), STREAMS, memory="16MiB")
    yield served
    served.close()


@pytest.fixture
def copies(monkeypatch):
    counted, copy_out = [], shared_memory.copy_out
    monkeypatch.setattr(shared_memory, "copy_out", lambda *given: counted.append(1) or copy_out(*given))
    return counted


def is_whole(batch):
    return (batch["fill"] == (batch["id"] % 251)[:, None]).all()


def test_every_way_gives_the_same_and_only_the_nearest_shares_memory(served, copies):
    def epoch(url=served.url, **options):
        copies.clear()
        with Loader(url, "s", **options) as loader:
            return [{name: rows.tobytes() for name, rows in batch.items()} for batch in loader], bool(copies)

    expected, _ = epoch(transport="http")
    assert epoch() == (expected, True)
    with Relay(served.port) as relay:
        assert epoch(relay.url) == (expected, False)
    sent = served.metric("streams/s/served_bytes")
    for options in ({}, {"transport": "ws"}, {"url": [served.url, f"localhost:{served.port}"]}):
        assert epoch(compress=True, **options) == (expected, False)
    assert served.metric("streams/s/served_bytes") - sent < 1_000_000
    with Loader(served.url, "made") as loader:
        assert sorted(id for batch in loader if is_whole(batch) for id in batch["id"]) == list(range(103)) and copies


class Rows:
    def __len__(self):
        return 5000

    def __getitem__(self, id):
        return np.full(530_000, id % 251, np.uint8)


@pytest.mark.slow
def test_five_thousand_kept_batches_are_the_callers_own(copies):
    with batchwell.local(Rows(), 1, shuffle=False, workers=1, memory="8MiB") as loader:
        batches = iter(loader)
        kept, descriptors = [next(batches)], psutil.Process().num_fds()
        kept += batches
        assert psutil.Process().num_fds() <= descriptors + 1 and len(copies) >= 5000  # one may be its pulse's
    for id, batch in enumerate(kept):
        assert (batch[0, ::4096] == id % 251).all()
        batch[0, 0] = 0


def test_a_frame_whose_space_was_taken_is_not_vouched_for_and_a_loader_asks_again(serve):
    served = serve({"s": STREAMS["s"]}, memory="1500KiB")
    arena = served.json("/v1/streams/s")["arena"]
    served.get("/v1/streams/s/ws?shared=arena-0", 503)
    with (
        connect(served.ws(f"/v1/streams/s/ws?shared={arena['name']}&seed=1")) as stalled,
        Loader(served.url, seed=2) as paused,
    ):
        while frames(stalled.recv(), waits=True)[0].type != "shared":
            pass
        batches = iter(paused)
        first = next(batches)
        with Loader(served.url, seed=3) as busy:
            eventually(lambda: all(map(is_whole, busy)) and served.metric("connections/reset"))
        with pytest.raises(ConnectionClosed):
            stalled.send(shared_memory.TAKEN)
            stalled.recv()
        served.restart()
        assert sorted(id for batch in [first, *batches] if is_whole(batch) for id in batch["id"]) == list(range(103))


def test_no_other_file_is_opened_for_an_arena(served):
    offer = served.json("/v1/streams/s")["arena"]
    assert not shared_memory.open_arena(offer, served.port).flags.writeable
    for wrong in ({"descriptor": 2}, {"name": "arena-0"}, {"pid": "self/.."}, {"port": 1}):
        assert shared_memory.open_arena(offer | wrong, served.port) is None


def test_a_compressed_frame_is_held_to_the_limit_and_may_not_be_cut():
    def read(body, limit):
        file = io.BytesIO(pack_head({"type": "compressed", "codec": "zstd"}, len(body)) + body)
        return read_frame(file.readinto, limit, True)

    head = pack_head(
        {"type": "batch", "arrays": [{"name": "x", "dtype": "uint8", "shape": [10**6], "offset": 0}]}, 10**6
    )
    body = compression.compress(memoryview(head + bytes(10**6)))
    assert read(body, 2 * 10**6).fields["x"].size == 10**6
    for wrong, limit in ((body, 10**5), (body[:-9], 2 * 10**6), (b"junk", 10**5)):
        with pytest.raises(batchwell.ProtocolError):
            read(wrong, limit)
