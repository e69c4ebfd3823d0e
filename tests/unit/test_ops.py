import numpy as np
import pytest
from PIL import Image

from batchwell import ConfigError
from batchwell._wire.frame import widen_bfloat16
from batchwell_workers.formats.images.resample import resample, with_pillow
from batchwell_workers.ops import make_op
from batchwell_workers.order.rng import Key
from support.inline import Inline, photo


def apply(name, sample, at=0, **keys):
    return make_op({"op": name, **keys}, "op")(sample, Key(0, 0, 0, at).draws(1))


def on_image(name, image, at=0, **keys):
    return apply(name, {"image": image}, at, **keys)["image"]


def psnr(ours, theirs):
    return 10 * np.log10(255**2 / max(np.mean((ours.astype(float) - theirs) ** 2), 1e-9))


@pytest.mark.parametrize(("shape", "size"), [((375, 500), [224, 224]), ((900, 300), [31, 57]), ((20, 30), [224, 200])])
def test_resize_matches_pillows_antialiased_bilinear(shape, size):
    for image in (photo(*shape), np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)):
        theirs = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
        assert psnr(on_image("resize", image, size=size), np.asarray(theirs)) > 45


def test_a_random_resized_crop_is_pillows_crop_then_resize():
    image, op = photo(375, 500), make_op({"op": "random_resized_crop", "size": 224}, "op")
    for at in range(20):
        top, left, height, width = op.draw(Key(0, 0, 0, at).draws(1), 375, 500).box[:4]
        theirs = Image.fromarray(image[top : top + height, left : left + width]).resize((224, 224), Image.BILINEAR)
        assert psnr(on_image("random_resized_crop", image, at, size=224), np.asarray(theirs)) > 45


def test_random_resized_crops_keep_to_their_ranges():
    op = make_op({"op": "random_resized_crop", "size": 8, "scale": [0.2, 0.5]}, "op")
    top, left, height, width = np.array([op.draw(Key(0, 0, 0, at).draws(1), 400, 400).box[:4] for at in range(2000)]).T
    area, aspect = height * width / 400**2, width / height
    assert 0.195 < area.min() < 0.21 and 0.49 < area.max() < 0.505 and 0.74 < aspect.min() < aspect.max() < 1.35
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 400, 400)
    assert op.draw(Key(0, 0, 0, 0).draws(1), 3, 3000).box[:4] == (0, 1498, 3, 4)


@pytest.mark.parametrize(
    ("shape", "dtype", "result"),
    [
        ((30, 45, 3), "uint8", (20, 30, 3)),
        ((45, 30), "uint16", (30, 20)),
        ((30, 30, 13), "float32", (20, 20, 13)),
        ((2, 30, 45, 4), "float64", (2, 20, 30, 4)),
    ],
)
def test_resize_takes_the_shorter_side_of_any_kind_of_image(shape, dtype, result):
    resized = on_image("resize", np.full(shape, 77, dtype), size=20)
    assert (resized.shape, resized.dtype) == (result, dtype)
    np.testing.assert_allclose(resized, 77, rtol=1e-6)


