"""torchvision's transforms as `call` ops, its formats of boxes, and its detectors. It gives every right value."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torchvision.models import detection
from torchvision.transforms import v2

import batchwell
from batchwell import ConfigError
from batchwell_workers.runtime import notes
from support import torchvision_code as user
from support.detection import RAGGED, SOURCES, Detections, hugging_face
from support.inline import Inline, photo

CODE = user.__file__


@pytest.fixture(autouse=True)
def no_earlier_notes():
    notes.take()


def call(name, **keys):
    return {"op": "call", "call": f"{CODE}:{name}", **keys}


def stream(ops, keys=RAGGED, dataset="Scenes", **args):
    return Inline("dataset", None, ops, keys, call=f"{CODE}:{dataset}", args=args)


@pytest.mark.parametrize("keys", [{}, {"field": "image"}], ids=["sample", "field"])
@pytest.mark.parametrize("name", ["flip", "resize", "turn", "nested", "sanitized", "to_tensor"])
def test_a_transform_moves_the_image_and_its_annotations(name, keys):
    batch = stream([call(name, **keys)]).all()
    for at in range(3):
        theirs = getattr(user, name)(user.as_torchvision_has_it(at))
        image = theirs["image"] if name == "to_tensor" else theirs["image"].permute(1, 2, 0)
        assert_array_equal(batch["image"][at], image.numpy(), strict=True)
        for field in ("mask", "boxes"):
            assert_array_equal(batch[field][at], theirs[field].numpy(), strict=True)
        assert_array_equal(batch["box_labels"][at], theirs["labels"].numpy(), strict=True)
        assert_array_equal(batch["keypoints"][at], np.c_[theirs["keypoints"].numpy(), [2, 1]])
    assert not notes.take()


def test_a_transform_that_the_config_builds_goes_between_other_ops(tmp_path):
    built = {"op": "call", "call": "torchvision.transforms.v2:RandomVerticalFlip", "args": {"p": 1}}
    batch = SOURCES["parquet"](tmp_path, [{"op": "flip", "p": 1}, built, {"op": "channels_first"}]).all()
    for at in range(3):
        theirs = v2.RandomVerticalFlip(1)(user.flip(user.as_torchvision_has_it(at)))
        assert_array_equal(batch["image"][at], theirs["image"].numpy())
        assert_array_equal(batch["boxes"][at], theirs["boxes"].numpy(), strict=True)
    assert isinstance(batch["boxes"], list)


def test_a_random_transform_draws_once_for_each_row():
    cropped = stream([call("random_crop")])
    first, second = cropped.all(), cropped.all(epoch=1)
    assert_array_equal(first["mask"], first["image"][..., 0] // 64)
    assert cropped.encoded() == stream([call("random_crop")]).encoded() and (first["image"] != second["image"]).any()


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 1), (6, 8, 3), (2, 6, 8, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_an_array_keeps_its_layout_and_dtype(tmp_path, shape, dtype):
    pixels = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    np.save(tmp_path / "a.npy", pixels[None])
    (flipped,) = Inline("arrays", tmp_path / "a.npy", [call("flip", field="a")]).all().values()
    assert_array_equal(flipped[0], np.flip(pixels, 1 if len(shape) == 2 else -2), strict=True)


def test_a_v1_pipeline_gets_a_pil_image_and_warns_of_what_it_leaves():
    assert_array_equal(stream([call("classic")]).all()["image"][0], user.classic(Image.fromarray(photo())).numpy())
    (warning,) = notes.take()
    assert "v1 transforms move 'image', and not" in warning
    stream([call("classic")], {**RAGGED, "annotations": {}}).all()
    assert not notes.take()


def test_boxes_under_another_name_are_warned_of_and_the_fix_moves_them(tmp_path):
    Inline("table", hugging_face(tmp_path), [call("flip")]).all()
    (warning,) = notes.take()
    assert 'annotations = { "objects/bbox" = "boxes" }' in warning
    keys = {"annotations": {"objects/bbox": "boxes"}}
    batch = Inline("table", hugging_face(tmp_path), [call("sanitized")], keys).all()
    theirs = user.sanitized(user.as_torchvision_has_it(0))
    assert_array_equal(batch["objects/bbox"][0], theirs["boxes"].numpy())
    assert batch["objects/category"][0].tolist() == theirs["labels"].tolist() == [2] and not notes.take()


@pytest.mark.parametrize("name", ["nested", "sanitized", "to_tensor"])
def test_tv_tensors_go_through_as_in_torchvision(name):
    batch = stream([call(name)], {"ragged": ["boxes", "labels"]}, "Native").all()
    for field, theirs in getattr(user, name)(user.as_torchvision_has_it(0)).items():
        assert_array_equal(batch[field][0], theirs.numpy(), strict=True)
    assert not notes.take()


@pytest.mark.parametrize("op", [call("own_in_v1"), call("own_on_an_array", field="image")], ids=["sample", "field"])
def test_the_users_own_functions_in_torchvisions_containers_get_what_they_always_got(op):
    assert_array_equal(stream([op]).all()["image"][0], photo()[::-1])


def test_a_sample_without_the_image_is_refused():
    with pytest.raises(ConfigError, match="needs an image.*`field`"):
        stream([{"op": "select", "fields": ["box_labels"]}, call("flip")]).all()


def test_a_function_that_gives_a_transform_an_array_is_warned_of():
    assert_array_equal(stream([call("hides_a_transform")]).all()["image"][0], photo())
    (warning,) = notes.take()
    assert "hides_a_transform" in warning and "NumPy" in warning
    assert_array_equal(stream([call("converts_for_a_transform")]).all()["image"][0], photo()[:, ::-1])
    assert not notes.take()


def test_a_transform_in_local():
    with batchwell.local(Detections(), 3, False, ops=[user.flip], workers=1, **RAGGED) as loader:
        batch = loader[0]
    assert_array_equal(batch["boxes"][0], user.flip(user.as_torchvision_has_it(0))["boxes"].numpy())
    assert_array_equal(batch["image"][0], photo()[:, ::-1])


@pytest.mark.parametrize("op", [call("flip"), {"op": "flip", "p": 1}], ids=["torchvision", "ours"])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("format", ["xywh", "cxcywh"])
def test_box_format_is_torchvisions(format, wrapped, op):
    batch = stream([op], {"ragged": ["boxes"], "box_format": format}, "Written", format=format, wrapped=wrapped).all()
    for at, boxes in enumerate(batch["boxes"]):
        assert_allclose(boxes, user.flip(user.as_torchvision_has_it(at))["boxes"].numpy(), strict=True)


def test_boxes_that_know_their_format_are_not_taken_for_corners():
    with pytest.raises(ConfigError, match='Set box_format = "xywh"'):
        stream([{"op": "flip"}], {"ragged": ["boxes"]}, "Written", format="xywh", wrapped=True).all()


@pytest.fixture(scope="module")
def detector():
    small = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 8}
    return detection.fasterrcnn_mobilenet_v3_large_fpn(weights=None, weights_backbone=None, num_classes=3, **small)


@pytest.mark.parametrize("collate", [None, f"{CODE}:for_a_detector"], ids=["stacked", "collated"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_detector_accepts_an_image_with_no_boxes(tmp_path, detector, source, collate):
    made = SOURCES[source](tmp_path, [], {"collate": collate, "ragged": []} if collate else None)
    for batch, count in [(made.all(), 3), (made.all(batch_size=1, offset=1), 1)]:
        if collate:
            rows = [[batch[name] for name in (f"0/{at}", f"1/{at}/boxes", f"1/{at}/labels")] for at in range(count)]
        else:
            rows = zip(np.moveaxis(batch["image"], -1, 1) / 255, batch["boxes"], batch["box_labels"], strict=True)
        images, boxes, labels = zip(*[map(torch.tensor, row) for row in rows], strict=True)
        targets = [{"boxes": own, "labels": classes} for own, classes in zip(boxes, labels, strict=True)]
        with torch.no_grad():
            losses = detector([image.float() for image in images], targets)
        assert torch.isfinite(sum(losses.values()))
