import os
import sys

import h5py
import numpy as np
import pytest

from batchwell import ConfigError, StreamChanged
from support.inline import Inline

X, Y = np.arange(50 * 12, dtype=np.float32).reshape(50, 3, 4), np.arange(50)
both_budgets = pytest.mark.parametrize("unpack", ["1GiB", 0])


def write(path, options=None, file=None, **datasets):
    with h5py.File(path, "w", **(file or {})) as out:
        for name, data in datasets.items():
            out.create_dataset(name.replace("__", "/"), data=data, **(options or {}))
    return path


@both_budgets
@pytest.mark.parametrize(
    "options", [{}, {"chunks": (7, 2, 2)}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}]
)
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_any_storage_gives_native_rows(tmp_path, options, dtype, unpack):
    stream = Inline(
        "hdf5", write(tmp_path / "a.h5", options, {"userblock_size": 512}, x=X.astype(dtype)), unpack=unpack
    )
    frame = stream.frame(shuffle=True)
    np.testing.assert_array_equal(frame.data["x"], X[frame.header["ids"]], strict=True)
    assert ("read by chunk" in stream.notes) == bool(options and not unpack)


def test_contiguous_data_is_mapped_and_compressed_data_is_unpacked_once(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    plain = Inline("hdf5", write(tmp_path / "plain.h5", x=X))
    assert not (tmp_path / "cache").exists()
    packed = Inline("hdf5", write(tmp_path / "packed.h5", {"compression": "gzip"}, x=X))
    monkeypatch.setattr(h5py.Dataset, "__getitem__", None)
    for stream in (plain, packed, Inline("hdf5", tmp_path / "packed.h5")):
        assert (stream.all()["x"] == X).all()


@both_budgets
def test_strings_compounds_lists_and_groups(tmp_path, unpack):
    text = h5py.string_dtype()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["meta/name"] = np.array(["é", ""], text)
        file["meta/code"] = np.array([b"ab", b"c"])
        file["pairs"] = np.array([["a", "b"], ["c", "d"]], text)
        file["point"] = np.array([(1, 0.5), (2, 1.5)], np.dtype([("a", ">i2"), ("b", "f8")], align=True))
        file["mixed"] = np.array([(7, "x"), (8, "yz")], [("n", "u1"), ("s", text)])
        file["flag"] = [True, False]
        file.create_dataset("unwritten", (2,), "i4", fillvalue=5)
        file.create_dataset("lists", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 3]
        file["meta/loop"] = h5py.SoftLink("/meta")
    stream = Inline("hdf5", tmp_path / "a.h5", unpack=unpack)
    assert stream.lists() == {
        "flag": [True, False],
        "lists": [[1, 2, 3], []],
        "meta/code": ["ab", "c"],
        "meta/name": ["é", ""],
        "mixed/n": [7, 8],
        "mixed/s": ["x", "yz"],
        "pairs": [["a", "b"], ["c", "d"]],
        "point/a": [1, 2],
        "point/b": [0.5, 1.5],
        "unwritten": [5, 5],
    }
    chosen = Inline("hdf5", tmp_path / "a.h5", fields={"m": "/meta", "ok": "flag"}).frame().header["structure"]
    assert chosen == {"m": {"code": "m/code", "name": "m/name"}, "ok": "ok"}


def test_a_side_dataset_is_mentioned_and_a_tie_lists_the_lengths(tmp_path):
    stream = Inline("hdf5", write(tmp_path / "a.h5", x=X, classes=[b"cat", b"dog"]))
    assert list(stream.all()) == ["x"] and "left out classes" in stream.notes
    with pytest.raises(ConfigError, match="names: 2,000 rows; x, y: 50 rows.*`fields`"):
        Inline("hdf5", write(tmp_path / "c.h5", x=X.repeat(4, 1), y=Y, names=[b"a class"] * 2000))
    assert list(Inline("hdf5", write(tmp_path / "d.h5", text=[b"a"] * 100, mean=Y[:3], std=Y[:3])).all()) == ["text"]
    write(tmp_path / "b.h5", train__x=X, train__y=Y, test__x=X[:9], test__y=Y[:9])
    with pytest.raises(ConfigError, match="test/x, test/y: 9 rows; train/x, train/y: 50 rows.*set group = .train."):
        Inline("hdf5", tmp_path / "b.h5")
    assert Inline("hdf5", tmp_path / "b.h5", group="test").lists()["y"] == list(range(9))


def test_many_files_and_many_groups_are_shards(tmp_path):
    write(tmp_path / "part2.h5", demo_2__y=Y[:5], demo_10__y=Y[5:20])
    write(tmp_path / "part10.h5", {"compression": "gzip"}, demo_0__y=Y[20:].astype(">i8"))
    for path in (tmp_path, tmp_path / "*.h5", tmp_path / "part{2,10}.h5"):
        assert Inline(None, path, group="demo_*").lists() == {"y": Y.tolist()}


def test_linked_and_virtual_datasets_follow_their_files(tmp_path):
    write(tmp_path / "real.h5", y=Y)
    layout = h5py.VirtualLayout(Y.shape, Y.dtype)
    layout[:] = h5py.VirtualSource("real.h5", "y", Y.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("real.h5", "y")
        file.create_virtual_dataset("sub/virtual", layout)
    for values in (Y, Y + 1):
        write(tmp_path / "real.h5", y=values)
        assert Inline("hdf5", tmp_path / "a.h5").lists() == dict.fromkeys(["linked", "sub/virtual"], values.tolist())
    write(tmp_path / "real.h5", other=Y)
    with pytest.raises(ConfigError, match="draws on y, which .*real.h5 lacks"):
        Inline("hdf5", tmp_path / "a.h5", group="sub")
    (tmp_path / "real.h5").unlink()
    for group, complaint in (("", "/linked .* broken link"), ("sub", "real.h5, which does not exist")):
        with pytest.raises(ConfigError, match=complaint):
            Inline("hdf5", tmp_path / "a.h5", group=group)


def test_bad_files_are_refused_by_name(tmp_path):
    path = write(tmp_path / "a.h5", {"compression": "gzip"}, x=X)
    with h5py.File(path) as file:
        start = file["x"].id.get_chunk_info(0).byte_offset
    data = path.read_bytes()
    for broken in (data[: start + 9] + bytes(40) + data[start + 49 :], data[:-100], b"hello"):
        path.write_bytes(broken)
        with pytest.raises(ConfigError, match="a.h5.* cannot be read as HDF5"):
            Inline("hdf5", path)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_a_file_that_changes_is_a_named_error(tmp_path, options):
    stream = Inline("hdf5", write(tmp_path / "a.h5", options, x=X), unpack=0)
    os.utime(tmp_path / "a.h5", (1, 1))
    with pytest.raises(StreamChanged, match="a.h5"):
        stream.all()


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", x=X)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[hdf5\]"'):
        Inline("hdf5", tmp_path / "a.h5")


def packed(path, values, **attributes):
    with h5py.File(write(path, t=np.array(values, "i2")), "a") as file:
        file["t"].attrs.update(attributes)
    return path


def test_each_shard_is_decoded_with_its_own_attributes(tmp_path):
    packed(tmp_path / "1.nc", [4, -1], scale_factor=0.5, add_offset=10.0, _FillValue=np.int16(-1))
    packed(tmp_path / "2.nc", [4, -1], scale_factor=0.25, add_offset=0.0)
    unset, kept, applied = (Inline(None, tmp_path, apply_attributes=key) for key in (None, False, True))
    assert "scale_factor = 0.5; add_offset = 10.0; _FillValue = -1. They differ between its shards" in unset.notes
    assert unset.lists() == kept.lists() == {"t": [4, -1, 4, -1]} and applied.lists() == {"t": [12, None, 1, -0.25]}
    assert "scale_factor" not in kept.notes + applied.notes
    assert unset.fingerprint == kept.fingerprint != applied.fingerprint


def test_keys_that_change_no_value_change_no_fingerprint(tmp_path):
    path = write(tmp_path / "a.h5", x=X)
    keyed = Inline("hdf5", path, apply_attributes=True, matlab_samples="first")
    assert keyed.fingerprint == Inline("hdf5", path).fingerprint


def test_times_that_numpy_cannot_hold_are_named(tmp_path):
    path = packed(tmp_path / "a.nc", [0, 30], units="days since 2000-01-01", calendar="360_day")
    stream = Inline("hdf5", path, apply_attributes=True)
    assert stream.lists() == {"t": [0, 30]} and "calendar = '360_day', which cannot be turned" in stream.notes
    path = packed(tmp_path / "b.nc", [0, 30000], units="days since 2200-01-01")
    with pytest.raises(ConfigError, match="outside the years 1678 to 2261"):
        Inline("hdf5", path, apply_attributes=True).all()


def test_an_enum_is_its_numbers_and_shards_must_agree_on_them(tmp_path):
    def labels(name, **meanings):
        write(tmp_path / name, y=np.array([1, 0], h5py.enum_dtype(meanings, "u1")))

    labels("1.h5", cat=0, dog=1)
    labels("2.h5", cat=0, dog=1, eel=2)
    stream = Inline("hdf5", tmp_path)
    assert stream.lists() == {"y": [1, 0, 1, 0]} and "its numbers: cat = 0, dog = 1, eel = 2" in stream.notes
    labels("3.h5", dog=0, cat=1)
    with pytest.raises(ConfigError, match="cat = 0 in .*1.h5, but cat = 1 in .*3.h5"):
        Inline("hdf5", tmp_path)


def test_anndata_categories_must_be_numbered_alike_in_all_shards(tmp_path):
    def cells(name, categories):
        path = write(tmp_path / name, obs__kind__codes=np.zeros(50, "i1"), obs__kind__categories=categories)
        with h5py.File(path, "a") as file:
            file["obs/kind"].attrs["encoding-type"] = "categorical"

    cells("1.h5ad", ["B", "T"])
    stream = Inline(None, tmp_path)
    assert stream.lists() == {"obs/kind/codes": [0] * 50} and "B = 0, T = 1" in stream.notes
    cells("2.h5ad", ["T"])
    with pytest.raises(ConfigError, match="T = 1 in .*1.h5ad, but T = 0 in .*2.h5ad"):
        Inline(None, tmp_path)


def test_rows_that_were_never_written_are_mentioned(tmp_path):
    write(tmp_path / "real.h5", y=Y)
    layout = h5py.VirtualLayout((100,), Y.dtype)
    layout[:50] = h5py.VirtualSource("real.h5", "y", Y.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("stopped", (100,), "i8", chunks=(10,))[:30] = 1
        file.create_dataset("whole", data=np.ones(100), chunks=(7,))
        file.create_virtual_dataset("gap", layout)
    notes = Inline("hdf5", tmp_path / "a.h5").notes
    assert "70% of /stopped in a.h5 was never written" in notes and "50% of /gap" in notes and "whole" not in notes


def test_a_compressed_sparse_matrix_is_not_served_as_its_parts(tmp_path):
    path = write(tmp_path / "a.h5ad", X__data=[1.0, 2, 3], X__indices=[0, 1, 0], X__indptr=[0, 2, 3], y=[0, 1])
    with pytest.raises(ConfigError, match="/X in .*a.h5ad is a sparse matrix"):
        Inline(None, path)
    assert Inline(None, path, fields=["y"]).lists() == {"y": [0, 1]}


@pytest.mark.parametrize("suffix", ["nc", "nc4", "mat"])
def test_formats_built_on_hdf5_count_only_where_nothing_else_does(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", y=Y)
    for target in (path, tmp_path, tmp_path / f"*.{suffix}"):
        assert Inline(None, target).lists() == {"y": Y.tolist()}
    write(tmp_path / "b.h5", y=Y[:3])
    assert Inline(None, tmp_path).lists() == {"y": [0, 1, 2]}


def test_a_group_that_lies_too_deep_is_not_left_out_in_silence(tmp_path):
    stream = Inline("hdf5", write(tmp_path / "a.h5", x=X, **{"g__" * 31 + "y": Y}))
    assert list(stream.all()) == ["x"] and "more than 30 groups deep" in stream.notes
