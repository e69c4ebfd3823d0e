"""Paths behind URLs: a real S3 server (SeaweedFS) and a real web server, both on loopback."""

import http.client
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell
from batchwell import Loader
from support.inline import photo, save
from support.service import eventually, frames, free_port, is_listening, run, write_config
from support.shards import encoded, write_tar

WEED = shutil.which("weed") or Path(__file__).parents[2] / ".venv" / "programs" / "bin" / "weed"
PHOTOS = 1100  # more than one page of a listing


class Seaweed:
    def __init__(self, folder):
        self._folder, self.port = folder, free_port()
        self._ports = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        keys = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
        anyone = {"name": "anonymous", "actions": ["Admin"]}  # for this file's own uploads
        (folder / "s3.json").write_text(json.dumps({"identities": [keys, anyone]}))
        self.start()

    def start(self):
        flags = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
            "-dir=.",
        ]
        flags += [
            "-s3",
            f"-s3.port={self.port}",
            f"-s3.port.grpc={free_port()}",
            "-s3.port.iceberg=0",
            "-s3.config=s3.json",
        ]
        with open(self._folder / "weed.log", "a") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *flags, *self._ports], cwd=self._folder, stdout=log, stderr=log
            )
        eventually(lambda: is_listening(self.port), timeout=120)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def request(self, method, path, data=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"/{path}", data)
            return connection.getresponse().status < 300

    def put(self, path, data=None):
        eventually(lambda: self.request("PUT", path, data), timeout=60)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for at in range(PHOTOS):
        save(root / "photos" / ("train" if at > 9 else "val") / f"class{at % 3}" / f"{at}.png", photo(8, 8, at))
    for folder in ("shards", "table"):
        (root / folder).mkdir()
    for part, mode in enumerate(["w", "w", "w:gz"]):
        ids = range(part * 40, part * 40 + 40)
        members = [(f"{id}.png", encoded(photo(8, 8, id))) for id in ids] + [(f"{id}.cls", b"%d" % id) for id in ids]
        write_tar(root / "shards" / f"{part:02}.tar", members, mode)
        pq.write_table(
            pa.table({"n": ids, "text": list(map(str, ids))}), root / "table" / f"{part}.parquet", row_group_size=9
        )
    return root


@pytest.fixture(scope="module")
def s3(tmp_path_factory, data):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        server.put("bucket")
        with ThreadPoolExecutor(8) as pool:
            files = [path for path in data.rglob("*") if path.is_file()]
            list(pool.map(lambda path: server.put(f"bucket/{path.relative_to(data)}", path.read_bytes()), files))
        with pytest.MonkeyPatch.context() as patch:
            settings = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
            settings |= {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "DEFAULT_REGION": "us-east-1"}
            for name, value in settings.items():
                patch.setenv(f"AWS_{name}", value)
            yield server
    finally:
        server.kill()


def streams_at(root):
    paths = {"photos": "photos/train", "shards": "shards/{00..02}.tar", "folder": "shards", "table": "table/*.parquet"}
    streams = {name: {"source": {"path": f"{root}/{path}"}} for name, path in paths.items()}
    return streams | {"packed": {"source": {"path": f"{root}/table", "unpack": 0}}}


def assert_as_on_disk(serve, data, root):
    """Fingerprints are in the frames, so a copy on disk and one behind a URL are the same stream."""
    here, there = serve(streams_at(data)), serve(streams_at(root))
    for name in streams_at(root):
        ours, theirs = ([f.bytes for f in frames(s.get(f"/v1/streams/{name}/batches?epochs=1"))] for s in (here, there))
        assert ours == theirs and len(ours) > 2, name
    assert there.json("/v1/streams/photos")["samples"] == PHOTOS - 10


def test_s3_gives_the_same_bytes_as_a_disk(serve, data, s3):
    assert_as_on_disk(serve, data, "s3://bucket")


def test_a_web_server_gives_the_same_bytes_as_a_disk(serve, data, start_nginx):
    assert_as_on_disk(serve, data, start_nginx(f"root {data}; autoindex on;"))


def test_a_web_server_without_ranges_is_named(tmp_path, data, start_nginx):
    result = run("check", start_nginx(f"root {data}; max_ranges 0;") + "/shards/00.tar")
    assert result.returncode == 2 and "ignores ranges" in result.stderr


def test_a_url_as_the_target_and_urls_that_lead_nowhere(serve, s3, tmp_path):
    served = serve("s3://bucket/photos")
    with Loader(served.url, "val") as loader:
        assert loader[0]["image"].shape == (10, 224, 224, 3) and len(loader.classes) == 3
    wrong = {"type": "images", "path": "s3://bucket/photos/val", "options": {"key": "key", "secret": "hunter2"}}
    for target, words in (
        ("s3://bucket/fotos", "holds no files"),
        (write_config(tmp_path, {"s": {"source": wrong}}), "credentials"),
    ):
        result = run("serve", target)
        assert result.returncode == 2 and words in result.stderr and "hunter2" not in result.stderr, result.stderr


def test_an_object_that_changes_is_a_named_error(serve, s3):
    for name in "ab":
        s3.put(f"bucket/changing/{name}.png", encoded(np.zeros((8, 8, 3), np.uint8), "BMP"))
    served = serve(
        {"s": {"source": {"path": "s3://bucket/changing"}, "on_error": "skip", "batch_size": 1, "shuffle": False}}
    )
    s3.put("bucket/changing/a.png", encoded(np.ones((8, 8, 3), np.uint8), "BMP"))
    assert s3.request("DELETE", "bucket/changing/b.png")
    for step, words in enumerate(["a.png has changed", "b.png has been removed"]):
        assert words in served.json(f"/v1/streams/s/batches/{step}", 409)["error"]["message"]


def test_the_server_drops_out_for_a_while(serve, data, s3):
    stream = {"on_error": "skip", "batch_size": 50}
    source = {"path": "s3://bucket/photos/train"}
    streams = {"s": stream | {"source": source}, "hasty": stream | {"source": source | {"retry": "1s"}}}
    served = serve(streams, queue=1, sample_timeout="2s", workers=3)
    with Loader(served.url, "s", transport="ws", prefetch=0) as loader, ThreadPoolExecutor() as pool:
        batches = iter(loader)
        first = next(batches)
        s3.kill()
        try:
            rest = pool.submit(list, batches)
            for _ in range(3):  # so the outage outlasts sample_timeout
                with Loader(served.url, "hasty") as hasty, pytest.raises(batchwell.SampleError) as caught:
                    hasty[0]
                assert caught.value.code == "read_failed"
            assert not rest.done()
        finally:
            s3.start()
        paths = [path for batch in [first, *rest.result()] for path in batch["path"]]
    assert (
        len(set(paths)) == PHOTOS - 10
        and served.metric("streams/s/bad_samples") == served.metric("workers/restarts") == 0
    )
