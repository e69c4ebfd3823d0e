"""The real release 0.1.0, taken from git, beside today's code: each one's client reads from the other's service."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import batchwell
from support.histories import shard
from support.inline import photo, photo_folder, save
from support.service import Served, eventually, run
from support.video import write_video

COMMIT = "24a341d"
ROOT = Path(__file__).parents[2]
PACKAGES = ("client", "workers", "service")
CODE = """
import random
import numpy as np

def where():
    import batchwell_workers
    return batchwell_workers.__file__

class Large:
    def __len__(self):
        return 10
    def __getitem__(self, id):
        return np.full(1 << 19, id, np.uint8), {"draw": random.random(), "name": f"né {id}"}

class Broken(Large):
    def __getitem__(self, id):
        return {"x": 1 // (id - 5)}

def count(worker, workers):
    yield from ({"x": x} for x in range(10))

def echo(request):
    return request
"""


class Release:
    """The code under `root`, as a service, as a trainer in a process of its own, and as the command line."""

    def __init__(self, root, folder, stack):
        self.root, self.folder, self._stack = root, folder, stack
        self.env = {"PYTHONPATH": os.pathsep.join(str(root / name) for name in PACKAGES)}
        command = [sys.executable, Path(__file__).with_name("trainer_of_any_release.py")]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
        self._trainer = stack.enter_context(subprocess.Popen(command, env=os.environ | self.env, **options))

    def serve(self, streams, **options):
        self.served = Served(self.folder, streams, env=self.env, workers=1, **options)
        self._stack.callback(self.served.close)
        self.url = self.served.url

    def call(self, function, *words, **options):
        print(json.dumps([function, words, options]), file=self._trainer.stdin, flush=True)
        return json.loads(self._trainer.stdout.readline())

    def read(self, url, stream, **options):
        answer = self.call("read", url, stream, **options)
        assert answer["batches"] and not answer["error"], answer
        return answer["batches"]

    def command(self, *words):
        return run(*words, env=os.environ | self.env)


def streams_of_both(data):
    photo_folder(data / "photos")
    (data / "code_of_both.py").write_text(CODE)
    (data / "rows.csv").write_text("n,s\n" + "".join(f"{at}.5,x{at}\n" for at in range(9)))
    np.savez_compressed(data / "signals.npz", x=np.arange(90).reshape(30, 3))
    with h5py.File(data / "packed.h5", "w") as file:
        file.create_dataset("x", data=np.arange(90).reshape(30, 3), compression="gzip")
    write_video(data / "clip.mp4", count=6)
    ops = [{"op": "random_resized_crop", "size": 16}, {"op": "flip"}, {"op": "color_jitter"}, {"op": "affine"}]

    def code(kind, name, **keys):
        return {"source": {"type": kind, "call": f"{data}/code_of_both.py:{name}", **keys}, "batch_size": 4}

    return {
        "photos": {"source": {"path": data / "photos"}, "ops": ops, "batch_size": 5},
        "table": {"source": {"path": data / "rows.csv"}, "batch_size": 4},
        "signals": {"source": {"path": data / "signals.npz"}, "subset": "0%:50%", "batch_size": 4},
        "hdf5": {"source": {"path": data / "packed.h5"}},
        "video": {"source": {"path": data / "clip.mp4"}},
        "held": {"source": {"path": data / "signals.npz"}, "subset": "50%:100%"},
        "mix": {"source": {"type": "mix", "streams": {"signals": 3, "held": 1}}, "batch_size": 4},
        "large": code("dataset", "Large"),
        "skipping": code("dataset", "Broken") | {"on_error": "skip"},
        "failing": code("dataset", "Broken") | {"shuffle": False},
        "where": code("function", "where", samples=1),
        **{f"count-{client}": code("generator", "count") for client in ("old", "new")},
    }


def streams_of_today(data):
    source = {"path": shard(data / "documents.jsonl", range(20)), "fields": ["x", "input_ids"]}
    plain = {"source": {"path": data / "signals.npz"}, "batch_size": 4}
    phases = [{"at": 0, "streams": {"signals": 1}}, {"at": 6, "streams": {"signals": 1, "held": 2}}]
    return {
        "packed": {"source": source, "pack": {"length": 8}, "batch_size": 4},
        "buckets": {"source": source, "buckets": {"by": "input_ids", "budget": 16}},
        "singles": {"source": source, "buckets": {"by": "input_ids", "rows": 1}},
        "excluding": plain | {"exclude": [3]},
        "changing": plain | {"changes": [{"epoch": 1, "ops": [{"op": "cast", "field": "x", "dtype": "float32"}]}]},
        "dropping": plain | {"changes": [{"epoch": 0, "offset": 9, "exclude": list(range(15))}]},
        "phases": {"source": {"type": "mix", "phases": phases, "samples": 20}, "batch_size": 4},
    }


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    data, first = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("first")
    archive = subprocess.check_output(["git", "archive", COMMIT, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=first, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", first], check=True)  # several processes import it
    streams = streams_of_both(data)
    graphs = {"echo": {"nodes": {"only": {"call": f"{data}/code_of_both.py:echo"}}}}
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHWELL_CACHE_DIR", str(cache := tmp_path_factory.mktemp("cache")))
        old, new = (Release(root, tmp_path_factory.mktemp("release"), stack) for root in (first, ROOT))
        old.serve(streams, graphs=graphs)
        old.cache = cache, {path.stat().st_ino for path in cache.glob("unpacked-v1/*") if not path.suffix}
        new.serve(streams | streams_of_today(data), graphs=graphs)
        yield old, new


@pytest.fixture(params=["old client", "new client"])
def pair(request, releases):
    """A client's release, and the other one."""
    return releases if request.param == "old client" else releases[::-1]


def test_each_side_runs_the_code_that_it_claims(releases):
    for release, version in zip(releases, ("0.1.0", batchwell.__version__), strict=True):
        assert release.call("about") == [version, str(release.root / "client/batchwell/__init__.py")]
        assert release.served.json("/v1/status")["version"] == version
        assert str(release.root / "workers").encode() in release.served.get("/v1/streams/where/batches/0")
    assert batchwell.__version__ != "0.1.0"


@pytest.mark.parametrize("options", [{"transport": "http"}, {"transport": "ws"}, {}, {"compress": True}], ids=str)
def test_every_transport_gives_the_batches_of_the_clients_own_release(pair, options):
    client, other = pair
    for stream in ("photos", "table", "mix", "large", "skipping"):
        theirs = client.read(other.url, stream, epochs=2, **options)
        assert theirs == client.read(client.url, stream, epochs=2, transport="http"), stream
        assert theirs == other.read(other.url, stream, epochs=2, transport="http"), stream


def test_shared_memory_is_really_used(pair):
    client, other = pair
    eventually(lambda: not client.call("read", other.url, "large", transport="http")["maps the arena"])
    assert client.call("read", other.url, "large")["maps the arena"]


def test_ranks_and_single_steps(pair):
    client, other = pair
    for rank, last in enumerate(("drop", "pad", "keep")):
        options = {"rank": rank, "world_size": 3, "batch_size": 3, "last": last, "seed": 7}
        assert client.read(other.url, "photos", **options) == client.read(client.url, "photos", **options)
    assert client.call("fetch", other.url, "photos", 4) == client.call("fetch", client.url, "photos", 4)


def test_a_state_resumes_in_the_other_release(pair):
    saver, other = pair
    for stream in ("photos", "mix", "large"):
        state = saver.call("read", saver.url, stream, steps=2, seed=3)["state"]
        rest = saver.read(saver.url, stream, epochs=2, seed=3)[2:]
        for client, url in ((other, other.url), (other, saver.url), (saver, other.url)):
            assert client.read(url, stream, state=state, epochs=2) == rest


def test_replicas_may_be_of_both_releases(pair):
    client, other = pair
    for stream in ("photos", "large", "table"):
        assert client.read([client.url, other.url], stream, epochs=4) == client.read(client.url, stream, epochs=4)


def test_a_generator_and_a_bad_sample(releases):
    old, new = releases
    assert old.read(new.url, "count-old") == new.read(old.url, "count-new")
    for client, other in (releases, releases[::-1]):
        answer = client.call("read", other.url, "failing")
        assert len(answer["batches"]) == 1 and answer["error"].startswith("SampleError"), answer
        assert "ZeroDivisionError" in answer["error"]


def test_a_reporter(pair):
    client, other = pair
    client.call("report", other.url, "photos", "mixed")
    about = other.served.json("/v1/runs/mixed")
    assert ("loss", 1.5, 1) in [(point["metric"], point["value"], point["step"]) for point in about["latest"]]
    assert len(about["pictures"]) == 1 and about["series"][0]["loader"]["stream"] == "photos"


def test_a_graph(pair):
    client, other = pair
    for size in (3, 1 << 20):
        request, answer = client.call("ask", other.url, "echo", size)
        assert answer == request


def test_status_and_pull(pair):
    client, other = pair
    with batchwell.Loader(other.url, "photos") as loader:
        next(iter(loader))
        status = client.command("status", other.url)
    assert status.returncode == 0 and "stream photos:" in status.stdout and "rank 0 of 1" in status.stdout, status
    pull = client.command("pull", other.url, "photos")
    assert pull.returncode == 0 and "3 batches, 12 samples" in pull.stdout, pull


def test_what_the_old_service_unpacked_is_not_unpacked_again(releases):
    old, new = releases
    cache, entries = old.cache
    used = [line for record in cache.glob("used-v1/[!.]*") for line in map(json.loads, record.read_text().splitlines())]
    for stream in ("table", "signals", "hdf5", "video"):
        assert new.read(new.url, stream) == old.read(old.url, stream)
        files = [cache / name for label, names in used if label.startswith(f"stream {stream} ") for name in names]
        assert files and {file.stat().st_ino for file in files if file.exists()} <= entries, (stream, used)


def test_the_old_service_with_the_new_clients_features(releases):
    old, new = releases
    assert new.read(old.url, "photos", skip=4) == new.read(new.url, "photos", skip=4)
    for transport in ("auto", "ws"):
        answer = new.call("read", old.url, "large", sampler=[3, 1], transport=transport)
        assert not answer["batches"] and "Upgrade the service" in answer["error"], answer
    reload = new.command("reload", old.url)
    assert reload.returncode and "Upgrade the service" in reload.stderr and "Traceback" not in reload.stderr, reload


def test_a_sampler_over_replicas_of_both_releases_gives_no_wrong_batch(releases):
    old, new = releases
    options = {"sampler": list(range(12)) * 5, "batch_size": 2}
    answer = new.call("read", [new.url, old.url], "photos", **options)
    assert answer["batches"] == new.read(new.url, "photos", **options)[: len(answer["batches"])]
    assert len(answer["batches"]) == 30 or "Upgrade the service" in answer["error"], answer


def test_the_old_client_refuses_a_samplers_state(releases):
    old, new = releases
    state = new.call("read", new.url, "photos", sampler=[3, 1, 2], batch_size=1, steps=1)["state"]
    answer = old.call("read", new.url, "photos", state=state)
    assert not answer["batches"] and answer["error"].startswith("ConfigError"), answer


@pytest.mark.parametrize("transport", ["auto", "http", "ws"])
def test_the_old_client_with_the_new_kinds_of_stream(releases, transport):
    old, new = releases

    def both(stream, **options):
        options |= {"epochs": 2, "transport": transport}
        return old.call("read", new.url, stream, **options), new.read(new.url, stream, epochs=2)

    for stream in ("packed", "excluding"):
        answer, right = both(stream)
        assert (answer["error"], answer["batches"]) == (None, right)
    for stream, before in {"changing": 8, "dropping": 2, "phases": 1}.items():
        answer, right = both(stream)
        assert answer["batches"] == right[:before] and "Upgrade batchwell" in answer["error"], answer
    for stream in ("buckets", "singles"):
        # That client asks for a batch_size by itself. Once it has one, the service can tell it more.
        for options, advice in (({}, "batch_size is None"), ({"batch_size": 1}, "upgrade batchwell")):
            answer, _ = both(stream, **options)
            assert not answer["batches"] and advice in answer["error"], answer


def roboflow_export(folder):
    images = [{"id": at, "file_name": f"{at}.jpg", "height": 60, "width": 80} for at in range(4)]
    boxes = [{"id": at, "image_id": at, "category_id": 1, "bbox": [1, 2, 30, 40]} for at in range(4)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    (folder / "_annotations.coco.json").write_text(json.dumps(coco))


def captioned(folder):
    (folder / "metadata.jsonl").write_text("".join(f'{{"file_name": "{at}.jpg", "text": "a"}}\n' for at in range(4)))


@pytest.mark.parametrize("annotate", [roboflow_export, captioned])
def test_a_target_whose_annotations_were_ignored_refuses_its_old_state(releases, tmp_path, annotate):
    old, new = releases
    for at in range(4):
        save(tmp_path / "set" / f"{at}.jpg", photo(seed=at))
    annotate(tmp_path / "set")
    with contextlib.closing(Served(tmp_path, tmp_path / "set", env=old.env, workers=1)) as served:
        state = old.call("read", served.url, "default", batch_size=2, steps=1)["state"]
        rest = old.read(served.url, "default", batch_size=2, state=state)
    with contextlib.closing(Served(tmp_path, tmp_path / "set", env=new.env, workers=1)) as served:
        assert new.call("read", served.url, "default", state=state)["error"].startswith("StreamChanged")
    streams = {"default": {"source": {"type": "images", "path": tmp_path / "set"}, "ops": "train"}}
    with contextlib.closing(Served(tmp_path, streams, env=new.env, workers=1)) as served:
        assert new.read(served.url, "default", batch_size=2, state=state) == rest
