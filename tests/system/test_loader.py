import asyncio
import gc
import itertools
import json
import random

import numpy as np
import pytest

import batchwell
from batchwell import AsyncLoader, Loader
from support.service import CAST, Served, cast, eventually

JITTER = [{"op": "call", "call": f"{CAST}:jitter"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    streams = {
        "train": cast("Numbers") | {"batch_size": 10, "ops": JITTER},
        "few": cast("Numbers", n=3),
        "nested": cast("Nested") | {"ragged": ["boxes", "tokens"], "shuffle": False},
        "tuples": cast("Tuples"),
        "lone": cast("Lone"),
        "broken": cast("Faulty", fault="complain") | {"shuffle": False, "batch_size": 10},
        "skipping": cast("Faulty", fault="complain") | {"on_error": "skip"},
    }
    served = Served(tmp_path_factory.mktemp("service"), streams)
    yield served
    served.close()


def rows(batch):
    return list(zip(*(column.tolist() for column in batch.values()), strict=True))


def global_steps(url, stream, world_size, state=None, steps=None, **options):
    """One `for` on every rank: each step's valid rows joined in rank order, and the state after them."""
    seen, states = [], []
    for rank in range(world_size):
        with Loader(url, stream, rank=rank, world_size=world_size, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            seen.append([list(itertools.compress(rows(b), loader.info.valid)) for b in itertools.islice(loader, steps)])
            states.append(loader.state_dict())
    assert all(other == states[0] for other in states)
    return [[row for part in step for row in part] for step in zip(*seen, strict=True)], states[0]


def flat(steps):
    return [row for step in steps for row in step]


@pytest.mark.parametrize("transport", ["http", "ws"])
@pytest.mark.parametrize("prefetch", [0, 3])
def test_each_for_is_an_epoch_with_new_draws(served, transport, prefetch):
    with Loader(served.url, transport=transport, prefetch=prefetch) as loader:
        epochs = [flat(map(rows, loader)) for _ in range(3)]
        assert (len(loader), loader.epoch, loader.info.step, loader.info.epoch) == (11, 3, 32, 2)
    assert all(sorted(row[0] for row in epoch) == list(range(103)) for epoch in epochs)
    assert len({draw for row in flat(epochs) for draw in row[1:]}) == 3 * 103 * 3


@pytest.mark.parametrize("transport", ["http", "ws"])
async def test_the_async_loader_gives_the_same(served, transport):
    with Loader(served.url) as loader:
        expected = [rows(batch) for _ in range(2) for batch in loader]
    async with AsyncLoader(served.url, transport=transport) as loader:
        assert [rows(batch) for _ in range(2) async for batch in loader] == expected
        assert rows(await loader[12]) == expected[12] and loader.state_dict()["epoch"] == 2


async def test_a_cancelled_wait_loses_nothing(serve, tmp_path):
    served = serve({"s": cast("Gated", gate=tmp_path / "gate", at=[2])})
    async with AsyncLoader(served.url, batch_size=1, shuffle=False) as loader:
        batches = aiter(loader)
        assert [(await anext(batches))["id"][0] for _ in range(2)] == [0, 1]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.05)
        (tmp_path / "gate").touch()
        assert [batch["id"][0] async for batch in loader] == list(range(2, 103))


async def test_a_move_by_another_task_during_a_wait_is_kept(serve, tmp_path):
    served = serve({"s": cast("Gated", gate=tmp_path / "gate", at=[0])})
    async with AsyncLoader(served.url, batch_size=1, shuffle=False) as loader:
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await asyncio.sleep(0)  # lets the task run up to its wait
        loader.skip(5)
        (tmp_path / "gate").touch()
        assert (await waiting)["id"][0] == 5 and loader.state_dict()["offset"] == 6


def test_a_loaded_state_drops_prefetched_batches(served):
    with Loader(served.url, "train") as loader:
        next(iter(loader))
        prefetcher = loader._prefetcher
        loader.load_state_dict(loader.state_dict())
        assert rows(next(iter(loader))) == rows(loader[1]) and loader._prefetcher is not prefetcher


def test_batches_are_plain_containers_shaped_like_the_sample(served):
    with Loader(served.url, "nested", batch_size=3) as loader:
        batch = loader[0]
    assert type(batch) is type(batch["inputs"]) is dict and type(batch["inputs"][7]) is tuple
    assert batch["inputs"]["pixels"].shape == (3, 2, 4, 3) and batch["inputs"][7][1][1].tolist() == [True, False, True]
    assert (batch["name"], batch["blob"][1], batch["nothing"]) == (["né 0", "né 1", "né 2"], b"\1\0", [None] * 3)
    assert batch["big"].tolist() == [[2, 1, 0], [3, 2, 1], [4, 3, 2]] and batch["empty"].shape == (3, 0, 4)
    assert [(row.tolist(), row.dtype) for row in batch["tokens"]] == [(ids, np.int64) for ids in ([], [0], [0, 1])]
    with Loader(served.url, "tuples") as tuples, Loader(served.url, "lone", transform=np.shape) as lone:
        image, label = tuples[0]
        assert (image[:, 0, 0] == label).all() and lone[0] == (64, 2)


def test_with_info_puts_ids_and_valid_in_the_batch(served):
    batches = {}
    for name in ("few", "tuples", "lone"):
        with Loader(served.url, name, batch_size=4, last="pad", shuffle=False, with_info=True) as loader:
            batches[name] = loader[0]
    assert (batches["few"]["ids"].tolist(), batches["few"]["valid"].tolist()) == ([0, 1, 2, 0], [True] * 3 + [False])
    assert len(batches["tuples"]) == 4 and list(batches["lone"]) == ["data", "ids", "valid"]


def test_arrays_belong_to_the_caller(served):
    with Loader(served.url, "tuples", batch_size=1) as loader:
        kept = list(loader)
        for image, _ in kept:
            image += 1
        assert all((image == label + 1).all() for image, label in kept) and (loader[0][0] == kept[0][1]).all()


def test_after_a_break_the_next_for_starts_the_following_epoch(served):
    with Loader(served.url) as loader:
        for stop, epoch in ((3, 0), (11, 1), (1, 2)):
            assert len(list(itertools.islice(loader, stop))) == stop and loader.info.epoch == epoch
        state = loader.state_dict()
        assert (state["epoch"], state["offset"]) == (2, 10)
        assert rows(loader[22]) and loader.state_dict() == state


def test_a_peek_that_costs_the_rest_of_an_epoch_is_warned_of_once(served, caplog):
    with Loader(served.url, "train", batch_size=10) as loader:
        for count, warnings in ((2, 0), (1, 0), (1, 1), (1, 1)):
            list(itertools.islice(loader, count))
            assert caplog.text.count("the rest of epoch 1 is passed over") == len(caplog.records) == warnings


def test_it_has_the_attributes_of_a_dataloader(served):
    with Loader(served.url, last="drop") as loader:
        assert (len(loader.dataset), loader.dataset.classes, loader.drop_last) == (103, None, True)
        assert (loader.batch_sampler, loader.collate_fn, loader.pin_memory, loader.num_workers) == (
            None,
            None,
            False,
            2,
        )
        with pytest.raises(batchwell.ConfigError, match="sampler="):
            loader.dataset[0]


def test_a_for_takes_its_position_at_its_first_next(served):
    with Loader(served.url) as loader:
        batches = iter(loader)
        loader.sampler.set_epoch(5)
        next(batches)
        assert loader.info[:3] == (55, 5, 0)
        loader.set_epoch(5)
        with pytest.raises(batchwell.Error, match="stale"):
            next(batches)
        assert len(list(loader)) == 11


def test_set_epoch_leaves_a_loaded_position_in_that_epoch(served):
    with Loader(served.url) as loader:
        state = loader.state_dict() | {"epoch": 4, "offset": 90}
        for epoch, steps in ((4, 2), (5, 11)):
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            assert len(list(loader)) == steps and loader.info.epoch == epoch


@pytest.mark.parametrize("last", ["keep", "pad", "drop"])
def test_global_batches_are_the_same_for_any_split(served, last):
    whole, _ = global_steps(served.url, "train", 1, batch_size=12, last=last)
    assert len(flat(whole)) == (96 if last == "drop" else 103)
    for world_size in (3, 4):
        assert global_steps(served.url, "train", world_size, batch_size=12 // world_size, last=last)[0] == whole


def test_a_state_saved_on_four_ranks_continues_exactly_on_two(served):
    whole = flat(global_steps(served.url, "train", 1, seed=5)[0])
    before, state = global_steps(served.url, "train", 4, steps=3, batch_size=5, seed=5)
    assert state == {
        "version": 1,
        "fingerprint": state["fingerprint"],
        "seed": 5,
        "shuffle": True,
        "epoch": 0,
        "offset": 60,
    }
    after, end = global_steps(served.url, "train", 2, state, batch_size=7)
    assert flat(before + after) == whole and (end["epoch"], end["offset"]) == (1, 0)


def test_a_state_in_the_dropped_tail_ends_its_epoch(served):
    with Loader(served.url, last="drop") as loader:
        loader.load_state_dict(loader.state_dict() | {"offset": 95})
        assert list(loader) == [] and loader.epoch == 1 and len(list(loader)) == 10


def test_fewer_samples_than_ranks(served):
    steps, _ = global_steps(served.url, "few", 5, batch_size=2)
    assert sorted(row[0] for row in steps[0]) == [0, 1, 2] and len(steps) == 1


def test_a_skipped_sample_leaves_equal_steps_and_each_good_id_once(served):
    steps, _ = global_steps(served.url, "skipping", 4, batch_size=5)
    assert len(steps) == 6 and sorted(row[0] for row in flat(steps)) == [id for id in range(103) if id != 17]
    (listed,) = served.json("/v1/streams/skipping/errors")
    assert listed["id"] == 17 and "a bad sample" in listed["message"]
    assert served.metric("streams/skipping/bad_samples") == 1


@pytest.mark.slow
def test_stops_and_resumes_with_other_workers_equal_an_unbroken_run(serve, tmp_path):
    calls = tmp_path / "calls"
    served = serve({"s": cast("Numbers", calls=calls) | {"batch_size": 10}}, workers=1, queue=1)
    with Loader(served.url) as loader:
        unbroken, state, seen = [rows(batch) for _ in range(2) for batch in loader], None, []
    for workers, steps in ((2, 3), (3, 4), (1, 4), (2, 11)):
        served.restart("--workers", workers)
        calls.write_text("")
        with Loader(served.url) as loader:
            if state:
                loader.load_state_dict(state)
            fresh = [rows(batch) for batch in itertools.islice(loader, steps)]
            state = loader.state_dict()
        read = map(int, calls.read_text().split())
        for batch in fresh:  # nothing is replayed, though the workers that share a batch read its rows in any order
            assert sorted(itertools.islice(read, len(batch))) == sorted(row[0] for row in batch)
        seen += fresh
    assert seen == unbroken


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"fingerprint": "other"}, "strict=False"),
        ({"version": 3}, "Upgrade"),
        ({"version": 2}, "with a sampler"),
        ({"offset": 103}, "past 103"),
        ({"epoch": "1"}, "whole number"),
    ],
)
def test_a_wrong_state_is_refused_and_moves_nothing(served, change, complaint):
    with Loader(served.url) as loader:
        state = loader.state_dict()
        with pytest.raises(batchwell.Error, match=complaint):
            loader.load_state_dict(state | {"seed": 9} | change)
        assert loader.state_dict() == state
        loader.load_state_dict(state | {"fingerprint": "other", "offset": 7}, strict=False)
        assert loader.state_dict() == state | {"offset": 7}


