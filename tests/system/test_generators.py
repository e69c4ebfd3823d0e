import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import websockets

import batchwell
from batchwell import AsyncLoader, Loader
from support.service import CAST, cast, eventually, frames, is_gone, run, write_config


def generator(name="count", stream=None, **keys):
    args = {key: keys.pop(key) for key in ("n", "size", "fault") if key in keys}
    return {
        "source": {"type": "generator", "call": f"{CAST}:{name}", "args": args, **keys},
        "batch_size": 10,
        **(stream or {}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["http", "ws"])
def test_rows_go_out_once_each_batch_to_one_subscriber(serve, transport):
    served = serve({"g": generator(n=2003, size=20_000), "other": cast("Numbers")})

    def drain(rank):
        with Loader(served.url, "g", transport=transport, batch_size=8, rank=rank, world_size=3) as loader:
            return [(loader.info.step, batch) for batch in loader]

    with ThreadPoolExecutor() as pool:
        steps, batches = zip(*(entry for entries in pool.map(drain, range(3)) for entry in entries), strict=True)
    assert sorted(steps) == list(range(len(steps))) and sum(len(batch["id"]) != 8 for batch in batches) == 2
    assert sorted(id for batch in batches for id in batch["id"]) == list(range(2003))
    assert len({draw for batch in batches for draw in batch["draw"]}) == 2003
    assert all((batch["fill"] == batch["id"][:, None] % 251).all() for batch in batches)
    assert [frame.type for frame in frames(served.get("/v1/streams/g/batches"))] == ["end"]
    eventually(lambda: len(served.workers()) == 2 and served.metric("streams/g/subscriptions") == 0)


async def test_unsent_batches_are_kept_for_the_next_subscriber_whatever_else_needs_memory(serve):
    served = serve({"g": generator(size=10_000), "other": cast("Numbers", size=20_000)}, memory="2MiB", queue=3)
    async with websockets.connect(served.ws("/v1/streams/g/ws?credit=1"), proxy=None) as first:
        taken = frames(await first.recv())
        while not taken:
            taken = frames(await first.recv())
        eventually(lambda: served.metric("streams/g/queue_depth") == 3)
    assert len(frames(served.get("/v1/streams/other/batches?epochs=3&batch_size=16"))) == 22
    assert served.metric("streams/g/batches_built") == 4
    assert "ask for the same" in served.json("/v1/streams/g/batches?batch_size=3", 400)["error"]["message"]
    taken += frames(served.get("/v1/streams/g/batches?steps=2"))[:-1]
    async with AsyncLoader(served.url, "g") as loader:
        rest = [id async for batch in loader for id in batch["id"]]
    assert [frame.header["step"] for frame in taken] == [0, 1, 2]
    assert sorted([id for frame in taken for id in frame.data["id"]] + rest) == list(range(103))


def test_batched_yields_are_regrouped_and_a_break_loses_nothing(serve):
    streams = {name: generator("count_in_batches", {"last": name}, batched=True, workers=1) for name in ("pad", "drop")}
    served = serve(streams)
    with Loader(served.url, "pad", batch_size=16, with_info=True) as loader:
        batches = [next(iter(loader)), *loader]
    assert [id for ids, _, _, valid in batches for id in ids[valid]] == list(range(70)) and len(batches[-1][0]) == 16
    assert all(named["name"] == list(map(str, ids)) for ids, named, _, _ in batches)
    with Loader(served.url, "drop", batch_size=16) as loader:
        assert len(list(loader)) == 4


def test_what_needs_an_address_says_why_not(serve):
    served = serve({"g": generator()})
    assert served.json("/v1/streams/g")["samples"] is None
    for route in ("batches/0", "batch?epoch=0&offset=0", "batches?start_step=3"):
        assert served.json(f"/v1/streams/g/{route}", 409)["error"]["code"] == "no_address"
    with Loader(served.url) as loader:
        for wish in (len, Loader.state_dict, lambda loader: loader[0]):
            with pytest.raises(batchwell.NoAddress, match="is a generator"):
                wish(loader)
    assert "103 samples" in run("pull", served.url).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"), [("leave", "exited with status 1"), ("complain", "a bad sample"), ("hang", "in hang")]
)
def test_a_failure_is_an_error_after_the_good_batches_and_never_an_end(serve, fault, words):
    served = serve({"g": generator(fault=fault, workers=1), "other": cast("Numbers")}, sample_timeout="1s")
    batch, error = frames(served.get("/v1/streams/g/batches"))
    assert (
        batch.data["id"].tolist() == list(range(10)) and words in error.header["message"] and not error.header["retry"]
    )
    with Loader(served.url, "g") as loader, pytest.raises(batchwell.Error, match="would repeat rows"):
        list(loader)
    assert served.get("/v1/streams/other/batches/0")


@pytest.mark.slow
def test_stalled_subscribers_do_not_block_a_reader_and_a_stop_leaves_nothing(serve):
    served = serve({"g": generator(n=-1, size=1 << 20)}, memory="24MiB")
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(served.stall("/v1/streams/g/batches"))
        eventually(lambda: served.metric("streams/g/batches_built") == 2)
        loader = stack.enter_context(Loader(served.url))
        assert all((batch["fill"] == batch["id"][:, None] % 251).all() for batch in itertools.islice(loader, 5))
        workers = served.workers()
        served.process.terminate()
        assert served.process.wait(30) == 0 and len(workers) == 4 and all(map(is_gone, workers))


@pytest.mark.slow
def test_a_restarted_generator_is_not_taken_for_its_continuation(serve):
    served = serve({"g": generator(n=-1)})
    with Loader(served.url, transport="ws") as loader:
        next(iter(loader))
        served.restart()
        with pytest.raises(batchwell.StreamChanged, match="has begun again"):
            list(itertools.islice(loader, 100))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--inline"], ["--all"]])
def test_check(tmp_path, flags):
    result = run("check", write_config(tmp_path, {"g": generator()}), *flags)
    assert result.returncode == 0 and "a generator" in result.stdout and "float64" in result.stdout
