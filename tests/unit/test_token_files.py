"""Files that are named like token files, and are something else or say more than their name does."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import struct
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwell import ConfigError
from support.inline import Inline

TOKENS = np.random.default_rng(0).integers(0, 50257, 400).astype(np.uint16)
TABLE = pa.table({"tokens": TOKENS})


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("train.bin"))


def hdf5(file):
    with h5py.File(file, "w") as out:
        out["tokens"] = TOKENS


def arrow(new_writer):
    def write(file):
        with new_writer(file, TABLE.schema) as writer:
            writer.write(TABLE)

    return written(write)


def sqlite():
    database = sqlite3.connect(":memory:")
    database.execute("create table tokens (id)")
    data = database.serialize()
    database.close()
    return data


def offsets_then_samples():
    """A count, where each of two samples starts, and where the last ends."""
    return np.array([2, 16, 416, 816], "<u4").tobytes() + TOKENS.tobytes()


OTHER_FORMATS = [
    ("zip archive", written(lambda file: np.savez(file, tokens=TOKENS))),
    ("zip archive", written(lambda file: np.savez_compressed(file, tokens=TOKENS))),
    *(("pickle", pickle.dumps(value, protocol)) for value in (TOKENS, TOKENS.tolist()) for protocol in (2, 3, 4, 5)),
    ("gzip", gzip.compress(TOKENS.tobytes(), mtime=0)),
    ("bzip2", bz2.compress(TOKENS.tobytes())),
    ("xz", lzma.compress(TOKENS.tobytes())),
    ("Zstandard", pa.compress(TOKENS.tobytes(), "zstd", asbytes=True)),
    ("LZ4", pa.compress(TOKENS.tobytes(), "lz4", asbytes=True)),
    ("tar archive", written(tar)),
    ("HDF5", written(hdf5)),
    ("Parquet", written(lambda file: pq.write_table(TABLE, file))),
    ("Arrow", arrow(pa.ipc.new_file)),
    ("Arrow", arrow(pa.ipc.new_stream)),
    ("SQLite", sqlite()),
    *(("image", written(lambda file, kind=kind: Image.new("L", (8, 8)).save(file, kind))) for kind in ("PNG", "JPEG")),
    ("llm.c model", np.array([20240326, 3, 1024] + [0] * 253, "<i4").tobytes() + TOKENS.tobytes()),
    ("LitData", offsets_then_samples()),
]


@pytest.mark.parametrize(("name", "data"), OTHER_FORMATS, ids=[name for name, _ in OTHER_FORMATS])
def test_another_format_is_named_and_never_served_as_tokens(tmp_path, name, data):
    TOKENS.tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").write_bytes(data)
    for dtype in ("uint8", "uint16"):
        with pytest.raises(ConfigError, match=f"b.bin is .*{name}.*not flat tokens.*numpy.save"):
            Inline("tokens", tmp_path, dtype=dtype, length=4)
    np.save(tmp_path / "bytes.npy", np.frombuffer(data, np.uint8))
    assert Inline("tokens", tmp_path / "bytes.npy", length=len(data)).lists() == {"tokens": [list(data)]}


@pytest.mark.parametrize("text", [json.dumps(TOKENS.tolist()), '{"text": "猫 и café"}\r\n' * 500, "12\n7\n" * 50])
def test_text_is_tokens_only_byte_by_byte(tmp_path, text):
    (tmp_path / "a.bin").write_bytes(data := text.encode())
    with pytest.raises(ConfigError, match='a.bin is text.*dtype = "uint8"'):
        Inline("tokens", tmp_path, dtype="uint16", length=4)
    assert Inline("tokens", tmp_path, dtype="uint8", length=len(data)).lists() == {"tokens": [list(data)]}


def test_a_npy_file_named_bin_is_read_by_its_header(tmp_path):
    (tmp_path / "a.bin").write_bytes(written(lambda file: np.save(file, TOKENS)))
    assert Inline("tokens", tmp_path, length=400).lists() == {"tokens": [TOKENS.tolist()]}
    (tmp_path / "a.bin").write_bytes(written(lambda file: np.save(file, TOKENS.astype("f4"))))
    with pytest.raises(ConfigError, match="holds float32 .400,., not flat tokens"):
        Inline("tokens", tmp_path, dtype="uint16", length=4)


def write_megatron(prefix, tokens, code):
    """One document. The index has a magic, a version, a dtype code, two counts, and then sizes, offsets and bounds."""
    tokens.tofile(prefix.with_suffix(".bin"))
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, code, 1, 2, 400, 0, 0, 1))


@pytest.mark.parametrize(("dtype", "code", "wrong"), [("uint16", 8, "int32"), ("int32", 4, "uint16")])
def test_megatrons_index_is_never_tokens_and_gives_the_dtype(tmp_path, dtype, code, wrong):
    write_megatron(tmp_path / "corpus", TOKENS.astype(dtype), code)
    for given in (dtype, None):
        stream = Inline("tokens", tmp_path / "corpus*", dtype=given, length=2)
        assert stream.lists() == {"tokens": TOKENS.reshape(-1, 2).tolist()}
        assert "left out indexes, which hold no tokens: corpus.idx" in stream.notes
    with pytest.raises(ConfigError, match=f"dtype is {wrong}, but .*corpus.idx says that corpus.bin holds {dtype}"):
        Inline("tokens", tmp_path / "corpus.bin", dtype=wrong, length=2)
    for name in ("corpus.idx", "index.bin"):
        path = (tmp_path / "corpus.idx").rename(tmp_path / name)
        with pytest.raises(ConfigError, match=f"{name} is an index, and holds no tokens"):
            Inline("tokens", path, dtype="uint8", length=2)


def test_a_litgpt_header_is_not_tokens(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, 400) + TOKENS.tobytes())
    assert Inline("tokens", tmp_path, dtype="uint16", length=400).lists() == {"tokens": [TOKENS.tolist()]}


def test_a_memmap_named_npy_is_pointed_to_the_tokens_source(tmp_path):
    TOKENS.tofile(tmp_path / "part-0.npy")
    with pytest.raises(ConfigError, match='no header.*numpy.memmap.*type = "tokens"'):
        Inline(None, tmp_path)
    assert Inline("tokens", tmp_path, dtype="uint16", length=400).lists() == {"tokens": [TOKENS.tolist()]}