def test_the_rank_comes_from_the_environment_at_first_use(served, monkeypatch):
    with Loader(served.url, shuffle=False, batch_size=2) as loader:
        monkeypatch.setenv("WORLD_SIZE", "4")
        with pytest.raises(batchwell.ConfigError, match="rank is unknown"):
            next(iter(loader))
        monkeypatch.setenv("RANK", "3")
        assert next(iter(loader))["id"].tolist() == [6, 7] and len(loader) == 13
    with Loader(served.url, shuffle=False, batch_size=2, world_size=1) as loader:
        assert loader[0]["id"].tolist() == [0, 1]


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_a_failing_sample_raises_in_its_turn_and_is_not_stepped_over(served, transport):
    with Loader(served.url, "broken", transport=transport) as loader:
        seen = []
        for _ in range(2):
            with pytest.raises(batchwell.SampleError, match=r"(?s)id 17.*cast.py.*ValueError: a bad sample") as caught:
                seen.extend(loader)
        assert len(seen) == 1 and caught.value.id == 17 and loader.state_dict()["offset"] == 10


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"batch_size": 2.5}, {"output": "jax"}, {"transport": "udp"}, {"last": True}, {"timeout": 0}],
)
def test_a_bad_argument_is_refused_at_once(options):
    with pytest.raises(batchwell.ConfigError, match=next(iter(options))):
        Loader("http://127.0.0.1:1", **options)


