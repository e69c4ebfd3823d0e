"""The root of a detection or segmentation data set is served as a TARGET, and refused as a source's `path`."""

import pytest

from batchwell import ConfigError
from support.annotations import annotation, coco_file, pictures, rows, voc_file, voc_object
from support.histories import opened
from support.inline import Inline
from support.layouts import RESIZED_MASK, advised_streams, first_batches, make, target_streams

BOX = [[160, 240, 480, 400]]  # YOLO's 0.5 0.5 0.5 0.25, or 10, 5, 30, 15 of 40×20 pixels, after letterboxing
NAMES = "names: [a, b, c, no]"


def served(root, layout):
    """The batches of a TARGET, whose streams are those that a source's refusal advises."""
    streams = target_streams(root)
    assert streams == advised_streams(root, layout)
    return first_batches(streams)


def yolo_files(root, pattern, splits=("train", "valid")):
    kinds = {"images": "jpg", "labels": "txt"}
    return make(root, *(pattern.format(kind=k, suffix=s, split=split) for k, s in kinds.items() for split in splits))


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
    root = make(yolo_files(tmp_path / 'my "données" 😀', pattern), "data.yaml")
    batches = served(root, "a YOLO data set")
    assert list(batches) == streams
    for batch in batches.values():
        assert "label" not in batch and rows(batch, "boxes") == [BOX] and rows(batch, "box_labels") == [[3]]


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("{split}/{kind}/a.{suffix}", f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"),
        (
            "{kind}/{split}/a.{suffix}",
            "path: ../sets/x\ntrain: images/train\nval: images/valid\ntest:\nnames:\n  3: no",
        ),
        ("{split}/{kind}/a.{suffix}", f"train: C:\\x\\train\\images\r\nval: /content/x/valid/images/\r\n{NAMES}"),
        ("{split}/{kind}/a.{suffix}", f"\ufefftrain: train\nval: [valid]\n{NAMES}"),
        ("{split}/a.{suffix}", f"train: train\nval: valid\n{NAMES}"),
        ("{split}/a.{suffix}", f"train: train\nvalid: valid\n{NAMES}"),
        ("{kind}/{split}/a.{suffix}", f"train: train.txt\nval: valid.txt\n{NAMES}"),
    ],
)
def test_yolos_data_yaml(tmp_path, pattern, text):
    (yolo_files(tmp_path, pattern) / "data.yaml").write_text(text)
    (tmp_path / "train.txt").write_text("./images/train/a.jpg\n")
    (tmp_path / "valid.txt").write_text("/elsewhere/images/valid/a.jpg\n")
    assert (streams := target_streams(tmp_path)) == target_streams(tmp_path / "data.yaml")
    assert [(name, each["shuffle"], len(each["ops"])) for name, each in streams.items()] == [
        ("train", True, 2),
        ("val", False, 1),
    ]
    assert opened({"val": streams["val"]}, "val").classes[3] == "no"
    assert [rows(batch, "boxes") for batch in first_batches(streams).values()] == [[BOX]] * 2


def test_a_missing_yolo_split_is_not_replaced_by_a_folder_that_ends_alike(tmp_path):
    (yolo_files(tmp_path, "{kind}/a.{suffix}") / "data.yaml").write_text("train: images\ntest: ../test/images")
    assert list(target_streams(tmp_path)) == ["train"]


def test_a_yolo_split_of_several_folders_is_a_mix(tmp_path):
    make(yolo_files(tmp_path, "{kind}/{split}/a.{suffix}", ("2007", "2012")), "images/2012/b.jpg")
    (tmp_path / "voc.yml").write_text("train:\n  - images/2007\n  - images/2012\n")
    batches = first_batches(target_streams(tmp_path / "voc.yml"))
    assert list(batches) == ["train", "train_1", "train_2"]
    assert sorted(batches["train"]["path"]) == ["a.jpg", "a.jpg", "b.jpg"]


