"""The root of a detection or segmentation data set is refused, with a config that is then run."""

import pytest

from batchwell_service.config.target import read_target
from support.inline import Inline
from support.layouts import RESIZED_MASK, advised_config, first_batches, make

BOX = [[128, 192, 384, 320]]  # YOLO's 0.5 0.5 0.5 0.25, in 512×512 pixels


@pytest.mark.parametrize(
    ("pattern", "streams"),
    [
        ("{kind}/{split}/a.{suffix}", ["train", "valid"]),
        ("{split}/{kind}/a.{suffix}", ["train", "valid"]),
        ("{kind}/{split}2017/a.{suffix}", ["train2017", "valid2017"]),
        ("{kind}/a.{suffix}", ["default"]),
    ],
)
def test_yolo(tmp_path, pattern, streams):
    kinds = {"images": "jpg", "labels": "txt"}
    names = [pattern.format(kind=k, suffix=s, split=split) for k, s in kinds.items() for split in ("train", "valid")]
    batches = first_batches(advised_config(make(tmp_path / 'my "données" 😀', *names, "data.yaml"), "a YOLO data set"))
    assert list(batches) == streams
    for batch in batches.values():
        assert "label" not in batch and batch["boxes"][0].tolist() == BOX and batch["box_labels"][0].tolist() == [3]


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("images and their masks", ["images/a.jpg", "masks/a.png"]),
        ("images and their masks", ["Images/a.jpg", "Labels/a_mask.png"]),
        ("images and their masks", ["images/training/a.jpg", "annotations/training/a.png"]),
        ("images and their masks", ["train/img/a.jpg", "train/mask/a.png", "val/img/a.jpg", "val/mask/a.png"]),
        ("a Pascal VOC", ["JPEGImages/a.jpg", "SegmentationClass/a.png", "SegmentationObject/a.png"]),
    ],
)
def test_masks_are_paired_with_their_images(tmp_path, layout, names):
    for batch in first_batches(advised_config(make(tmp_path, *names), layout)).values():
        assert sorted(batch) == ["image", "mask", "path"] and batch["mask"].tolist() == [RESIZED_MASK.tolist()]


@pytest.mark.parametrize(
    ("layout", "names", "streams"),
    [
        ("a Pascal VOC", ["JPEGImages/a.jpg", "Annotations/a.xml"], ["default"]),
        ("a Pascal VOC", ["VOCdevkit/VOC2007/JPEGImages/a.jpg", "VOCdevkit/VOC2007/Annotations/a.xml"], ["default"]),
        ("a COCO", ["annotations/instances.json", "val2017/a.jpg", "train2017/a.jpg"], ["train2017", "val2017"]),
        ("a COCO", ["annotations/instances.json", "images/a.jpg"], ["default"]),
        ("images and their masks", ["images/a.jpg", "masks/other.png"], ["default"]),
    ],
)
def test_annotations_that_are_not_read_are_said_to_be(tmp_path, layout, names, streams):
    batches = first_batches(advised_config(make(tmp_path, *names), f"{layout}.*reads its images alone"))
    assert {name: (sorted(batch), batch["path"]) for name, batch in batches.items()} == dict.fromkeys(
        streams, (["image", "path"], ["a.jpg"])
    )


def test_a_layout_is_found_behind_thousands_of_annotations(tmp_path):
    make(tmp_path, "images/a.jpg", "labels/a.txt", *(f"labels/{number}.txt" for number in range(2100)))
    assert first_batches(advised_config(tmp_path, "a YOLO data set"))["default"]["boxes"][0].tolist() == BOX


def test_a_config_that_shows_knowledge_of_the_layout_is_served(tmp_path):
    make(tmp_path, "images/a.jpg", "masks/a.png")
    listed = Inline("images", tmp_path, classes=["images", "masks"])
    assert listed.lists()["label"] == [0, 1] and "laid out" not in listed.notes
    assert "masks included" in Inline("images", tmp_path, classes=False).notes
    paired = Inline("images", tmp_path, masks="../masks/{stem}.png")
    assert paired.samples == 1 and "`label` means nothing" in paired.notes


@pytest.mark.parametrize("classes", [["images", "text"], ["mask", "no_mask"], ["annotations", "tests"]])
def test_classes_with_such_names_are_still_classes(tmp_path, classes):
    assert Inline(None, make(tmp_path, *(f"{name}/a.jpg" for name in classes))).classes == classes


def test_splits_of_classes_beside_annotations_are_still_streams(tmp_path):
    make(tmp_path, "annotations/train.json", "train/cat/a.jpg", "val/cat/a.jpg")
    assert list(read_target(str(tmp_path)).tables["streams"]) == ["train", "val"]
