"""Boxes on their way from a source to a batch."""

import json

import numpy as np
import pytest

from batchwell import ConfigError, SampleError
from batchwell_workers.runtime import notes
from support.detection import BOXES, FLIP, FLIPPED, LABELS, SOURCES, XYWH, code, hugging_face, listed
from support.inline import Inline, photo, save
from support.shards import encoded, write_tar


@pytest.fixture(autouse=True)
def no_earlier_notes():
    notes.take()


def call(name, **keys):
    return {"op": "call", "call": code(name), **keys}


def test_boxes_that_stay_are_warned_of_and_the_fix_moves_them(tmp_path):
    path = hugging_face(tmp_path)
    assert listed(Inline("table", path, [FLIP]).all()["objects/bbox"]) == BOXES
    (warning,) = notes.take()
    assert 'annotations = { "objects/bbox" = "boxes" }' in warning and "box_format" in warning
    fixed = Inline("table", path, [FLIP], {"annotations": {"objects/bbox": "boxes"}})
    assert listed(fixed.all()["objects/bbox"]) == FLIPPED and not notes.take()
    assert listed(Inline("table", path, [FLIP], {"annotations": {}}).all()["objects/bbox"]) == BOXES
    assert not notes.take()


@pytest.mark.parametrize(
    ("member", "named"),
    [
        ({"bbox": [1, 2, 30, 40]}, '"json/bbox" = "boxes"'),
        ({"gtBoxes": BOXES[0]}, '"json/gtBoxes" = "boxes"'),
        ({"faces": BOXES[0]}, '"json/faces" = "boxes"'),
        ({"landmarks": [[3, 4], [5, 6]]}, '"json/landmarks" = "keypoints"'),
        ({"seg": np.zeros((60, 80), int).tolist()}, '"json/seg" = "mask"'),
        ({"annotations": [{"bbox": [1, 2, 3, 4]}]}, "json/annotations/*/bbox"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6], [1, 2]]}, "put a `call` op first"),
        ({"attention_mask": [1, 1, 0], "size": [60, 80], "scores": [[0.5, 0.5]], "caption": "boxes"}, None),
    ],
)
def test_what_looks_like_an_annotation_is_named(tmp_path, member, named):
    shard = write_tar(tmp_path / "a.tar", {"0.png": encoded(photo()), "0.json": json.dumps(member).encode()})
    Inline("tar", shard, [FLIP], fields={"image": "png", "json": "json"}).all()
    warnings = notes.take()
    assert [named in warning for warning in warnings] == ([True] if named else [])


def test_boxes_inside_a_json_member_follow_a_photo_that_could_be_decoded_smaller(tmp_path):
    members = {"0.jpg": encoded(photo(480, 640), "JPEG"), "0.json": b'{"boxes": [[80, 160, 320, 400]]}'}
    shard, ops = write_tar(tmp_path / "a.tar", members), [{"op": "resize", "size": 60}]
    batch = Inline(
        "tar", shard, ops, {"annotations": {"json/boxes": "boxes"}}, fields={"image": "jpg", "json": "json"}
    ).all()
    assert batch["json"] == [{"boxes": [[10, 20, 40, 50]]}]


def test_box_format_is_applied_with_and_without_ops(tmp_path):
    path, keys = hugging_face(tmp_path, XYWH), {"annotations": {"objects/bbox": "boxes"}}
    for ops, expected in [([], BOXES), ([FLIP], FLIPPED), ([{"op": "resize", "size": 60}, FLIP], FLIPPED)]:
        assert listed(Inline("table", path, ops, {**keys, "box_format": "xywh"}).all()["objects/bbox"]) == expected
    formats = [{}, {"box_format": "xyxy"}, {"box_format": "xywh"}, {"box_format": "cxcywh"}]
    unset, *others = [Inline("table", path, [], keys | each).fingerprint for each in formats]
    assert unset == others[0] and len(set(others)) == 3


@pytest.mark.parametrize("annotations", [None, {"objects/bbox": "boxes"}, {"objects/bbox": "boxes", "boxes": "boxes"}])
def test_boxes_that_are_renamed_are_converted_once(tmp_path, annotations):
    ops = [{"op": "rename", "fields": {"objects/bbox": "boxes"}}, FLIP]
    stream = Inline("table", hugging_face(tmp_path, XYWH), ops, {"annotations": annotations, "box_format": "xywh"})
    assert listed(stream.all()["boxes"]) == FLIPPED


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_yolo_labels_are_not_converted_again(tmp_path, box_format):
    save(tmp_path / "0.png", photo())
    (tmp_path / "0.txt").write_text("3 0.5 0.5 0.25 0.5\n")
    stream = Inline("images", tmp_path, [], {"box_format": box_format}, boxes="{stem}.txt")
    assert listed(stream.all()["boxes"]) == [[[30, 15, 50, 45]]] and "box_format is ignored" in stream.notes
    assert stream.fingerprint == Inline("images", tmp_path, boxes="{stem}.txt").fingerprint


def test_a_mix_does_not_convert_its_childrens_boxes_again(tmp_path):
    source = {"type": "table", "path": str(hugging_face(tmp_path, XYWH))}
    keys = {"annotations": {"objects/bbox": "boxes"}}
    child = {"coco": {"source": source, "box_format": "xywh", **keys}}
    batch = Inline("mix", None, [FLIP], keys, child, streams={"coco": 1}).all()
    assert sorted(listed(batch["objects/bbox"])) == sorted(FLIPPED)
    with pytest.raises(ConfigError, match="a mix takes no box_format"):
        Inline("mix", None, [], {"box_format": "xywh"}, child, streams={"coco": 1})


