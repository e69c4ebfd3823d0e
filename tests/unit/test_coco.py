"""The key `coco` of the `images` source."""

import json

import numpy as np
import pytest

from batchwell import ConfigError, SampleError
from support.annotations import annotation, coco_file, pictures, rows, turned_photo
from support.inline import Inline

EVERY_FIELD = ["masks", "keypoints", "area"]


def stream(root, annotations=None, fields=None, names=("a.png", "b.png"), ops=(), settings=None, **keys):
    file = coco_file(root / "coco.json", names, annotations, **keys)
    return Inline("images", pictures(root / "images"), ops, settings, coco=str(file), coco_fields=fields)


def test_every_field_and_its_empty_shape(tmp_path):
    crowd = {"size": [20, 40], "counts": [20, 3, 777]}
    annotations = [
        annotation(keypoints=[11, 6, 2, 0, 0, 0], area=7.5),
        annotation(category_id=1, bbox=[1, 0, 1, 3], iscrowd=1, segmentation=crowd),
    ]
    served = stream(tmp_path, annotations, EVERY_FIELD)
    batch = served.all()
    assert not served.notes and "label" not in batch and batch["image_id"].tolist() == [1, 2]
    assert rows(batch, "boxes") == [[[10, 5, 30, 15], [1, 0, 2, 3]], []]
    assert [rows(batch, field)[0] for field in ("box_labels", "iscrowd", "area")] == [[3, 1], [0, 1], [7.5, 3]]
    assert rows(batch, "keypoints")[0] == [[[11, 6, 2], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]]
    masks = np.zeros((2, 20, 40), np.uint8)
    masks[0, 5:15, 10:30] = masks[1, :3, 1] = 1
    np.testing.assert_array_equal(batch["masks"][0], masks, strict=True)
    empty = {name: (batch[name][1].shape, batch[name][1].dtype) for name in ("boxes", "iscrowd", "masks", "keypoints")}
    assert list(empty.values()) == [((0, 4), "f4"), ((0,), "i8"), ((0, 20, 40), "u1"), ((0, 2, 3), "f4")]
    assert served.classes == ["unused 0", "cat", "unused 2", "dog"]
    assert served.plan.scan_result.meta["box classes"] == [[1, "cat"], [3, "dog"]]


def test_the_objects_follow_the_image_whatever_box_format_says(tmp_path):
    ops, settings = [{"op": "flip", "p": 1}], {"box_format": "xywh"}
    small = annotation(bbox=[0, 0, 4, 2], segmentation=[[0, 0, 4, 0, 4, 2, 0, 2]], keypoints=[1, 1, 2])
    batch = stream(tmp_path, [small], EVERY_FIELD, ops=ops, settings=settings).all()
    assert rows(batch, "boxes")[0] == [[36, 0, 40, 2]] and batch["keypoints"][0][0, 0, 0] > 37
    assert batch["masks"][0][0, :2, 36:].all() and batch["masks"][0].sum() == 8


