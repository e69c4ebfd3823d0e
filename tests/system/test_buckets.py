"""Bucketed streams through real services and loaders."""

import hashlib
import itertools
import pickle

import numpy as np
import pytest

import batchwell
from batchwell import ConfigError, Loader, Reporter, RequestError
from support.audio import clip_folder
from support.charts import ids_at, origins
from support.service import Served, eventually, frames, run

SPEECH = {
    "source": {"path": "clips", "rate": 8000},
    "ops": [{"op": "speed"}, {"op": "add_noise"}, {"op": "pad", "field": "audio"}],
    "buckets": {"by": "audio", "budget": 40_000},
}
CLIPS = 43
STREAMS = {
    "speech": SPEECH,
    "part": SPEECH | {"subset": "0%:50%"},
    "mix": {"source": {"type": "mix", "streams": {"speech": 2, "part": 1}, "samples": 29}},
}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    clip_folder(folder / "clips", CLIPS)
    started = [Served(folder, STREAMS, workers=1, cache="0"), Served(folder, STREAMS, workers=2)]
    yield started
    for served in started:
        served.close()


def real_batches(url, stream, world_size, state=None, **options):
    """What all ranks get until the end of the second epoch, in the order of the positions, without filler."""
    ranks = []
    for rank in range(world_size):
        with Loader(url, stream, rank=rank, world_size=world_size, **options) as loader:
            loader.load_state_dict(state or loader.state_dict())
            ranks.append([(loader.info, batch["audio"]) for _ in range(loader.epoch, 2) for batch in loader])
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    return [(info.ids, hashlib.sha256(audio).digest()) for info, audio in batches if any(info.valid)]


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["speech", "mix"])
def test_the_same_batches_on_any_ranks_workers_replicas_and_transports(services, stream):
    urls = [served.url for served in services]
    expected = real_batches(urls[0], stream, 1)
    assert real_batches(urls[1], stream, 3, transport="ws") == expected == real_batches(urls, stream, 8)
    with Loader(urls[0], stream, rank=1, world_size=3) as loader:
        list(itertools.islice(loader, 2))
        state = pickle.loads(pickle.dumps(loader)).state_dict()
    assert state["offset"] == 6 and real_batches(urls, stream, 8, state, compress=True) == expected[6:]


def test_the_description_the_loader_and_the_metrics_count_batches_and_rows(services):
    served = services[0]
    described, before = served.json("/v1/streams/part"), served.metric("streams/part/samples_served")
    assert (described["unit"], described["batch_size"], described["rate"]) == ("batch", None, 8000)
    assert described["samples"] == sum(-(-each["samples"] // each["rows"]) for each in described["buckets"])
    rows = [
        len(served.json(f"/v1/streams/part/batches/{step}?format=json")["rows"]) for step in range(described["samples"])
    ]
    assert [len(frame.header["ids"]) for frame in frames(served.get("/v1/streams/part/batches?epochs=1"))[:-1]] == rows
    assert sum(rows) == described["rows"] == 22 and len(set(rows)) > 1
    eventually(lambda: served.metric("streams/part/samples_served") - before == 22)
    with Loader(served.url, "part") as loader, Reporter("run", loader, stdout=False) as reporter:
        assert (len(loader), loader.samples, loader.batch_size, len(loader.sampler)) == (len(rows), len(rows), None, 22)
        assert [len(batch["audio"]) for batch in loader] == rows
        reporter.log(loss=1.0, step=loader.info.step)
    (series,) = served.json("/v1/runs/run")["series"]
    assert series["loader"]["stream"] == "part" and "batch_size" not in series["loader"]
    assert ids_at(served, **origins(served, "run", "loss")[0]["batches"][-1]) == list(loader.info.ids)


def test_a_batch_size_is_refused_and_so_are_too_many_ranks_for_drop(services):
    assert "Leave batch_size out" in services[0].json("/v1/streams/mix/batches/0?batch_size=1", 400)["error"]["message"]
    with Loader(services[0].url, "speech", batch_size=4) as loader, pytest.raises(RequestError, match="has buckets"):
        len(loader)
    with (
        Loader(services[0].url, "speech", rank=0, world_size=99, last="drop") as loader,
        pytest.raises(ConfigError, match="too few for 99 ranks"),
    ):
        len(loader)


def test_a_resume_far_into_a_run_builds_only_what_it_asks_for(serve, tmp_path):
    clip_folder(tmp_path / "clips", CLIPS)
    served = serve({"speech": SPEECH}, workers=1, queue=1)
    with Loader(served.url, prefetch=0, transport="ws") as loader:
        loader.load_state_dict(loader.state_dict() | {"epoch": 10**9, "offset": loader.samples - 1})
        (batch,) = loader
        assert served.metric("streams/speech/batches_built") < 6
        assert np.array_equal(batch["audio"], loader[(10**9 + 1) * len(loader) - 1]["audio"])


@pytest.mark.slow
def test_the_commands(services):
    target = services[0].target
    assert "buckets, with" in run("prepare", target).stdout
    for flags in (["--all"], ["--inline"]):
        done = run("check", target, *flags)
        assert done.returncode == 0 and "stream mix: 29 batches" in done.stdout, done.stdout + done.stderr
        assert (f"all {CLIPS} samples, 0 bad" in done.stdout) == (flags == ["--all"])
    assert f"batches, {CLIPS} samples" in run("pull", services[0].url, "speech").stdout


def test_local():
    dataset = [(np.full(1 + id * 7 % 40, id), id) for id in range(100)]

    def collate(rows):
        return np.stack([np.pad(row, (0, 40 - len(row))) for row, _ in rows]), max(len(row) for row, _ in rows)

    options = {"buckets": {"by": "0", "budget": 200}, "collate_fn": collate, "num_workers": 1}
    with batchwell.local(dataset, deterministic=True, **options) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([rows[:, 0] for rows, _ in batches])) == list(range(100))
    assert 150 < max(len(rows) * longest for rows, longest in batches) <= 200
    with pytest.raises(ConfigError, match="buckets decide the size"):
        batchwell.local(dataset, 8, **options)


def test_local_marks_a_dataset_and_still_augments():
    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, id):
            return {"x": np.zeros(3)}

    options = {
        "buckets": {"by": "x", "rows": 4},
        "ops": [lambda sample, rng: sample | {"draw": rng.random()}],
        "workers": 1,
    }
    with pytest.raises(ConfigError, match='mark it with deterministic="dataset"'):
        batchwell.local(Rows(), **options)
    with batchwell.local(Rows(), deterministic="dataset", **options) as loader:
        assert len({draw for _ in range(2) for batch in loader for draw in batch["draw"]}) == 8
