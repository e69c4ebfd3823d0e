"""Files that xarray, MATLAB's format, pandas, SciPy and PyTorch write, against what their own libraries read."""

import re

import hdf5storage
import ml_dtypes
import netCDF4
import numpy as np
import pandas
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import torch
import xarray

from batchwell import ConfigError, Loader
from support.inline import Inline

MATRIX, LABELS = np.arange(300.0).reshape(100, 3), np.arange(100.0)
CUBE = np.arange(100 * 4 * 5, dtype=np.int32).reshape(100, 4, 5)


def follow_advice(error, folder, monkeypatch):
    """Runs the code that a refusal prints, in `folder`."""
    monkeypatch.chdir(folder)
    code = re.search(r"`([^`]*\([^`]*)`", str(error.value))[1]
    exec(code, {"numpy": np, "pandas": pandas, "scipy": scipy, "xarray": xarray})


def write_netcdf(path, dtype, attributes, **options):
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", 3), file.createDimension("column", 2)
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("t", dtype, ("row", "column"), fill_value=fill, **options)
        variable.set_auto_maskandscale(False)
        variable[:] = stored = np.array([[0, 1], [-99, 120], [-1, 37]]).astype(dtype)
        variable.setncatts(attributes)
    return stored


@pytest.mark.parametrize(("options", "unpack"), [({}, 0), ({"zlib": True}, 0), ({"zlib": True}, "1GiB")])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -99}),
        ("i2", {"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)}),
        ("i4", {"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)}),
        ("i2", {"scale_factor": np.float32(0.01)}),
        ("i2", {"add_offset": np.float32(0.5)}),
        ("f4", {"scale_factor": 0.1}),
        ("i2", {"missing_value": np.int16(-99)}),
        ("i4", {"_FillValue": -99}),
        ("f4", {"_FillValue": -99}),
        ("i1", {"_Unsigned": "true"}),
        ("i2", {"_Unsigned": "true", "_FillValue": -1, "scale_factor": np.float32(0.5)}),
        ("i4", {"units": "hours since 1900-01-01 00:00:00.0", "calendar": "gregorian"}),
        ("f8", {"units": "days since 2000-1-1 6:30:00", "_FillValue": -99}),
        ("i2", {"units": "minutes since 2020-03-01T00:00:00+02:00", "scale_factor": 0.25}),
    ],
)
def test_attributes_are_named_or_applied_as_xarray_does(tmp_path, dtype, attributes, options, unpack):
    stored = write_netcdf(tmp_path / "a.nc", dtype, attributes, **options)
    plain = Inline(None, tmp_path / "a.nc", unpack=unpack)
    np.testing.assert_array_equal(plain.all()["t"], stored, strict=True)
    assert all(f"{name} = " in plain.notes for name in [*attributes, "apply_attributes"])
    expected = xarray.load_dataset(tmp_path / "a.nc")["t"].values
    expected = expected.astype("M8[ns]").view(np.int64) if expected.dtype.kind == "M" else expected
    frame = Inline(None, tmp_path / "a.nc", unpack=unpack, apply_attributes=True).frame(shuffle=True)
    np.testing.assert_array_equal(frame.data["t"], expected[frame.header["ids"]], strict=True)


def weather():
    """There are as many latitudes as times, so lengths alone cannot tell that they are not a field."""
    coordinates = {"time": pandas.date_range("2020-01-01", periods=4), "lat": np.arange(4.0), "lon": np.arange(5.0)}
    return xarray.Dataset({"t": (("time", "lat", "lon"), CUBE[:4] / 7)}, coordinates)


def test_a_netcdf_file_as_the_target_has_a_sample_for_each_time(serve, tmp_path):
    weather().to_netcdf(tmp_path / "a.nc")
    stream = Inline(None, tmp_path / "a.nc", apply_attributes=True)
    assert stream.lists() == {"t": (CUBE[:4] / 7).tolist(), "time": weather().time.values.astype("M8[ns]").tolist()}
    assert "left out lat, lon: coordinates" in stream.notes
    with Loader(serve(tmp_path / "a.nc").url, shuffle=False) as loader:
        np.testing.assert_array_equal(loader[0]["t"], CUBE[:4] / 7)


def test_netcdf_3_is_named_with_a_conversion_that_works(tmp_path, monkeypatch):
    weather().to_netcdf(tmp_path / "old.nc", format="NETCDF3_CLASSIC")
    with pytest.raises(ConfigError, match="old.nc is a NetCDF-3 file") as error:
        Inline(None, tmp_path / "old.nc")
    follow_advice(error, tmp_path, monkeypatch)
    np.testing.assert_array_equal(Inline(None, tmp_path / "converted.nc").all()["t"], CUBE[:4] / 7)


def save_matlab(path, **variables):
    hdf5storage.savemat(str(path), variables, format="7.3", store_python_metadata=False)
    return path


@pytest.mark.parametrize("labels", [LABELS[:, None], LABELS[None]], ids=["column", "row"])
@pytest.mark.parametrize("axis", ["first", "last"])
@pytest.mark.parametrize("cube", [CUBE, CUBE.repeat(9, 1)], ids=["contiguous", "compressed"])
def test_matlab_arrays_are_served_along_the_axis_that_is_chosen(tmp_path, axis, labels, cube):
    saved = {"x": MATRIX, "cube": cube}
    saved = saved if axis == "first" else {name: np.moveaxis(array, 0, -1) for name, array in saved.items()}
    path = save_matlab(tmp_path / "a.mat", **saved, y=labels)
    with pytest.raises(ConfigError, match=f'MATLAB array of .*"{axis}" for 100'):
        Inline(None, path)
    frame = Inline(None, path, matlab_samples=axis).frame(shuffle=True)
    for name, array in {"x": MATRIX, "cube": cube, "y": LABELS[:, None]}.items():
        np.testing.assert_array_equal(frame.data[name], array[frame.header["ids"]], strict=True)


def test_matlabs_stored_order_is_still_to_be_had(tmp_path):
    path = save_matlab(tmp_path / "a.mat", cube=CUBE)
    stored, last = (Inline(None, path, matlab_samples=axis) for axis in ("stored", "last"))
    np.testing.assert_array_equal(stored.all()["cube"], CUBE.T, strict=True)
    assert stored.fingerprint != last.fingerprint


@pytest.mark.parametrize(
    ("value", "what"),
    [
        ("a" * 100, "a MATLAB char array"),
        (np.array([np.ones(2), "two"] * 50, object), "a MATLAB cell array"),
        (np.zeros(100, [("a", "f8"), ("b", "f8")]), "a MATLAB struct array"),
        (np.zeros((0, 3)), "an empty MATLAB array"),
    ],
)
def test_what_is_no_numeric_matlab_array_is_named(tmp_path, value, what):
    path = save_matlab(tmp_path / "a.mat", data={"x": MATRIX}, other=value)
    stream = Inline(None, path, matlab_samples="first")
    assert stream.lists() == {"data/x": MATRIX.tolist()} and f"/other ({what})" in stream.notes
    with pytest.raises(ConfigError, match=f"/other in .*a.mat is {what}"):
        Inline(None, path, fields=["other"])


def test_a_matlab_sparse_matrix_is_named(tmp_path):
    """hdf5storage writes none, so it is laid out here as MATLAB does: a group with compressed columns."""
    path, matrix = save_matlab(tmp_path / "a.mat", y=LABELS[:, None]), scipy.sparse.csc_array(np.eye(100))
    with hdf5storage.h5py.File(path, "a") as file:
        group = file.create_group("x")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(100))
        group.update(data=matrix.data, ir=matrix.indices, jc=matrix.indptr)
    with pytest.raises(ConfigError, match="/x in .*a.mat is a MATLAB sparse matrix.*`fields`"):
        Inline(None, path)
    assert Inline(None, path, fields=["y"]).lists() == {"y": LABELS[:, None].tolist()}


def test_matlab_5_is_named_with_a_conversion_that_works(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"x": MATRIX})
    with pytest.raises(ConfigError, match="a.mat is a MATLAB 5 file") as error:
        Inline(None, tmp_path / "a.mat")
    follow_advice(error, tmp_path, monkeypatch)
    assert Inline(None, tmp_path / "converted.npz").lists() == {"x": MATRIX.tolist()}


