"""Packed, bucketed, changing and sampler-driven streams give the same batches in whichever way they are read."""

import asyncio
import contextlib
import functools
import json
import pickle
import zlib

import numpy as np
import pytest

import batchwell
from batchwell import AsyncLoader, ConfigError, Loader, NoAddress, RequestError
from batchwell._transport import shared_memory
from batchwell_service.config.definitions import read_definitions
from support import kinds
from support.documents import unpack
from support.histories import opened
from support.kinds import EPOCHS, EXCLUDED, FILES, KINDS, STREAMS
from support.relay import cutting_relay
from support.service import eventually
from support.web import web_server

ENDS = ("", ".large", ".slow", ".skips")
HEADER = ("epoch", "offset", "ids", "valid", "replaced", "origins", "documents")


def digest(fields):
    return {name: (rows.dtype.str, rows.shape, zlib.crc32(rows.tobytes())) for name, rows in fields.items()}


def seen(batch, info):
    return {"step": info.step, **{key: getattr(info, key) for key in HEADER}, "fields": digest(batch)}


def read(loader):
    """The batches from the loader's position to the end of the last epoch."""
    with loader:
        return [seen(batch, loader.info) for _ in range(loader.epoch, EPOCHS) for batch in loader]


class Services:
    """`plain` is the reference, with one worker and no fast path. `fast` has them all."""

    def __init__(self, folder, plain, fast):
        self.folder, self.plain, self.fast = folder, plain, fast
        self.expected = functools.cache(self._expected)

    def _expected(self, name, end="", rank=0, world_size=1):
        epochs = kinds.reference(self.plain, KINDS[name], end, rank, world_size)
        return [
            {"step": step, **{key: frame.header.get(key) for key in HEADER}, "fields": digest(frame.data)}
            for step, frame in enumerate(frame for epoch in epochs for frame in epoch)
        ]

    def loader(self, name, end="", url=None, make=Loader, **options):
        return make(url or self.fast.url, KINDS[name].stream + end, **KINDS[name].options, **options)


@pytest.fixture(scope="module")
def services(request, tmp_path_factory):
    """The variants of the streams take most of the time to start, so they are served only if a slow test is run."""
    is_slow = any(item.path == request.path and item.get_closest_marker("slow") for item in request.session.items)
    ends = ENDS if is_slow else [""]
    kinds.write_data(folder := tmp_path_factory.mktemp("kinds"), ends)
    with (
        kinds.service(folder, "plain", ends=ends, workers=1, cache="0", queue=1) as plain,
        kinds.service(folder, "fast", ends=ends, workers=2, cache="16MiB", queue="auto") as fast,
    ):
        yield Services(folder, plain, fast)


def slow_unless(quick, values):
    return [pytest.param(value, marks=[] if value in quick else pytest.mark.slow) for value in values]


each_kind = pytest.mark.parametrize("name", KINDS)
main_kinds_quickly = pytest.mark.parametrize(
    "name", slow_unless(("packed_changed", "bucketed_grown", "phased", "sampler_changed"), KINDS)
)


@pytest.mark.parametrize("end", slow_unless([""], ["", ".skips"]))
@each_kind
def test_the_reference_holds_what_the_files_hold(services, name, end):
    kind = KINDS[name]
    for epoch, frames in enumerate(kinds.reference(services.plain, kind, end)):
        served, tokens = set(), 0
        for frame in frames:
            header, valid = frame.header, np.array(frame.header["valid"])
            firsts = [22 * ("other" in origin) for origin in header.get("origins") or [""] * len(valid)]
            for at, first in enumerate(firsts):
                own = {field: rows[at : at + 1] for field, rows in frame.data.items()}
                if "documents" not in header:
                    x = first + header["ids"][at]
                    assert own["x"] == x and np.trim_zeros(own["input_ids"][0]).tolist() == kinds.row(x)["input_ids"]
                    values = {x}
                else:
                    values = {first + id for id in header["documents"][at]}
                    assert {*own["input_ids"][0].tolist()} - {0} == {x + 1 for x in values}
                    if "changed" not in kind.stream:  # an excluded document leaves padding between the others
                        unpack(own, [header["documents"][at]])
                assert not (end and any(x % 7 == 2 for x in values))
                assert not ("changed" in kind.stream and epoch == 2 and values & {*EXCLUDED})
                served |= values if valid[at] else set()
                tokens += np.count_nonzero(own["input_ids"]) * valid[at]
            assert "bucketed" not in name or frame.data["input_ids"].size <= 20
        if not (kind.given or "phased" in name or ("changed" in name and epoch == 1)):
            has_b = "grown" in name if epoch else name == "shrunk"
            members = {*FILES["a"], *(FILES["b"] if has_b else ())} - {*EXCLUDED * ("changed" in name and epoch > 0)}
            assert served == {x for x in members if not (end and x % 7 == 2)}
            assert tokens == sum(len(kinds.row(x)["input_ids"]) for x in served)


