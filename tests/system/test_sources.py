"""Sources through a real service or server. `tests/unit` has their details."""

import http.server
import json
import os
import threading

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell
from batchwell import ConfigError, Loader
from batchwell_workers.runtime import notes
from support.detection import FLIP, FLIPPED, XYWH, Detections, listed
from support.inline import Inline, photo, photo_folder, save
from support.layouts import advised_config, make
from support.service import frames
from support.shards import encoded
from support.video import write_video


@pytest.fixture(autouse=True)
def no_earlier_notes():
    notes.take()


def test_box_format_in_local_where_the_second_epoch_comes_from_the_cache():
    keys = {"box_format": "xywh", "ragged": ["boxes", "box_labels"], "deterministic": True, "workers": 1}
    with batchwell.local(Detections(XYWH), 3, False, ops=[{"op": "resize", "size": 60}, FLIP], **keys) as loader:
        assert [listed(batch["boxes"]) for _ in range(2) for batch in loader] == [FLIPPED, FLIPPED]


class ByQuery(http.server.BaseHTTPRequestHandler):
    """Serves a table of the digit after `id=`. All have one size and no version, so only the link tells them apart."""

    def do_GET(self):
        body = f"n\n{self.path.partition('id=')[2][0]}\n".encode()
        start, _, end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        part = body[int(start) : int(end or len(body)) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(part)))
        self.send_header("Content-Range", f"bytes {start}-{int(start) + len(part) - 1}/{len(body)}")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(part)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_links_that_differ_in_their_query_have_an_entry_each_whatever_their_signature(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ByQuery) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            link = f"http://127.0.0.1:{server.server_port}/a.csv"
            queries = ["id=1&X-Amz-Signature=a", "id=2&X-Amz-Signature=b", "id=1&X-Amz-Signature=c"]
            streams, stored = [], []
            for query in queries:
                streams.append(Inline("table", f"{link}?{query}"))
                stored.append(len(list(tmp_path.glob("results-v1/*/*"))))
            assert [stream.lists()["n"] for stream in streams] == [[1], [2], [1]]
        finally:
            server.shutdown()
    assert 0 < stored[0] < stored[1] == stored[2]


def test_the_same_bytes_for_any_workers(serve, tmp_path):
    rng = np.random.default_rng(0)
    for at in range(24):
        save(tmp_path / "clips" / f"{at // 8}" / f"{at}.jpg", rng.integers(0, 256, (40, 48, 3), np.uint8))
        np.save(tmp_path / "clips" / f"{at // 8}" / f"{at}.npy", rng.uniform(5, 35, (5, 2)))
    stream = {
        "source": {"type": "frames", "path": "clips", "window": 3, "gap": [1, 2], "keypoints": "{stem}.npy"},
        "ops": [{"op": "random_crop", "size": 32}, {"op": "affine"}, {"op": "flip"}, {"op": "color_jitter"}],
        "outputs": {"input": [{"op": "warp"}, {"op": "gray"}], "target": [], "mask": [{"op": "hull_mask"}]},
        "batch_size": 5,
    }
    one, three = (serve({"s": stream}, workers=workers) for workers in (1, 3))
    ours, theirs = ([f.bytes for f in frames(served.get("/v1/streams/s/batches?epochs=3"))] for served in (one, three))
    assert ours == theirs and len(set(ours)) == 10
    with Loader(one.url) as loader:
        assert list(loader[0]) == ["input", "target", "mask", "frame", "clip", "keypoints"]


def test_outputs_draw_apart_and_cannot_spoil_each_other():
    def blank(sample):
        sample["image"][:] = 0
        return sample

    view = [{"op": "random_crop", "size": 20}]
    with batchwell.local([{"image": photo()}], outputs={"none": [blank], "a": view, "b": view}, workers=1) as loader:
        batch = loader[0]
    assert not batch["none"].any() and batch["a"].any() and (batch["a"] != batch["b"]).any()


X, Y = np.arange(50 * 12, dtype=np.float32).reshape(50, 3, 4), np.arange(50)


def write(path, options=None, file=None, **datasets):
    with h5py.File(path, "w", **(file or {})) as out:
        for name, data in datasets.items():
            out.create_dataset(name.replace("__", "/"), data=data, **(options or {}))
    return path


