"""Google Cloud Storage on an emulator, and stand-ins for the Hugging Face hub and for an S3 that has faults."""

import hashlib
import json
import os
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gcp_storage_emulator.server import create_server

from batchwell import ConfigError, Loader, StreamChanged
from support.inline import Inline, photo_folder
from support.service import free_port
from support.web import Files, web_server

OPS = [{"op": "resize", "size": [8, 8]}]
OLD, NEW = "a" * 40, "b" * 40


def test_google_cloud_storage(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false"
    )  # that asks Google's own address for a bucket's kind
    import gcsfs

    photos = photo_folder(tmp_path / "photos")
    options = {"token": "anon", "project": "test", "endpoint_url": f"http://127.0.0.1:{(port := free_port())}"}
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        fs = gcsfs.GCSFileSystem(**options)
        for path in photos.rglob("*.jpg"):
            upload = f"{options['endpoint_url']}/upload/storage/v1/b/bucket/o"
            fs.call("POST", upload, uploadType="media", name=str(path.relative_to(tmp_path)), data=path.read_bytes())
        stream, expected = Inline(None, "gs://bucket/photos", OPS, options=options), Inline(None, photos, OPS).encoded()
        assert stream.encoded() == expected
        fs.call("PATCH", "b/{}/o/{}", "bucket", "photos/cat/000.jpg", json={"metadata": {"checked": "yes"}})
        assert stream.encoded() == expected
        data = (photos / "cat" / "000.jpg").read_bytes()[::-1]
        fs.call("POST", upload, uploadType="media", name="photos/cat/000.jpg", data=data)
        with pytest.raises(StreamChanged, match="000.jpg has changed"):
            stream.encoded()