@pytest.mark.parametrize("format", ["fixed", "table"])
@pytest.mark.parametrize("keys", [{}, {"group": "df"}, {"fields": ["df"]}])
def test_a_pandas_file_is_named_with_a_conversion_that_works(tmp_path, monkeypatch, format, keys):
    columns = {"a": [0.5, 1.5, 2.5], "b": [3.0, 4.0, 5.0], "n": [1, 2, 3], "name": ["x", "yé", "z"]}
    pandas.DataFrame(columns).to_hdf(tmp_path / "a.h5", key="df", format=format)
    with pytest.raises(ConfigError, match="/df in .*a.h5 is a table that pandas wrote") as error:
        Inline(None, tmp_path / "a.h5", **keys)
    follow_advice(error, tmp_path, monkeypatch)
    assert Inline(None, tmp_path / "converted.parquet").lists() == columns | {"__index_level_0__": [0, 1, 2]}


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia", "bsr"])
def test_a_scipy_sparse_matrix_is_named_with_a_conversion_that_works(tmp_path, monkeypatch, format):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(np.eye(100)).asformat(format))
    with pytest.raises(ConfigError, match="a.npz is a SciPy sparse matrix") as error:
        Inline(None, tmp_path / "a.npz")
    follow_advice(error, tmp_path, monkeypatch)
    assert Inline(None, tmp_path / "dense.npy").lists() == {"dense": np.eye(100).tolist()}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_floats_that_numpy_lacks_are_named(tmp_path, dtype):
    np.save(tmp_path / "x.npy", np.arange(4).astype(dtype))
    with pytest.raises(ConfigError, match="bfloat16.*float32"):
        Inline(None, tmp_path)


@pytest.mark.parametrize(
    ("what", "save"),
    [
        ("PyTorch checkpoint", lambda path: torch.save(torch.arange(100), path)),
        ("PyTorch checkpoint", lambda path: torch.save(torch.arange(100), path, _use_new_zipfile_serialization=False)),
        ("safetensors", lambda path: safetensors.numpy.save_file({"x": CUBE}, path)),
    ],
)
def test_saved_tensors_are_not_tokens(tmp_path, what, save):
    save(tmp_path / "train.bin")
    with pytest.raises(ConfigError, match=f"train.bin is .*{what}"):
        Inline("tokens", tmp_path, dtype="uint16", length=4)