WAYS = {
    "http": ("", {"transport": "http"}),
    "http_without_groups": ("", {"transport": "http", "prefetch": 0}),
    "ws": ("", {"transport": "ws"}),
    "auto": ("", {}),
    "compressed_http": ("", {"compress": True}),
    "compressed_ws": ("", {"transport": "ws", "compress": True}),
    "bad_samples": (".skips", {}),
    "rows_shared_among_workers": (".slow", {"transport": "ws", "prefetch": 0}),
}


@pytest.mark.parametrize("way", slow_unless(("auto", "compressed_ws"), WAYS))
@main_kinds_quickly
def test_each_way_to_read(services, name, way):
    end, options = WAYS[way]
    assert read(services.loader(name, end, **options)) == services.expected(name, end)


@pytest.mark.slow
@each_kind
def test_shared_memory_and_batch_ops(services, name, monkeypatch):
    copies, copy_out = [], shared_memory.copy_out
    monkeypatch.setattr(shared_memory, "copy_out", lambda *args: copies.append(1) or copy_out(*args))
    found = read(services.loader(name, ".large"))
    assert found == services.expected(name, ".large") and copies and all("ballast" in each["fields"] for each in found)


@pytest.mark.parametrize(("transport", "end"), [("http", ""), pytest.param("ws", ".skips", marks=pytest.mark.slow)])
@main_kinds_quickly
def test_replicas_on_three_ranks(services, name, transport, end):
    url = [services.plain.url, services.fast.url]
    found = read(services.loader(name, end, url, transport=transport, rank=2, world_size=3))
    assert found == services.expected(name, end, 2, 3)


@main_kinds_quickly
def test_asyncio(services, name):
    async def read_all():
        async with services.loader(name, make=AsyncLoader) as loader:
            return [seen(batch, loader.info) for _ in range(EPOCHS) async for batch in loader]

    assert asyncio.run(read_all()) == services.expected(name)


@main_kinds_quickly
def test_a_state_and_a_pickle_resume_at_each_step(services, name):
    expected = services.expected(name)
    with services.loader(name) as loader:
        saved = [(json.dumps(loader.state_dict()), pickle.dumps(loader)) for _ in range(EPOCHS) for _ in loader]
    for step, (state, _) in enumerate(saved[:-1], 1):
        with services.loader(name, prefetch=0) as loader:
            loader.load_state_dict(json.loads(state))
            assert seen(next(iter(loader)), loader.info) == expected[step]
    step = next(each["step"] for each in expected if each["epoch"] == 1)
    assert read(pickle.loads(saved[step - 1][1])) == expected[step:]


@main_kinds_quickly
def test_skipping_steps_and_fetching_one(services, name):
    expected = services.expected(name)
    for steps in (1, sum(each["epoch"] < 2 for each in expected) - 2):
        with services.loader(name) as loader:
            found = []
            while loader.epoch < EPOCHS:
                for batch in loader:
                    found.append(seen(batch, loader.info))
                    loader.skip(steps * (len(found) == 1))
        assert found == [expected[0], *expected[1 + steps :]]
    with services.loader(name) as loader, pytest.raises(NoAddress) if KINDS[name].given else contextlib.nullcontext():
        assert seen(*loader.fetch(len(expected) - 1)) == expected[-1]


@main_kinds_quickly
def test_the_lengths_are_those_of_the_current_epoch(services, name):
    with services.loader(name) as loader:
        for epoch in range(EPOCHS):
            steps = [each for each in services.expected(name) if each["epoch"] == epoch]
            loader.set_epoch(epoch)
            assert len(loader) == len(steps)
            if not KINDS[name].given and name != "bucketed_phased":  # whose rows in an epoch are an estimate
                assert len(loader.dataset) == len(loader.sampler) == sum(len(each["ids"]) for each in steps)


@pytest.mark.slow
@pytest.mark.parametrize("transport", slow_unless(["http"], ["http", "ws"]))
@main_kinds_quickly
def test_cut_connections(services, name, transport):
    with cutting_relay(services.fast.port, 1500) as relay:
        assert read(services.loader(name, url=relay.url, transport=transport)) == services.expected(name)
        assert relay.cuts


