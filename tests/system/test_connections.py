"""Connections that are cut, stall, crowd in or outlive their service."""

import contextlib
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import batchwell
import chaos
from batchwell import Loader
from relay import Relay
from support.service import Frame, cast, eventually, frames, next_frame, write_config

both_transports = pytest.mark.parametrize("transport", ["http", "ws"])


def is_right(batch):
    return (batch["fill"] == batch["id"][:, None] % 251).all()


@pytest.mark.slow
def test_chaos():
    landed, steps, disturbed, calm = chaos.run(faults=14, seed=1)
    assert disturbed == calm and min(steps) > 10 and all(landed[fault] for fault in chaos.FAULTS)


@pytest.mark.slow
@both_transports
def test_the_loader_carries_on_over_cuts_silence_and_restarts(serve, transport):
    served = serve({"s": cast("Numbers", n=24, size=4 << 20)}, queue=2)
    options = {"batch_size": 2, "shuffle": False, "transport": transport, "prefetch": 0, "timeout": 6}
    with Relay(served.port) as relay, Loader(relay.url, **options) as loader:
        faults, ids = {1: relay.cut, 2: relay.cut, 4: relay.mute, 9: served.restart}, []
        for step, batch in enumerate(loader):
            assert is_right(batch)
            ids += batch["id"].tolist()
            faults.get(step, lambda: None)()
    assert ids == list(range(24))


@both_transports
def test_frames_that_arrive_a_byte_at_a_time(serve, transport):
    served = serve({"s": cast("Numbers", n=6, size=9000)}, workers=1)
    with Relay(served.port, piece=1) as relay, Loader(relay.url, batch_size=2, transport=transport) as loader:
        assert [is_right(batch) for batch in loader] == [True] * 3


@pytest.mark.slow
@both_transports
def test_a_service_that_comes_back_with_other_data_is_refused(serve, tmp_path, transport):
    served = serve({"s": cast("Numbers", size=1 << 20)})
    with Loader(served.url, batch_size=8, transport=transport) as loader:
        batches = iter(loader)
        next(batches)
        write_config(tmp_path, {"s": cast("Numbers", size=1 << 20) | {"version": "2"}})
        served.restart()
        with pytest.raises(batchwell.StreamChanged, match="has changed"):
            list(batches)


def test_an_absent_service_raises_after_the_timeout_and_the_position_holds(serve):
    served = serve({"s": cast("Numbers", size=1 << 20)})
    with Loader(served.url, batch_size=8, shuffle=False, timeout=1) as loader:
        ids = []
        with pytest.raises(batchwell.Unavailable, match=f"no answer from {served.url} .* in 1 s"):
            for batch in loader:
                ids += batch["id"].tolist()
                served.kill()
        served.restart()
        assert ids + [id for batch in loader for id in batch["id"]] == list(range(103))


def test_a_silent_peer_raises_after_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(batchwell.Unavailable, match="timed out"):
        len(Loader(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.3))


@pytest.mark.slow
@both_transports
def test_wait_frames_keep_a_batch_alive_for_longer_than_the_timeout(serve, tmp_path, transport):
    served = serve({"s": cast("Gated", gate=tmp_path / "gate") | {"shuffle": False}}, timers={"wait frame": 0.4})
    with ThreadPoolExecutor() as pool, Loader(served.url, transport=transport, timeout=1.5) as loader:
        batch = pool.submit(next, iter(loader))
        with served.request("/v1/streams/s/batches?steps=1") as response:
            assert [Frame(response.read).header for _ in range(5)] == [{"type": "wait"}] * 5
            (tmp_path / "gate").touch()
            assert next_frame(response.read).header["ids"] == batch.result()["id"].tolist()
    assert served.metric("streams/s/subscriptions") <= 1


@pytest.mark.slow
@both_transports
def test_a_step_longer_than_every_timeout_costs_no_connection(serve, transport):
    served = serve({"s": cast("Numbers", size=1 << 20)}, workers=1, sample_timeout="1s")
    with Loader(served.url, batch_size=8, transport=transport, timeout=1) as loader:
        batches, peers = iter(loader), psutil.Process(served.process.pid).net_connections
        first, before = next(batches), {each.raddr for each in peers()}
        until = served.metric("streams/s/blocked_on_trainers_seconds") + 2.5
        eventually(lambda: time.sleep(0.1) or served.metric("streams/s/blocked_on_trainers_seconds") > until)
        second, after = next(batches), {each.raddr for each in peers()}
        assert before & after - {()} and is_right(first) and is_right(second) and len(list(batches)) == 11


def test_closing_a_loader_ends_a_wait_in_another_thread(serve, tmp_path):
    served = serve({"s": cast("Gated", gate=tmp_path / "gate") | {"shuffle": False}})
    with ThreadPoolExecutor() as pool:
        with Loader(served.url) as loader:
            waiting = pool.submit(list, loader)
            eventually((tmp_path / "gate.reached").exists)
        with pytest.raises(batchwell.Error, match="closed"):
            waiting.result()
    assert not [thread for thread in threading.enumerate() if thread.name == "batchwell-prefetch"]


