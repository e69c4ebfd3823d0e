"""YOLO label files: boxes, polygons, turned boxes and poses."""

import numpy as np
import pytest

from batchwell import ConfigError, SampleError
from support.inline import Inline, photo, save

BOX = "1 0.5 0.5 0.5 0.2"
TRIANGLE = "2 0.25 0.1 0.75 0.1 0.5 0.9"
PENTAGON = "0 0.1 0.2 0.3 0.1 0.5 0.2 0.4 0.6 0.2 0.6"


def labelled(root, *texts, suffix="txt", **keys):
    """A stream of 200×100 images with these label files."""
    for at, text in enumerate(texts):
        if not (root / f"{at:03}.png").exists():
            save(root / f"{at:03}.png", photo(100, 200) if at < 3 else np.zeros((100, 200), np.uint8))
            (root / f"{at:03}.{suffix}").write_text(text)
    return Inline("images", root, boxes=f"{{stem}}.{suffix}", **keys)


def boxes_and_labels(stream):
    batch = stream.all()
    return [boxes.round(3).tolist() for boxes in batch["boxes"]], [row.tolist() for row in batch["box_labels"]]


def test_a_polygon_gives_its_box_and_class(tmp_path):
    stream = labelled(tmp_path, f"{TRIANGLE}\n{PENTAGON}\n{BOX}\n", TRIANGLE, "")
    assert boxes_and_labels(stream) == (
        [[[50, 10, 150, 90], [20, 10, 100, 60], [50, 40, 150, 60]], [[50, 10, 150, 90]], []],
        [[2, 0, 1], [2], []],
    )
    empty = stream.all()
    assert (empty["boxes"][2].shape, empty["box_labels"][2].dtype) == ((0, 4), np.int64)


def test_a_turned_box_is_a_polygon(tmp_path):
    assert boxes_and_labels(labelled(tmp_path, "3 0.5 0.4 0.6 0.5 0.5 0.6 0.4 0.5")) == ([[[80, 40, 120, 60]]], [[3]])


@pytest.mark.parametrize("more", ["0.93", "0.4 0.5 2 0.6 0.5 1", "0.4 0.5 2 0.6 0.5 1 0 0 0"])
def test_a_score_or_keypoints_after_the_box_are_no_polygon(tmp_path, more):
    stream = labelled(tmp_path, f"{BOX} {more}")
    assert boxes_and_labels(stream) == ([[[50, 40, 150, 60]]], [[1]]) and "left out" in stream.notes


def test_a_pose_without_visibility_must_be_settled(tmp_path):
    pose = f"{BOX} 0.3 0.45 0.7 0.55 0.5 0.5"
    with pytest.raises(ConfigError, match='yolo = "polygons" or yolo = "boxes"'):
        labelled(tmp_path, pose)
    as_boxes, as_polygons = (labelled(tmp_path, pose, yolo=kind) for kind in ("boxes", "polygons"))
    assert boxes_and_labels(as_boxes)[0] == [[[50, 40, 150, 60]]]
    assert boxes_and_labels(as_polygons)[0] == [[[60, 20, 140, 55]]]
    assert as_boxes.fingerprint != as_polygons.fingerprint


def test_labels_are_found_among_many_empty_files_and_in_csv(tmp_path):
    stream = labelled(tmp_path, "", BOX.replace(" ", ","), *[""] * 298, suffix="csv")
    assert boxes_and_labels(stream)[0][:3] == [[], [[50, 40, 150, 60]], []]


def test_labels_in_json_are_named_and_read_on_request(tmp_path):
    text = f"[[{BOX.replace(' ', ',')}]]"
    with pytest.raises(SampleError, match='Set yolo = "boxes"'):
        labelled(tmp_path, text, suffix="json").all()
    assert boxes_and_labels(labelled(tmp_path, text, suffix="json", yolo="boxes")) == ([[[50, 40, 150, 60]]], [[1]])


