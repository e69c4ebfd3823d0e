import os
import pickle

import numpy as np
import pytest

from batchwell import ConfigError, StreamChanged
from support.inline import Inline

X, Y = np.arange(40 * 6, dtype=np.float32).reshape(40, 2, 3), np.arange(40)


def assert_rows(stream, **arrays):
    frame = stream.frame(shuffle=True)
    assert list(frame.data) == list(arrays) and frame.header["ids"] != sorted(frame.header["ids"])
    for name, array in arrays.items():
        np.testing.assert_array_equal(frame.data[name], array[frame.header["ids"]], strict=True)


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f4")])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_layout_gives_native_rows(tmp_path, stored, save):
    path = tmp_path / ("x.npy" if save is np.save else "a.npz")
    save(path, stored) if save is np.save else save(path, x=stored)
    assert_rows(Inline("arrays", path), x=X)


def test_a_folder_of_npy_files_is_fields_and_like_npz_files_are_shards(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    assert_rows(Inline("arrays", tmp_path), x=X, y=Y)
    (tmp_path / "shards").mkdir()
    for number, rows in ((1, slice(0, 7)), (2, slice(7, 7)), (3, slice(7, 30)), (10, slice(30, 40))):
        np.savez(tmp_path / "shards" / f"part{number}.npz", x=X[rows], y=Y[rows])
    assert_rows(Inline("arrays", tmp_path / "shards"), x=X, y=Y)
    np.savez(tmp_path / "shards" / "part11.npz", x=X.astype(float), y=Y)
    with pytest.raises(ConfigError, match="part11.npz differ in 'x'"):
        Inline("arrays", tmp_path / "shards")


def test_text_records_and_times(tmp_path):
    records = np.array(
        [(1, [0.5, 1.5], b"ab"), (2, [2.5, 3.5], b"c")], [("né猫", ">i2"), ("v", "f4", 2), ("raw", "S2")]
    )
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez(tmp_path / "a.npz", r=records, name=["a", "猫"], day=np.array(["1970-01-03", "1970-01-01"], "M8[D]"))
    stream = Inline("arrays", tmp_path / "a.npz")
    batch = {name: rows if isinstance(rows, list) else rows.tolist() for name, rows in stream.all().items()}
    expected = {"r/né猫": [1, 2], "r/v": [[0.5, 1.5], [2.5, 3.5]], "r/raw": [b"ab", b"c"], "name": ["a", "猫"]}
    assert batch == expected | {"day": [2, 0]}
    assert "datetime64[D]" in stream.notes


def test_side_arrays_are_mentioned_and_a_tie_lists_the_lengths(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, classes=["cat", "dog"], version=3)
    stream = Inline("arrays", tmp_path / "a.npz")
    assert_rows(stream, x=X)
    assert "classes" in stream.notes and "version" in stream.notes
    np.savez(tmp_path / "b.npz", x_train=X, y_train=Y, x_test=X[:9], y_test=Y[:9])
    with pytest.raises(ConfigError, match="x_train, y_train: 40 rows; x_test, y_test: 9 rows"):
        Inline("arrays", tmp_path / "b.npz")
    assert_rows(Inline("arrays", tmp_path / "b.npz", fields={"x": "x_test", "y": "y_test"}), x=X[:9], y=Y[:9])
    np.savez(tmp_path / "c.npz", x=X, z=X, y=Y[:39])
    with pytest.raises(ConfigError, match="y: 39 rows"):
        Inline("arrays", tmp_path / "c.npz")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Trap(str(tmp_path / "sprung"))], object))
    (tmp_path / "b.npy").write_bytes(pickle.dumps(Trap(str(tmp_path / "sprung"))))
    for name, complaint in (("a.npy", "Python objects"), ("b.npy", "not a whole .npy")):
        with pytest.raises(ConfigError, match=complaint):
            Inline("arrays", tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_truncated_file_is_refused_by_name(tmp_path, save, kept):
    path = tmp_path / ("cut.npy" if save is np.save else "cut.npz")
    save(path, X)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(ConfigError, match=path.name):
        Inline("arrays", path)


def test_a_file_truncated_under_the_stream_is_an_error_and_no_crash(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((100, 4096)))
    stream = Inline("arrays", tmp_path / "x.npy")
    stream.all()
    os.truncate(tmp_path / "x.npy", 200)
    with pytest.raises(StreamChanged, match="x.npy has changed"):
        stream.all()


def test_a_compressed_file_is_unpacked_once_and_again_when_stale_or_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    np.savez_compressed(tmp_path / "a.npz", x=X)
    Inline("arrays", tmp_path / "a.npz")
    (entry,) = [path for path in (tmp_path / "cache" / "unpacked-v1").iterdir() if not path.suffix]
    os.utime(entry, (1, 1))
    assert_rows(Inline("arrays", tmp_path / "a.npz"), x=X)
    assert entry.stat().st_mtime == 1
    for damage in (lambda data: data[:500] + b"\xff" + data[501:], lambda data: data[:700], lambda data: b""):
        entry.write_bytes(damage(entry.read_bytes()))
        assert_rows(Inline("arrays", tmp_path / "a.npz"), x=X)
    np.savez_compressed(tmp_path / "a.npz", x=X + 1)
    assert_rows(Inline("arrays", tmp_path / "a.npz"), x=X + 1)


def test_beyond_the_budget_a_compressed_file_is_read_by_chunk(tmp_path):
    big = np.random.default_rng(0).integers(0, 9, (40, 9001, 3))
    np.savez_compressed(tmp_path / "a.npz", x=big, y=Y)
    stream = Inline("arrays", tmp_path / "a.npz", unpack="1KiB")
    assert_rows(stream, x=big, y=Y)
    assert "x.npy is read by chunk" in stream.notes and "y.npy" not in stream.notes


def test_files_that_could_be_read_in_two_ways(tmp_path):
    for at in (0, 1):
        np.save(tmp_path / f"x_{at}.npy", X[20 * at : 20 * at + 20])
        np.savez(tmp_path / f"sample{at}.npz", image=X, label=at)
    assert_rows(Inline("arrays", tmp_path / "x_*.npy"), x=X)
    with pytest.raises(ConfigError, match="each file may be one sample"):
        Inline("arrays", tmp_path / "*.npz")
    for at in (0, 1):
        (tmp_path / f"sample{at}.npz").unlink()
    with pytest.raises(ConfigError, match="may be shards or fields"):
        Inline("arrays", tmp_path)
    assert list(Inline("arrays", tmp_path, fields=["x_0", "x_1"]).all()) == ["x_0", "x_1"]


def test_folders_of_like_arrays_are_shards_and_a_tiny_array_is_no_tie(tmp_path):
    for name, rows in (("a", slice(30)), ("b", slice(30, 40))):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", X[rows])
        np.save(tmp_path / name / "y.npy", Y[rows])
    assert_rows(Inline("arrays", tmp_path), x=X, y=Y)
    np.savez(tmp_path / "c.npz", x=X, limits=[0, 1])
    assert "left out limits" in Inline("arrays", tmp_path / "c.npz").notes


def test_arrays_appended_to_one_file_are_mentioned(tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        np.save(file, X)
        first = file.tell()
        np.save(file, X + 1)
    stream = Inline("arrays", tmp_path)
    assert_rows(stream, x=np.load(tmp_path / "x.npy"))
    assert f"left out the last {first:,} bytes of x.npy" in stream.notes
