"""letterbox, mosaic and drop_boxes, annotations under every op that moves pixels, and how they are drawn."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from batchwell import ConfigError, SampleError, sample_info
from batchwell_workers.batches.overlays import class_color
from batchwell_workers.ops import make_op
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.runtime import notes
from support.annotations import annotation, coco_file, pictures
from support.inline import Inline, photo, save
from support.scenes import ANNOTATIONS, OBJECTS, RAGGED, assert_in_step, rows, scenes

BOX = {"op": "letterbox", "size": 96, "mask_fill": 255}
MOSAIC = {"op": "mosaic", "size": 128, "mask_fill": 255}


@pytest.fixture(autouse=True)
def no_earlier_notes():
    notes.take()


def apply(table, sample, at=0):
    return make_op(table, "op")(sample, Key(0, 0, 0, at).draws(1))


@pytest.mark.parametrize(
    ("shape", "keys", "inner", "corner"),
    [
        ((480, 640), {"size": 640}, (480, 640), (80, 0)),
        ((375, 500), {"size": 640}, (480, 640), (80, 0)),
        ((427, 640), {"size": 320}, (214, 320), (53, 0)),
        ((100, 33), {"size": [64, 48]}, (64, 21), (0, 13)),  # the odd pixel goes to the right
        ((20, 31), {"size": 64, "scale_up": False}, (20, 31), (22, 16)),
    ],
)
def test_letterbox_places_an_image_as_ultralytics_does(shape, keys, inner, corner):
    sample = {"image": np.full((*shape, 3), 7, np.uint8), "boxes": np.array([[0, 0, *shape[::-1]]])}
    made = apply({"op": "letterbox", "original_size": True, **keys}, sample)
    wanted = np.full_like(made["image"], 114)
    wanted[corner[0] : corner[0] + inner[0], corner[1] : corner[1] + inner[1]] = 7
    assert_array_equal(made["image"], wanted)
    assert_allclose(made["boxes"], [[*corner[::-1], corner[1] + inner[1], corner[0] + inner[0]]], atol=1e-3)
    assert made["original_size"].tolist() == list(shape)


def test_the_grey_of_letterbox_is_on_the_images_own_scale():
    made = apply({"op": "letterbox", "size": 8}, {"image": np.ones((4, 8, 3), np.float32)})["image"]
    assert_allclose(made[0], 114 / 255, rtol=1e-6)


@pytest.mark.parametrize(
    "ops",
    [
        [BOX],
        [{**BOX, "interpolation": "nearest", "size": [70, 120]}],
        [MOSAIC],
        [{**MOSAIC, "p": 0.5, "size": [100, 140]}, {"op": "flip"}],
        [{"op": "flip"}, {"op": "random_crop", "size": 56}, MOSAIC, {"op": "drop_boxes", "min_visible": 0.3}],
        [{"op": "one_of", "ops": [MOSAIC, {**BOX, "size": 128}]}],
        [BOX, {"op": "random_resized_crop", "size": 96, "p": 0.5}, {"op": "drop_boxes"}],
        [{"op": "resize", "size": 80, "max_size": 100, "interpolation": "bicubic"}, BOX],
    ],
    ids=lambda ops: "+".join(op["op"] for op in ops),
)
def test_annotations_stay_with_the_image(ops):
    stream = scenes(ops)
    for epoch in range(3):
        for row in rows(stream.all(epoch=epoch)):
            assert_in_step(row, box_tolerance=3)
            assert "box_visibility" not in row
    assert not notes.take()


@pytest.mark.parametrize("op", ["rand_augment", "trivial_augment"])
def test_annotations_follow_the_moves_of_automatic_augmentation(op):
    stream, moved = scenes([BOX, {"op": op, "mask_fill": 255, "p": 0.9}]), 0
    still = scenes([BOX]).all()["boxes"]
    for epoch in range(8):
        for row, before in zip(rows(stream.all(epoch=epoch)), still, strict=True):
            assert_in_step(row, checks_color=False, box_tolerance=20)  # a turned box that is cut lies loosely
            moved += not np.allclose(row["boxes"], before)
    assert moved > 15


def test_annotations_stay_with_the_image_in_each_output():
    fields = [*ANNOTATIONS, "image", "box_labels", "iscrowd"]
    crop = {"op": "random_resized_crop", "size": 64, "scale": [0.2, 0.5]}
    branch = [crop, {"op": "drop_boxes", "min_visible": 0.5}, {"op": "select", "fields": fields}]
    batch = scenes([BOX], outputs={"one": branch, "two": branch}).all()
    for name in ("one/", "two/"):
        for row in rows(batch, name):
            assert_in_step(row)
    assert list(map(len, batch["one/boxes"])) != list(map(len, batch["two/boxes"]))
    assert not any("visibility" in name for name in batch)


def test_an_output_that_would_leave_annotations_behind_is_told():
    scenes([BOX], outputs={"view": [{"op": "random_crop", "size": 50}]}).all()
    assert 'fields = ["image", "boxes"' in " ".join(notes.take())
    with pytest.raises(ConfigError, match="would part the boxes from their labels"):
        scenes([BOX], outputs={"boxes": [{"op": "drop_boxes"}]})
    with pytest.raises(ConfigError, match=r"outputs.view\[0\]: a mosaic joins whole samples"):
        scenes([], outputs={"view": [MOSAIC]})


def test_min_visible_multiplies_over_crops_and_ignores_resizing():
    # The first object covers x from 4 to 22 and y from 6 to 26 of sample 1, which is 60×90.
    crops = [
        {"op": "center_crop", "size": [60, 64]},  # leaves half of its width
        {"op": "resize", "size": [120, 64]},
        {"op": "center_crop", "size": [56, 64]},  # and half of its height
    ]
    for least, labels in [(0.25, [3, 4, 5]), (0.26, [4, 5]), (0.9, [4])]:
        stream = scenes([*crops, {"op": "drop_boxes", "min_visible": least}])
        assert stream.all(batch_size=1, offset=1)["box_labels"][0].tolist() == labels


def test_drop_boxes_takes_nested_and_named_fields_along():
    sample = {
        "image": np.zeros((9, 9, 3), np.uint8),
        "boxes": [[0, 0, 5, 5], [2, 2, 2.5, 9], [1, 1, 3, 3]],
        "box_labels": np.arange(3),
        "words": ["a", "b", "c"],
        "other": np.arange(3),
    }
    op = make_op({"op": "drop_boxes", "fields": ["words"]}, "op")
    op._annotations = {"boxes": "boxes"}
    made = op(sample, None)
    assert (made["box_labels"].tolist(), made["words"], len(made["other"])) == ([0, 2], ["a", "c"], 3)
    with pytest.raises(ValueError, match="'box_labels' has 2 rows, and must have one for each of the 3"):
        op({**sample, "box_labels": np.arange(2)}, None)


def others_in(stream, epochs=6):
    batches = [stream.all(epoch=epoch) for epoch in range(epochs)]
    return {label // OBJECTS for batch in batches for labels in batch["box_labels"] for label in labels.tolist()}


def test_a_mosaic_draws_only_samples_that_the_stream_serves():
    assert others_in(scenes([MOSAIC])) == set(range(12)) - {5}
    half = scenes([MOSAIC], subset="0%:50%")
    assert others_in(half) == set(half.frame().header["ids"]) - {5}
    assert others_in(scenes([MOSAIC], exclude=[1, 2, 3])) == set(range(12)) - {1, 2, 3, 5}


def test_a_mosaic_depends_on_its_address_alone():
    stream = scenes([{"op": "flip"}, MOSAIC])
    whole = stream.all()
    assert_array_equal(stream.all(batch_size=3, offset=6)["image"], whole["image"][6:9])
    assert whole["number"].tolist() == list(range(12))
    assert not np.array_equal(stream.all(epoch=1)["image"], whole["image"])


def test_a_bad_sample_in_a_mosaic_is_named_or_passed_over():
    with pytest.raises(SampleError, match="another sample of its mosaic is bad: .*sample id 11.*broken on purpose"):
        for epoch in range(5):
            scenes([MOSAIC], bad=[11]).all(batch_size=8, epoch=epoch)
    stream = scenes([MOSAIC], bad=[11], on_error="skip")
    assert 11 not in others_in(stream) and {error.id for error in stream.bad} == {11}


def test_a_mosaic_of_photos_equals_a_zoomed_canvas(tmp_path):
    """The documented way: four images on a canvas of twice the size, which is then scaled and shifted."""
    size, pixels = 96, np.asarray(Image.fromarray(photo(9, 12)).resize((96, 72), Image.Resampling.BICUBIC))
    for at in range(4):
        save(tmp_path / f"{at}.jpg", pixels, quality=100, subsampling=0)
    table = {"op": "mosaic", "size": size}
    stream, op = Inline("images", tmp_path, [table]), make_op(table, "op")
    chain = stream.stream.streams[0].reader._steps._chain
    for epoch in range(5):
        for at, image in enumerate(stream.all(epoch=epoch)["image"]):
            down, across, zoom = op.lay_out(chain.draws(0, Key(0, name_key("test"), epoch, at), at), False)
            canvas = Image.new("RGB", (2 * size, 2 * size), (114,) * 3)
            x, y = (round((axis.centre - axis.canvas[0]) / zoom) for axis in (across, down))
            for left, top in [(x - 96, y - 72), (x, y - 72), (x - 96, y), (x, y)]:
                canvas.paste(Image.fromarray(pixels), (left, top))
            matrix = (1 / zoom, 0, -across.canvas[0] / zoom, 0, 1 / zoom, -down.canvas[0] / zoom)
            wanted = canvas.transform((size, size), Image.Transform.AFFINE, matrix, 2, fillcolor=(114,) * 3)
            assert np.abs(image.astype(int) - wanted).mean() < 7  # the two round to different whole pixels


def test_a_mosaics_draws_have_ultralytics_ranges():
    op = make_op({"op": "mosaic", "size": 100}, "op")
    layouts = [op.lay_out(Key(0, 0, 0, at).draws(1), False) for at in range(2000)]
    zooms = np.array([layout.zoom for layout in layouts])
    middles = np.array([sum(layout.across.canvas) / 2 for layout in layouts])
    centres = np.array([(layout.down.centre - layout.down.canvas[0]) / layout.zoom for layout in layouts])
    for values, low, high in [(zooms, 0.5, 1.5), (middles, 40, 60), (centres, 50, 150)]:
        assert_allclose(
            np.quantile((values - low) / (high - low), [0, 0.25, 0.5, 0.75, 1]), np.arange(5) / 4, atol=0.04
        )


def test_a_mosaic_is_refused_where_it_has_no_samples_to_draw():
    with pytest.raises(ConfigError, match="has 2 mosaics"):
        scenes([MOSAIC, MOSAIC])
    child = {"source": {"type": "dataset", "call": "support.scenes:Scenes"}, "ragged": RAGGED}
    mix = Inline("mix", None, [MOSAIC], others={"a": child}, streams={"a": 1})
    with pytest.raises(ConfigError, match="a stream that has its own source"):
        mix.all()


def test_the_contact_sheet_draws_each_class_in_its_colour_with_its_name():
    def sheet(**keys):
        stream = scenes([BOX], **keys)
        return np.asarray(Image.open(io.BytesIO(stream.encoded("png", batch_size=1, offset=1))))

    pixels = sheet()
    for label in (3, 4, 5):
        is_own = (pixels == class_color(label)).all(-1)
        # A box's outline is one pixel wide, so a filled patch in the image's half is the tag behind its name.
        assert (is_own[:, :238].sum(1) > 20).sum() > 5
        assert (pixels[:, 238:] == class_color(label + 1)).all(-1).any()  # the semantic mask
    view = [{"op": "select", "fields": ["image", "boxes", "box_labels"]}]
    assert (sheet(outputs={"view": view}) == class_color(4)).all(-1)[:, :238].any()


def rebuilt(sample):
    """Returns a new dict, as a wrapper of albumentations does."""
    assert "box_visibility" not in sample
    return {name: sample[name] for name in ("image", "boxes", "box_labels")}


@pytest.mark.parametrize(
    "between",
    [{"op": "select", "fields": ["image", "boxes", "box_labels"]}, {"op": "call", "call": f"{__file__}:rebuilt"}],
)
def test_min_visible_counts_the_crops_before_an_op_that_drops_fields(between):
    crop, drop = {"op": "center_crop", "size": 40}, {"op": "drop_boxes", "min_visible": 0.9}
    keys = {"ragged": ["boxes", "box_labels"], "annotations": {"boxes": "boxes"}}
    wanted = scenes([crop, drop, between], **keys).lists()["box_labels"]
    assert scenes([crop, between, drop], **keys).lists()["box_labels"] == wanted
    assert scenes([crop, between, {"op": "drop_boxes"}], **keys).lists()["box_labels"] != wanted


def without_first(sample, fields):
    for name in fields:
        sample[name] = sample[name][1:]
    return sample


@pytest.mark.parametrize("forgotten", [[], ["iscrowd"], ["box_labels", "masks"]])
def test_it_warns_of_a_call_that_drops_boxes_and_not_their_rows(forgotten):
    fields = [name for name in RAGGED if name not in forgotten]
    resize = {"op": "resize", "size": [32, 32]}
    scenes([resize, {"op": "call", "call": f"{__file__}:without_first", "args": {"fields": fields}}]).all()
    warnings = notes.take()
    assert len(warnings) == bool(forgotten)
    assert all(f"drops rows of 'boxes', and not of {', '.join(forgotten)}, so" in text for text in warnings)


def as_tuples(sample):
    return sample | {"box_labels": tuple(sample["box_labels"].tolist())}


@pytest.mark.parametrize("ops", [[{"op": "center_crop", "size": 30, "mask_fill": 0}, {"op": "drop_boxes"}], [MOSAIC]])
def test_labels_in_a_tuple_stay_in_step_with_their_boxes(ops):
    call = {"op": "call", "call": f"{__file__}:as_tuples"}
    for row in rows(scenes([call, *ops]).all()):
        assert len(row["box_labels"]) == len(row["boxes"])
        assert row["iscrowd"].tolist() == [label % 2 for label in row["box_labels"]]


class Targets:
    """Samples as torchvision's detection scripts have them. The first box is too thin to keep."""

    def __len__(self):
        return 4

    def __getitem__(self, id):
        boxes = np.array([[20 * at, 0, 20 * at + (15 if at else 1), 30] for at in range(id)], np.float32).reshape(-1, 4)
        target = {"boxes": boxes, "image_id": np.array([id]), "orig_size": np.array([40, 60])}
        return np.zeros((40, 60, 3), np.uint8), target, np.arange(id)


