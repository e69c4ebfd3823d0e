"""Arrow and Feather files, and tensor columns."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell import ConfigError, StreamChanged
from support.inline import Inline

TABLE = pa.table(
    {
        "n": np.arange(50),
        "text": [f"é{n}" if n % 7 else None for n in range(50)],
        "tokens": [[n] * (n % 4) for n in range(50)],
        "who": [{"age": n if n % 5 else None} for n in range(50)],
        "chat": [[{"role": str(n)}] for n in range(50)],
    }
)


def write(path, table, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=8)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("form", ["plain", "lz4", "dictionary"])
def test_arrow_gives_what_parquet_does_and_is_copied_only_if_it_must_be(tmp_path, monkeypatch, new, form):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    expected = Inline(None, tmp_path / "a.parquet").lists(shuffle=True)
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "data").mkdir()
    table = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode()) if form == "dictionary" else TABLE
    write(folder / "0.arrow", table[:20], new, compression="lz4" if form == "lz4" else None)
    write(folder / "1.arrow", table[20:].select([4, 3, 2, 1, 0]), new)
    stream = Inline(None, folder)
    assert stream.lists(shuffle=True) == expected
    copies = [
        file for file in (tmp_path / "cache").rglob("*") if file.is_file() and "é48".encode() in file.read_bytes()
    ]
    assert len(copies) == (0 if form == "plain" else 1)


def test_a_mapped_file_that_changes_or_is_cut_short(tmp_path):
    path = write(tmp_path / "a.arrow", TABLE)
    stream, data = Inline(None, path), path.read_bytes()
    path.write_bytes(data[:-8])
    with pytest.raises(StreamChanged):
        stream.all()
    assert "last rows may be missing" in Inline(None, path).notes
    path.write_bytes(data[:-100])
    with pytest.raises(ConfigError, match="a.arrow is truncated"):
        Inline(None, path)


def test_arrow_files_beside_other_tables_are_left_out(tmp_path):
    write(tmp_path / "a.arrow", TABLE)
    (tmp_path / "a.csv").write_text("n\n1\n")
    stream = Inline(None, tmp_path)
    assert stream.samples == 1 and "a.arrow" in stream.notes


def test_a_download_that_lacks_shards_is_warned_of(tmp_path):
    for at in (0, 2):
        pq.write_table(TABLE, tmp_path / f"train-0000{at}-of-00003.parquet")
    assert "only 2 of the 3 files" in Inline(None, tmp_path).notes
    pq.write_table(TABLE, tmp_path / "train-00001-of-00003.parquet")
    assert "files" not in Inline(None, tmp_path).notes


@pytest.mark.parametrize("unpack", ["1GiB", 0])
@pytest.mark.parametrize("shape", [b"[2, 300]", pickle.dumps((2, 300))])
def test_a_tensor_column_of_ray(tmp_path, shape, unpack):
    rows = np.arange(1800).reshape(3, 2, 300)
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": shape}
    schema = pa.schema([pa.field("x", pa.large_list(pa.int64()), metadata=metadata)])
    pq.write_table(pa.table({"x": rows.reshape(3, -1).tolist()}, schema), tmp_path / "a.parquet")
    np.testing.assert_array_equal(Inline(None, tmp_path, unpack=unpack).all()["x"], rows, strict=True)
