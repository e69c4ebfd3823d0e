"""Token files, windows over rows, and padding."""

import json

import numpy as np
import pytest

from batchwell import ConfigError, SampleError
from support.inline import Inline


@pytest.mark.parametrize(("stride", "starts"), [(None, [0, 4, 100]), (3, [0, 3, 6, 100]), (6, [0, 6, 100])])
def test_token_windows_never_cross_a_file(tmp_path, stride, starts):
    np.arange(10, dtype=np.uint16).tofile(tmp_path / "2.bin")
    np.arange(3, dtype=np.uint16).tofile(tmp_path / "3.bin")
    np.save(tmp_path / "10.npy", np.arange(100, 105, dtype=">u2"))
    stream = Inline("tokens", tmp_path, dtype="uint16", length=4, stride=stride)
    np.testing.assert_array_equal(stream.all()["tokens"], np.array(starts)[:, None] + np.arange(4), strict=True)
    assert "1 of 3" in stream.notes


def test_a_token_files_header_gives_its_dtype(tmp_path):
    header = np.array([20240520, 1, 4] + [0] * 253, np.int32).tobytes()
    (tmp_path / "a.bin").write_bytes(header + np.array([65535, 1, 2, 3], np.uint16).tobytes())
    assert Inline("tokens", tmp_path / "a.bin", length=2).lists() == {"tokens": [[65535, 1], [2, 3]]}


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({}, "how long a sample is"),
        ({"length": 2}, "Set dtype"),
        ({"length": 2, "dtype": "int64"}, "a.bin has 1004 bytes"),
        ({"length": 999, "dtype": "uint32"}, "longest run has 251"),
    ],
)
def test_token_files_that_do_not_fit_their_keys(tmp_path, keys, complaint):
    np.arange(251, dtype=np.uint32).tofile(tmp_path / "a.bin")
    with pytest.raises(ConfigError, match=complaint):
        Inline("tokens", tmp_path / "a.bin", **keys)
    assert "wider than uint16" in Inline("tokens", tmp_path / "a.bin", dtype="uint16", length=2).notes


def test_subsets_of_overlapping_windows_share_no_token(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "a.bin")
    train, val = (
        Inline("tokens", tmp_path / "a.bin", stream={"subset": subset}, dtype="uint16", length=10, stride=stride).all()
        for subset, stride in (("0%:90%", 1), ("90%:100%", 7))
    )
    assert set(train["tokens"].flat) == set(range(900)) and 900 <= val["tokens"].min() < 907


@pytest.fixture
def texts(tmp_path):
    rows = [{"tokens": [5, 6, 7]}, {"tokens": []}, {"tokens": [8]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lambda *ops, **pad: Inline("table", tmp_path / "a.jsonl", [{"op": "pad", **pad}, *ops])


@pytest.mark.parametrize(
    ("keys", "tokens", "lengths"),
    [
        ({}, [[5, 6, 7], [0, 0, 0], [8, 0, 0]], [3, 0, 1]),
        ({"length": 4, "value": -1}, [[5, 6, 7, -1], [-1] * 4, [8, -1, -1, -1]], [3, 0, 1]),
        ({"multiple": 2, "side": "left"}, [[0, 5, 6, 7], [0] * 4, [0, 0, 0, 8]], [3, 0, 1]),
        ({"length": 2, "truncate": True}, [[5, 6], [0, 0], [8, 0]], [2, 0, 1]),
    ],
)
def test_pad(texts, keys, tokens, lengths):
    batch = texts(mask="mask", **keys).all()
    np.testing.assert_array_equal(batch["tokens"], np.array(tokens), strict=True)
    assert batch["tokens_length"].tolist() == lengths and (batch["mask"] == (batch["tokens"] > 0)).all()


def test_pad_drops_nothing_in_silence(texts):
    with pytest.raises(SampleError, match="id 0.*3 items, over length = 2"):
        texts(length=2).all()
    with pytest.raises(ConfigError, match="value is 0.5"):
        texts(value=0.5).all()
    with pytest.raises(ConfigError, match="must be the last op"):
        texts({"op": "cast", "field": "tokens", "dtype": "int32"}).all()