@pytest.mark.parametrize("part", [None, (59.5, 79.25)])
@pytest.mark.parametrize(
    ("dtype", "channels"), [("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 2), ("float32", 3)]
)
def test_the_resizer_for_platforms_without_a_wheel_agrees_with_the_usual_one(dtype, channels, part):
    pixels = np.dstack([photo(), photo(seed=1)])[..., :channels].astype(dtype)
    usual, other = resample(pixels, 25, 100, part), with_pillow(pixels, 25, 100, part)
    assert (usual.shape, usual.dtype) == (other.shape, other.dtype) and np.abs(usual.astype(float) - other).max() <= 2


def test_crops():
    image = np.arange(1, 31, dtype=np.uint8).reshape(5, 6)
    assert on_image("center_crop", image, size=[1, 2]).tolist() == [[15, 16]]
    assert (on_image("center_crop", image, size=[7, 8]) == np.pad(image, 1)).all()
    corners = {on_image("random_crop", image, at, size=4)[0, 0] for at in range(100)}
    assert corners == {1, 2, 3, 7, 8, 9}
    assert len({on_image("random_crop", image, at, size=[5, 6], padding=1).tobytes() for at in range(200)}) == 9
    with pytest.raises(ValueError, match="too small"):
        on_image("random_crop", image, size=6)


@pytest.mark.parametrize("width", [8, 224, 31])
def test_flip(width):
    image = photo(10, width)
    assert (on_image("flip", image, p=1) == image[:, ::-1]).all()
    assert (on_image("flip", image, p=1, direction="vertical") == image[::-1]).all()
    assert 170 < sum((on_image("flip", image, at) == image).all() for at in range(400)) < 230


@pytest.mark.parametrize(
    "op", [{"name": "flip"}, {"name": "random_crop", "size": 9}, {"name": "random_resized_crop", "size": 9}]
)
def test_a_window_moves_under_one_draw(op):
    window = np.stack([photo(seed=seed) for seed in range(3)])
    for at in range(8):
        assert (on_image(image=window, at=at, **op) == [on_image(image=image, at=at, **op) for image in window]).all()


def test_normalize():
    image, mean, std = photo(), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    expected = ((image / 255 - mean) / std).astype(np.float32)
    np.testing.assert_allclose(on_image("normalize", image, mean=mean, std=std), expected, atol=1e-5)
    assert on_image("normalize", image, mean=mean, std=std).dtype == expected.dtype
    first = on_image("channels_first", image)
    np.testing.assert_allclose(on_image("normalize", first, mean=mean, std=std), expected.transpose(2, 0, 1), atol=1e-5)
    np.testing.assert_allclose(on_image("normalize", image), image / 255, atol=1e-6)
    np.testing.assert_allclose(on_image("normalize", image, range=[-1, 1]), image / 127.5 - 1, atol=1e-6)
    assert on_image("normalize", np.array([10.0, 20.0]), mean=[10, 10], std=[1, 5]).tolist() == [0, 2]


def test_cast_and_channels_first():
    assert apply("cast", {"x": 3}, field="x", dtype="float16")["x"].dtype == np.float16
    halves = on_image("cast", np.array([1.0, 1 + 2**-8, 1 + 3 * 2**-8, np.inf]), dtype="bfloat16")
    assert widen_bfloat16(halves).tolist() == [1, 1, 1 + 2**-6, np.inf]
    shapes = [on_image("channels_first", np.zeros(shape)).shape for shape in [(5, 6), (5, 6, 3), (2, 5, 6, 3)]]
    assert shapes == [(1, 5, 6), (3, 5, 6), (2, 3, 5, 6)]


def test_select_and_rename_reach_into_nested_samples():
    sample = {"a": {"b": 1, "c": (2, 3)}, "d": 4}
    assert apply("select", sample, fields=["d", "a/c/1"]) == {"d": 4, "a": {"c": (3,)}}
    assert apply("rename", sample, fields={"a/b": "x", "d": "y"}) == {"x": 1, "a": {"c": (2, 3)}, "y": 4}
    assert apply("rename", {"a": 1, "b": 2}, fields={"a": "b", "b": "a"}) == {"b": 1, "a": 2}
    assert apply("rename", (1, 2), fields={"0": "image", "1": "label"}) == {"image": 1, "label": 2}
    assert apply("flip", (photo(), 2), field="0", p=0)[1] == 2
    assert sample == {"a": {"b": 1, "c": (2, 3)}, "d": 4}


@pytest.mark.parametrize(
    ("name", "keys", "sample", "complaint"),
    [
        ("resize", {"size": 4, "field": "imgae"}, {"image": photo()}, "Did you mean 'image'"),
        ("resize", {"size": 4}, {"image": "a.jpg"}, "is text"),
        ("resize", {"size": 4}, {"image": np.zeros((3, 32, 32), np.uint8)}, "channels-first"),
        ("resize", {"size": 4}, {"image": np.zeros((8, 8), np.int64)}, "cast it to float32"),
        ("flip", {}, {"image": np.zeros(8)}, "an image is"),
        ("cast", {"dtype": "uint8"}, {"image": np.array([300])}, "cannot hold"),
        ("cast", {"dtype": "int32"}, {"image": np.array([np.nan])}, "cannot hold"),
        ("normalize", {"mean": [123, 116, 103], "std": 58}, {"image": photo()}, "Divide mean and std by 255"),
        ("normalize", {"mean": [0, 0], "std": 1}, {"image": photo()}, "have 2 values"),
        ("rename", {"fields": {"a": "b"}}, {"a": 1, "b": 2}, "two fields"),
    ],
)
def test_an_op_on_the_wrong_kind_of_field_says_so(name, keys, sample, complaint):
    with pytest.raises(ConfigError, match=complaint):
        apply(name, sample, **keys)


def test_ops_on_whole_batches_equal_ops_on_rows(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.stack([photo(6, 8, seed) for seed in range(9)]), y=np.arange(9), z=np.arange(9))
    ops = [
        {"op": "rename", "fields": {"x": "image"}},
        {"op": "normalize", "mean": [0.1, 0.2, 0.3], "std": 0.5},
        {"op": "channels_first"},
        {"op": "cast", "field": "y", "dtype": "int8"},
        {"op": "select", "fields": ["image", "y"]},
    ]
    by_batch = Inline("arrays", tmp_path / "a.npz", ops).all(shuffle=True)
    by_row = Inline("arrays", tmp_path / "a.npz", [{"op": "flip", "field": "x", "p": 0}, *ops]).all(shuffle=True)
    assert list(by_batch) == list(by_row) == ["image", "y"]
    for name, rows in by_row.items():
        np.testing.assert_array_equal(by_batch[name], rows, strict=True)


@pytest.mark.parametrize(
    ("name", "keys", "image", "complaint"),
    [
        ("normalize", {"mean": 0.5, "std": 0.2}, photo().astype(np.float32), "before any cast"),
        ("normalize", {"std": 255}, photo(), "Divide mean and std by 255"),
        ("cast", {"dtype": "float16"}, np.array([1e6]), "float16 cannot hold"),
        ("channels_first", {}, np.zeros((3, 8, 8)), "looks channels-first"),
    ],
)
def test_what_would_silently_give_wrong_numbers_is_refused(name, keys, image, complaint):
    with pytest.raises(ConfigError, match=complaint):
        on_image(name, image, **keys)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_gray_keeps_white_white(dtype):
    white = np.iinfo(dtype).max
    assert (on_image("gray", np.full((5, 5, 3), white, dtype)) == white).all()