@pytest.mark.slow
def test_the_sample_cache_is_used(services):
    for name, kind in KINDS.items():
        assert read(services.loader(name)) == services.expected(name)
        assert bool(services.fast.metric(f"streams/{kind.stream}/cache_hits")) == ("packed" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed workers", "a restart"])
def test_faults_in_the_epoch_before_the_changes(services, fault):
    ways = [
        (name, end, way) for name in KINDS for end, way in ((".slow", "ws"), (".large", "auto"), (".large", "http"))
    ]
    with contextlib.ExitStack() as stack:
        loaders = [
            stack.enter_context(services.loader(*way[:2], transport=way[2], prefetch=1, timeout=150)) for way in ways
        ]
        loops = [(seen(batch, each.info) for each in [loader] * EPOCHS for batch in each) for loader in loaders]
        firsts = [next(loop) for loop in loops]
        if fault == "a restart":
            services.fast.restart()
        else:
            for worker in services.fast.workers():
                worker.kill()
        for (name, end, _), first, loop in zip(ways, firsts, loops, strict=True):
            assert [first, *loop] == services.expected(name, end), name
    eventually(lambda: services.fast.metric("workers/alive") == 2)


@pytest.mark.slow
def test_remote_paths(services):
    with (
        web_server(services.folder) as web,
        kinds.service(services.folder, "remote", f"{web.url}/data") as remote,
    ):
        for name in KINDS:
            assert read(services.loader(name, url=remote.url)) == services.expected(name), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, kind in KINDS.items() if STREAMS[kind.stream]["source"].get("path") == "{data}/a"]
)
def test_local(services, name):
    """Random draws depend on a stream's name, so the crops differ."""

    def without_pixels(batches):
        return [each | {"fields": each["fields"] | {"image": each["fields"].get("image", ())[:2]}} for each in batches]

    kind, dataset = KINDS[name], [kinds.row(x) | {"image": kinds.picture(x)} for x in FILES["a"]]
    keys = {key: value for key, value in STREAMS[kind.stream].items() if key != "source"}
    keys |= {"batch_size": None} if kind.batch_sampler else {}
    found = read(batchwell.local(dataset, **keys, **kind.options, deterministic="dataset", workers=1))
    assert without_pixels(found) == without_pixels(services.expected(name))


def test_local_refuses_kept_types_with_device_ops():
    with pytest.raises(ConfigError, match="device_ops works on the fields of a plain batch"):
        batchwell.local([0], collate_fn=list, keep_types=True, device_ops=[{"op": "channels_first"}])


@pytest.mark.parametrize(
    ("stream", "options", "reason"),
    [
        ("bucketed_grown", {"sampler": [0]}, "its buckets choose each batch's samples"),
        ("bucketed", {"batch_sampler": [[0]]}, "its buckets choose each batch's samples"),
        ("packed_phased", {"sampler": [0]}, "it is a mix, whose children each have their own ids"),
        ("bucketed_phased", {"batch_size": 2}, "has buckets, whose `budget` and `rows` decide the size"),
    ],
)
def test_a_loader_refuses_before_its_first_batch(services, stream, options, reason):
    with Loader(services.fast.url, stream, **options) as loader, pytest.raises(RequestError, match=reason):
        next(iter(loader))


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (kinds.table(**kinds.PACK, **kinds.BUCKETS), "buckets have nothing to sort"),
        (kinds.table(**kinds.PACK, changes=[{"epoch": 1, "weights": "x"}]), "weights cannot go with pack"),
        (kinds.table(**kinds.BUCKETS, changes=[{"epoch": 1, "weights": "x"}]), "weights cannot go with buckets"),
        (kinds.table(**kinds.PACK, changes=[{"epoch": 1, **kinds.BUCKETS}]), "buckets, which cannot change"),
        (kinds.phased("packed", "bucketed", 9), "give buckets to all of its children, or to none"),
        (kinds.phased("plain", "changed", 9), "has changes, but a mix reads through a child"),
        (kinds.phased("plain", "grown", 9), "snapshot"),
        (kinds.phased("packed", "plain", 9), "cannot share a batch"),
    ],
)
def test_a_service_refuses_at_start_up(services, stream, reason):
    streams = json.loads(json.dumps({**STREAMS, "test": stream}).replace("{data}", str(services.folder / "data")))
    wanted = {"test", *(child for phase in stream["source"].get("phases", ()) for child in phase["streams"])}
    with pytest.raises(ConfigError, match=reason):
        read_definitions(streams := {name: streams[name] for name in wanted}, {})
        opened(streams, lock=(services.folder / "config.lock").read_bytes())
