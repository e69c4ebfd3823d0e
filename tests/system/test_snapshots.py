"""`batchwell snapshot`: data grows and shrinks, and the past stays as it was."""

import json
import os
import shutil
import tarfile

import numpy as np
import pytest

from batchwell import ConfigError, StreamChanged
from batchwell_service.streams.served_stream import ServedStream
from support.histories import Project, epoch, raw, shard, table, values
from support.inline import photo, photo_folder, save
from support.service import run

ORDERS = {
    "plain": {},
    "subset": {"subset": "0%:75%"},
    "subset_by": {"subset": "0%:75%", "subset_by": "group"},
    "pack": {"pack": {"length": 16}, "subset": "0%:75%"},
    "buckets": {"buckets": {"by": "input_ids", "budget": 24}},
}


def served_rows(stream, number):
    """Return each `x` that an epoch serves. It is also each token of its row."""
    return sorted({int(token) for row in values(stream, number, "input_ids") for token in row} - {0})


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_a_shard_comes_and_one_goes(tmp_path, order):
    data = tmp_path / "data"
    shard(data / "b.jsonl", range(1, 21))
    shard(data / "c.jsonl", range(21, 41))
    project = Project(tmp_path, test=table(data, changes=[{"epoch": 1, "ops": []}], **ORDERS[order]))
    plain = project.open()
    past, old = raw(plain, 0, 1), served_rows(plain, 0)
    project.snapshot()
    shard(data / "a.jsonl", range(41, 61))
    assert raw(project.open(), 0, 1) == past

    assert "1 new file (a.jsonl), from epoch 2 on" in project.snapshot("--epoch", 2)
    grown = project.open()
    rows, later = served_rows(grown, 2), raw(grown, 2)
    assert raw(grown, 0, 1) == past and rows[: len(old)] == old and rows[len(old)] > 40
    if order == "pack":
        assert np.array_equal(grown.all(epoch=2)["input_ids"][: plain.samples], plain.all()["input_ids"])
    else:
        assert sorted(values(grown, 2)) == rows
        assert all(frame.header["ids"] == (frame.data["x"] - 1).tolist() for frame in epoch(grown, 2))
    if order == "buckets":
        edges = [[each["edge"] for each in plan.scan_result.buckets] for plan in grown.plan.definitions]
        assert edges[2] == edges[1]

    (data / "c.jsonl").rename(tmp_path / "c.jsonl")
    with pytest.raises(ConfigError, match=r"c\.jsonl is in the snapshot, and is gone"):
        project.open()
    assert "before epoch 3 need files that are gone" in project.snapshot("--epoch", 3)
    shrunk = project.open()
    assert shrunk.plan.history.extends(grown.plan.history)
    assert served_rows(shrunk, 3) == [x for x in rows if not 21 <= x <= 40]
    with pytest.raises(StreamChanged, match=r"needs c\.jsonl, which is gone"):
        raw(shrunk, 2)

    last = raw(shrunk, 3)
    (tmp_path / "c.jsonl").rename(data / "c.jsonl")
    assert raw(project.open(), 0, 1, 2, 3) == past + later + last


@pytest.mark.parametrize("order", ["plain", "buckets"])
def test_a_share_of_bad_samples_grows_with_the_data(tmp_path, order):
    shard(tmp_path / "data/b.jsonl", range(1, 11))
    project = Project(tmp_path, test=table(tmp_path / "data", max_bad="10%", **ORDERS[order]))
    project.snapshot()
    shard(tmp_path / "data/a.jsonl", range(11, 61))
    project.snapshot("--epoch", 1)
    assert ServedStream(project.open().plan).max_bad == 6


@pytest.mark.slow
def test_new_photos_and_classes_leak_and_renumber_nothing(tmp_path, monkeypatch):
    source = {"path": str(photo_folder(tmp_path / "photos", 20))}
    keys = {"source": source, "ops": [{"op": "resize", "size": [8, 8]}]}
    project = Project(tmp_path, train=keys | {"subset": "0%:80%"}, test=keys | {"subset": "80%:100%"})

    def photos(stream, number):
        return {
            (id, path, int(label))
            for frame in epoch(stream, number)
            for id, path, label in zip(frame.header["ids"], frame.data["path"], frame.data["label"], strict=True)
        }

    before = photos(project.open(), 0)
    project.snapshot()
    for at in range(10):
        save(tmp_path / f"photos/{'ant' if at else 'cat'}/0{at}.png", photo(seed=at))
    assert "the snapshot lacks 10 new files" in project.snapshot()
    checked = run("check", project.config, "--stream", "test")
    assert checked.returncode == 0 and "the snapshot ignores 10 new files" in checked.stdout
    assert "stream train: 10 new files" in project.snapshot("--epoch", 1, "--stream", "test")
    assert "all 6 samples, 0 bad" in run("check", project.config, "--stream", "test", "--all").stdout

    def scandir(path, listing=os.scandir):
        assert "photos" not in os.path.relpath(path, tmp_path)
        return listing(path)

    monkeypatch.setattr(os, "scandir", scandir)
    stream = project.open()
    new = photos(stream, 1) - before
    assert stream.classes == ["cat", "dog", "ant"] and photos(stream, 0) == before < photos(stream, 1)
    assert len(new) == 2 and all(id >= 20 and label == 2 * path.startswith("ant") for id, path, label in new)