def test_an_unknown_stream_is_not_retried(served):
    with pytest.raises(batchwell.RequestError, match="Did you mean 'train'"):
        len(Loader(served.url, "trian"))


def test_a_loader_leaves_the_trainers_generators_alone_and_a_dropped_one_unsubscribes(served):
    state = random.getstate()
    loader = Loader(served.url, "lone", transport="ws")
    next(iter(loader))
    assert served.metric("streams/lone/subscriptions") == 1 and random.getstate() == state
    del loader
    gc.collect()
    eventually(lambda: served.metric("streams/lone/subscriptions") == 0)


def test_train_and_val_both_stay_prefetched_across_epoch_ends(serve):
    served = serve({"train": cast("Numbers"), "val": cast("Numbers", n=20)}, queue=4)
    options = {"transport": "ws", "prefetch": 1}
    with Loader(served.url, "train", **options) as train, Loader(served.url, "val", batch_size=7, **options) as val:
        assert (len(list(train)), len(list(val))) == (2, 3)
        eventually(lambda: served.metric("streams/train/queue_depth") == served.metric("streams/val/queue_depth") == 4)
        for worker in (workers := served.workers()):
            worker.suspend()
        try:
            assert (len(list(train)), len(list(val))) == (2, 3)
        finally:
            for worker in workers:
                worker.resume()