@pytest.mark.parametrize("names", [("images/b.png", "images/a.png"), (r"C:\x\b.png", r"C:\x\a.png"), ("./b.png", "a")])
def test_images_are_found_however_the_file_names_them(tmp_path, names):
    batch = stream(tmp_path, names=names).all()
    assert (batch["path"], batch["image_id"].tolist()) == (["a.png", "b.png"], [2, 1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_converters_write_it(tmp_path, encoding):
    odd = annotation("x", category_id=3.0, bbox=["10", "5", "20.0", 10], iscrowd=False, id=None)
    file = coco_file(tmp_path / "coco.json", annotations=[odd], images=[{"id": "x", "coco_url": "folder/a.png"}])
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n")
    batch = Inline("images", pictures(tmp_path, "a.png"), coco=str(file)).all()
    assert (rows(batch, "boxes"), rows(batch, "box_labels"), batch["image_id"]) == ([[[10, 5, 30, 15]]], [[3]], ["x"])


@pytest.mark.parametrize(
    ("odd", "note"),
    [
        ({"image_id": 9}, "image that the file does not list, which are left out: 1. The first: annotations[1] in"),
        ({"bbox": [30, 5, 20, 10]}, "reach outside their image, which are served as they are: 1. The first: annot"),
        ({"bbox": [30, 5, 0, 10]}, "boxes that have no area"),
        ({"segmentation": [[1, 2, 3, 4]]}, "polygons with under three points"),
        ({"segmentation": []}, "objects with no segmentation"),
        ({"id": 5}, "repeat an id"),
    ],
)
def test_faults_that_are_counted(tmp_path, odd, note):
    served = stream(tmp_path, [annotation(id=5), annotation(**odd)], ["masks"])
    assert note in served.notes and "annotations[1] in" in served.notes and "coco.json" in served.notes
    assert served.all()["masks"][0][0].sum() == 200


def test_missing_and_unlisted_images_are_left_out(tmp_path):
    served = stream(tmp_path, names=("a.png", "gone.png"))
    assert served.all()["path"] == ["a.png"]
    assert "1 missing image" in served.notes and "images[1] names 'gone.png'" in served.notes
    assert "does not name. The first: b.png" in served.notes


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"category_id": 2}, r"annotations\[1\] in .*coco.json, of b.png: its category_id 2 is not among"),
        ({"bbox": [1, 2, 3]}, r"annotations\[1\] in .*bbox"),
        ({"bbox": [1, 2, -3, 4]}, "negative width"),
        ({"keypoints": [1, 2]}, "keypoints have 2 numbers"),
        ({"segmentation": {"size": [40, 20], "counts": [800]}}, "image_id 2: .* has 20×40 pixels"),
        ({"segmentation": {"size": [20, 40], "counts": [801, -1]}}, "do not add up"),
        ({"segmentation": {"size": [20, 40], "counts": "é"}}, "no compressed run-length code"),
        ({"segmentation": [[0, 0, 1e300, 0, 5, 5]]}, "beyond the limit"),
    ],
)
def test_faults_that_make_a_bad_sample(tmp_path, odd, reason):
    annotations = [annotation(keypoints=[1, 1, 2]), annotation(2, **odd)]
    with pytest.raises(SampleError, match=reason) as caught:
        stream(tmp_path, annotations, EVERY_FIELD).all()
    assert "Traceback" not in str(caught.value)
    assert stream(tmp_path, annotations, EVERY_FIELD, settings={"on_error": "skip"}).all()["path"] == ["a.png"] * 2


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"images": [{"id": 1, "file_name": name} for name in ("a.png", "b.png")]}, "two images with the id 1"),
        ({"categories": [{"id": 3, "name": name} for name in "ab"]}, "two categories with the id 3"),
        ({"names": ("a.png", "a.png")}, r"names a.png twice, in images\[0\] and in images\[1\]"),
        ({"names": ("x.png",)}, "names none of the images"),
        ({"images": 7}, "is not a COCO file"),
        ({"annotations": [{"image_id": 1, "caption": "a dog"}]}, "no annotation with .* a bbox"),
        ({"annotations": [{"bbox": []}]}, r"annotations\[0\] in .* belongs to no image"),
        ({"annotations": [annotation(area=float("nan"))]}, "not valid JSON.*NaN"),
        ({"fields": ["keypoints"]}, "no annotation in .* has keypoints"),
    ],
)
def test_files_that_are_refused(tmp_path, keys, reason):
    with pytest.raises(ConfigError, match=reason):
        stream(tmp_path, **keys)


def test_an_image_of_another_size_is_a_bad_sample(tmp_path):
    file = coco_file(tmp_path / "coco.json", ["a.jpg"])
    turned_photo(tmp_path / "a.jpg")
    with pytest.raises(SampleError, match='40×20 pixels, and it has 20×40.*Set orientation = "stored"'):
        Inline("images", tmp_path, coco=str(file)).all()
    assert Inline("images", tmp_path, coco=str(file), orientation="stored").all()["image"].shape == (1, 20, 40, 3)
    with pytest.raises(SampleError, match="80×40 pixels, and it has 40×20. If the image was resized"):
        stream(tmp_path / "b", images=[{"id": 1, "file_name": "a.png", "width": 80, "height": 40}]).all()


def test_any_edit_changes_the_fingerprint_and_the_key_of_its_image_alone(tmp_path):
    file, images = tmp_path / "coco.json", pictures(tmp_path / "images")
    edits = [{}, {"bbox": [9, 5, 20, 10]}, {"iscrowd": 1}, {"segmentation": [[0, 0, 9, 0, 9, 9]]}, {"area": 1}]
    fingerprints, keys = set(), []
    for edit in [*edits, {"keypoints": [1, 2, 2]}, {}]:
        coco_file(file, annotations=[annotation(**{"keypoints": [1, 1, 2], **edit})])
        served = Inline("images", images, coco=str(file), coco_fields=EVERY_FIELD)
        fingerprints.add(served.fingerprint)
        keys.append([each.key for each in served.stream.streams[0].reader._source.files()])
    assert [len(fingerprints), *(len(set(own)) for own in zip(*keys, strict=True))] == [6, 6, 1]


def test_choosing_samples(tmp_path):
    assert stream(tmp_path, settings={"exclude": ["a.png"]}).all()["image_id"].tolist() == [2, 2]
    pictures(tmp_path / "images", *(names := [f"{at}.png" for at in range(12)]))
    shares = [{"subset": share, "subset_by": "image_id"} for share in ("0%:50%", "50%:100%")]
    one, other = (stream(tmp_path, names=names, settings=each).lists()["image_id"] for each in shares)
    assert sorted(one + other) == list(range(1, 13))
    with pytest.raises(ConfigError, match="boxes of many classes"):
        stream(tmp_path, settings={"weights": "balanced"})
