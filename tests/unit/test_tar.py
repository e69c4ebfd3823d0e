import gzip
import io
import os
import pickle
import tarfile

import numpy as np
import pytest

from batchwell import ConfigError, SampleError, StreamChanged
from batchwell_workers.storage import chunks
from support.inline import Inline, photo
from support.shards import encoded, write_tar


def numbered(ids):
    return {f"{id:04}.{kind}": data for id in ids for kind, data in (("cls", b"%d" % id), ("txt", b"text %d" % id))}


def test_members_are_decoded_by_extension_and_nothing_is_unpickled(tmp_path):
    np.save(file := io.BytesIO(), np.arange(3))
    members = {
        "a.PNG": encoded(photo()),
        "a.cls": b"7\n",
        "a.txt.gz": gzip.compress("é".encode()),
        "a.npy": file.getvalue(),
    }
    members |= {"a.json": b'{"tags": ["x"], "n": 1}', "a.pyd": pickle.dumps(5)}
    members |= {name.replace("a.", "b."): data for name, data in members.items()} | {
        "b.json": b'{"other": null, "n": 2}'
    }
    stream = Inline("tar", write_tar(tmp_path / "a.tar", members))
    rows = stream.lists()
    assert rows.pop("png") == [photo().tolist()] * 2 and "unpickling" in stream.notes
    assert rows == {
        "cls": [7, 7],
        "txt.gz": ["é", "é"],
        "npy": [[0, 1, 2]] * 2,
        "json": [{"tags": ["x"], "n": 1}, {"other": None, "n": 2}],
        "pyd": [pickle.dumps(5)] * 2,
    }
    ops = [{"op": "rename", "fields": {"json/n": "n"}}]
    picked = Inline("tar", tmp_path / "a.tar", ops, fields=["__key__", "json"]).lists()
    assert picked == {"__key__": ["a", "b"], "n": [1, 2], "json": [{"tags": ["x"]}, {"other": None}]}


def test_samples_are_whole_and_split_at_the_base_names_first_dot(tmp_path):
    image = encoded(photo(2, 2))
    first = {
        "v22.0/1.left.png": image,
        "./v22.0/2.cls": b"2",
        "README.md": b"hi",
        "v22.0/._1.cls": b"junk",
        "far.bin": bytes(99_000),
    }
    write_tar(tmp_path / "s-08.tar", first | {"v22.0/1.cls": b"1", "v22.0/2.left.png": image, "cut.cls": b"3"})
    write_tar(tmp_path / "s-09.tar", {"cut.left.png": image})
    write_tar(tmp_path / "s-10.tar", {"v22.0/1.cls": b"4", "v22.0/1.left.png": image})
    stream = Inline("tar", tmp_path / "s-{08..10}.tar")
    assert stream.lists() == {"left.png": [photo(2, 2).tolist()] * 4, "cls": [1, 2, 3, 4]} and "1 .md" in stream.notes
    with pytest.raises(ConfigError, match="lacks s-11.tar"):
        Inline("tar", tmp_path / "s-{08..11}.tar")
    with pytest.raises(ConfigError, match="stands for 1000000000000 names"):
        Inline("tar", tmp_path / "s-{0..999999999999}.tar")


def test_samples_that_lack_a_member(tmp_path):
    members = {
        "a.jpg": encoded(photo(), "JPEG"),
        "a.cls": b"0",
        "b.png": encoded(photo()),
        "b.cls": b"1",
        "c.cls": b"2",
    }
    with pytest.raises(ConfigError, match="'a' in .*a.tar has no png.*jpg;png"):
        Inline("tar", write_tar(tmp_path / "a.tar", members))
    fields = {"image": "jpg;png", "label": "cls"}
    with pytest.raises(SampleError, match=r"id 2 \(a.tar: c\).*no member for the field 'image'"):
        Inline("tar", tmp_path / "a.tar", fields=fields).all()
    frame = Inline("tar", tmp_path / "a.tar", stream={"on_error": "skip"}, fields=fields).frame()
    assert frame.header["valid"] == [True, True, False] and frame.data["image"].shape == (3, 60, 80, 3)