def test_yolo_poses_swap_their_sides_in_a_flip(tmp_path):
    (yolo_files(tmp_path, "{kind}/a.{suffix}") / "labels/a.txt").write_text("0 0.5 0.5 1 1 0.25 0.25 2 0.5 0.75 1")
    (tmp_path / "data.yaml").write_text("train: images\nkpt_shape: [2, 3]\nflip_idx: [1, 0]\n")
    points = first_batches(target_streams(tmp_path), flips=True)["train"]["keypoints"][0][0]
    assert points.tolist() == [pytest.approx(point, abs=11) for point in ([320, 480, 1], [480, 160, 2])]
    assert points[:, 2].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("train: images/gone", "names the folder 'images/gone', which does not exist"),
        ("train: [", "not valid YAML"),
        ("train: " + "[" * 5000, "not valid YAML"),
        ("train: {a: b}", "not a YOLO data set's file"),
        ("train: images\nnames: {99999999: a}", "not a YOLO data set's file"),
        ("train: .\n#" + "x" * 2**20, "the limit for a YAML file"),
    ],
    ids=range(6),
)
def test_a_bad_data_yaml(tmp_path, text, reason):
    (yolo_files(tmp_path, "{kind}/a.{suffix}") / "data.yaml").write_text(text)
    for target in (tmp_path, tmp_path / "data.yaml"):
        with pytest.raises(ConfigError, match=f"data.yaml.*{reason}"):
            target_streams(target)


@pytest.mark.parametrize(
    "files",
    [
        {
            "train2017": ("train2017", "annotations/instances_train2017.json"),
            "val2017": ("val2017", "annotations/instances_val2017.json"),
        },
        {"train": ("images/train", "annotations/train.json"), "valid": ("images/valid", "annotations/x_val.json")},
        {"train": ("images", "annotations/train.json"), "val": ("images", "annotations/val.json")},
        {"train": ("images", "train.json"), "val": ("images", "val.json")},
        {"train": ("train", "annotations/instances_train.json"), "val": ("val", "annotations/instances_val.json")},
        {"train": ("train", "train/_annotations.coco.json"), "valid": ("valid", "valid/_annotations.coco.json")},
        {"default": ("images", "annotations/instances_default.json")},
        {"default": ("images", "result.json")},
        {"default": (".", "_annotations.coco.json")},
    ],
)
def test_coco(tmp_path, files):
    for split, (folder, file) in files.items():
        pictures(tmp_path / folder, f"{split}.png")
        coco_file(tmp_path / file, [f"{split}.png"])
    if "train2017" in files:
        pictures(tmp_path / "test2017")
        for kind, annotations in {"captions": [{"image_id": 1}], "person_keypoints": [annotation(9)]}.items():
            coco_file(tmp_path / f"annotations/{kind}_train2017.json", annotations=annotations)
    batches = first_batches(target_streams(tmp_path))
    assert [(name, batch["path"], rows(batch, "boxes")) for name, batch in batches.items()] == [
        (split, [f"{split}.png"], [BOX]) for split in files
    ]