def test_a_polygon_that_the_scan_did_not_see_is_never_taken_for_a_box(tmp_path):
    stream = labelled(tmp_path, BOX, TRIANGLE, *[BOX] * 298)
    assert boxes_and_labels(stream)[0][1] == [[50, 10, 150, 90]]


@pytest.mark.parametrize(
    ("line", "reason"),
    [("0 0.1 0.2 0.3", "4 numbers"), ("0 10 20 30 40", "not YOLO's"), ("0 0.5 0.5 0.1 nan", "not YOLO's")],
)
def test_a_line_that_is_no_label_is_named(tmp_path, line, reason):
    with pytest.raises(SampleError, match=f"001.txt: its row 2 .*{reason}"):
        labelled(tmp_path, TRIANGLE, f"{BOX}\n{line}").all()


def test_a_label_file_that_was_never_downloaded_is_named(tmp_path):
    with pytest.raises(SampleError, match="000.txt: it is a Git LFS pointer"):
        labelled(tmp_path, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n").all()


@pytest.mark.parametrize(
    ("line", "released", "resumes"),
    [
        ("0 0.5 0.5 0.5 0.5", "fd48f4597a308e93ed12bc55", True),
        ("0 0.25 0.25 0.75 0.25 0.75 0.5", "b6620f6e68a955695d1374bf", False),
    ],
)
def test_a_state_of_the_first_release_resumes_on_boxes_and_not_on_polygons(tmp_path, line, released, resumes):
    (tmp_path / "a.ppm").write_bytes(b"P6 4 4 255\n" + bytes(range(48)))
    (tmp_path / "a.txt").write_text(line + "\n")
    assert (Inline("images", tmp_path, boxes="{stem}.txt").fingerprint == released) == resumes


@pytest.mark.parametrize(
    ("line", "reason"),
    [("10,,30,40,2", "an empty cell"), ("10;20; ;40;2", "an empty cell"), ("10,nan,30,40", "a box that is not finite")],
)
def test_a_box_with_a_missing_number_is_a_bad_sample_with_no_traceback(tmp_path, line, reason):
    stream = labelled(tmp_path, line, suffix="csv")
    assert not stream.notes
    with pytest.raises(SampleError, match=f"000.csv: line 1 has {reason}") as caught:
        stream.all()
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize(
    ("points", "keys", "visibility"),
    [("0.4 0.5 1 0 0 0", {}, 1), ("0.4 0.5 0 0", {}, 2), ("0.4 0.5 0.5 0 0 0", {"keypoint_shape": [2, 3]}, 0.5)],
)
def test_a_pose_gives_its_keypoints(tmp_path, points, keys, visibility):
    stream = labelled(tmp_path, f"{BOX} {points}", "", yolo="poses", **keys)
    posed, empty = stream.all()["keypoints"]
    assert posed.tolist() == [[[80, 50, visibility], [0, 0, 0]]] and (empty.shape, empty.dtype) == ((0, 2, 3), "f4")
    assert boxes_and_labels(stream)[0][0] == [[50, 40, 150, 60]] and not stream.notes


def test_a_pose_of_unknown_or_another_shape(tmp_path):
    with pytest.raises(ConfigError, match="6 numbers after the box.*keypoint_shape"):
        labelled(tmp_path, f"{BOX} 0.1 0.2 0.3 0.4 0.5 0.6", yolo="poses")
    with pytest.raises(SampleError, match="000.txt: its row 1 has 11 numbers, and a pose of 17 keypoints has 56"):
        labelled(tmp_path, yolo="poses", keypoint_shape=[17, 3]).all()


def test_classes_are_named_and_checked(tmp_path):
    stream = labelled(tmp_path, BOX, TRIANGLE, box_classes=["cat", "dog"])
    assert stream.classes == ["cat", "dog"] and labelled(tmp_path).classes is None
    with pytest.raises(
        SampleError, match="001.txt: its row 1 has the class 2, and box_classes names those from 0 to 1"
    ):
        stream.all()
