"""Images that hold more than an upright 8-bit picture: pages, bands, 16 bits, alpha, and tags that turn them."""

import io
import re
import tomllib

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from batchwell import ConfigError, SampleError
from batchwell_workers.formats.images.decode import BadImage, decode_image
from batchwell_workers.formats.images.stored_values import decode_stored
from batchwell_workers.runtime import notes
from support.inline import Inline, photo, save
from support.shards import write_tar

DEPTH = np.linspace(500, 4000, 48).astype(np.uint16).reshape(6, 8)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def by_pillow(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def by_tifffile(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def advice(message, key):
    """The setting of `key` that a message prints first."""
    return tomllib.loads(re.search(key + r' = (\{.*?\}|"\w+")', str(message))[0])


@pytest.fixture(autouse=True)
def no_earlier_notes():
    notes.take()


@pytest.fixture(params=["images", "frames", "tar", "parquet", "csv"])
def holding(request, tmp_path):
    """Makes a stream of one sample from the bytes of an image, and of a mask, in each source that decodes them."""

    def make(data, suffix, mask=None, ops=(), stream=None, **keys):
        parts = {"image": data} | ({"mask": mask} if mask else {})
        names = {"image": f"f1.{suffix}", "mask": "f1.seg.png"}
        if request.param == "tar":
            path = tmp_path / "a.tar"
            if not path.exists():
                write_tar(path, [(names[field], content) for field, content in parts.items()])
            return Inline("tar", path, ops, stream, fields={field: names[field][3:] for field in parts}, **keys)
        if request.param == "parquet":
            pq.write_table(pa.table({field: [content] for field, content in parts.items()}), tmp_path / "a.parquet")
            return Inline("table", tmp_path / "a.parquet", ops, stream, images=list(parts), **keys)
        for field, content in parts.items():
            (tmp_path / names[field]).write_bytes(content)
        if request.param == "csv":
            (tmp_path / "a.csv").write_text(f"{','.join(parts)}\n{','.join(names[field] for field in parts)}\n")
            return Inline("table", tmp_path / "a.csv", ops, stream, images=list(parts), **keys)
        return Inline(request.param, tmp_path, ops, stream, **keys, **({"masks": "{stem}.seg.png"} if mask else {}))

    make.first = lambda stream, field="image": stream.all()[field][(0, 0) if request.param == "frames" else 0]
    make.source = request.param
    return make


def test_sixteen_bit_depth_is_warned_of_and_the_advice_gives_its_values(holding):
    data = by_pillow(DEPTH, "PNG")
    crushed = holding(data, "png")
    assert "16-bit" in crushed.notes and holding.first(crushed).dtype == np.uint8
    assert notes.take() == []  # it was said at start-up
    stored = holding(data, "png", **advice(crushed.notes, "decode"))
    assert holding.first(stored).dtype == np.uint16 and (holding.first(stored) == DEPTH).all() and not stored.notes
    accepted = holding(data, "png", decode="rgb")
    assert not accepted.notes and accepted.fingerprint == crushed.fingerprint != stored.fingerprint


def test_stored_depth_can_be_resized_and_flipped(holding):
    ops = [{"op": "flip", "p": 1}, {"op": "resize", "size": [3, 4]}]
    pixels = holding.first(holding(by_pillow(DEPTH, "PNG"), "png", ops=ops, decode="stored"))
    expected = Image.fromarray(DEPTH[:, ::-1].astype(np.float32)).resize((4, 3), Image.Resampling.BILINEAR)
    assert pixels.dtype == np.uint16 and np.abs(pixels - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    ("pixels", "options", "held"),
    [
        (noise(6, 8, 4), {"photometric": "rgb", "extrasamples": ["unspecified"]}, "4 bands"),
        (noise(6, 8, 13, dtype=np.uint16), {"photometric": "minisblack", "planarconfig": "contig"}, "13 bands"),
        (noise(6, 8, 2), {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"}, "2 bands"),
    ],
)
def test_a_tiffs_bands_are_all_served_or_named(holding, pixels, options, held):
    data = by_tifffile(pixels, **options)
    with pytest.raises(SampleError, match=f"the TIFF has {held}.*would be lost") as caught:
        holding(data, "tif").all()
    stored = holding.first(holding(data, "tif", **advice(caught.value, "decode")))
    assert stored.dtype == pixels.dtype and stored.tolist() == pixels.tolist()


def test_a_tiffs_pages_are_all_served_or_named(tmp_path):
    pages = noise(5, 6, 8)
    first, *others = map(Image.fromarray, pages)
    save(tmp_path / "stack.tif", first, save_all=True, append_images=others)
    with pytest.raises(SampleError, match="stack.tif.*the TIFF has 5 pages"):
        Inline("images", tmp_path).all()
    assert (Inline("images", tmp_path, decode="stored").all()["image"][0] == pages[..., None]).all()
    accepted = Inline("images", tmp_path, decode="rgb")
    assert (accepted.all()["image"][0] == pages[0, ..., None]).all()
    assert accepted.fingerprint != Inline("images", tmp_path).fingerprint


def test_tiffs_in_other_arrangements():
    planes = noise(5, 6, 8)
    data = by_tifffile(planes, photometric="minisblack", planarconfig="separate", byteorder=">")
    assert decode_stored(data).tolist() == np.moveaxis(planes, 0, -1).tolist()
    assert decode_stored(by_tifffile(DEPTH / np.float32(7))).tolist() == (DEPTH / np.float32(7)).tolist()
    hyperstack = noise(3, 2, 6, 8)
    assert decode_stored(by_tifffile(hyperstack, imagej=True)).tolist() == hyperstack.reshape(6, 6, 8, 1).tolist()
    with pytest.raises(BadImage, match="5 pages"):
        decode_image(by_tifffile(planes, bigtiff=True, photometric="minisblack"))
    with pytest.raises(BadImage, match="truncated or damaged"):
        decode_stored(data[: len(data) // 2])


@pytest.mark.parametrize("kind", [1, 0])
def test_an_overview_is_no_page_but_a_smaller_page_is(kind):
    file, pixels = io.BytesIO(), photo(32, 32)
    with tifffile.TiffWriter(file) as writer:
        writer.write(pixels, metadata=None)
        writer.write(pixels[:: 1 + kind, ::2], subfiletype=kind, metadata=None)
    for decode in (decode_image, decode_stored):
        if kind:
            assert (decode(file.getvalue()) == pixels).all()
        else:
            with pytest.raises(BadImage, match="pages"):
                decode(file.getvalue())


def test_sixteen_bit_colour_keeps_its_low_bits(holding):
    flow = noise(6, 8, 3, dtype=np.uint16)  # as KITTI stores optical flow
    data = bytes(imagecodecs.png_encode(flow))
    assert "16-bit" in holding(data, "png").notes
    assert holding.first(holding(data, "png", decode="stored")).tolist() == flow.tolist()


def test_sixteen_bit_pnm(tmp_path):
    assert decode_stored(b"P5 8 6 65535\n" + DEPTH.astype(">u2").tobytes()).tolist() == DEPTH.tolist()
    assert decode_stored(b"P5 8 6 4095\n" + DEPTH.astype(">u2").tobytes()).tolist() == DEPTH.tolist()


def test_an_animation_is_warned_of_and_can_be_served_whole(tmp_path):
    frames = [Image.new("RGB", (8, 6), colour) for colour in ("red", "lime", "blue")]
    save(tmp_path / "a.gif", frames[0], save_all=True, append_images=frames[1:])
    assert "only the first frame" in Inline("images", tmp_path).notes
    assert (Inline("images", tmp_path, decode="stored").all()["image"][0] == np.stack(frames)).all()


def test_only_transparent_pixels_are_warned_of(tmp_path):
    pixels = np.dstack([photo(), np.full((60, 80), 255, np.uint8)])
    save(tmp_path / "a.png", pixels)
    Inline("images", tmp_path).all()
    assert notes.take() == []
    pixels[:9, :9, 3] = 0
    save(tmp_path / "a.png", pixels)
    Inline("images", tmp_path).all()
    (warning,) = notes.take()
    assert (Inline("images", tmp_path, **advice(warning, "decode")).all()["image"][0] == pixels).all()


def test_an_image_that_the_scan_did_not_see_is_warned_of_when_it_is_read(tmp_path):
    for at in range(300):
        save(tmp_path / f"{at:03}.png", DEPTH if at == 1 else noise(6, 8))
    stream = Inline("images", tmp_path)
    assert not stream.notes
    stream.all()
    assert "16-bit" in " ".join(notes.take())


def test_a_png_with_large_metadata_is_decoded():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * (2 << 20), zip=True)
    for options in ({"pnginfo": text}, {"icc_profile": bytes(2 << 20)}):
        assert (decode_image(by_pillow(photo(), "PNG", **options)) == photo()).all()


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
@pytest.mark.parametrize(
    "form", ['<rdf:Description tiff:Orientation="{}"/>', "<tiff:Orientation>{}</tiff:Orientation>"]
)
@pytest.mark.parametrize("other_tags", [{}, {0x010F: "maker"}, {0x0112: 1}])
def test_an_xmp_tag_turns_an_image_as_in_pillow(format, form, other_tags):
    tags = Image.Exif()
    tags.update(other_tags)
    for orientation in range(1, 9):
        data = by_pillow(photo(), format, xmp=form.format(orientation).encode(), **({"exif": tags} if tags else {}))
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert expected.shape[0] == (80 if orientation > 4 and 0x0112 not in other_tags else 60)
        assert np.array_equal(decode_image(data, lambda height, width: height), expected)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_a_mask_drawn_on_the_stored_pixels_of_a_turned_photo(holding, orientation):
    data = by_pillow(photo(), "JPEG", exif=exif(orientation))
    mask = (np.arange(60 * 80).reshape(60, 80) % 7).astype(np.uint8)
    unsettled = holding(data, "jpg", by_pillow(mask, "PNG"))
    message = unsettled.notes
    if orientation != 3:
        with pytest.raises(SampleError, match=f"EXIF tag Orientation = {orientation}") as caught:
            unsettled.all()
        message = caught.value
    assert "EXIF" in str(message)
    settled = holding(data, "jpg", by_pillow(mask, "PNG"), **advice(message, "orientation"))
    assert (holding.first(settled) == np.asarray(Image.open(io.BytesIO(data)))).all()
    assert (holding.first(settled, "mask") == mask).all()
    assert not settled.notes and settled.fingerprint != unsettled.fingerprint


def test_a_mask_drawn_on_the_upright_photo(holding):
    data, mask = by_pillow(photo(), "JPEG", exif=exif(6)), by_pillow(noise(80, 60), "PNG")
    warned, settled = holding(data, "jpg", mask), holding(data, "jpg", mask, orientation="upright")
    assert "EXIF" in warned.notes and not settled.notes and settled.fingerprint == warned.fingerprint
    assert holding.first(settled).shape[:2] == holding.first(settled, "mask").shape == (80, 60)
    with pytest.raises(SampleError, match='Set orientation = "upright"'):
        holding(data, "jpg", mask, orientation="stored").all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("decode", [None, "stored"])
def test_stored_orientation_undoes_every_turn(tmp_path, format, decode):
    for orientation in range(1, 9):
        save(tmp_path / f"{orientation}.png", photo(), format=format, exif=exif(orientation))
    plain = decode_image(by_pillow(photo(), format))
    assert (Inline("images", tmp_path, orientation="stored", decode=decode).all()["image"] == plain).all()
    assert not Inline("images", tmp_path).notes  # without annotations there is nothing to settle


def test_jpeg_masks_are_warned_of(tmp_path):
    save(tmp_path / "a.png", photo())
    save(tmp_path / "a_mask.jpg", noise(60, 80) // 128)
    warning = Inline("images", tmp_path, masks="{stem}_mask.jpg").notes
    assert "makes up class numbers" in warning
    assert not Inline("images", tmp_path, masks="{stem}_mask.jpg", **advice(warning, "decode")).notes


def test_images_that_were_never_downloaded_are_refused(holding):
    with pytest.raises(ConfigError, match="Git LFS pointer.*git lfs pull"):
        holding(LFS, "png")


def test_one_file_that_is_not_what_its_name_says_is_named(tmp_path):
    save(tmp_path / "a.png", photo())
    for data, what in [(LFS, "Git LFS"), (b"<!DOCTYPE html><html>", "HTML page"), (b"\0\0\0\x18ftypheic", "HEIC")]:
        (tmp_path / "b.jpg").write_bytes(data)
        with pytest.raises(SampleError, match=f"b.jpg.*{what}"):
            Inline("images", tmp_path).all()
    write_tar(tmp_path / "a.tar", [("1.txt", LFS)])
    with pytest.raises(SampleError, match="1.txt.*Git LFS"):
        Inline("tar", tmp_path / "a.tar").all()


def test_dots_in_the_names_of_a_shards_samples_are_named(tmp_path):
    data = by_pillow(photo(), "JPEG")
    write_tar(tmp_path / "a.tar", [(f"{name}_jpg.rf.{name}{name}.jpg", data) for name in "abc"])
    with pytest.raises(ConfigError, match="key ends at the first dot.*rf.aa.jpg"):
        Inline("tar", tmp_path / "a.tar")


def test_decode_must_name_a_field(holding):
    with pytest.raises(ConfigError, match="decode names 'imgae'.*Did you mean 'image'"):
        holding(by_pillow(DEPTH, "PNG"), "png", decode={"imgae": "stored"})
