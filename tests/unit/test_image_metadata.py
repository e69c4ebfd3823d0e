"""The keys `metadata` and `image_list` of the `images` source, and masks whose names differ from their images'."""

import json

import pytest

from batchwell import ConfigError
from support.annotations import coco_file, pictures, rows
from support.inline import Inline
from support.layouts import MASK, make


def with_table(root, text, name="labels.csv", images=(), stream=None, **keys):
    (pictures(root, *images) / name).write_text(text)
    return Inline("images", root, stream=stream, **{"metadata": str(root / name), **keys})


def test_columns_become_fields(tmp_path):
    lines = [
        {"file_name": "b.png", "text": "two", "objects": {"bbox": [], "category": []}},
        {"file_name": "a.png", "text": "one", "objects": {"bbox": [[1.5, 2, 3, 4]], "category": [7]}},
    ]
    served = with_table(tmp_path, "\n".join(map(json.dumps, lines)), "metadata.jsonl")
    batch = served.all()
    assert sorted(batch) == ["image", "objects/bbox", "objects/category", "path", "text"] and not served.notes
    assert batch["text"] == ["one", "two"] and rows(batch, "objects/bbox") == [[[1.5, 2, 3, 4]], []]


def test_boxes_in_a_column_follow_the_image(tmp_path):
    text = (
        '{"file_name": "a.png", "objects": {"bbox": [[0, 2, 3, 4]]}}\n{"file_name": "b.png", "objects": {"bbox": []}}'
    )
    settings = {"annotations": {"objects/bbox": "boxes"}, "box_format": "xywh", "ops": [{"op": "flip", "p": 1}]}
    batch = with_table(tmp_path, text, "metadata.jsonl", stream=settings).all()
    assert rows(batch, "objects/bbox") == [[[37, 2, 40, 6]], []]


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("id,label\nb,2\na,1\n", ()),
        ("label;Photo\n2;b.png\n1;a.png\n", ()),
        ("id,label\n0002,2\n0001,1\n", ("0001.png", "0002.png")),
        ("id,label\n20,2\n10,1\n", ("10.png", "20.png")),
        ("File Name,label\n.\\x\\e\u0301.png,1\ny/b.png,2\n", ("x/\u00e9.png", "y/b.png")),
    ],
)
def test_the_column_of_names_is_found(tmp_path, text, images):
    batch = with_table(tmp_path, text, images=images).all()
    assert sorted(batch) == ["image", "label", "path"] and batch["label"].tolist() == [1, 2]


def test_one_table_for_all_splits(tmp_path):
    pictures(tmp_path, "train/a.png", "test/a.png", "test/b.png")
    (tmp_path / "all.csv").write_text("file,n\ntrain/a.png,1\ntest/a.png,2\ntrain/b.png,3\ntest/c.png,4\n")
    served = Inline("images", tmp_path / "test", metadata=str(tmp_path / "all.csv"))
    assert served.lists()["n"] == [2] and "1 missing image" in served.notes and "line 5 names" in served.notes


def test_another_splits_table_is_not_matched_by_the_names_alone(tmp_path):
    (pictures(tmp_path, "val/a.png") / "all.csv").write_text("file,n\ntrain/a.png,1\n")
    with pytest.raises(ConfigError, match="names none of the images"):
        Inline("images", tmp_path / "val", metadata=str(tmp_path / "all.csv"))


def test_labels_are_numbered_by_classes_and_balanced(tmp_path):
    text, images = "file,label,site\na,dog,x\nb,dog,y\nc,cat,y\n", ("a.png", "b.png", "c.png")
    served = with_table(tmp_path, text, images=images, classes=["dog", "cat"])
    assert (served.lists()["label"], served.classes) == ([0, 0, 1], ["dog", "cat"])
    for weights, rare in {"balanced": "c.png", "balanced:site": "a.png"}.items():
        drawn = with_table(tmp_path, text, stream={"weights": weights, "samples": 400}).all(shuffle=True)["path"]
        assert 170 < drawn.count(rare) < 230