def test_a_new_class_under_mixup_needs_num_classes(tmp_path):
    source = {"path": str(photo_folder(tmp_path / "photos", 4))}
    keys = {"source": source, "ops": [{"op": "resize", "size": [8, 8]}]}
    (project := Project(tmp_path, test=keys | {"batch_ops": [{"op": "mixup"}]})).snapshot()
    save(tmp_path / "photos/emu/0.png", photo())
    with pytest.raises(ConfigError, match=r"add to the classes \(emu\).*Set num_classes"):
        project.snapshot("--epoch", 1)
    project = Project(tmp_path, test=keys | {"batch_ops": [{"op": "mixup", "num_classes": 5}]})
    project.snapshot("--epoch", 1)
    assert project.open().all(epoch=1)["label"].shape == (5, 5)


def write_tar(path, first):
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        for x in range(first, first + 5):
            (member := path.parent.parent / f"{x}.cls").write_text(str(x))
            archive.add(member, member.name)


KINDS = {
    "tar": ({}, "cls", write_tar),
    "arrays": ({}, "x", lambda path, first: np.savez(path, x=np.arange(first, first + 5))),
    "tokens": ({"length": 1}, "tokens", lambda path, first: np.save(path, np.arange(first, first + 5, dtype="u2"))),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_sources_grow_and_shrink(tmp_path, kind):
    keys, field, write = KINDS[kind]
    (data := tmp_path / "data").mkdir()
    write(data / "m", 0)
    write(data / "n", 5)
    project = Project(tmp_path, test={"source": {"type": kind, "path": str(data), **keys}, "on_error": "skip"})
    fingerprint = project.open().fingerprint
    project.snapshot()
    write(data / "a", 10)
    next(data.glob("m.*")).unlink()
    project.snapshot("--epoch", 1)
    frame = (stream := project.open()).frame(epoch=1)
    assert frame.header["ids"] == np.ravel(frame.data[field]).tolist() == list(range(5, 15))
    assert stream.fingerprint == fingerprint and stream.frame(batch_size=5, offset=5).header["ids"] == [5, 6, 7, 8, 9]
    with pytest.raises(StreamChanged, match=r"needs m\."):
        stream.frame()


@pytest.mark.slow
def test_what_would_change_the_past_is_refused_and_the_file_is_left(tmp_path):
    data = shard(tmp_path / "data/a.jsonl", range(10)).parent
    project = Project(tmp_path, test=table(data))
    with pytest.raises(ConfigError, match="no snapshot to add to"):
        project.snapshot("--epoch", 1)
    project.snapshot()
    lock, fingerprint = project.lock.read_bytes(), project.open().fingerprint
    assert str(tmp_path) not in lock.decode() and "is unchanged" in project.snapshot()

    shard(data / "b.jsonl", range(3), x=0.5)
    with pytest.raises(ConfigError, match=r"do not fit the snapshot's types.*'x' is float\d+, and it was int64"):
        project.snapshot("--epoch", 1)
    shard(data / "b.jsonl", range(3))
    shard(data / "a.jsonl", range(11))
    for action in (project.open, project.snapshot):
        with pytest.raises(ConfigError, match=r"a\.jsonl has \d+ bytes, and had"):
            action()
    shard(data / "a.jsonl", reversed(range(10)))
    assert project.open().fingerprint != fingerprint
    with pytest.raises(ConfigError, match="has been edited"):
        project.snapshot("--epoch", 1)
    assert project.lock.read_bytes() == lock

    shard(data / "a.jsonl", range(10))
    with pytest.raises(ConfigError, match="subsets could overlap"):
        Project(tmp_path, test=table(data), val=table(data, subset="0%:10%")).open()
    with pytest.raises(ConfigError, match="now has the path"):
        Project(tmp_path, test=table(data / "b.jsonl")).open()
    assert (
        Project(tmp_path, test=table(shutil.copytree(data, tmp_path / "other/data"))).open().fingerprint == fingerprint
    )

    document = json.loads(lock)
    document["streams"]["test"]["generations"][0]["added"] += "!"
    newer = lock.replace(b'"batchwell_snapshot": 1', b'"batchwell_snapshot": 2')
    for damaged in (b"", lock[:100], b"<<<<<<< HEAD\n" + lock, b"[]", json.dumps(document).encode(), newer):
        project.lock.write_bytes(damaged)
        with pytest.raises(ConfigError, match="Upgrade batchwell" if damaged is newer else "is damaged"):
            project.open()
    project.lock.write_bytes(b"\xef\xbb\xbf" + lock.replace(b"\n", b"\r\n"))
    assert project.open().fingerprint == fingerprint


def test_a_removal_hides_no_edit_and_a_second_spelling_no_leak(tmp_path):
    data = shard(tmp_path / "data/a.jsonl", range(10)).parent
    shard(data / "b.jsonl", range(10))
    train = table(data, subset="0%:80%")
    (project := Project(tmp_path, test=train)).snapshot()
    shard(data / "a.jsonl", reversed(range(10)))
    (data / "b.jsonl").unlink()
    with pytest.raises(ConfigError, match=r"a\.jsonl has been edited"):
        project.snapshot("--epoch", 1)
    shard(data / "a.jsonl", range(10))
    project.snapshot("--epoch", 1)
    project = Project(tmp_path, test=train, val=table(data / "*.jsonl", subset="80%:100%"))
    for action in (project.open, project.snapshot):
        with pytest.raises(ConfigError, match=r"subsets \w+ overlap"):
            action()


def test_a_split_that_joins_later_takes_the_recorded_labels_and_no_others(tmp_path):
    def images(name, *classes):
        return {"source": {"path": str(photo_folder(tmp_path / name, len(classes), classes))}, "ops": "val"}

    streams = {"train": images("set/train", "cat", "dog"), "other": images("other", "cat", "dog", "emu")}
    (project := Project(tmp_path, **streams)).snapshot()
    images("set/train", "ant")
    project.snapshot("--epoch", 1)
    project = Project(tmp_path, **streams, test=images("set/val", "ant", "cat", "dog"))
    with pytest.raises(ConfigError, match="labels could differ"):
        project.open()
    project.snapshot()
    assert (stream := project.open()).classes == ["cat", "dog", "ant"] and stream.all()["label"].tolist() == [2, 0, 1]


def test_frames_come_only_as_whole_folders(tmp_path):
    for at in range(4):
        save(tmp_path / f"clips/b/{at}.png", photo(seed=at))
    project = Project(tmp_path, test={"source": {"type": "frames", "path": str(tmp_path / "clips"), "window": 2}})
    project.snapshot()
    past = raw(project.open(), 0)
    shutil.copytree(tmp_path / "clips/b", tmp_path / "clips/a")
    project.snapshot("--epoch", 1)
    assert raw(stream := project.open(), 0) == past and stream.all(epoch=1)["clip"] == ["b"] * 3 + ["a"] * 3
    (tmp_path / "clips/b/2.png").unlink()
    with pytest.raises(ConfigError, match="whole folders"):
        project.snapshot("--epoch", 2)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["plain", "pack", "buckets"])
