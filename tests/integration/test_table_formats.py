"""Tables as Hugging Face's datasets, pandas and Ray Data write them. Each library gives the right values."""

import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from batchwell import ConfigError, Loader
from support.inline import Inline, photo

FRAME = pd.DataFrame({"n": [1, 2, 3], "s": ["a", "b", "c"]})


@pytest.fixture
def saved():
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((2, 2), "int32"),
    }
    columns = {
        "image": [Image.fromarray(photo(seed=at)) for at in range(6)],
        "label": [0, 1] * 3,
        "grid": np.arange(24).reshape(6, 2, 2),
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_a_saved_data_set_is_served_without_its_caches_and_stale_shards(tmp_path, saved):
    saved.save_to_disk(tmp_path, num_shards=3)
    saved.select([5, 3, 1, 0]).save_to_disk(tmp_path, num_shards=2)
    theirs = datasets.load_from_disk(tmp_path)
    theirs.map(lambda row: {"label": 0})
    assert list(tmp_path.glob("cache-*.arrow"))
    stream = Inline(None, tmp_path)
    assert stream.classes == ["cat", "dog"]
    for name, rows in theirs.with_format("numpy")[:].items():
        np.testing.assert_array_equal(stream.all()[name], rows)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ConfigError, match="lacks data-00001-of-00002.arrow"):
        Inline(None, tmp_path)


def test_a_saved_dict_of_data_sets_gives_a_stream_for_each(tmp_path, saved, serve):
    datasets.DatasetDict(train=saved, test=saved.select([1, 3])).save_to_disk(tmp_path / "saved")
    with Loader(serve(tmp_path / "saved").url, "test") as loader:
        assert loader[0]["label"].tolist() == [1, 1]


@pytest.mark.parametrize("compression", ["lz4", "uncompressed"])
def test_feather(tmp_path, compression):
    FRAME.to_feather(tmp_path / "a.feather", compression=compression)
    assert Inline(None, tmp_path / "a.feather").lists() == FRAME.to_dict("list")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "values"])
def test_no_json_of_pandas_is_taken_for_one_sample(tmp_path, orient):
    FRAME.to_json(path := tmp_path / "a.json", orient=orient)
    with pytest.raises(ConfigError, match='records = "data"|orient="records"|must be a JSON object'):
        Inline(None, path)
    FRAME.to_json(path, orient="records")
    assert Inline(None, path).lists() == FRAME.to_dict("list")


def test_tensors_of_ray_data(tmp_path):
    """In another process, since importing Ray Data changes how pyarrow reads its columns."""
    code = """if True:
        import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq
        from ray.data.extensions import ArrowTensorArray
        column = ArrowTensorArray.from_numpy(np.arange(24, dtype="f4").reshape(2, 3, 4))
        pq.write_table(pa.table({"x": column}), sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.parquet"], check=True)
    np.testing.assert_array_equal(Inline(None, tmp_path).all()["x"], np.arange(24, dtype="f4").reshape(2, 3, 4))
