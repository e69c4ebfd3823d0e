"""The orders, draws, states, snapshots and caches of each release since 0.2.0. Mend the code, never the numbers."""

import contextlib
import io
import json
import pickle
import shutil

import numpy as np
import pytest

import batchwell
from batchwell._wire.frame import read_frame
from batchwell_workers.ops import OPS, op_class
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.snapshots.lock_file import read_lock
from batchwell_workers.storage import cache_pruning
from batchwell_workers.storage.folders import local_item
from support import release_cache
from support import release_vectors as vectors
from support.release import RELEASES
from support.release_project import DRAWS, ORDERS, serve_project
from support.service import eventually

# The first release had none of these. Any later one must have all its files.
WITH_A_PROJECT = sorted(set(RELEASES.glob("*/")) - {RELEASES / "0.1.0"})


@pytest.fixture(scope="module", params=WITH_A_PROJECT, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def served(release, tmp_path_factory):
    """Today's service over the release's config, data and snapshot."""
    with contextlib.closing(serve_project(release, tmp_path_factory.mktemp("release"))) as served:
        yield served


def saved(release, name):
    listed = json.loads((release / name).read_text())
    assert listed
    return listed


def test_the_current_version_is_recorded():
    assert RELEASES / batchwell.__version__ in WITH_A_PROJECT


def test_the_next_recording_covers_every_random_op():
    random = {name for name, place in OPS.items() if "p" in op_class(place).__struct_fields__}
    streams = [StreamSpec(**stream) for stream in (ORDERS | DRAWS).values()]
    assert random <= {op["op"] for stream in streams for op in (*stream.ops, *stream.batch_ops)}


def test_every_json_field_and_metric_is_still_there(release, served):
    promised = set(saved(release, "fields.json"))
    with vectors.watching_fields(served) as fields:
        with contextlib.suppress(AssertionError):  # the next line says what is missing
            eventually(lambda: promised <= fields(), timeout=10)
        assert promised - fields() == set()


def test_the_orders(release, served):
    for each in saved(release, "orders.json"):
        assert vectors.order_of(served, each["path"]) == each["order"], each["path"]


def test_the_rows_and_their_random_draws(release, served):
    for each in saved(release, "batches.json"):
        (frame,) = vectors.batches_in(vectors.ask(served, each["path"], each["ids"]))
        assert {key: frame.header[key] for key in each["header"]} == each["header"], each["path"]
        vectors.assert_rows(vectors.rows_of(frame.data), each["rows"], each["path"])


def test_each_state_leads_to_the_batches_that_followed_it(release, served, caplog):
    states = saved(release, "states.json")
    assert {each["state"]["version"] for each in states} >= {1, 2}
    for each in states:
        with vectors.open_loader(served.url, each["stream"], each["options"]) as loader:
            loader.load_state_dict(each["state"])
            for found, promised in zip(vectors.next_batches(loader, iter(loader)), each["following"], strict=True):
                assert found["info"] == promised["info"], each["state"]
                vectors.assert_rows(found["rows"], promised["rows"], each["state"])
    assert not caplog.records  # a sampler's checksums still agree


def test_the_runs_entries_give_the_same_charts(release, served):
    for path, promised in saved(release, "charts.json"):
        assert vectors.holds(served.json(path), promised), (served.json(path), promised)


def test_pickled_loaders_go_on(release, served):
    for pickled, ids in pickle.loads((release / "loaders.pickle").read_bytes()):
        with pickle.loads(pickled.replace(b":" + vectors.PICKLED_PORT, b":%d" % served.port)) as loader:
            next(iter(loader))
            assert loader.info.ids == ids


def test_saved_frames_open_and_are_still_served(release, served):
    data, keys = (release / "batches.frames").read_bytes(), set()
    file = io.BytesIO(data)
    for path, independent in zip(saved(release, "frames.json"), vectors.batches_in(data), strict=True):
        frame, (today,) = read_frame(file.readinto), vectors.batches_in(vectors.ask(served, path))
        np.testing.assert_equal(frame.fields, independent.data)
        np.testing.assert_equal(today.data, independent.data)
        assert {key: today.header[key] for key in frame.header} == frame.header == independent.header
        keys |= {key for key, value in frame.header.items() if value}
    assert keys >= {"documents", "step_rows", "replaced", "origins"}


def test_the_cache_is_used_as_it_is_from_any_folder(release, tmp_path):
    def entries():
        files = (path for path in cache.glob("*-v*/**/*") if path.is_file() and not path.suffix)
        found = {str(path.relative_to(cache)): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}
        return {name: stamp for name, stamp in found.items() if not name.startswith("used-")}

    cache = shutil.copytree(release / "cache", tmp_path / "cache")
    before, used = entries(), set()
    with release_cache.using(release, cache):
        assert {group.label.partition(" of ")[0] for group in cache_pruning.list_groups()} == {"stream test"}
        for each in saved(release, "cache.json"):
            found = release_cache.read(release, each["stream"])
            assert (found["fingerprint"], found["entries"]) == (each["fingerprint"], each["entries"]), each["holds"]
            vectors.assert_rows(found["rows"], each["rows"], each["holds"])
            assert entries() == before, f"{each['holds']} was made again"
            used |= set(found["entries"])
    assert used >= before.keys()


def test_what_keys_the_entries_of_a_local_file(tmp_path):
    """A recorded cache cannot hold this. If it changes, every user's cache is made again."""
    (path := tmp_path / "a.csv").write_text("n\n1\n")
    item, status = local_item(path), path.stat()
    assert item.folder.identity(item) == (str(path.resolve()), "a.csv")
    assert item.folder.origin(item) == (4, status.st_mtime_ns, status.st_ctime_ns)


def test_a_later_version_of_a_format_asks_for_an_upgrade(release, served):
    for each in saved(release, "states.json"):
        loader = vectors.open_loader(served.url, each["stream"], each["options"])
        with loader, pytest.raises(batchwell.ConfigError, match="version 99.*Upgrade batchwell"):
            loader.load_state_dict(each["state"] | {"version": 99})
    with pytest.raises(batchwell.ConfigError, match="version 99.*Upgrade batchwell"):
        read_lock(json.dumps(saved(release, "project/config.lock") | {"batchwell_snapshot": 99}).encode())
    with pytest.raises(batchwell.ProtocolError, match="version 9.*Upgrade batchwell"):
        read_frame(io.BytesIO(b"BWL9" + (release / "batches.frames").read_bytes()[4:]).readinto)