@pytest.mark.parametrize(
    ("text", "keys", "reason"),
    [
        ("file,n\na.png,1\nb.png,2\n./a.png,3\n", {}, "names a.png twice, in line 2 and in line 4"),
        ("file,n\na,1\n", {"images": ("a.png", "a.jpg")}, "line 2 of .* may be a.jpg or a.png"),
        ("x,n\nq,1\n", {}, "needs one column that names the images, and it has x, n"),
        ("left,right\na.png,b.png\n", {}, "left, right all name images"),
        ("file,label\na.png,cow\n", {"classes": ["dog"]}, "the label 'cow' in line 2 of .* is not in classes"),
    ],
)
def test_tables_that_are_refused(tmp_path, text, keys, reason):
    with pytest.raises(ConfigError, match=reason):
        with_table(tmp_path, text, **keys)


def test_the_keys_of_a_table_apply_and_enter_the_fingerprint(tmp_path):
    table, text = {"path": str(tmp_path / "labels.csv"), "header": ["file", "n"]}, "a.png,1\nb.png,-9\n"
    plain = with_table(tmp_path, text, metadata=table)
    other = Inline("images", tmp_path, metadata=table | {"missing": ["-9"]})
    assert (plain.lists()["n"], other.lists()["n"]) == ([1, -9], [1, None]) and plain.fingerprint != other.fingerprint


def test_an_unreadable_row_names_no_image(tmp_path):
    text = '{"file": "a.png", "n": 1}\n{"file": "b.png", "n": }\n{"file": "c.png", "n": 3}\n'
    served = with_table(tmp_path, text, "m.jsonl", ("a.png", "b.png", "c.png"), {"on_error": "skip"})
    assert served.lists()["n"] == [1, 3]


def test_an_edit_reaches_the_fingerprint_and_a_subset(tmp_path):
    images = [f"{at}.png" for at in range(16)]
    found, table = [], tmp_path / "labels.csv"
    pictures(tmp_path, *images)
    for shift in (0, 1):
        table.write_text("file,site\n" + "".join(f"{name},{(at + shift) % 8}\n" for at, name in enumerate(images)))
        found.append(Inline("images", tmp_path, stream={"subset": "0%:50%", "subset_by": "site"}, metadata=str(table)))
    assert len({frozenset(each.lists()["site"]) for each in found}) == 1 < len({each.fingerprint for each in found})


def test_a_list_a_table_and_a_coco_file_together(tmp_path):
    (tmp_path / "val.txt").write_text("\ufeffb\r\n\r\nc.png\r\n")
    file = coco_file(tmp_path / "coco.json", ("a.png", "b.png", "c.png"))
    keys = {"coco": str(file), "image_list": str(tmp_path / "val.txt")}
    served = with_table(tmp_path, "file,boxes,n\na,0,1\nb,0,2\n", images=("a.png", "b.png", "c.png"), **keys)
    assert (served.lists()["n"], served.lists()["image_id"]) == ([2], [2])
    assert "left out the columns boxes" in served.notes and "does not name. The first: c.png" in served.notes


def test_masks_whose_names_differ_by_an_ending(tmp_path):
    names = [f"ulm/ulm_{at}" for at in (1, 11)]
    make(tmp_path, *(f"images/{name}_leftImg8bit.png" for name in names))
    make(tmp_path, *(f"gt/{name}_gtFine_labelIds.png" for name in names))
    served = Inline("images", tmp_path / "images", classes=False, masks=str(tmp_path / "gt"))
    assert served.lists()["mask"] == [MASK.tolist()] * 2 and [26, "car"] in served.plan.scan_result.meta["mask classes"]
    make(tmp_path, *(f"gt/{name}_gtFine_color.png" for name in names))
    with pytest.raises(ConfigError, match=r'_gtFine_color.png, .* masks = ".*gt/\*_gtFine_labelIds.png"'):
        Inline("images", tmp_path / "images", masks=str(tmp_path / "gt"))
    chosen = Inline("images", tmp_path / "images", classes=False, masks=f"{tmp_path}/gt/*_gtFine_labelIds.png")
    assert chosen.fingerprint == served.fingerprint


def test_masks_with_an_ending_among_their_images(tmp_path):
    make(tmp_path, "1_sat.jpg", "1_mask.png", "2_sat.jpg", "2_mask.png")
    served = Inline("images", tmp_path, masks=f"{tmp_path}/*_mask.png", mask_classes=["land", "road"])
    assert served.all()["path"] == ["1_sat.jpg", "2_sat.jpg"] and not served.notes
    assert served.plan.scan_result.meta["mask classes"] == [[0, "land"], [1, "road"]]
