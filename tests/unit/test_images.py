import io
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from batchwell import ConfigError, RequestError, SampleError, StreamChanged
from batchwell_workers.formats.images.decode import BadImage, decode_image
from batchwell_workers.ops import make_op
from batchwell_workers.order.rng import Key, name_key
from support.inline import Inline, photo, photo_folder, save

SMALL = [{"op": "resize", "size": [8, 8]}]


def as_bytes(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("P", "PNG", {"transparency": bytes(range(200))}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("1", "PNG", {}),
        ("RGB", "WEBP", {}),
        ("P", "GIF", {}),
        ("RGB", "TIFF", {}),
        ("RGB", "BMP", {}),
    ],
)
def test_every_mode_becomes_rgb_with_the_right_tones(mode, format, options):
    original = Image.fromarray(photo()).convert(mode)
    data = as_bytes(original, format, **options)
    pixels = decode_image(data)
    assert (pixels.dtype, pixels.shape) == (np.uint8, (60, 80, 3))
    assert (pixels == np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))[..., :3]).all()
    assert np.abs(pixels.mean((0, 1)) - np.asarray(original.convert("RGB")).mean((0, 1))).max() < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_not_white(format):
    pixels = decode_image(as_bytes(np.array([[0, 0x9000, 0xFFFF]], np.uint16), format))
    assert pixels.tolist() == [[[0] * 3, [144] * 3, [255] * 3]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientations_come_out_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = as_bytes(photo(), format, exif=exif)
    pixels = decode_image(data, lambda height, width: height)
    assert pixels.shape == ((80, 60, 3) if 5 <= orientation <= 8 else (60, 80, 3))
    assert (pixels == np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))).all()


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"optimize": True}])
def test_stopping_below_the_crop_changes_no_pixel(options):
    data = as_bytes(photo(150, 70), "JPEG", **options)
    whole = decode_image(data)
    for lines in range(1, 151):
        assert (decode_image(data, lambda height, width, lines=lines: lines)[:lines] == whole[:lines]).all()
    assert not decode_image(data, lambda height, width: 20)[-1].any()


@pytest.mark.parametrize(
    "crop", [{"op": "random_resized_crop", "size": 16}, {"op": "random_crop", "size": 8, "padding": 4}]
)
def test_a_stream_that_stops_early_equals_one_that_decodes_everything(tmp_path, crop):
    path = save(tmp_path / "a.jpg", photo(200, 100))
    stream, whole = Inline("images", tmp_path, [crop]), decode_image(path.read_bytes())
    for epoch in range(40):
        expected = make_op(crop, "op")({"image": whole}, Key(0, name_key("test"), epoch, 0).draws(1))
        assert (stream.all(epoch=epoch)["image"][0] == expected["image"]).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.95])
def test_a_truncated_or_empty_file_is_named_or_skipped(tmp_path, format, kept):
    data = as_bytes(photo(200, 200), format)
    (photo_folder(tmp_path, 4) / "cat" / "broken.jpg").write_bytes(data[: int(len(data) * kept)])
    ops = [{"op": "center_crop", "size": 8}]
    with pytest.raises(SampleError, match=r"id 2 \(cat/broken.jpg\)") as caught:
        Inline("images", tmp_path, ops).all()
    assert (caught.value.id, caught.value.file) == (2, "cat/broken.jpg")
    skipping = Inline("images", tmp_path, ops, {"on_error": "skip"})
    frame = skipping.frame()
    assert frame.header["valid"] == [True, True, False, True, True] and frame.header["replaced"] == [2]
    assert frame.data["path"][2] == frame.data["path"][frame.header["ids"][2]] != "cat/broken.jpg"
    assert [error.file for error in skipping.bad] == ["cat/broken.jpg"]


def test_harmless_junk_in_a_jpeg_is_borne_as_pillow_bears_it():
    data = as_bytes(photo(), "JPEG")
    assert (decode_image(data[:-2] + b"junk" * 9 + data[-2:] + b"trailer") == decode_image(data)).all()