def test_a_google_object_takes_one_request_and_its_generation_is_its_version(tmp_path, monkeypatch):
    """The emulator neither sends the generation with an object, nor changes the etag with the metadata."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    data = (photo_folder(tmp_path, 1, ["a"]) / "a" / "000.jpg").read_bytes()
    about = {
        "kind": "storage#object",
        "bucket": "b",
        "name": "p/0.jpg",
        "size": len(data),
        "generation": "7",
        "etag": "x",
    }

    def intercept(request):
        if "alt=media" not in request.path:
            return 200, {}, json.dumps({"kind": "storage#objects", "items": [about]}).encode()
        first, last = map(int, request.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-"))
        return 200, {"x-goog-generation": about["generation"], "ETag": about["etag"]}, data[first : last + 1]

    with web_server(tmp_path) as web:
        web.intercept = intercept
        stream = Inline("images", "gs://b/p", options={"token": "anon", "project": "test", "endpoint_url": web.url})
        web.requests.clear()
        about["etag"] = "y"
        assert stream.all()["path"] == ["0.jpg"] and len(web.requests) == 1
        about["generation"] = "8"
        with pytest.raises(StreamChanged):
            stream.all()


class Bucket(Files):
    """The two calls of S3 that are used, with pages of five keys."""

    def serve(self):
        url, root = urlsplit(self.path), Path(self.server.root)
        if not url.query:
            return self.send_path(root / unquote(url.path).removeprefix("/bucket/"))
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        paths = sorted(
            path for path in root.rglob("*.jpg") if str(path).startswith(f"{root}/{query.get('prefix', '')}")
        )
        if "delimiter" in query:
            folders = {str(path.parent.relative_to(root)) for path in paths}
            page = "".join(f"<CommonPrefixes><Prefix>{folder}/</Prefix></CommonPrefixes>" for folder in folders)
        else:
            start = int(query.get("continuation-token", 0))
            page = "".join(
                f"<Contents><Key>{path.relative_to(root)}</Key><Size>{path.stat().st_size}</Size>"
                f'<ETag>"{path.stat().st_mtime_ns}"</ETag></Contents>'
                for path in paths[start : start + 5]
            )
            if start + 5 < len(paths):
                page += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{start + 5}</NextContinuationToken>"
        return self.answer(200, {}, f"<ListBucketResult>{page}</ListBucketResult>".encode())


def test_s3_repeats_only_the_page_that_failed_and_takes_one_request_for_a_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    faults = [[503, {}, b"<Error><Code>ServiceUnavailable</Code></Error>"], [429, {"Retry-After": 1}], [500]]
    with web_server(photo_folder(tmp_path / "photos").parent, Bucket) as web:
        web.intercept = lambda request: faults.pop() if faults and "token=10" in request.path else None
        options = {"anon": True, "endpoint_url": web.url}
        stream = Inline("images", "s3://bucket/photos", OPS, options=options)
        assert not faults and sum("token=5" in path for _, path, _ in web.requests) == 1
        web.requests.clear()
        assert stream.encoded() == Inline(None, tmp_path / "photos", OPS).encoded() and len(web.requests) == 12
        web.intercept = lambda request: [403, {}, b"<Error><Code>AccessDenied</Code></Error>"]
        with pytest.raises(ConfigError, match="was refused.*AWS credentials"):
            Inline("images", "s3://bucket/photos", options=options)


class Hub(Files):
    """The routes that huggingface_hub calls, for the data set me/set. Each commit is a folder, and `main` a link."""

    def serve(self):
        url = urlsplit(self.path)
        parts, query = [unquote(part) for part in url.path.split("/")[1:]], parse_qs(url.query)
        if parts[0] == "cdn":
            return self.send_path(Path(self.server.root, *parts[1:]))
        _, *repo, route, revision = (parts := parts[parts[0] == "api" :])[:5]
        if repo != ["me", "set"]:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if not (commit := Path(self.server.root, revision).resolve()).exists():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "revision":
            return self.answer(200, {}, json.dumps({"id": "me/set", "sha": commit.name}).encode())
        if route == "resolve":
            return self.answer(302, {"Location": quote(f"/cdn/{commit.name}/{'/'.join(parts[5:])}")})
        if not (folder := commit.joinpath(*parts[5:])).is_dir():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        paths = sorted(folder.rglob("*") if query["recursive"][0].lower() == "true" else folder.iterdir())
        start = int(query.get("cursor", [0])[0])
        page = [self.describe(path, commit) for path in paths[start : start + 5]]
        more = f'<{self.server.url}{url.path}?recursive={query["recursive"][0]}&cursor={start + 5}>; rel="next"'
        return self.answer(200, {"Link": more} if start + 5 < len(paths) else {}, json.dumps(page).encode())

    def describe(self, path, commit):
        data = b"" if path.is_dir() else path.read_bytes()
        about = {"path": str(path.relative_to(commit)), "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        return about | {"type": "directory" if path.is_dir() else "file"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")  # the hub's client refuses an empty one, even for plain HTTP
    for commit, count in ((OLD, 12), (NEW, 14)):
        photo_folder(tmp_path / commit / "photos", count)
        (tmp_path / commit / "data").mkdir()
        for split in ("train", "test"):
            pq.write_table(pa.table({"n": range(count)}), tmp_path / commit / "data" / f"{split}-0.parquet")
    (tmp_path / "main").symlink_to(OLD)
    with web_server(tmp_path, Hub) as web:
        yield web


@pytest.mark.parametrize("path", ["photos", "data/train-0.parquet", "data/train-*.parquet"])
def test_the_hub_gives_the_same_bytes_as_a_disk(hub, tmp_path, path):
    ops = OPS if path == "photos" else []
    for revision, commit in (("", OLD), (f"@{NEW}", NEW)):
        stream = Inline(None, f"hf://datasets/me/set{revision}/{path}", ops, options={"endpoint": hub.url})
        assert stream.encoded() == Inline(None, tmp_path / commit / path, ops).encoded()
        assert (f"write me/set@{OLD}" in stream.notes) == (not revision)


def test_a_service_stays_on_the_commit_that_it_started_with(hub, tmp_path, serve):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
    served = serve({"s": {"source": {"path": "hf://datasets/me/set/photos"}, "ops": OPS}}, env=env, workers=1)
    os.remove(tmp_path / "main")
    (tmp_path / "main").symlink_to(NEW)
    served.workers()[0].kill()
    with Loader(served.url) as loader:
        assert len(loader[0]["path"]) == 12 and not any(NEW in path for _, path, _ in hub.requests)
    with Loader(serve("hf://datasets/me/set/data", env=env).url, "test") as loader:
        assert loader[0]["n"].tolist() == list(range(14))


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("other", "was refused.*HF_TOKEN"), ("set@v9", "set@v9.*404"), ("set/fotos", "does not exist")],
)
def test_what_the_hub_lacks_or_refuses(hub, path, complaint):
    with pytest.raises(ConfigError, match=f"(?s){complaint}"):
        Inline("table", f"hf://datasets/me/{path}", options={"endpoint": hub.url})