@pytest.mark.parametrize("given", ["", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_pascal_voc(tmp_path, given):
    root = make(
        tmp_path / "VOCdevkit/VOC2012", *(f"JPEGImages/{name}.jpg" for name in "abcd"), "SegmentationClass/c.png"
    )
    for name, kind in {"a": "dog", "b": "dog", "c": "cat"}.items():
        voc_file(root / f"Annotations/{name}.xml", voc_object(kind), size=(32, 32))
    lists = {"Main/train": "ab", "Main/val": "c", "Main/trainval": "abc", "Main/test": "d", "Segmentation/val": "c"}
    for name, images in lists.items():
        (make(root, f"ImageSets/{name}.txt") / f"ImageSets/{name}.txt").write_text("\n".join(images))
    batches = served(tmp_path / given, "a Pascal VOC data set")
    assert list(batches) == ["train", "val", "segmentation_val"]
    assert (rows(batches["train"], "box_labels"), rows(batches["val"], "box_labels")) == ([[1], [1]], [[0]])
    assert batches["segmentation_val"]["mask"].tolist() == [RESIZED_MASK.tolist()]
    meta = opened({"masks": target_streams(root)["segmentation_val"]}, "masks").plan.scan_result.meta
    assert dict(meta["mask classes"]).items() >= {0: "background", 7: "car", 20: "tvmonitor", 255: "void"}.items()


@pytest.mark.parametrize(("made", "car"), [(["labelIds"], 26), (["labelIds", "labelTrainIds"], 13)])
def test_cityscapes(tmp_path, made, car):
    for split in ("train", "val", "test"):
        name = f"{split}/ulm/ulm_000000_000019"
        make(
            tmp_path,
            f"leftImg8bit/{name}_leftImg8bit.png",
            *(f"gtFine/{name}_gtFine_{k}.png" for k in [*made, "color"]),
        )
    assert list(batches := served(tmp_path, "a Cityscapes data set")) == ["train", "val"]
    assert batches["val"]["mask"].tolist() == [RESIZED_MASK.repeat(2, 1).tolist()]
    meta = opened({"val": target_streams(tmp_path)["val"]}, "val").plan.scan_result.meta
    assert [car, "car"] in meta["mask classes"]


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
    for batch in served(make(tmp_path, *names), layout).values():
        assert sorted(batch) == ["image", "mask", "path"] and batch["mask"].tolist() == [RESIZED_MASK.tolist()]


@pytest.mark.parametrize(
    ("tables", "streams"),
    [
        ({"metadata.jsonl": '{"file_name": "a.png", "text": "default"}'}, {"default": "a.png"}),
        ({"metadata.csv": "file_name,text\nimages/a.png,default"}, {"default": "images/a.png"}),
        (
            {f"{split}/metadata.csv": f"file_name,text\na.png,{split}" for split in ("train", "test")},
            {"train": "train/a.png", "test": "test/a.png"},
        ),
        (
            {"metadata.csv": "file_name,text\ntrain/a.png,train\ntest/a.png,test"},
            {"train": "train/a.png", "test": "test/a.png"},
        ),
    ],
)
def test_metadata(tmp_path, tables, streams):
    pictures(tmp_path, *streams.values())
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    batches = first_batches(target_streams(tmp_path))
    assert [(name, batch["text"], "label" in batch) for name, batch in batches.items()] == [
        (name, [name], False) for name in streams
    ]


@pytest.mark.parametrize(
    ("images", "name", "text"),
    [
        (["cat/a.png", "dog/a.png"], "metadata.csv", "file_name,n\ncat/a.png,1"),
        (["a.png", "b.png"], "metadata.csv", "camera,n\nx,1"),
        (["a.png"], "a.txt", "2 dogs"),
        (["a.png"], "a.xml", "<camera/>"),
        (["car/a.png", "train/a.png"], "train/a.xml", "<annotation></annotation>"),
        (["a.png", "b.png"], "labels.json", '{"images": [], "annotations": [{"image_id": 1, "category_id": 1}]}'),
        (["cat/a.png", "dog/a.png"], "data.yaml", "train: .\nnames: [cat, dog]"),
    ],
)
def test_other_files_beside_images_change_nothing(tmp_path, images, name, text):
    plain = target_streams(pictures(tmp_path, *images))
    (tmp_path / name).write_text(text)
    assert target_streams(tmp_path) == plain


@pytest.mark.parametrize(
    ("layout", "names", "streams"),
    [
        ("a COCO", ["annotations/instances.json", "val2017/a.jpg", "train2017/a.jpg"], ["train2017", "val2017"]),
        ("images and their masks", ["images/a.jpg", "masks/other.png"], ["default"]),
    ],
)
def test_annotations_that_cannot_be_paired_are_refused(tmp_path, layout, names, streams):
    with pytest.raises(ConfigError, match=f"{layout}.*reads its images alone"):
        target_streams(make(tmp_path, *names))
    batches = first_batches(advised_streams(tmp_path, layout))
    assert {name: (sorted(batch), batch["path"]) for name, batch in batches.items()} == dict.fromkeys(
        streams, (["image", "path"], ["a.jpg"])
    )


def test_a_held_out_split_alone_is_neither_shuffled_nor_flipped(tmp_path):
    coco_file(pictures(tmp_path / "valid") / "_annotations.coco.json")
    (stream,) = target_streams(tmp_path / "valid").values()
    assert (stream["shuffle"], [op["op"] for op in stream["ops"]]) == (False, ["letterbox"])


def test_metadata_beside_class_folders_is_pointed_out(tmp_path):
    (pictures(tmp_path, "cat/a.png", "dog/a.png") / "metadata.csv").write_text("file_name,n\ncat/a.png,1")
    assert "metadata.csv is not read" in Inline("images", tmp_path).notes


def test_a_layout_is_found_behind_thousands_of_annotations(tmp_path):
    make(tmp_path, "images/a.jpg", "labels/a.txt", *(f"labels/{number}.txt" for number in range(2100)))
    assert rows(served(tmp_path, "a YOLO data set")["default"], "boxes") == [BOX]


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
    assert list(target_streams(tmp_path)) == ["train", "val"]


@pytest.mark.parametrize(
    ("image", "xml", "streams"),
    [
        ("images/{}.png", "annotations/{}.xml", ["default"]),
        ("{}/images/a.png", "{}/Annotations/a.xml", ["train", "valid"]),
        ("{}/a.rf.1.png", "{}/a.rf.1.xml", ["train", "valid"]),
        ("{}.png", "{}.xml", ["default"]),
    ],
)
def test_xml_as_labelling_tools_export_it(tmp_path, image, xml, streams):
    for split, kind in {"train": "dog", "valid": "cat"}.items():
        pictures(tmp_path, image.format(split))
        voc_file(tmp_path / xml.format(split), voc_object(kind))
    assert list(batches := first_batches(target_streams(tmp_path))) == streams
    assert [row for batch in batches.values() for row in rows(batch, "box_labels")] == [[1], [0]]
    assert all("label" not in batch and rows(batch, "boxes")[0] == BOX for batch in batches.values())


def test_yolos_labels_beside_their_images(tmp_path):
    make(tmp_path, "train.txt", *(f"obj_train_data/{name}.{suffix}" for name in "ab" for suffix in ("jpg", "txt")))
    (tmp_path / "obj_train_data/a.txt").write_text("")
    assert rows(first_batches(target_streams(tmp_path))["obj_train_data"], "boxes") == [[], BOX]


def test_masks_beside_their_images_are_not_served_as_images_in_silence(tmp_path):
    make(tmp_path, *(f"{split}/a{ending}" for split in ("train", "valid") for ending in (".jpg", "_mask.png")))
    batches = first_batches(target_streams(tmp_path))
    assert [batch["mask"].tolist() for batch in batches.values()] == [[RESIZED_MASK.tolist()]] * 2
    assert 'masks = "{stem}_mask.png"' in Inline("images", tmp_path / "train").notes
    assert not Inline("images", make(tmp_path / "faces", "with_mask.png", "without.png")).notes


@pytest.mark.parametrize("lists", [("Main/Train", "Main/Validation"), ("Main/train", "Main/valid"), ("train", "val")])
def test_pascal_vocs_splits_under_other_names(tmp_path, lists):
    for name, file in zip("ab", lists, strict=True):
        pictures(tmp_path / "JPEGImages", f"{name}.png")
        voc_file(tmp_path / f"Annotations/{name}.xml", voc_object())
        (make(tmp_path, f"ImageSets/{file}.txt") / f"ImageSets/{file}.txt").write_text(name)
    batches = first_batches(target_streams(tmp_path))
    assert {name: batch["path"] for name, batch in batches.items()} == {"train": ["a.png"], "val": ["b.png"]}


def test_a_yolo_split_without_objects_has_the_same_fields(tmp_path):
    (yolo_files(tmp_path, "{kind}/{split}/a.{suffix}") / "labels/valid/a.txt").write_text("")
    assert rows(first_batches(target_streams(tmp_path))["valid"], "box_labels") == [[]]