def test_too_many_pixels_are_refused_before_decoding():
    png, jpeg = bytearray(as_bytes(photo(), "PNG")), bytearray(as_bytes(photo(), "JPEG"))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", 60_000, 60_000)
    for data in (png, jpeg):
        with pytest.raises(BadImage, match="60000×60000 pixels; the limit"):
            decode_image(bytes(data))


def test_a_folder_as_people_really_keep_it(tmp_path):
    root, image = tmp_path / "data", photo()
    for name, format in [
        ("b/png.jpg", "PNG"),
        ("b/webp.jpg", "WEBP"),
        ("B/LOUD.JPEG", "JPEG"),
        ("é 猫/deep/ü.png", "PNG"),
    ]:
        save(root / name, image, format=format)
    save(tmp_path / "elsewhere" / "x.png", image)
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "b" / "circle").symlink_to(root)
    for name in [".DS_Store", "b/._a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/b/a.jpg", "b/Thumbs.db", "README.md"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"not an image")
    stream = Inline("images", root)
    batch = stream.all()
    assert stream.classes == ["B", "b", "linked", "é 猫"]
    assert batch["path"] == ["B/LOUD.JPEG", "b/png.jpg", "b/webp.jpg", "linked/x.png", "é 猫/deep/ü.png"]
    assert batch["label"].tolist() == [0, 1, 1, 2, 3] and batch["label"].dtype == np.int64
    assert (batch["image"][1] == image).all() and "1 .md" in stream.notes


def test_a_name_that_is_not_utf8_is_served(tmp_path):
    save(tmp_path / os.fsdecode(b"caf\xe9.png"), photo())
    batch = Inline("images", tmp_path).all()
    assert batch["path"] == ["caf\\xe9.png"] and "label" not in batch


def test_splits_share_the_labels_of_train(tmp_path):
    photo_folder(tmp_path / "train", 3, ["ant", "bee", "cow"])
    photo_folder(tmp_path / "val", 2, ["aardvark", "cow"])
    train, val = (Inline("images", tmp_path / name, SMALL) for name in ("train", "val"))
    assert train.classes == val.classes == ["ant", "bee", "cow", "aardvark"]
    assert val.all()["label"].tolist() == [3, 2]
    with pytest.raises(ConfigError, match="would be taken for classes"):
        Inline("images", tmp_path)


def test_the_classes_key(tmp_path):
    photo_folder(tmp_path, 2)
    assert Inline("images", tmp_path, SMALL, classes=["dog", "emu", "cat"]).all()["label"].tolist() == [2, 0]
    with pytest.raises(ConfigError, match="'dog' is not in classes. Did you mean 'dogs'"):
        Inline("images", tmp_path, classes=["cat", "dogs"])
    save(tmp_path / "cover.png", photo())
    assert "left out cover.png" in Inline("images", tmp_path).notes
    save(tmp_path / "other.png", photo())
    with pytest.raises(ConfigError, match="classes = false"):
        Inline("images", tmp_path)
    assert Inline("images", tmp_path, classes=False).samples == 4


def test_unequal_images_name_the_field_two_ids_and_the_fix(tmp_path):
    with pytest.raises(SampleError, match=r"'image' has shape .* in sample 0 but .* in sample 1.*ragged"):
        Inline("images", photo_folder(tmp_path, 2)).all()
    shapes = [image.shape for image in Inline("images", tmp_path, stream={"ragged": ["image"]}).all()["image"]]
    assert shapes == [(60, 90, 3), (61, 89, 3)]


