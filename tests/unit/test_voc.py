"""Pascal VOC's XML files as `boxes`."""

import pytest

from batchwell import ConfigError, SampleError
from support.annotations import pictures, rows, voc_file, voc_object
from support.inline import Inline


def test_boxes_classes_and_difficult_objects(tmp_path):
    head = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    cat = voc_object(" cat\n", (0, 1, 40.0, 20), "<difficult>1</difficult>")
    voc_file(tmp_path / "xml/a.xml", voc_object(more=head), cat)
    voc_file(tmp_path / "xml/b.xml")
    served = Inline("images", pictures(tmp_path / "images", "a.png", "b.png", "c.png"), boxes=str(tmp_path / "xml"))
    batch = served.all()
    assert rows(batch, "boxes") == [[[10, 5, 30, 15], [0, 0, 40, 20]], [], []] and batch["boxes"][1].shape == (0, 4)
    assert (rows(batch, "box_labels")[0], rows(batch, "difficult")[0]) == ([1, 0], [0, 1])
    assert served.classes == ["cat", "dog"] and served.plan.scan_result.meta["box classes"] == [[0, "cat"], [1, "dog"]]


@pytest.mark.parametrize(
    ("images", "xml", "boxes"),
    [
        ("{split}", "{split}", "{{stem}}.xml"),
        ("{split}/images", "{split}/xml", "../xml/{{stem}}.xml"),
        ("images/{split}", "xml/{split}", "{root}/xml/{split}"),
    ],
)
def test_splits_number_their_classes_alike(tmp_path, images, xml, boxes):
    for split, name in {"train": "cat", "valid": "dog"}.items():
        folder = pictures(tmp_path / images.format(split=split), "a.png")
        voc_file(tmp_path / xml.format(split=split) / "a.xml", voc_object(name))
    served = Inline("images", folder, boxes=boxes.format(root=tmp_path, split="valid"))
    assert (served.classes, rows(served.all(), "box_labels")) == (["cat", "dog"], [[1]])


def test_class_folders_keep_their_labels(tmp_path):
    voc_file(pictures(tmp_path / "park", "a.png") / "a.xml", voc_object())
    served = Inline("images", tmp_path, boxes="{stem}.xml", box_classes=["background", "dog"])
    assert (served.classes, served.lists()["label"], rows(served.all(), "box_labels")) == (["park"], [0], [[1]])


def test_text_files_in_the_same_folder_come_first(tmp_path):
    voc_file(tmp_path / "labels/a.xml", voc_object()).with_suffix(".txt").write_text("1 2 3 4")
    served = Inline("images", pictures(tmp_path / "images", "a.png"), boxes=str(tmp_path / "labels"))
    assert rows(served.all(), "boxes") == [[[1, 2, 3, 4]]]


@pytest.mark.parametrize(
    ("objects", "keys", "reason"),
    [
        (voc_object("&e;"), {"head": '<!DOCTYPE annotation [<!ENTITY e "dog">]>'}, "declares the entity 'e'"),
        (voc_object("Dog"), {}, "class 'Dog' is not in box_classes. Did you mean 'dog'"),
        (voc_object(""), {}, "object 1 has no <name>"),
        (voc_object(corners=(1, 2, 3)), {}, "object 1 has no <bndbox/ymax>"),
        (voc_object(corners=(1, 2, "nan", 4)), {}, "has 'nan' as its <bndbox/xmax>"),
        (voc_object(corners=(9, 2, 3, 4)), {}, "less than its xmin"),
        ("<object>", {}, "not valid XML"),
        (voc_object(), {"size": (80, 40)}, "gives the image 80×40 pixels"),
    ],
)
def test_a_bad_file_is_a_bad_sample(tmp_path, objects, keys, reason):
    voc_file(tmp_path / "a.xml", voc_object(corners=(1, 1, 50, 9)))
    voc_file(tmp_path / "b.xml", objects, **keys)
    served = Inline("images", pictures(tmp_path), boxes="{stem}.xml", box_classes=["dog"])
    assert "reach outside their image, which are served as they are: 1" in served.notes
    with pytest.raises(SampleError, match=f"b.xml.*{reason}") as caught:
        served.all()
    assert "Traceback" not in str(caught.value)


def test_files_of_another_format_are_refused(tmp_path):
    (pictures(tmp_path, "a.png") / "a.xml").write_text("<annotations><image/></annotations>")
    with pytest.raises(ConfigError, match="a.xml: its root element is <annotations>"):
        Inline("images", tmp_path, boxes="{stem}.xml")


def test_a_window_of_frames_pads_its_objects(tmp_path):
    clip = pictures(tmp_path / "clip", "0.png", "1.png")
    voc_file(clip / "0.xml", voc_object())
    voc_file(clip / "1.xml")
    batch = Inline("frames", tmp_path, window=2, boxes="{stem}.xml").all()
    assert rows(batch, "box_labels") == rows(batch, "difficult") == [[[0], [-1]]]
