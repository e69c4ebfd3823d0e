"""Affine, warp and colour ops, annotations that follow, and outputs."""

import colorsys
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from batchwell import ConfigError, SampleError
from batchwell_workers.ops import make_op
from batchwell_workers.order.rng import Key
from support.inline import Inline, photo, save

POINTS = np.array([[22.0, 20.0], [58.0, 24.0], [40.0, 44.0]])
MOVES = [
    {"op": "resize", "size": [90, 70]},
    {"op": "center_crop", "size": [70, 60]},
    {"op": "random_crop", "size": [58, 72], "padding": 2},
    {"op": "random_resized_crop", "size": 100, "scale": [0.8, 1]},
    {"op": "flip", "p": 1},
    {"op": "flip", "p": 1, "direction": "vertical"},
    {"op": "affine", "rotation": 30, "scale": 0.1},
    {"op": "warp", "amount": 0.1},
]


def apply(table, sample, at=0):
    return make_op(table, "op")(sample, Key(0, 0, 0, at).draws(1))


def on_image(image, at=0, **table):
    return apply(table, {"image": image}, at)["image"]


def marked(frames=3):
    """A window with a square round each point: in one channel of the image, and as a number in the mask."""
    image, mask = np.zeros((frames, 64, 80, 3), np.uint8), np.zeros((frames, 64, 80), np.int64)
    points = np.stack([POINTS + at for at in range(frames)])
    for frame, channel in np.ndindex(frames, 3):
        x, y = points[frame, channel].astype(int)
        image[frame, y - 3 : y + 4, x - 3 : x + 4, channel], mask[frame, y - 3 : y + 4, x - 3 : x + 4] = (
            255,
            (2, 10, 77)[channel],
        )
    return {"image": image, "mask": mask, "keypoints": points, "boxes": np.concatenate([points - 3, points + 4], -1)}


def centre(weights):
    y, x = np.indices(weights.shape)
    return np.array([(x * weights).sum(), (y * weights).sum()]) / weights.sum()


def assert_aligned(image, mask, keypoints):
    assert set(np.unique(mask)) == {0, 2, 10, 77}
    for frame, channel in np.ndindex(len(image), 3):
        assert np.abs(centre(image[frame, ..., channel]) - keypoints[frame, channel]).max() < 0.5
        assert np.abs(centre(mask[frame] == (2, 10, 77)[channel]) - keypoints[frame, channel]).max() < 1


@pytest.mark.parametrize("table", MOVES, ids=lambda table: table["op"])
def test_a_window_its_masks_keypoints_and_boxes_stay_aligned(table):
    for at in range(10):
        moved = apply(table, marked(), at)
        assert_aligned(moved["image"], moved["mask"], moved["keypoints"])
        for frame, channel in np.ndindex(3, 3):
            y, x = np.nonzero(moved["image"][frame, ..., channel] > 100)
            assert np.abs(moved["boxes"][frame, channel] - [x.min(), y.min(), x.max() + 1, y.max() + 1]).max() < 1.3
        alone = apply(table, {name: rows[1] for name, rows in marked().items()}, at)
        assert all(np.allclose(alone[name], moved[name][1], atol=0.01) for name in alone)


@pytest.mark.parametrize("table", [{"op": "color_jitter", "contrast": 0.3, "hue": 0.2}, *MOVES[-2:]])
def test_one_draw_for_all_frames_and_another_for_the_next_sample(table):
    first, second = (on_image(np.stack([photo()] * 3), at, **table) for at in (0, 1))
    assert (first == first[0]).all() and (first != second).any() and (first[0] != photo()).any()


def test_affine_is_pillows_and_keeps_to_its_default_ranges():
    image = photo(61, 80)
    ours = on_image(image, op="affine", rotation=[20, 20], scale=0, shift=0, border="zero")
    theirs = np.asarray(Image.fromarray(image).rotate(20, Image.Resampling.BILINEAR))
    assert np.abs(ours.astype(int) - theirs)[15:-15, 15:-15].max() <= 2 and not ours[0, 0].any()
    assert (on_image(image, op="affine", rotation=0, scale=0, shift=0) == image).all()
    ends = np.array(
        [
            apply({"op": "affine"}, {"image": image, "keypoints": [[39.5, 30], [40.5, 30]]}, at)["keypoints"]
            for at in range(400)
        ]
    )
    shifts, arms = (ends[:, 0] - [39.5, 30]) / [80, 61], (ends[:, 1] - ends[:, 0]) @ [1, 1j]
    for values, most in (
        (shifts[:, 0], 0.05),
        (shifts[:, 1], 0.05),
        (np.abs(arms) - 1, 0.05),
        (np.angle(arms, deg=True), 10),
    ):
        assert 0.95 < values.max() / most < 1.001 and 0.95 < -values.min() / most < 1.001


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 1), (30, 40, 2), (30, 40, 4), (30, 40, 7)])
@pytest.mark.parametrize("border", ["edge", "zero"])
def test_bytes_and_floats_are_warped_alike(shape, border):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    as_bytes, as_floats = (on_image(image.astype(dtype), op="warp", border=border) for dtype in (np.uint8, np.float32))
    assert as_bytes.shape == shape and np.abs(as_bytes - as_floats).max() <= 1.01