@pytest.mark.parametrize("change", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_changed_file_is_a_named_error_and_never_skipped(tmp_path, change):
    path = photo_folder(tmp_path, 2) / "dog" / "001.jpg"
    os.utime(path, (1, 1))
    stream = Inline("images", tmp_path, SMALL, {"on_error": "skip"})
    change(path)
    with pytest.raises(StreamChanged, match="dog/001.jpg"):
        stream.all()


def test_what_the_fingerprint_covers(tmp_path):
    root = photo_folder(tmp_path / "here", 4)
    original = Inline("images", root, SMALL).fingerprint
    copy = shutil.copytree(root, tmp_path / "there", copy_function=shutil.copy)
    overridable = {"batch_size": 3, "shuffle": False, "seed": 9, "last": "pad"}
    assert Inline("images", copy, [SMALL[0] | {"field": "image"}], overridable).fingerprint == original
    others = [Inline("images", root).fingerprint, Inline("images", root, SMALL, {"version": "2"}).fingerprint]
    path = copy / "cat" / "000.jpg"
    path.write_bytes(path.read_bytes()[::-1])
    others.append(Inline("images", copy, SMALL).fingerprint)
    path.rename(path.with_name("00.jpg"))
    others.append(Inline("images", copy, SMALL).fingerprint)
    assert len({original, *others}) == 5


def test_a_golden_fingerprint_and_batch(tmp_path):
    """Saved states hold fingerprints. If this fails, mend the code, never the constants."""
    for name in ("a/1.ppm", "b/2.ppm"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"P6 9 9 255\n" + bytes(range(243)))
    stream = Inline("images", tmp_path, [{"op": "random_crop", "size": 2}, {"op": "flip"}], {"version": "1"})
    assert stream.fingerprint == "20e6a68333848ed5577e3259"
    assert stream.all(epoch=3)["image"][:, 0, :, 0].tolist() == [[6, 9], [60, 63]]


def test_the_contact_sheet_shows_each_row(tmp_path):
    for at, color in enumerate(["red", "lime", "blue"]):
        save(tmp_path / color / f"{at}.png", Image.new("RGB", (100, 100), color))
    for ops in ([], [{"op": "normalize", "range": [-1, 1]}, {"op": "channels_first"}]):
        sheet = Image.open(io.BytesIO(Inline("images", tmp_path, ops).encoded("png")))
        large = {color for count, color in sheet.getcolors(1 << 16) if count == 100 * 100}
        assert large == {(255, 0, 0), (0, 255, 0), (0, 0, 255)}
    with pytest.raises(RequestError, match="format=npz"):
        Inline("images", tmp_path, [{"op": "select", "fields": ["label", "path"]}]).encoded("png")


@pytest.mark.parametrize("folders", [["train"], ["seg_train", "seg_test"], ["Train", "eval"]])
def test_splits_are_never_taken_for_classes(tmp_path, folders):
    with pytest.raises(ConfigError, match="would be taken for classes"):
        Inline("images", photo_folder(tmp_path, 4, folders))
    assert Inline("images", tmp_path, classes=folders).classes == folders


def test_a_held_out_split_with_other_folders(tmp_path):
    photo_folder(tmp_path / "train", 4, ["bus", "train"])
    photo_folder(tmp_path / "test", 2, ["images"])
    assert Inline("images", tmp_path / "train").classes == ["bus", "train"]
    unlabelled = Inline("images", tmp_path / "test")
    assert unlabelled.classes is None and "without labels" in unlabelled.notes
    photo_folder(tmp_path / "val", 2, ["Bus"])
    with pytest.raises(ConfigError, match="both 'bus' and 'Bus'"):
        Inline("images", tmp_path / "val")


@pytest.mark.parametrize("claimed", [None, (2**40, 2)], ids=["empty", "terabytes"])
def test_a_damaged_npy_beside_an_image_is_named_and_takes_no_memory(tmp_path, claimed):
    save(tmp_path / "a.png", photo())
    with open(tmp_path / "a.npy", "wb") as file:
        if claimed:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": claimed})
    with pytest.raises(SampleError, match=r"a\.npy: (EOF|it is truncated)"):
        Inline("images", tmp_path, keypoints="{stem}.npy").all()
