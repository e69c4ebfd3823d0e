"""Loaders that have a sampler or a batch sampler."""

import asyncio
import itertools
import json
import pickle
import random
import threading

import numpy as np
import pytest

import batchwell
from batchwell import AsyncLoader, ConfigError, Loader, RequestError
from batchwell._transport import shared_memory
from support.histories import shard, table
from support.inline import photo_folder
from support.service import CAST, Served, cast, eventually, write_config

STREAMS = {
    "default": cast("Numbers", n=40) | {"batch_size": 4},
    "bad": cast("Faulty", fault="complain", n=40) | {"batch_size": 4},
    "slow": cast("Numbers", delay=2.5),
    "skipping": cast("Numbers", n=40) | {"on_error": "skip"},
    "excluding": cast("Numbers", n=40) | {"exclude": [3]},
    "made": {"source": {"type": "generator", "call": f"{CAST}:count"}},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    photos = {"type": "images", "path": str(photo_folder(tmp_path_factory.mktemp("photos"), 40))}
    mosaic = {"source": photos, "ops": [{"op": "one_of", "ops": [{"op": "mosaic", "size": 32}]}]}
    served = Served(tmp_path_factory.mktemp("service"), STREAMS | {"mosaic": mosaic})
    yield served
    served.close()


class Repeating:
    """Each of 15 ids three times, in an order that depends on the epoch."""

    def __init__(self):
        self.epoch, self.threads = 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 45

    def __iter__(self):
        self.threads.append(threading.get_ident())
        for at in range(45):
            assert threading.get_ident() == self.threads[0]
            yield (at // 3 * 7 + self.epoch) % 40


class Stateful:
    """Draws without a seed, and can only be resumed through its state."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        self.left = self.left or random.sample(range(40), 40)
        while self.left:
            yield self.left.pop()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def rows(loader, count=None):
    return [(loader.info[:5], batch["numpy"].tolist()) for batch in itertools.islice(loader, count)]


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize("options", [{}, {"transport": "ws", "prefetch": 0}, {"transport": "http", "compress": True}])
def test_it_gives_the_samplers_ids_and_iterates_it_once_for_each_loop(served, options):
    sampler, draws = Repeating(), []
    with Loader(served.url, sampler=sampler, rank=1, world_size=2, **options) as loader:
        assert loader.sampler is loader.batch_sampler.sampler is sampler
        assert (len(loader), loader.batch_size, loader.drop_last) == (12, 4, False)
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            found = rows(loader)
            assert len(sampler.threads) == epoch + 1 and sampler.threads[0] == threading.get_ident()
            assert [info[:3] for info, _ in found] == [(12 * epoch + at, epoch, 4 * at) for at in range(12)]
            assert [id for info, _ in found for id in info[3]] == [(at // 3 * 7 + epoch) % 40 for at in range(45)]
            draws += [draw for _, batch in found for draw in batch]
    assert len(set(draws)) == 90


def test_the_last_batch_and_the_forms_of_ids(served):
    assert ids(Loader(served.url, sampler=np.arange(6), last="drop")) == [[0, 1, 2, 3]]
    with Loader(served.url, sampler=range(6), last="pad", with_info=True) as loader:
        assert list(loader)[1]["valid"].tolist() == [True, True, False, False] and loader.info.ids == [4, 5, 4, 5]
    batches = [np.array([3, 1], np.uint8), (np.int64(2),), range(5)]
    with Loader(served.url, batch_sampler=batches) as loader:
        assert ids(loader) == [[3, 1], [2], [0, 1, 2, 3, 4]] and loader.info.offset == 3
        assert (len(loader), loader.batch_size, loader.batch_sampler) == (3, None, batches)
    with Loader(served.url, sampler=[]) as loader:
        assert ids(loader) == [] and loader.epoch == 1
    with Loader(served.url, sampler=itertools.cycle(range(3))) as loader:
        assert len(rows(loader, 30)) == 30
        with pytest.raises(TypeError):
            len(loader)


def test_async(served):
    async def read():
        async with AsyncLoader(served.url, sampler=Repeating()) as loader:
            return [(loader.info[:5], batch["numpy"].tolist()) async for batch in loader]

    assert asyncio.run(read()) == rows(Loader(served.url, sampler=Repeating()))


@pytest.mark.parametrize("id", [40, -1, 2**70, 1.0, True, "3", None, (1, 224), [1]])
def test_a_bad_id_is_refused_in_its_turn_and_can_be_skipped(served, id):
    with Loader(served.url, sampler=[*range(8), id, 9]) as loader:
        for count in (2, 0):
            found = []
            with pytest.raises(RequestError, match="not a whole number from 0 to 39") as error:
                found.extend(loader)
            assert len(found) == count and f"the id {id!r} " in str(error.value)


def test_after_an_error_the_same_iteration_goes_on(served):
    with Loader(served.url, "bad", sampler=iter(range(12, 28))) as loader:
        for _ in range(2):
            with pytest.raises(batchwell.SampleError, match="id 17"):
                ids(loader)
        loader.skip(1)
        assert ids(loader) == [[20, 21, 22, 23], [24, 25, 26, 27]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "shuffle": True}, "shuffle=True contradicts sampler"),
        ({"sampler": [0], "batch_sampler": [[0]]}, "one or the other"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "Leave batch_size"),
        ({"sampler": Repeating}, "must be an object"),
        ({"sampler": 5}, "must be an object"),
        ({"batch_sampler": [0]}, "pass it as sampler="),
        ({"batch_sampler": [[]]}, "gave one with none"),
        ({"batch_sampler": [itertools.count()]}, "over that many"),
        ({"stream": "made", "sampler": [0]}, "it is a generator"),
    ],
)
def test_refusals(served, options, message):
    with pytest.raises(batchwell.Error, match=message):
        ids(Loader(served.url, **options))


def test_epochs_follow_the_sampler_and_the_sampler_follows_set_epoch(served):
    with Loader(served.url, sampler=(sampler := Repeating())) as loader:
        next(iter(loader))
        assert rows(loader, 2)[0][0][:3] == (0, 0, 0)  # a look at one batch costs no epoch
        assert rows(loader, 2)[0][0][:3] == (12, 1, 0)
        sampler.set_epoch(30)
        assert rows(loader, 2)[0][0][:3] == (360, 30, 0)
        loader.set_epoch(5)
        assert sampler.epoch == rows(loader, 2)[0][0][1] == 5
        with pytest.raises(batchwell.NoAddress, match="next"):
            loader[0]


def test_skip(served):
    whole = Loader(served.url, sampler=range(20))
    expected = rows(whole) + rows(whole)
    with Loader(served.url, sampler=range(20)) as loader, Loader(served.url, sampler=range(20)) as resumed:
        found = []
        for batch in loader:
            found.append((loader.info[:5], batch["numpy"].tolist()))
            loader.skip(1 if len(found) == 1 else 3)
        resumed.load_state_dict(loader.state_dict())
        assert found == [expected[0], expected[2]] and rows(loader) == rows(resumed) == expected[6:]


@pytest.mark.parametrize("stop", [0, 1, 11, 12])
@pytest.mark.parametrize("way", ["state", "pickle"])
def test_resuming_loads_no_sample_twice(served, caplog, stop, way):
    def make(seed=None):
        return Loader(served.url, sampler=Repeating(), seed=seed)

    def finish(loader):
        return [row for epoch in range(loader.epoch, 4) for row in (loader.sampler.set_epoch(epoch), rows(loader))[1]]

    with make(9) as whole, make(9) as first:
        whole.set_epoch(2), first.set_epoch(2)
        expected, before = finish(whole), rows(first, stop)
        first.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
        resumed = make() if way == "state" else pickle.loads(pickle.dumps(first))
    with resumed:
        resumed.load_state_dict(state) if way == "state" else None
        assert before + finish(resumed) == expected and not caplog.records


@pytest.fixture
def state(served):
    """A state as version 2 was first written. Only the fingerprint is today's, since it covers the tests' code."""
    saved = """{"version": 2, "seed": 9, "rank": 1, "world_size": 2, "batch_size": 4, "epoch": 2, "offset": 12,
        "batches": 3, "skip": 0, "first_step": 24, "checksum": 3982346130,
        "next_checksum": 3294670331, "sampler": null}"""
    return json.loads(saved) | {"fingerprint": served.json("/v1/streams/default")["fingerprint"]}


def test_a_state_of_version_2_keeps_its_meaning(served, state, caplog):
    options = {"rank": 1, "world_size": 2}
    with Loader(served.url, sampler=Repeating(), seed=9, **options) as loader:
        loader.set_epoch(2)
        rows(loader, 3)
        assert loader.state_dict() == state
    with Loader(served.url, sampler=Repeating(), **options) as loader:
        loader.load_state_dict(state)
        loader.set_epoch(2)
        assert rows(loader, 1)[0][0][:4] == (27, 2, 12, [30, 30, 30, 37]) and not caplog.records


@pytest.mark.parametrize(
    ("change", "message", "offset"),
    [({"world_size": 4}, "world size 4", 0), ({"batch_size": 8}, "batch size 8", 0), ({"rank": 0}, "of rank 0", 12)],
)
def test_a_state_belongs_to_its_rank_and_sizes(served, state, change, message, offset):
    with Loader(served.url, sampler=Repeating(), rank=1, world_size=2) as loader:
        with pytest.raises(ConfigError, match=message):
            loader.load_state_dict(state | change)
        loader.load_state_dict(state | change, strict=False)
        assert rows(loader, 1)[0][0][1:3] == (2, offset)


def test_states_that_are_refused(served, state):
    with Loader(served.url, sampler=Repeating(), rank=1, world_size=2) as loader:
        for wrong, message in [
            (Loader(served.url).state_dict(), "without a sampler"),
            (state | {"batches": -1}, "batches is -1"),
            (state | {"fingerprint": "other"}, "fingerprint other"),
            ({"version": 2}, "lacks"),
        ]:
            with pytest.raises(batchwell.Error, match=message):
                loader.load_state_dict(wrong)


def test_a_sampler_that_does_not_repeat_itself_is_warned_of(served, state, caplog):
    with Loader(served.url, sampler=Repeating(), rank=1, world_size=2) as loader:
        loader.load_state_dict(state)  # and set_epoch is forgotten
        assert len(rows(loader)) == 9 and "does not repeat the order" in caplog.text


def test_a_samplers_own_state_is_that_of_the_batch_last_yielded(served, caplog):
    with Loader(served.url, sampler=Stateful()) as loader, Loader(served.url, sampler=Stateful()) as resumed:
        batches = iter(loader)
        next(batches), next(batches)
        resumed.load_state_dict(state := loader.state_dict())
        assert len(state["sampler"]["left"]) == 32 and ids(resumed) == ids(batches) and not caplog.records


def test_a_batch_may_take_longer_than_the_timeout(served):
    assert ids(Loader(served.url, "slow", sampler=[3], timeout=1)) == [[3]]


def test_a_lone_trainer_keeps_sixteen_workers_busy(tmp_path):
    class Meeting:
        """No sample is ready until each worker is on one."""

        def __len__(self):
            return 32

        def __getitem__(self, id):
            (tmp_path / str(id)).touch()
            eventually(lambda: len(list(tmp_path.iterdir())) >= 16)
            return id

    options = {"sampler": range(32), "num_workers": 16, "queue": 2}
    with batchwell.local(Meeting(), 1, **options) as loader:
        assert [batch.item() for batch in loader] == list(range(32))


@pytest.mark.slow
def test_replicas_and_restarts(served, serve):
    other, sampler = serve({"default": STREAMS["default"]}, workers=1), list(range(40)) * 5
    expected = rows(Loader(served.url, sampler=sampler))
    for urls in (other.url, [other.url, served.url]):
        with Loader(urls, sampler=sampler) as loader:
            found = []
            for batch in loader:
                found.append((loader.info[:5], batch["numpy"].tolist()))
                if len(found) == 25:
                    assert other.metric("streams/default/batches_served") > 0
                    other.restart()
            assert found == expected


@pytest.mark.slow
def test_large_batches_come_through_shared_memory_also_after_a_restart(serve, monkeypatch):
    served, copies, copy_out = serve({"s": cast("Numbers", size=1 << 20)}, workers=1), [], shared_memory.copy_out
    monkeypatch.setattr(shared_memory, "copy_out", lambda *args: copies.append(1) or copy_out(*args))
    options = {"batch_size": 3, "sampler": [*range(90), 103]}
    expected = rows(Loader(served.url, transport="http", **options), 30)
    with Loader(served.url, **options) as loader:
        assert not copies and rows(loader, 30) == expected and len(copies) > 20
        with pytest.raises(RequestError, match="the id 103 is not"):
            for at, batch in enumerate(loader):
                assert (batch["fill"] == batch["id"][:, None]).all() and batch["id"][0] == 3 * at
                if at == 5:
                    served.restart()
                    copies.clear()
        assert at == 29 and copies


def test_a_reload_respects_what_was_read_and_the_loader_follows_it(serve, tmp_path):
    stream = table(shard(tmp_path / "a.jsonl", range(10)), batch_size=2, ragged=["input_ids"])
    served = serve({"s": stream}, workers=1)

    def reload(epoch, status):
        changes = [{"epoch": epoch, "ops": [{"op": "cast", "field": "x", "dtype": "float32"}]}]
        write_config(tmp_path, {"s": stream | {"changes": changes}}, workers=1, port=0)
        return served.post("/v1/reload", None, status)

    with Loader(served.url, sampler=list(range(10)) * 3) as loader:
        assert len(list(loader) + list(loader)) == 30
        assert "up to epoch 1, offset 30" in reload(1, 409)["error"]["message"]
        reload(2, 200)
        assert [batch["x"].dtype.name for batch in loader] == ["float32"] * 15
        assert len(served.json("/v1/status")["streams"][0]["trainers"]) == 1


def test_local_takes_a_sampler_and_refuses_it_with_weights():
    with batchwell.local(range(10), 2, None, [3, 0, 1], None, 1, subset=[9, 8, 7, 6]) as loader:
        assert [batch.tolist() for batch in loader] == [[6, 9], [8]] and loader.num_workers == 1
    with pytest.raises(RequestError, match="weights choose"):
        batchwell.local(range(2), sampler=[0], weights=[1, 2], workers=1)


def test_the_service_warns_when_only_rank_0_validates(serve):
    streams = {name: cast("Numbers", n=8) for name in ("train", "val", "test")}
    served = serve(streams, workers=1, timers={"other ranks": 0.1})
    for stream, rank in (("train", 0), ("test", 1), ("test", 0), ("val", 0)):
        with Loader(served.url, stream, rank=rank, world_size=2) as loader:
            list(loader)
    eventually(lambda: "stream 'val', and no other rank" in served.log)
    assert served.log.count("no other rank") == 1


def test_a_refresh_in_mid_loop_and_then_a_lost_service():
    values = [0, 1, 2, 3]
    with batchwell.local(values, 1, sampler=[3, 2, 1, 0], workers=1) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [3]
        values[:] = [10, 11, 12, 13, 14]  # another length gives another fingerprint
        loader.refresh()
        assert [batch.item() for batch in batches] == [12, 11, 10]
        loader.service.close()
        loader._remote.timeout = 0.2
        with pytest.raises(batchwell.Unavailable) as raised:
            next(iter(loader))
        assert str(raised.value).count("no answer from") == 1


class Whole(Repeating):
    """Says, as PyTorch's samplers do, which data set it draws from."""

    data_source = range(40)


@pytest.mark.parametrize(
    ("stream", "sampler", "reason"),
    [
        ("mosaic", range(30), "the other samples of a mosaic"),
        ("skipping", range(30), "the replacement for a bad sample"),
        ("excluding", range(30), "the replacement for an excluded sample"),
        ("skipping", Whole(), None),
        ("default", range(30), None),
    ],
)
def test_a_sampler_that_may_hold_samples_out_is_told_that_others_are_read(served, caplog, stream, sampler, reason):
    with Loader(served.url, stream, sampler=sampler, batch_size=4) as loader:
        for _ in range(2):
            next(iter(loader))
    told = [message for message in caplog.messages if "`subset`" in message]
    assert [reason in message for message in told] == ([True] if reason else [])