def test_boxes_that_are_not_in_the_stated_format(tmp_path):
    keys = {"annotations": {"objects/bbox": "boxes"}}
    for row, stream, error, complaint in [
        ([50, 40, 10, 10], keys, SampleError, 'set box_format = "xywh"'),
        ([50, 40, -10, 10], {**keys, "box_format": "xywh"}, SampleError, "negative"),
        ([0.5, 0.5, 0.2, 0.2], {**keys, "box_format": "cxcywh"}, SampleError, "Multiply them"),
        ([5, 4, 10, 10], {"box_format": "xywh"}, ConfigError, "no field 'boxes'.*objects/bbox"),
        ([5, 4, 10, 10], {"box_format": "xywh", "annotations": {}}, ConfigError, "names no boxes"),
        ([5, 4, 10, 10], {"box_format": "coco"}, ConfigError, "xywh"),
    ]:
        with pytest.raises(error, match=complaint):
            Inline("table", hugging_face(tmp_path, [[row], [], []]), [FLIP], stream).all()


@pytest.mark.parametrize("ops", [[call("unchanged")], [call("copied")], [call("copied", field="boxes")]])
@pytest.mark.parametrize("source", ["images", "parquet"])
def test_boxes_stay_ragged_through_a_call(tmp_path, source, ops):
    stream = SOURCES[source](tmp_path, ops)
    assert listed(stream.all()["boxes"]) == BOXES and listed(stream.all()["box_labels"]) == LABELS
    assert isinstance(stream.all(batch_size=1)["boxes"], list)  # although one row could be stacked


def test_other_ragged_fields_stay_so_through_a_call_an_output_and_a_mix(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"tokens": [1, 2, 3]}\n{"tokens": [4]}\n')
    ops, child = [call("unchanged")], {"source": {"path": str(tmp_path / "a.jsonl")}}
    for stream in (
        Inline("table", tmp_path / "a.jsonl", ops),
        Inline("mix", None, ops, None, {"a": child}, streams={"a": 1}),
        Inline("mix", None, [], None, {"a": {**child, "ops": ops}}, streams={"a": 1}),
    ):
        assert listed(stream.all()["tokens"]) == [[1, 2, 3], [4]] and isinstance(
            stream.all(batch_size=1)["tokens"], list
        )
    outputs = {"outputs": {"view": ops, "boxes": ops}}
    assert listed(SOURCES["images"](tmp_path, [], outputs).all()["boxes"]) == BOXES


def test_boxes_that_a_call_pads_are_stacked_and_those_that_it_filters_are_not(tmp_path):
    assert SOURCES["images"](tmp_path, [call("padded", field="boxes")]).all()["boxes"].shape == (3, 5, 4)
    assert listed(SOURCES["images"](tmp_path, [call("rest", field="boxes")]).all()["boxes"]) == [BOXES[0][1:], [], []]


@pytest.mark.parametrize("ops", [[], [FLIP], [call("unchanged")]], ids=["none", "flip", "call"])
@pytest.mark.parametrize("source", SOURCES)
def test_an_image_with_no_boxes(tmp_path, source, ops):
    stream = SOURCES[source](tmp_path, ops)
    full, alone = stream.all(), stream.all(batch_size=1, offset=1)
    for batch, at in [(full, 1), (alone, 0)]:
        boxes, labels = batch["boxes"][at], batch["box_labels"][at]
        assert (boxes.shape, labels.shape) == ((0, 4), (0,))
        assert (boxes.dtype, labels.dtype) == (full["boxes"][0].dtype, np.int64)


@pytest.mark.parametrize("collate", ["targets", "rebuilt_targets"])
@pytest.mark.parametrize("source", SOURCES)
def test_an_image_with_no_boxes_after_collate(tmp_path, source, collate):
    batch = SOURCES[source](tmp_path, [], {"collate": code(collate), "ragged": []}).all()
    shapes = [(batch[f"1/{at}/boxes"].shape, batch[f"1/{at}/labels"].shape) for at in range(3)]
    assert shapes == [((count, 4), (count,)) for count in (2, 0, 1)] and batch["1/1/labels"].dtype == np.int64


@pytest.mark.parametrize("source", SOURCES)
def test_an_image_with_no_boxes_is_padded(tmp_path, source):
    stream = SOURCES[source](tmp_path, [{"op": "pad", "field": "boxes", "length": 3}], {"ragged": ["box_labels"]})
    assert stream.all()["boxes"].shape == (3, 3, 4) and stream.all(batch_size=1, offset=1)["boxes"].shape == (1, 3, 4)


@pytest.mark.parametrize(("right", "flipped"), [(10, [40, 0, 40, 0]), (20.5, [39.5, 0, 40, 0.5])])
def test_what_a_crop_leaves_in_the_first_pixel_is_not_taken_for_shares(tmp_path, right, flipped):
    save(tmp_path / "a.png", photo(60, 80))
    (tmp_path / "a.json").write_text(json.dumps([[2, 5, right, 10.5]]))
    stream = Inline("images", tmp_path, [{"op": "center_crop", "size": 40}, FLIP], boxes="{stem}.json")
    assert listed(stream.all()["boxes"]) == [[flipped]]


def test_unlabelled_keypoints_are_not_taken_for_shares_after_a_resize(tmp_path):
    save(tmp_path / "a.png", photo(60, 80))
    (tmp_path / "a.json").write_text(json.dumps([[0, 0, 0]] * 17))
    stream = Inline("images", tmp_path, [{"op": "resize", "size": 120}, FLIP], keypoints="{stem}.json")
    assert not stream.all()["keypoints"][..., 2].any()