def test_the_last_generation_moves(tmp_path, order):
    data = shard(tmp_path / "data/b.jsonl", range(1, 21)).parent
    project = Project(tmp_path, test=table(data, **ORDERS[order]))
    past = raw(project.open(), 0, 1, 2, 3)
    project.snapshot()
    first = project.lock.read_bytes()
    shard(data / "a.jsonl", range(21, 41))
    project.snapshot("--epoch", 4)
    direct = project.open()
    history, later, rows = direct.plan.history.periods, raw(direct, 4), served_rows(direct, 4)

    project.lock.write_bytes(first)
    project.snapshot("--epoch", 2)
    assert "add --move 2" in project.snapshot("--epoch", 4)
    for flags, reason in ((("--move", 2), "needs --epoch"), (("--move", 3, "--epoch", 4), "start at: 2")):
        with pytest.raises(ConfigError, match=reason):
            project.snapshot(*flags)
    assert "starts at epoch 4, in place of 2" in project.snapshot("--move", 2, "--epoch", 4)
    moved = project.open()
    assert moved.plan.history.periods == history and raw(moved, 0, 1, 2, 3, 4) == past + later

    (data / "b.jsonl").rename(tmp_path / "b.jsonl")
    with pytest.raises(ConfigError, match="Put the removed files back"):
        project.snapshot("--move", 4, "--epoch", 5)
    project.snapshot("--epoch", 6)
    with pytest.raises(ConfigError, match="the generation before starts with epoch 4"):
        project.snapshot("--move", 6, "--epoch", 4)
    (tmp_path / "b.jsonl").rename(data / "b.jsonl")
    project.snapshot("--move", 6, "--epoch", 5)
    assert served_rows(project.open(), 5) == [x for x in rows if x > 20] != []
