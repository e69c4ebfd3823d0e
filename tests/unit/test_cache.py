"""The sample cache changes no byte, and scaled decoding changes few."""

import contextlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from batchwell import StreamChanged
from batchwell_service.config.settings import Server
from batchwell_service.memory.sample_cache_file import Cache, cache_size
from batchwell_workers.runtime import sample_cache
from support.inline import Inline, photo, photo_folder, save
from support.service import CAST
from support.shards import encoded, write_tar

CLIPS = Path(__file__).parents[2] / "examples" / "data" / "clips"
CROP, RESIZE = {"op": "random_resized_crop", "size": 24}, {"op": "resize", "size": 40}
SCRIBBLE = {"op": "call", "call": f"{CAST}:scribble"}
JITTER = {"op": "color_jitter", "contrast": 0.5}


@contextlib.contextmanager
def cache_of(size):
    made = Cache(Server(cache=size))
    sample_cache.attach(made.descriptor)
    try:
        yield made
    finally:
        sample_cache.attach(None)
        made.close()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    photos = photo_folder(root / "photos")
    exif = Image.Exif()
    exif[0x0112] = 6
    save(photos / "cat" / "turned.jpg", photo(), exif=exif)
    tall = bytearray(save(photos / "cat" / "damaged.jpg", photo(400, 60), quality=95).read_bytes())
    tall[-300:-200] = b"\xff\x00" * 50  # below most crops
    (photos / "cat" / "damaged.jpg").write_bytes(tall)
    write_tar(root / "a.tar", {f"{at}.jpg": encoded(photo(60, 90, at), "JPEG") for at in range(12)})
    (root / "a.csv").write_text(
        "image\n" + "\n".join(str(path.relative_to(root)) for path in sorted(photos.glob("dog/*")))
    )
    np.save(root / "image.npy", np.stack([photo(seed=seed) for seed in range(12)]))
    with av.open(root / "a.mp4", "w") as video:
        track = video.add_stream("mpeg4", 10, width=80, height=64)
        for frame in [*(av.VideoFrame.from_ndarray(photo(64, 80, at)) for at in range(12)), None]:
            video.mux(track.encode(frame))
    return root