def test_a_warp_is_smooth_and_bounded():
    y, x = np.indices((100, 200), np.float32)
    moved = on_image(np.stack([x, y], -1), op="warp") - np.stack([x, y], -1)
    assert 1 < np.abs(moved[..., 0]).max() <= 10 and 0.5 < np.abs(moved[..., 1]).max() <= 5
    assert np.abs(np.diff(moved[10:-10, 15:-15], 2, axis=1)).max() < 0.02


def test_color_jitter_shifts_in_hsv():
    image = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    image[0, :3] = [[0] * 3, [99] * 3, [255, 255, 0]]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3) / 255]
    expected = [colorsys.hsv_to_rgb((h - 0.2) % 1, min(s * 1.3, 1), min(v + 0.1, 1)) for h, s, v in hsv]
    keys = {"op": "color_jitter", "hue": [-0.2, -0.2], "saturation": [1.3, 1.3], "value": [0.1, 0.1]}
    assert np.abs(on_image(image, **keys).reshape(-1, 3) - np.array(expected) * 255).max() < 0.51
    assert np.allclose(on_image(image / 255, **keys).reshape(-1, 3), expected, atol=1e-5)
    brighter = ImageEnhance.Brightness(Image.fromarray(image)).enhance(1.4)
    assert np.abs(on_image(image, op="color_jitter", brightness=[1.4, 1.4]) - np.asarray(brighter, int)).max() <= 1
    assert (on_image(image, op="color_jitter", contrast=[0, 0]) == round(image.mean())).all()


def test_gray_and_bgr():
    window = np.stack([photo(seed=at) for at in range(2)])
    luma = np.stack([Image.fromarray(image).convert("L") for image in window])[..., None]
    np.testing.assert_array_equal(on_image(window, op="gray"), luma, strict=True)
    np.testing.assert_array_equal(on_image(window[0], op="gray", channels=3), luma[0].repeat(3, -1), strict=True)
    np.testing.assert_array_equal(on_image(window, op="bgr"), window[..., ::-1], strict=True)


def test_flip_swaps_keypoints_and_a_box_that_leaves_keeps_its_row():
    sample = {
        "image": photo(10, 20),
        "keypoints": [[2, 1, 7], [15, 1, 8]],
        "boxes": [[0, 0, 3, 3, 5], [6, 2, 19, 8, 6]],
    }
    flipped = apply({"op": "flip", "p": 1, "swap": [[0, 1]]}, sample)
    assert flipped["keypoints"].tolist() == [[4, 1, 8], [17, 1, 7]]
    cropped = apply({"op": "center_crop", "size": 10}, sample)
    assert cropped["boxes"].tolist() == [[0, 0, 0, 3, 5], [1, 2, 10, 8, 6]]
    gone = apply({"op": "affine", "rotation": [45, 45]}, cropped)["boxes"][0]
    assert gone[0] == gone[2]
    empty = apply({"op": "warp"}, {"image": photo(), "boxes": [], "mask": np.zeros((0, 60, 80), bool)})
    assert (empty["boxes"].shape, empty["mask"].shape) == ((0, 4), (0, 60, 80))


def test_hull_mask():
    points = np.array([[2, 1], [8, 1], [4, 3], [2, 7], [np.nan, 0]])
    mask = apply(
        {"op": "hull_mask"}, {"image": np.zeros((2, 9, 12, 3)), "keypoints": np.stack([points, points + 100])}
    )["mask"]
    y, x = np.indices((9, 12))
    assert mask.dtype == np.uint8 and (mask[0] == ((x >= 2) & (y >= 1) & (x + y <= 9))).all() and not mask[1].any()


