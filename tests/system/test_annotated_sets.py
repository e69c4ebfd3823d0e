"""Annotated images in a real service: as a TARGET, behind a URL, and under a snapshot."""

import json
from pathlib import Path

import pytest

from batchwell import ConfigError, Loader
from support.annotations import annotation, coco_file, pictures, voc_file, voc_object
from support.histories import Project, opened, raw
from support.layouts import make, target_streams
from support.service import run
from support.web import web_server

DATA = Path(__file__).parents[2] / "examples/data"


def test_a_coco_root_is_served_with_its_class_names(serve):
    served = serve(DATA / "detection")
    objects = json.loads((DATA / "detection/annotations/instances_val.json").read_text())["annotations"]
    with Loader(served.url, "val", batch_size=4) as loader:
        batch = loader[0]
        assert batch["image"].shape == (4, 640, 640, 3) and batch["image_id"].tolist() == [1, 2, 3, 4]
        names = [loader.classes[label] for labels in batch["box_labels"] for label in labels]
    assert names == [{1: "square", 2: "triangle"}[each["category_id"]] for each in objects]


@pytest.mark.slow
def test_check_reads_a_table_of_metadata_with_several_workers(tmp_path):
    (pictures(tmp_path) / "metadata.csv").write_text("file_name,caption\na.png,one\nb.png,two\ngone.png,three\n")
    result = run("check", tmp_path, "--workers", 2)
    assert result.returncode == 0 and "caption" in result.stdout and "1 missing image" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["coco", "yolo", "voc", "cityscapes", "metadata"])
def test_a_url_gives_the_batches_of_a_local_copy(tmp_path, layout):
    root = tmp_path / "set"
    if layout == "coco":
        coco_file(pictures(root / "train2017").parent / "annotations/instances_train2017.json")
    elif layout == "yolo":
        make(root, "train/images/a.jpg", "train/labels/a.txt")
        (root / "data.yaml").write_text("train: ../train/images\nnames: [a, b, c, d]")
    elif layout == "voc":
        voc_file(pictures(root / "JPEGImages").parent / "Annotations/b.xml", voc_object())
        (make(root, "ImageSets/Main/train.txt") / "ImageSets/Main/train.txt").write_text("b")
    elif layout == "cityscapes":
        make(root, "leftImg8bit/train/ulm/1_leftImg8bit.png", "gtFine/train/ulm/1_gtFine_labelIds.png")
    else:
        (pictures(root) / "metadata.csv").write_text("file_name,n\na.png,1\nb.png,2\n")
    with web_server(tmp_path) as server:
        local, remote = (
            opened({"test": next(iter(target_streams(at).values()))}) for at in (root, f"{server.url}/set")
        )
        assert remote.plan.fingerprint == local.plan.fingerprint
        assert remote.all().keys() > {"image", "path"} and remote.classes == local.classes
        assert remote.frame().header["ids"] == local.frame().header["ids"] and remote.lists() == local.lists()


def write_annotations(path, values):
    """Give each image, by its name, a number: its box's left edge or its `n`."""
    if path.suffix == ".csv":
        path.write_text("file,n\n" + "".join(f"{name},{value}\n" for name, value in values.items()))
    else:
        coco_file(path, values, [annotation(id, bbox=[x, 0, 5, 5]) for id, x in enumerate(values.values(), 1)])


@pytest.mark.slow
@pytest.mark.parametrize(("key", "name"), [("coco", "coco.json"), ("metadata", "labels.csv")])
def test_a_file_of_annotations_may_grow_under_a_snapshot_but_not_change(tmp_path, key, name):
    images, file = pictures(tmp_path / "images", "b.png", "c.png", "unlisted.png"), tmp_path / name
    write_annotations(file, values := {"b.png": 1, "c.png": 2})
    project = Project(tmp_path, test={"source": {"type": "images", "path": str(images), key: str(file)}})
    past = raw(project.open(), 0)
    project.snapshot()
    pictures(images, "a.png")
    write_annotations(file, values | {"c.png": 9, "a.png": 3})
    with pytest.raises(ConfigError, match="its data or its source's keys differ from the snapshot's"):
        project.snapshot("--epoch", 1)
    write_annotations(file, values | {"a.png": 3})
    project.snapshot("--epoch", 1)
    grown = project.open()
    assert raw(grown, 0) == past and grown.all(epoch=1)["path"] == ["b.png", "c.png", "a.png"]
    (images / "b.png").unlink()
    project.snapshot("--epoch", 2)
    assert project.open().all(epoch=2)["path"] == ["c.png", "a.png"]


def test_xml_under_a_snapshot_needs_its_classes_listed(tmp_path):
    voc_file(pictures(tmp_path / "images", "a.png") / "a.xml", voc_object())
    source = {"type": "images", "path": str(tmp_path / "images"), "boxes": "{stem}.xml"}
    with pytest.raises(ConfigError, match=r'Set box_classes = \["dog"\]'):
        Project(tmp_path, test={"source": source}).snapshot()
    project = Project(tmp_path, test={"source": source | {"box_classes": ["dog", "cat"]}})
    project.snapshot()
    voc_file(pictures(tmp_path / "images", "b.png") / "b.xml", voc_object("cat"))
    project.snapshot("--epoch", 1)
    assert project.open().lists(epoch=1)["box_labels"] == [[0], [1]]


def test_splits_that_share_a_folder_grow_apart_under_a_snapshot(tmp_path):
    images, lists = pictures(tmp_path / "images", "a.png", "b.png", "c.png"), {"test": "b\n", "train": "a\nc\n"}
    for name, text in lists.items():
        (tmp_path / f"{name}.txt").write_text(text)
    source = {"type": "images", "path": str(images)}
    project = Project(
        tmp_path, **{name: {"source": source | {"image_list": f"{tmp_path}/{name}.txt"}} for name in lists}
    )
    project.snapshot()
    past = raw(project.open(), 0)
    pictures(images, "d.png", "e.png")
    (tmp_path / "test.txt").write_text("e\nb\n")
    (tmp_path / "train.txt").write_text("a\nc\nd\n")
    project.snapshot("--epoch", 1)
    assert raw(project.open(), 0) == past and project.open().all(epoch=1)["path"] == ["b.png", "e.png"]
    (tmp_path / "test.txt").write_text("e\nc\n")
    assert "differ from the snapshot's" in project.open().notes