CASES = {
    "crop": ("images", "photos", [CROP, {"op": "flip"}], {}),
    "fixed": ("images", "photos", [RESIZE, {"op": "center_crop", "size": 40}, {"op": "normalize"}], {}),
    "views": ("images", "photos", [RESIZE, {"op": "flip", "p": 1.0}, JITTER, CROP], {}),
    "in place": ("images", "photos", [SCRIBBLE | {"deterministic": True}, SCRIBBLE, CROP], {}),
    "tar": ("tar", "a.tar", [CROP], {"fields": {"image": "jpg"}}),
    "table": ("table", "a.csv", [CROP], {"images": ["image"]}),
    "arrays": ("arrays", "image.npy", [RESIZE, CROP], {}),
    "windows": ("frames", CLIPS, [CROP, SCRIBBLE], {"window": 3, "gap": [1, 2], "masks": "{stem}_mask.png"}),
    "video": ("frames", "a.mp4", [SCRIBBLE, CROP], {"window": 3}),
    "resized video": ("frames", "a.mp4", [RESIZE, CROP], {"window": 2, "stride": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_off_cold_warm_and_half_full_give_the_same_bytes(data, case):
    kind, path, ops, keys = CASES[case]

    def epochs():
        stream = Inline(kind, data / path, ops, {"on_error": "skip"}, **keys)
        return [stream.encoded(shuffle=True, epoch=epoch) for epoch in (0, 1, 0, 2, 3, 4)]

    off = epochs()
    with cache_of("8MiB") as whole:
        assert epochs() == off
        hits, misses = sample_cache.take_counts()
        assert hits > 2.5 * misses > 0
        size = whole.used
    with cache_of(max(size // 2, 64 << 10)) as half:
        assert epochs() == off and 0 < half.used <= min(size, half.size)


@pytest.mark.parametrize("case", ["crop", "tar", "table", "arrays", "resized video"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_cached_sample_outlasts_its_file_and_any_other_is_an_error(data, tmp_path, case, is_removed):
    kind, path, ops, keys = CASES[case]
    root = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("damaged.jpg"))
    with cache_of("8MiB"):
        stream = Inline(kind, root / path, ops, **keys)
        first = stream.encoded(batch_size=2)
        for file in [file for file in root.rglob("*") if file.is_file()]:
            file.unlink() if is_removed else file.write_bytes(file.read_bytes() + b"\0")
        assert stream.encoded(batch_size=2) == first
        with pytest.raises(StreamChanged, match="since the service started"):
            stream.encoded(batch_size=2, offset=4)


def test_an_unpacked_copy_outlasts_its_file(tmp_path):
    (file := tmp_path / "a.csv").write_text("n,m\n1,2\n")
    stream = Inline("table", file)
    file.write_text("n,m\n30,40\n")
    assert stream.lists() == {"n": [1], "m": [2]}


def test_random_code_is_never_cached_and_records_come_back_read_only():
    with cache_of("1MiB") as made:
        Inline("dataset", None, call=f"{CAST}:Numbers").all()
        assert made.used == 0
        section, values = sample_cache.CacheSection("a"), [{"x": np.arange(n), "t": ("é", None)} for n in range(2000)]
        for number, value in enumerate(values):
            section.put(number, value)
        found = [section.get(number) for number in range(2000)]
        kept = sum(value is not None for value in found)
        assert 400 < kept < 2000 and not section.has_room and sample_cache.CacheSection("b").get(0) is None
        assert all(
            np.array_equal(a["x"], b["x"]) and not a["x"].flags.writeable
            for a, b in zip(found[:kept], values, strict=False)
        )


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "a/memory.max": 3 << 30,
            "a/memory.current": 2 << 30,
            "a/memory.stat": f"inactive_file {1 << 30}",
            "a/b/memory.max": "max",
        },
        {
            "proc/self/cgroup": "4:memory:/a",
            "memory/memory.limit_in_bytes": 3 << 30,
            "memory/memory.usage_in_bytes": 1 << 30,
        },
    ],
)
def test_auto_respects_a_containers_limit(tmp_path, monkeypatch, files):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 << 30, available=60 << 30))
    for name, text in files.items():
        (path := tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(f"{text}\n")
    assert cache_size(Server(workers=2), tmp_path) == 256 << 20
    assert cache_size(Server(cache="10GiB"), tmp_path) == 1536 << 20


def test_auto_stops_growing_when_memory_runs_short(monkeypatch):
    monkeypatch.setattr("batchwell_service.memory.sample_cache_file.memory", lambda root=None: (64 << 30, 4 << 30))
    with contextlib.closing(Cache(Server(workers=1))) as made:
        shared = sample_cache.SampleCache(made.descriptor)
        assert shared.put(1, 1, "kept")
        made.yield_to_others()
        assert not shared.put(1, 2, "refused") and shared.get(1, 1) == "kept"


def psnr(one, other):
    return 10 * np.log10(255**2 / np.square(one.astype(float) - other).mean())


@pytest.mark.parametrize(("size", "orientation"), [((1200, 1800), 1), ((1203, 1795), 6), ((1795, 1203), 3)])
def test_a_large_photo_is_scaled_in_the_dct_to_nearly_the_same_pixels(tmp_path, size, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(tmp_path / "a.jpg", photo(*size), exif=exif, quality=90)
    ops = [{"op": "resize", "size": 128}]
    scaled, full = (Inline("images", tmp_path, ops, {"scale_jpeg": flag}) for flag in (True, False))
    ours, theirs = scaled.all()["image"], full.all()["image"]
    assert ours.shape == theirs.shape and 45 < psnr(ours, theirs) < 70 and scaled.fingerprint != full.fingerprint
    with cache_of("1MiB"):
        assert all(np.array_equal(scaled.all()["image"], ours) for _ in range(2))


def test_streams_share_cached_samples_only_if_they_hold_the_same(data):
    def hits(*ops, **stream):
        Inline("images", data / "photos", ops, stream).encoded(batch_size=2)
        return sample_cache.take_counts()[0]

    small, other = ({"op": "resize", "size": [side, side]} for side in (16, 24))
    with cache_of("8MiB"):
        assert [hits(small), hits(small, {"op": "flip"}), hits(other), hits(small, version="2")] == [0, 2, 0, 0]