def test_files_named_for_splits_become_streams(serve, tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data" / "mnist_train.h5", y=Y)
    write(tmp_path / "data" / "mnist_test.h5", y=Y[:7] + 100)
    with pytest.raises(ConfigError, match="splits test, train, which would be mixed"):
        Inline("hdf5", tmp_path / "data")
    served = serve(tmp_path / "data")
    with Loader(served.url) as train, Loader(served.url, "test") as test:
        assert sorted(train[0]["y"]) == Y.tolist() and test[0]["y"].tolist() == list(range(100, 107))


def test_another_resizer_is_named_in_decoders_and_leaves_the_fingerprint(tmp_path, serve):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['cykooz_resizer'] = None\n")
    streams = {"s": {"source": {"path": photo_folder(tmp_path / "photos")}, "ops": "train"}}
    without = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    usual, other = (serve(streams, env=env, workers=1).json("/v1/streams/s") for env in ({}, without))
    assert usual["fingerprint"] == other["fingerprint"] and usual["fields"] == other["fields"]
    assert "cykooz" in usual["decoders"] and "cykooz" not in other["decoders"] and "by Pillow" in other["decoders"]


SKIP = {"on_error": "skip"}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_chat_data_with_a_broken_line_reaches_a_trainer(tmp_path, serve):
    chats = [[{"role": "assistant", "tool_calls": [{"arguments": {key: 1}}]}] for key in "abc"]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    path.write_text(path.read_text() + '{"messages": [')
    with Loader(serve({"a": {"source": {"path": str(path)}, **SKIP}}).url, batch_size=4, shuffle=False) as loader:
        assert json.dumps(loader[0]["messages"][:3]) == json.dumps(chats)


def test_images_as_hugging_face_stores_them(tmp_path, serve):
    images = [photo(20 + at, 30, at) for at in range(3)]
    columns = {"img": [{"bytes": encoded(image), "path": None} for image in images], "label": [1, 0, 1]}
    columns["audio"] = [{"bytes": b"RIFF", "path": "a.wav"}] * 3
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps(features)}), tmp_path / "a.parquet")
    stream = Inline("table", tmp_path / "a.parquet", stream={"ragged": ["img"]})
    assert all(map(np.array_equal, stream.all()["img"], images)) and stream.classes == ["cat", "dog"]
    assert stream.all()["audio/bytes"] == [b"RIFF"] * 3
    assert Inline("table", tmp_path / "a.parquet", images=[]).all()["img/bytes"][0] == encoded(images[0])
    with Loader(serve(tmp_path / "a.parquet").url) as loader:
        assert loader[0]["img"].shape == (3, 224, 224, 3)


TOKENS = np.random.default_rng(0).integers(0, 50257, 400).astype(np.uint16)


@pytest.mark.parametrize("start", [b"PK", b"\x1f\x8b\x08\0", b"\x80\x04\x95\0", b"BZh9", b"PAR1", b"  a,"])
def test_tokens_that_start_like_another_format_are_served(tmp_path, start):
    (tmp_path / "a.bin").write_bytes(data := start + TOKENS.tobytes())
    served = Inline("tokens", tmp_path, dtype="uint16", length=len(data) // 2).all()["tokens"]
    assert served.astype("<u2").tobytes() == data


def test_keypoints_for_a_video_and_a_folder_of_videos_as_the_target(serve, tmp_path):
    (tmp_path / "videos").mkdir()
    for name in "ab":
        write_video(tmp_path / "videos" / f"{name}.mp4", count=4)
        np.save(tmp_path / "videos" / f"{name}.npy", np.arange(4.0)[:, None, None] + np.zeros((3, 2)))
    batch = Inline("frames", tmp_path / "videos", window=2, keypoints="{stem}.npy").all()
    assert batch["keypoints"].shape == (6, 2, 3, 2) and (batch["keypoints"][..., 0, 0] == batch["frame"]).all()
    with Loader(serve(tmp_path / "videos").url) as loader:
        assert loader[0]["image"].shape == (8, 1, 224, 224, 3)


BOX = [[160, 240, 480, 400]]  # YOLO's 0.5 0.5 0.5 0.25, in 640×640 pixels


def test_the_advised_config_is_served_as_it_is_printed(serve, tmp_path):
    root = make(tmp_path / "data", "images/train/a.jpg", "labels/train/a.txt")
    (tmp_path / "advised.toml").write_text(advised_config(root, "a YOLO data set"))
    with Loader(serve(tmp_path / "advised.toml").url) as loader:
        assert loader[0]["boxes"][0].tolist() == BOX
