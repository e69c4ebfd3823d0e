"""A loader over several replicas."""

import heapq
import itertools
import random
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchwell
from batchwell import AsyncLoader, Loader
from batchwell._loader.replica_balancer import ReplicaBalancer, ReplicaLoad
from batchwell._transport.remote_stream import DECODERS_HEADER
from support.service import CAST, Served, cast, eventually, free_port

STREAMS = {
    "s": cast("Numbers", n=1000, size=100, delay=0.0005) | {"batch_size": 8},
    "bad": cast("Faulty", fault="complain") | {"batch_size": 4, "shuffle": False},
    "made": {"source": {"type": "generator", "call": f"{CAST}:count"}},
}


def simulate(paces, count, seed=0):
    """The time that `count` batches take. A pace is a replica's seconds a batch, as a function of the time."""
    chance, balancer, now, events, got, ticks = (
        random.Random(seed),
        ReplicaBalancer(count),
        0.0,
        [],
        [],
        itertools.count(),
    )
    balancer.loads = [ReplicaLoad(3) for _ in paces]
    while len(got) < count:
        for load, pace in zip(balancer.loads, paces, strict=True):
            while len(load.fetching) < load.slots:
                if not isinstance(dealt := balancer.assign(load, now), int):
                    heapq.heappush(events, (now + dealt + 1e-9, next(ticks), None, None))
                    break
                heapq.heappush(events, (now + pace(now) * chance.uniform(0.8, 1.2), next(ticks), load, dealt))
        now, _, load, number = heapq.heappop(events)
        events = [event for event in events if event[2]]
        heapq.heapify(events)
        if load:
            balancer.finish(load, number, number, 1000, now)
        while balancer.has_next:
            got.append(balancer.take())
    assert got == list(range(count))
    return now


def steady(seconds):
    return lambda now: seconds


@given(st.lists(st.sampled_from([0.1, 0.15, 0.28, 1, 1e6]), max_size=3), st.integers(0, 99))
def test_no_further_replica_makes_it_much_slower(others, seed):
    assert simulate([steady(0.1), *map(steady, others)], 100, seed) < 1.15 * 100 / 3 * 0.1 + 0.5


def test_replicas_add_up_and_one_that_recovers_is_used_again():
    assert simulate([steady(0.1)] * 4, 1200) < 10.5
    assert simulate([steady(0.1), lambda now: 2 if 1 < now < 3 else 0.1], 1200) < 24


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    started = [Served(tmp_path_factory.mktemp("replica"), STREAMS, workers=1) for _ in range(2)]
    yield started
    for served in started:
        served.close()


def rows(loader, count):
    batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count)
    return [(batch["id"].tolist(), batch["numpy"].tolist()) for batch in batches]


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_replicas_give_what_one_gives_and_share_the_work(replicas, transport):
    urls, before = (
        [served.url for served in replicas],
        [served.metric("streams/s/batches_served") for served in replicas],
    )
    options = {"rank": 1, "world_size": 3, "transport": transport}
    with Loader([*urls, f"127.0.0.1:{free_port()}"], "s", **options) as spread, Loader(urls[0], "s", **options) as one:
        got = rows(spread, 100)
        assert all(
            served.metric("streams/s/batches_served") > count + 10
            for served, count in zip(replicas, before, strict=True)
        )
        eventually(lambda: any(t["wait_ratio"] for t in replicas[1].json("/v1/status")["streams"][0]["trainers"]))
        assert got == rows(one, 100) and spread.state_dict() == one.state_dict()
        assert (spread[10**9]["numpy"] == one[10**9]["numpy"]).all()


async def test_an_error_comes_in_step_order_and_names_its_replica(replicas):
    urls, steps = [served.url for served in replicas], []
    async with AsyncLoader(urls, "bad") as loader:
        with pytest.raises(batchwell.SampleError, match="replica http://127.0.0.1.*sample id 17"):
            async for _ in loader:
                steps.append(loader.info.step)
    assert steps == [0, 1, 2, 3]
    with pytest.raises(batchwell.ConfigError, match="rows would come twice"):
        list(Loader(urls, "made"))


def test_a_dead_or_frozen_replica_is_left_out_and_taken_back(replicas):
    first, second = replicas
    with Loader(first.url, "s") as one, Loader([first.url, second.url], "s") as spread:
        pairs = zip(*(itertools.chain.from_iterable(itertools.repeat(loader)) for loader in (one, spread)), strict=True)

        def go_on(count=10):
            assert all((ours["numpy"] == theirs["numpy"]).all() for ours, theirs in itertools.islice(pairs, count))
            return True

        for stop, start in (
            (second.kill, lambda: second.start("--port", second.port)),
            (lambda: second.process.send_signal(signal.SIGSTOP), lambda: second.process.send_signal(signal.SIGCONT)),
        ):
            go_on()
            stop()
            try:
                go_on(40)
            finally:
                start()
            before = second.metric("streams/s/batches_served")
            eventually(lambda: go_on() and second.metric("streams/s/batches_served") > before + 20)  # noqa: B023


def test_a_replica_with_other_data_or_decoders_is_an_error_and_never_mixed_in(replicas, serve):
    other = serve({"s": STREAMS["s"] | {"version": "2"}}, workers=1)
    urls = [replicas[0].url, other.url]
    with Loader(urls, "s") as loader, pytest.raises(batchwell.StreamChanged, match=f"{other.url}.*different batches"):
        len(loader)
    other.kill()
    with Loader(urls, "s") as loader:
        rows(loader, 3)
        other.start("--port", other.port)
        with pytest.raises(batchwell.StreamChanged, match=f"replica {other.url}: .*fingerprint"):
            eventually(lambda: not rows(loader, 10))
    assert other.metric("streams/s/batches_served") == 0
    refusal = other.json("/v1/streams/s/batches?steps=1", 409, {DECODERS_HEADER: "pillow 1.0"})["error"]["message"]
    assert "pillow 1.0" in refusal and other.json("/v1/streams/s")["decoders"] in refusal


def test_when_all_are_away_the_error_names_each(serve):
    both = [serve({"s": STREAMS["s"]}, workers=1) for _ in range(2)]
    with Loader([served.url for served in both], timeout=0.5) as loader:
        rows(loader, 1)
        for served in both:
            served.kill()
        with pytest.raises(batchwell.Unavailable, match=f"last: {both[0].url}: .*; {both[1].url}: "):
            rows(loader, 100)


@pytest.mark.slow
def test_data_that_only_user_code_reads_must_agree_too(serve, tmp_path):
    (tmp_path / "rows.py").write_text("import os\nrows = [int(os.environ['VALUE'])] * 100")
    streams = {"s": {"source": {"type": "dataset", "call": "rows.py:rows"}, "batch_size": 1}}
    one, other = (serve(streams, workers=1, env={"VALUE": value}) for value in "01")
    with Loader([one.url, other.url]) as loader, pytest.raises(batchwell.StreamChanged, match="different samples"):
        len(loader)
    other.kill()
    with Loader([one.url, other.url]) as loader:
        assert not loader[0].any()
        other.start("--port", other.port)
        with pytest.raises(batchwell.StreamChanged, match=f"replica {other.url}: .*different samples"):
            eventually(lambda: any(batch.any() for batch in loader))