@pytest.mark.parametrize(
    ("table", "sample", "complaint"),
    [
        ({"op": "flip"}, {"mask": np.zeros((5, 5))}, r"'mask' has shape \(5, 5\), which does not match"),
        ({"op": "flip"}, {"boxes": [[30, 30, 5, 5]]}, "not x1, y1, x2, y2"),
        ({"op": "flip"}, {"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "not x1, y1, x2, y2"),
        ({"op": "flip"}, {"mask": "a.png"}, "'mask' is a str"),
        ({"op": "warp", "field": "x"}, {"x": np.zeros((9, 9), int)}, "if it is a mask"),
        ({"op": "affine", "field": "x"}, {"x": "text"}, "'x' is text"),
        ({"op": "bgr", "field": "x"}, {"x": np.zeros((9, 9))}, "needs RGB"),
        ({"op": "color_jitter"}, {"image": np.full((9, 9, 3), -1.0)}, "before normalize"),
        ({"op": "affine", "scale": [-0.1, 0.1]}, {}, "from 0.01 up"),
        ({"op": "warp", "amount": 5}, {}, "Use 0.1 at most"),
    ],
)
def test_the_wrong_kind_of_field_is_named(table, sample, complaint):
    with pytest.raises(ValueError, match=complaint):
        apply(table, {"image": photo(), **sample})


@pytest.fixture
def clip(tmp_path):
    sample = marked()
    for at in range(3):
        save(tmp_path / "clips" / "a" / f"{at}.png", sample["image"][at])
        palette = Image.fromarray(sample["mask"][at].astype(np.uint8))
        palette.putpalette(np.random.default_rng(0).bytes(768))
        save(tmp_path / "masks" / "a" / f"{at}.png", palette)
        (tmp_path / "clips" / "a" / f"{at}.json").write_text(
            json.dumps({"keypoints": sample["keypoints"][at].tolist()})
        )
    keys = {"window": 3, "masks": str(tmp_path / "masks"), "keypoints": "{stem}.json"}
    return lambda ops=(), **stream: Inline("frames", tmp_path / "clips", ops, stream, **keys)


def test_input_target_mask_and_keypoints_line_up(clip):
    size, kept = {"op": "resize", "size": [96, 96]}, {"op": "select", "fields": ["image", "mask", "keypoints"]}
    outputs = {
        "input": [{"op": "warp"}, kept],
        "target": [size, {"op": "bgr"}, {"op": "normalize"}, {"op": "channels_first"}],
        "mask": [size, {"op": "cast", "dtype": "int64"}],
        "keypoints": [size],
        "hull": [size, {"op": "hull_mask"}, {"op": "select", "fields": ["mask"]}],
    }
    stream = clip([{"op": "affine"}, {"op": "flip"}], outputs=outputs)
    for epoch in range(8):
        row = {name: rows[0] for name, rows in stream.all(epoch=epoch).items()}
        assert_aligned(row["input/image"], row["input/mask"], row["input/keypoints"])
        assert_aligned(np.moveaxis(row["target"], 1, -1)[..., ::-1], row["mask"], row["keypoints"])
        assert np.abs(centre(row["hull"][0]) - row["keypoints"][0].mean(0)).max() < 0.5
        assert "image" not in row and (row["mask"].dtype, row["target"].shape) == (np.int64, (3, 3, 96, 96))


def test_outputs_enter_the_fingerprint_and_mistakes_in_them_are_named(clip):
    tables = [{}, {"a": []}, {"b": []}, {"a": [{"op": "flip"}]}, {"a": [{"op": "flip", "p": 0.1}]}]
    assert len({clip(outputs=outputs).fingerprint for outputs in tables}) == 5
    for stream, complaint in [
        ({"outputs": {"a": [{"op": "grey"}]}}, r"outputs.a\[0\].*Did you mean 'gray'"),
        ({"outputs": {"a": [{"op": "bgr"}, {"op": "gray"}]}}, r"outputs.a\[1\].*Put bgr after it"),
        ({"outputs": {"a": [{"op": "flip", "field": "clip"}]}}, r"outputs.a\[0\].*'clip' is text"),
        ({"outputs": {"frame": []}}, "has a field 'frame' already"),
        ({"annotations": {"msk": "mask"}}, "no field 'msk'. Did you mean 'mask'"),
        ({"ops": [{"op": "flip"}, {"op": "flip", "field": "mask"}]}, "would part them"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            clip(**stream).all()


def test_annotations_by_other_names_or_none(tmp_path):
    sample = marked()
    np.savez(
        tmp_path / "a.npz", photo=sample["image"], seg=sample["mask"], xy=sample["keypoints"], mask=np.ones((3, 5))
    )
    ops, named = [{"op": "warp", "field": "photo"}], {"seg": "mask", "xy": "keypoints"}
    batch = Inline("arrays", tmp_path / "a.npz", ops, {"annotations": named}).all()
    assert_aligned(batch["photo"], batch["seg"], batch["xy"])
    assert (Inline("arrays", tmp_path / "a.npz", ops, {"annotations": {}}).all()["seg"] == sample["mask"]).all()


def test_files_beside_images(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.jpg", photo(20, 40))
        save(tmp_path / f"{name}_mask.png", Image.new("1", (40, 20 if name != "c" else 21), 1))
    (tmp_path / "a.txt").write_text("3 0.5 0.5 0.5 0.2\n")
    stream = Inline("images", tmp_path, masks="{stem}_mask.png", boxes="{stem}.txt")
    rows = stream.lists(batch_size=2)
    assert (rows["boxes"], rows["box_labels"], rows["mask"][0][0][0]) == ([[[10, 8, 30, 12]], []], [[3], []], 1)
    assert stream.samples == 3 and "2 files lack their boxes" in stream.notes
    with pytest.raises(SampleError, match=r"c_mask.png: the mask has shape \(21, 40\).*\(20, 40\)"):
        stream.all()
    with pytest.raises(ConfigError, match="no file of keypoints is found: a.jpg has no .*a.pts.txt"):
        Inline("images", tmp_path, keypoints="{stem}.pts.txt")


@pytest.mark.parametrize(
    "text", ["1.5 2\n3 4", "x,y\r\n1.5,2\r\n\r\n3,4\r\n", "\ufeff1,5;2\n3;4", "1,5\t2\n3\t4", "# points\n1.5, 2\n3, 4"]
)
def test_keypoints_as_people_save_them(tmp_path, text):
    save(tmp_path / "a.png", photo())
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert Inline("images", tmp_path, keypoints="{stem}.csv").lists()["keypoints"] == [[[1.5, 2], [3, 4]]]


def test_the_contact_sheet_shows_strips_side_by_side_with_normalize_undone(tmp_path):
    colors = [(200, 40, 90), (30, 160, 70), (60, 70, 220)]
    for at, color in enumerate(colors):
        save(tmp_path / f"{at}.png", Image.new("RGB", (96, 96), color))
    normalized = {"op": "normalize", "mean": [0.2, 0.4, 0.6], "std": [0.1, 0.2, 0.3]}
    outputs = {"a": [], "b": [{"op": "bgr"}, normalized, {"op": "channels_first"}], "c": [normalized, {"op": "bgr"}]}
    sheet = np.asarray(
        Image.open(io.BytesIO(Inline("frames", tmp_path, stream={"outputs": outputs}, window=3).encoded("png")))
    )
    line = list(map(tuple, sheet[70].tolist()))
    assert [
        color for color, before in zip(line[1:], line, strict=False) if color != before and color in colors
    ] == colors * 3


def test_windows_without_channels_are_not_taken_for_one_image(tmp_path, clip):
    rows = np.random.default_rng(0).integers(0, 256, (3, 6, 8), np.uint8)
    np.save(tmp_path / "image.npy", rows)
    ops = [{"op": "flip", "p": 1}, {"op": "color_jitter", "brightness": 0}, {"op": "channels_first"}]
    np.testing.assert_array_equal(
        Inline("arrays", tmp_path / "image.npy", ops, window=3).all()["image"][0], rows[:, None, :, ::-1], strict=True
    )
    mask = clip(outputs={"mask": [{"op": "normalize"}, {"op": "channels_first"}]}).all()["mask"]
    assert (mask.shape, mask.dtype) == ((1, 3, 1, 64, 80), np.float32)


def test_a_renamed_annotation_still_follows(clip):
    ops = [{"op": "rename", "fields": {"mask": "seg"}}, {"op": "flip", "p": 1}]
    assert (clip(ops).all()["seg"][0] == marked()["mask"][..., ::-1]).all()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (",x,y\n0,5,6", "must start with x, y"),
        ("y,x\n5,6", "must start with x, y"),
        ("5 6 2 7 8 2", "a row of its own"),
        ("0.1 0.2\n0.5 0.5", "in pixels"),
    ],
)
def test_keypoints_in_another_form_are_refused(tmp_path, text, complaint):
    save(tmp_path / "a.png", photo())
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(SampleError, match=complaint):
        Inline("images", tmp_path, [{"op": "flip"}], keypoints="{stem}.csv").all()


def test_a_mask_in_the_alpha_channel_and_a_point_that_is_not_labelled(tmp_path):
    save(tmp_path / "a.png", photo(2, 2))
    save(tmp_path / "a_m.png", np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]] * 2, np.uint8))
    assert Inline("images", tmp_path, masks="{stem}_m.png").lists()["mask"] == [[[0, 255]] * 2]
    assert (
        apply({"op": "hull_mask"}, {"image": photo(), "keypoints": [[0, 0, 0], [5, 5, 2], [6, 5, 1]]})["mask"].sum()
        == 2
    )
