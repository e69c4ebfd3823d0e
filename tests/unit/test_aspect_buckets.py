"""Buckets by aspect ratio, and `fit_bucket`."""

import numpy as np
import pytest
from PIL import Image

from batchwell import SampleError
from batchwell_workers.formats.images import decode
from support.buckets import epoch_of
from support.inline import Inline, photo, save
from support.shards import encoded, write_tar

SIZES = [(60, 60), (300, 400), (400, 300), (90, 300), (301, 402), (40, 400), (200, 200), (403, 299)]
ASPECT = {"buckets": {"by": "aspect", "size": 64, "multiple": 8, "rows": 2}}


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff", "tar", "csv"])
def test_aspect_buckets_measure_upright_headers(tmp_path, kind, monkeypatch):
    end = "jpg" if kind in ("tar", "csv") else kind
    for at, size in enumerate(SIZES):
        (exif := Image.Exif())[274] = 6 if at % 2 else 1
        save(tmp_path / "p" / f"{at}.{end}", photo(*size[:: -1 if at % 2 else 1]), exif=exif)
    write_tar(tmp_path / "a.tar", {path.name: path.read_bytes() for path in sorted((tmp_path / "p").iterdir())})
    (tmp_path / "a.csv").write_text("image,n\n" + "".join(f"p/{at}.jpg,{at}\n" for at in range(8)))
    path, keys = {"tar": ("a.tar", {"fields": {"image": "jpg"}}), "csv": ("a.csv", {"images": ["image"]})}.get(
        kind, ("p", {})
    )
    with monkeypatch.context() as patch:
        if kind != "tiff":
            patch.delattr(decode, "_decode_image")
        stream = Inline(None, tmp_path / path, [{"op": "fit_bucket"}], ASPECT, **keys)
    shapes, frames = {}, epoch_of(stream)
    for frame in frames:
        for row, id in enumerate(frame.header["ids"]):
            assert tuple(frame.data["original_size"][row]) == SIZES[id]
            shapes[id] = frame.data["image"][row].shape[:2]
    assert [shapes[id] for id in range(8)] == [
        (64, 64),
        (56, 72),
        (72, 56),
        (32, 128),
        (56, 72),
        (32, 128),
        (64, 64),
        (72, 56),
    ]
    assert len(frames) == 4


@pytest.mark.parametrize("crop", ["center", "random"])
def test_fit_bucket_is_a_resize_and_a_crop_that_annotations_follow(tmp_path, crop):
    image = photo(100, 300)
    write_tar(tmp_path / "a.tar", {"0.png": encoded(image), "0.json": b"[[150, 25, 180, 50]]"})
    stream = Inline(
        None,
        tmp_path / "a.tar",
        [{"op": "fit_bucket", "crop": crop}],
        {"buckets": ASPECT["buckets"] | {"multiple": 16}},
        fields={"image": "png", "boxes": "json"},
    )
    resized, corners = np.asarray(Image.fromarray(image).resize((128, 43), Image.Resampling.BILINEAR)), set()
    for epoch in range(12):
        found = stream.all(epoch=epoch)
        corners.add(corner := tuple(found["crop_top_left"][0].tolist()))
        assert np.abs(found["image"][0].astype(int) - resized[corner[0] :][:32]).max() <= 1
        expected = np.clip([64, 10.75 - corner[0], 76.8, 21.5 - corner[0]], 0, None)
        np.testing.assert_allclose(found["boxes"][0][0], expected, atol=1e-3)
    assert corners == {(5, 0)} if crop == "center" else len(corners) > 4


def test_an_image_keeps_its_bucket_through_random_ops_and_has_its_caption(tmp_path):
    for at in range(4):
        save(tmp_path / "p" / f"{at}.png", photo(50, 200))
        (tmp_path / "p" / f"{at}.txt").write_bytes(f"a café\r\nnumber {at}\r\n".encode(("utf-8-sig", "utf-16")[at % 2]))
    ops = [{"op": "random_crop", "size": [48, 20]}, {"op": "fit_bucket"}]
    stream = Inline(
        None,
        tmp_path / "p",
        ops,
        {"buckets": ASPECT["buckets"] | {"budget": 3 * 4096, "rows": 9}},
        captions="{stem}.txt",
    )
    found = stream.all()
    assert found["image"].shape == (3, 32, 128, 3) and found["caption"][1] == "a café\nnumber 1" and not stream.notes
    (tmp_path / "p" / "2.txt").unlink()
    with pytest.raises(SampleError, match="2.txt did not exist"):
        Inline(None, tmp_path / "p", captions="{stem}.txt").all()