def targets(*ops):
    keys = {"annotations": {"1/boxes": "boxes"}, "ragged": ["1/boxes", "2"]}
    return Inline("dataset", None, ops, keys, call=f"{__file__}:Targets")


THINNING = [{"op": "drop_boxes", "min_size": 5}, {"op": "mosaic", "field": "0", "size": 64}]


@pytest.mark.parametrize("op", THINNING)
def test_an_images_id_and_size_are_not_taken_for_rows_of_its_boxes(op):
    for epoch in range(4):
        batch = targets(op).lists(epoch=epoch)
        assert (batch["1/image_id"], batch["1/orig_size"]) == ([[0], [1], [2], [3]], [[40, 60]] * 4)


@pytest.mark.parametrize("op", THINNING)
def test_it_warns_of_labels_that_are_not_kept_in_step(op):
    batch = targets({**op, "fields": ["2"]}).lists()
    assert list(map(len, batch["2"])) == list(map(len, batch["1/boxes"])) and not notes.take()
    targets(op).all()
    assert 'set fields = ["2"]' in str(notes.take())


def test_instance_masks_follow_the_ops_of_a_mix(tmp_path):
    coco = str(coco_file(tmp_path / "coco.json", annotations=[annotation(segmentation=[[0, 5, 9, 5, 9, 15, 0, 15]])]))
    source = {"type": "images", "path": str(pictures(tmp_path / "images")), "coco": coco, "coco_fields": ["masks"]}
    flip = [{"op": "flip", "p": 1}]
    mixed = Inline("mix", None, flip, others={"child": {"source": source}}, streams={"child": 1})
    assert mixed.lists()["masks"] == Inline(ops=flip, **source).lists()["masks"]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ({**MOSAIC, "shift": 1e308}, "1 at most"),
        ({**MOSAIC, "scale": [1, 1e300]}, "100 at most"),
        ({"op": "one_of", "ops": [BOX, BOX], "weights": [1e308, 1e308]}, "weights"),
    ],
)
def test_huge_values_are_refused_at_the_start(op, message):
    with pytest.raises(ConfigError, match=message):
        scenes([op])


def check_id(sample):
    assert sample_info().id == sample["number"]
    return sample


def test_user_code_is_told_the_id_of_each_sample_of_a_mosaic():
    check = {"op": "call", "call": f"{__file__}:check_id"}
    assert scenes([check, MOSAIC, check]).lists()["number"] == list(range(12))