@pytest.mark.parametrize(("mode", "unpack"), [("w:gz", "1GiB"), ("w:gz", 0), ("w:xz", "1GiB"), ("w:bz2", "1GiB")])
def test_a_compressed_shard_is_known_by_its_content(tmp_path, mode, unpack):
    stream = Inline("tar", write_tar(tmp_path / "a.tar", numbered(range(1500)), mode), unpack=unpack)
    frame = stream.frame(shuffle=True)
    assert frame.data["cls"].tolist() == frame.header["ids"] and ("read by chunk" in stream.notes) == (not unpack)


def test_beyond_the_budget_memory_is_bounded_and_joined_gzip_files_work(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CACHE_SIZE", 2 << 20)
    data = write_tar(tmp_path / "a.tar", numbered(range(2500))).read_bytes()
    (tmp_path / "a.tar").write_bytes(
        b"".join(gzip.compress(data[at : at + 700_001]) for at in range(0, len(data), 700_001))
    )
    frame = Inline("tar", tmp_path / "a.tar", unpack=0).frame(shuffle=True, batch_size=100)
    assert frame.data["txt"] == [f"text {id}" for id in frame.header["ids"]] and chunks._recent_size <= 2 << 20


@pytest.mark.parametrize("kept", [0, 300, 512, 1024, 1536, 4096, 4097])
def test_a_truncated_shard_is_refused_wherever_it_is_cut(tmp_path, kept):
    os.truncate(write_tar(tmp_path / "a.tar", numbered(range(9))), kept)
    with pytest.raises(ConfigError, match="a.tar is truncated"):
        Inline("tar", tmp_path / "a.tar")


def test_other_bad_shards(tmp_path):
    data = write_tar(tmp_path / "a.tar", numbered(range(9))).read_bytes()
    cases = {
        "after the member '0001.txt'": data[:4096] + b"x" * 9 + data[4105:],
        "more follows": data + data,
        "truncated or damaged": gzip.compress(data)[:-4],
        "holds 'a.cls' twice": write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("a.cls", b"2")]).read_bytes(),
    }
    for complaint, content in cases.items():
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(ConfigError, match=complaint):
            Inline("tar", tmp_path / "a.tar")
    with pytest.raises(SampleError, match="the member a.cls cannot be decoded"):
        Inline("tar", write_tar(tmp_path / "a.tar", {"a.cls": b"cat"})).all()


def test_a_damaged_label_is_named_when_balancing(tmp_path):
    write_tar(tmp_path / "a.tar", [("0.cls.gz", gzip.compress(b"1")), ("1.cls.gz", b"not gzip")])
    with pytest.raises(ConfigError, match=r"of a\.tar: 1 cannot be decoded"):
        Inline("tar", tmp_path / "a.tar", stream={"weights": "balanced:label"}, fields={"label": "cls.gz"})


def test_hard_links_are_followed(tmp_path):
    (tmp_path / "a.cls").write_text("5")
    (tmp_path / "b.cls").hardlink_to(tmp_path / "a.cls")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("a.cls", "b.cls"):
            archive.add(tmp_path / name, name)
    assert Inline("tar", tmp_path / "a.tar").lists() == {"cls": [5, 5]}


def test_a_shard_is_indexed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    first = Inline("tar", write_tar(tmp_path / "a.tar", numbered([1, 2])))
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "open", None)
        assert Inline("tar", tmp_path / "a.tar").encoded() == first.encoded()
    os.utime(write_tar(tmp_path / "a.tar", numbered([3, 4])), (1, 1))
    assert Inline("tar", tmp_path / "a.tar").lists()["cls"] == [3, 4]
    with pytest.raises(StreamChanged, match="a.tar"):
        first.all()


def test_halves_of_different_samples_are_never_joined(tmp_path):
    for shard, lacking in enumerate(["0001.cls", "0001.txt"]):
        write_tar(
            tmp_path / f"{shard}.tar", {name: data for name, data in numbered(range(3)).items() if name != lacking}
        )
    with pytest.raises(ConfigError, match="2 of 6 samples lack a member"):
        Inline("tar", tmp_path)