@pytest.mark.slow
@both_transports
def test_a_paused_trainer_stops_the_building_and_holds_nobody_back(serve, transport):
    stream = cast("Numbers", n=400, size=1 << 20) | {"batch_size": 16, "shuffle": False}
    served = serve({"s": stream, "other": cast("Numbers")}, queue=4)
    with Loader(served.url, "s", transport=transport, prefetch=1) as paused, Loader(served.url, "other") as other:
        batches = iter(paused)
        ids = next(batches)["id"].tolist()
        eventually(lambda: served.metric("streams/s/queue_depth") == 4)
        assert sum(len(list(other)) for _ in range(100)) == 200
        built, sent = served.metric("streams/s/batches_built"), served.metric("streams/s/batches_served")
        assert built <= sent + 4 and sent <= 4
        assert ids + [id for batch in batches for id in batch["id"]] == list(range(400))


def test_trainers_asking_for_the_same_addresses_cause_one_build(serve):
    served = serve({"s": cast("Numbers", delay=0.001) | {"batch_size": 10}})
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(served.get, ["/v1/streams/s/batches?epochs=2"] * 5))
    answers.append(served.get("/v1/streams/s/batches?epochs=2"))
    assert len({b"".join(frame.bytes for frame in frames(answer)) for answer in answers}) == 1
    assert (served.metric("streams/s/batches_built"), served.metric("streams/s/batches_served")) == (22, 6 * 22)


@pytest.mark.slow
@both_transports
def test_stalled_clients_are_cut_under_pressure_and_a_paused_loader_misses_nothing(serve, transport):
    served = serve({"s": cast("Numbers", n=120, size=1 << 20) | {"batch_size": 8}}, memory="40MiB")
    with contextlib.ExitStack() as stack:
        paused = stack.enter_context(Loader(served.url, shuffle=False, transport=transport))
        batches = iter(paused)
        first = next(batches)
        for seed in range(1, 9):
            stack.enter_context(served.stall(f"/v1/streams/s/batches?seed={seed}"))
        with Loader(served.url) as healthy:
            assert [is_right(batch) for batch in healthy] == [True] * 15
        assert served.metric("connections/reset") > 0 and served.metric("memory/bytes") <= 40 << 20
        rest = [first, *batches]
    assert np.concatenate([batch["id"] for batch in rest]).tolist() == list(range(120)) and all(map(is_right, rest))


def test_a_slow_reader_gets_the_right_bytes_while_the_arena_turns_over(serve):
    served = serve({"s": cast("Numbers", size=1 << 20) | {"batch_size": 12}}, memory="64MiB")
    with served.request("/v1/streams/s/batches?seed=1&steps=3") as slow, Loader(served.url) as quick:
        turnover = (batch for _ in itertools.count() for batch in quick)

        def read_slowly(size):
            return b"".join(next(turnover) and slow.read(min(size - at, 3 << 20)) for at in range(0, size, 3 << 20))

        assert all(is_right(next_frame(read_slowly).data) for _ in range(3))


@pytest.mark.slow
def test_256_trainers_at_once_and_nothing_left_when_they_have_gone(serve):
    served = serve({"s": cast("Numbers", n=1500, size=100)})
    service, together = psutil.Process(served.process.pid), threading.Barrier(256)
    descriptors = service.num_fds()

    def train(rank):
        with Loader(served.url, batch_size=2, rank=rank, world_size=256, with_info=True, transport="ws") as loader:
            batches = list(loader)
            together.wait(120)
        assert all(map(is_right, batches))
        return [id for batch in batches for id in batch["id"][batch["valid"]]]

    with ThreadPoolExecutor(256) as pool:
        assert sorted(id for ids in pool.map(train, range(256)) for id in ids) == list(range(1500))
    eventually(lambda: served.metric("streams/s/subscriptions") == 0 and service.num_fds() <= descriptors + 2)


@pytest.mark.slow
def test_a_slow_reader_is_cut_only_once_it_stops(serve):
    served, stop = serve({"s": cast("Numbers", size=1 << 20) | {"batch_size": 12}}, memory="26MiB"), threading.Event()

    def trickle(client):
        while not stop.wait(0.02):
            client.recv(2048)

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(served.stall(f"/v1/streams/s/batches?seed={seed}&steps=1")) for seed in (1, 2)]
        stack.enter_context(ThreadPoolExecutor()).map(trickle, clients)
        stack.callback(stop.set)
        eventually(lambda: served.metric("streams/s/queue_depth") == 2)
        starved = stack.enter_context(served.request("/v1/streams/s/batches?seed=3"))
        assert [Frame(starved.read).type for _ in range(20)] == ["wait"] * 20  # twice the time that a stall is borne
        stop.set()
        assert is_right(next_frame(starved.read).data) and served.metric("connections/reset") > 0
