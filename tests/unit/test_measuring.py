"""The pass over the data: what it stores, what it does again, and how its jobs are handed out."""

import gzip
import json
import os
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwell import ConfigError, SampleError
from batchwell_workers.protocol.jobs import Job, JobQueue, JobResult, Pass
from batchwell_workers.storage import cache_pruning
from support.documents import joined, random_documents, write_lines
from support.inline import Inline, photo, save
from support.shards import write_tar

CODE = """
import os

def number(sample):
    value = sample.get("n", sample.get("cls", sample.get("text", sample.get("path"))))
    return int(os.path.basename(value).split(".")[0]) if isinstance(value, str) else int(value)

def keep(sample):
    with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as file:
        print(number(sample), file=file)
    if number(sample) == int(os.environ.get("FAIL_AT", -1)):
        raise OSError(5, "the disk") if os.environ.get("IS_TRANSIENT") else ValueError("no good")
    return number(sample) % 3 != 0

def some(sample, rng):
    return rng.random() < 0.5

def vague(sample):
    return sample["n"] % 2
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "code.py").write_text(CODE)
    (tmp_path / "data").mkdir()
    return tmp_path / "cache"


def filtered(tmp_path, function="keep", **stream):
    return Inline(None, tmp_path / "data", stream={"filter": f"{tmp_path}/code.py:{function}", **stream})


def calls(tmp_path):
    """Return the samples that the filter has seen since the last call."""
    path = tmp_path / "calls"
    found = sorted(map(int, path.read_text().split())) if path.exists() else []
    path.unlink(missing_ok=True)
    return found


def write_shard(folder, kind, numbers):
    stem, rows = folder / f"{numbers[0]:04}", {"n": np.array(numbers)}
    if kind == "jsonl":
        write_lines(stem.with_suffix(".jsonl"), ({"n": n} for n in numbers))
    elif kind == "csv":
        stem.with_suffix(".csv").write_text("n,s\n" + "".join(f"{n},x\n" for n in numbers))
    elif kind == "parquet":
        pq.write_table(pa.table(rows), stem.with_suffix(".parquet"))
    elif kind == "npz":
        np.savez(stem, **rows)
    elif kind == "h5":
        with h5py.File(stem.with_suffix(".h5"), "w") as file:
            file.update(rows)
    elif kind == "tar":
        write_tar(stem.with_suffix(".tar"), {f"{n}.cls": b"%d" % n for n in numbers})
    for n in numbers if kind == "txt" else ():
        (folder / f"{n:04}.txt").write_text(str(n))
    for n in numbers if kind == "png" else ():
        save(folder / f"{n:04}.png", photo(8, 8))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "npz", "h5", "tar", "txt", "png"])
def test_adding_a_file_measures_only_that_file(tmp_path, monkeypatch, kind):
    for numbers in (range(100), range(110, 200)):
        write_shard(tmp_path / "data", kind, numbers)
    first = filtered(tmp_path)
    assert len(calls(tmp_path)) == 190 and filtered(tmp_path).fingerprint == first.fingerprint and not calls(tmp_path)
    write_shard(tmp_path / "data", kind, range(100, 110))
    grown = filtered(tmp_path)
    assert calls(tmp_path) == list(range(100, 110))
    assert grown.frame().header["ids"] == [id for id in range(200) if id % 3]
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "other"))
    cold = filtered(tmp_path)
    assert (cold.fingerprint, cold.encoded(shuffle=True)) == (grown.fingerprint, grown.encoded(shuffle=True))


def test_an_edit_of_the_data_the_code_or_the_version_measures_again(tmp_path):
    for numbers in (range(5), range(5, 9)):
        write_shard(tmp_path / "data", "jsonl", numbers)
    filtered(tmp_path), calls(tmp_path)
    write_lines(tmp_path / "data/0005.jsonl", ({"n": n} for n in (5, 7, 7, 8)))
    assert filtered(tmp_path).lists()["n"] == [1, 2, 4, 5, 7, 7, 8] and calls(tmp_path) == [5, 7, 7, 8]
    filtered(tmp_path, version=2, batch_size=3)
    assert len(calls(tmp_path)) == 9
    filtered(tmp_path, version=2, subset="0%:50%", on_error="skip", ops=[{"op": "pad", "field": "x"}])
    assert not calls(tmp_path)


def test_paths_in_args_that_end_alike_do_not_share_results(tmp_path):
    (tmp_path / "ids.py").write_text(
        "from pathlib import Path\n"
        "def encode(sample, vocabulary): return {'input_ids': [int(Path(vocabulary).read_text())] * 4}\n"
        "def load(vocabulary): return [encode(None, vocabulary)]\n"
    )
    rows, packed = write_lines(tmp_path / "a.jsonl", [{"n": 0}]), {"pack": {"length": 4}, "version": 1}
    for token in (5, 7):
        (file := tmp_path / str(token) / "vocab.txt").parent.mkdir()
        file.write_text(str(token))
        keys = {"args": {"vocabulary": str(file)}, "deterministic": True}
        by_op = Inline(None, rows, [{"op": "call", "call": f"{tmp_path}/ids.py:encode", **keys}], packed)
        by_source = Inline("dataset", None, stream=packed, call=f"{tmp_path}/ids.py:load", **keys)
        assert by_op.lists()["input_ids"] == by_source.lists()["input_ids"] == [[token] * 4]


def test_an_edit_to_a_file_in_args_is_noted_until_the_version_changes(tmp_path):
    (tmp_path / "ids.py").write_text(
        "import os\ndef encode(sample, files): return {'input_ids': [os.path.getsize(files[0])] * 4}"
    )
    (vocabulary := tmp_path / "vocab.txt").write_text("ab")
    rows = write_lines(tmp_path / "a.jsonl", [{"n": 0}])
    op = {"op": "call", "call": f"{tmp_path}/ids.py:encode", "deterministic": True}
    op["args"] = {"files": [str(vocabulary), "no\0path", "x" * 5000]}

    def start(version):
        stream = Inline(None, rows, [op], {"pack": {"length": 4}, "version": version})
        return stream.lists()["input_ids"][0][0], "vocab.txt, which is named" in stream.notes

    assert start(1) == start(1) == (2, False)
    vocabulary.write_text("abc")
    assert (start(1), start(2), start(2)) == ((2, True), (3, False), (3, False))


def test_photos_are_measured_again_for_another_orientation(tmp_path):
    (exif := Image.Exif())[274] = 6
    save(tmp_path / "data" / "0.jpg", photo(40, 80), exif=exif)
    aspect = {"buckets": {"by": "aspect", "size": 64, "multiple": 8, "rows": 2}}
    for keys, size in (({}, [80, 40]), ({"orientation": "stored"}, [40, 80])):
        stream = Inline("images", tmp_path / "data", [{"op": "fit_bucket"}], aspect, **keys)
        assert stream.frame().data["original_size"].tolist() == [size]


def test_subset_comes_before_the_filter_and_weights_after_it(tmp_path):
    write_shard(tmp_path / "data", "jsonl", range(60))
    share = Inline(None, tmp_path / "data", stream={"subset": "20%:70%"}).frame().header["ids"]
    assert filtered(tmp_path, subset="20%:70%").frame().header["ids"] == [id for id in share if id % 3]
    np.save(tmp_path / "w.npy", np.arange(60) < 6)
    assert set(filtered(tmp_path, weights=str(tmp_path / "w.npy")).frame().header["ids"]) == {1, 2, 4, 5}


def test_a_filter_that_draws_keeps_its_choice_when_files_are_added(tmp_path, monkeypatch):
    write_shard(tmp_path / "data", "jsonl", range(100, 200))
    before = filtered(tmp_path, "some").lists()["n"]
    write_shard(tmp_path / "data", "jsonl", range(100))
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "other"))
    assert 30 < len(before) < 70 and [n for n in filtered(tmp_path, "some").lists()["n"] if n >= 100] == before


def test_a_bad_sample_stops_only_the_streams_that_have_it(tmp_path, monkeypatch):
    write_shard(tmp_path / "data", "csv", range(20))
    monkeypatch.setenv("FAIL_AT", "7")
    shares = ["0%:50%", "50%:100%"]
    shares.sort(key=lambda share: 7 in Inline(None, tmp_path / "data", stream={"subset": share}).lists()["n"])
    assert filtered(tmp_path, subset=shares[0]).samples
    for keys in ({"subset": shares[1]}, {"version": "not stored"}):
        with pytest.raises(
            ConfigError, match=r"sample id 7 \(0000.csv, line 9\): filter failed with ValueError: no good"
        ):
            filtered(tmp_path, **keys)
    stream = filtered(tmp_path, on_error="skip")
    assert 7 not in stream.lists()["n"] and [bad["id"] for bad in stream.plan.scan_result.left_out] == [7]


def test_a_failed_read_stops_the_pass_and_the_next_start_goes_on(tmp_path, monkeypatch):
    write_shard(tmp_path / "data", "jsonl", range(300))
    with monkeypatch.context() as patch:
        patch.setattr("batchwell_workers.runtime.failures.PAUSES", [0])
        patch.setenv("FAIL_AT", "200"), patch.setenv("IS_TRANSIENT", "1")
        with pytest.raises(SampleError, match="line 201.*the disk"):
            filtered(tmp_path, on_error="skip")
    calls(tmp_path)
    assert filtered(tmp_path, on_error="skip").samples == 200 and calls(tmp_path) == list(range(192, 300))


def test_refusals(tmp_path):
    write_shard(tmp_path / "data", "jsonl", [3, 6])
    with pytest.raises(ConfigError, match="the filter drops all"):
        filtered(tmp_path)
    with pytest.raises(ConfigError, match="it must return True to keep a sample"):
        filtered(tmp_path, "vague", on_error="skip")
    with pytest.raises(ConfigError, match="mark it with deterministic = true"):
        Inline("function", None, stream={"filter": "operator:truth"}, call="random:random", samples=3)


def stored_bytes(cache):
    return sum(path.stat().st_size for path in (cache / "results-v1").rglob("*") if path.is_file())


def tokens_in(folder, documents, **keys):
    rows = ({"input_ids": ids, "text": "x" * 1000} for ids in documents)
    if not (path := folder / "data/a.jsonl.gz").exists():
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n\n" for row in rows).encode()))
    return Inline(None, path, stream={"pack": {"length": 64}}, **keys)


def test_a_packed_stream_stores_narrow_ids_and_no_text(tmp_path, cache):
    documents = random_documents(1500, 200)
    assert joined(tokens_in(tmp_path, documents).frame()) == dict(enumerate(documents))
    assert 2 < stored_bytes(cache) / sum(map(len, documents)) < 2.3


def test_ids_beyond_the_budget_stop_the_pass_and_the_size_that_it_names_works(tmp_path, cache):
    documents = random_documents(3000, 200)
    with pytest.raises(ConfigError, match='has unpack = "32KiB"') as refusal:
        tokens_in(tmp_path, documents, unpack="32KiB")
    assert stored_bytes(cache) < sum(map(len, documents)) / 2
    assert tokens_in(tmp_path, documents, unpack=re.search(r'Set unpack = "(\w+)"', str(refusal.value))[1]).samples


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"\xff" + data[1:], lambda data: b""])
def test_damaged_entries_are_made_again(tmp_path, cache, damage):
    documents = random_documents(100, 50)
    expected = tokens_in(tmp_path, documents).encoded()
    for path in [path for path in (cache / "results-v1").rglob("*") if path.is_file()]:
        path.write_bytes(damage(path.read_bytes()))
    assert tokens_in(tmp_path, documents).encoded() == expected


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_new_shard_of_a_table_is_unpacked_alone(tmp_path, cache, monkeypatch, kind):
    monkeypatch.setattr("batchwell_workers.storage.passes._JOB_BYTES", (1, 1))
    for start in range(0, 8000, 2000):
        write_shard(tmp_path / "data", kind, range(start, start + 2000))
    first, before = Inline(None, tmp_path / "data"), stored_bytes(cache)
    write_shard(tmp_path / "data", kind, range(8000, 10_000))
    stream = Inline(None, tmp_path / "data")
    assert stored_bytes(cache) < 1.3 * before and first.lists()["n"] == list(range(8000))
    for size in (5, 5000):
        frame = stream.frame(shuffle=True, batch_size=size)
        assert frame.data["n"].tolist() == frame.header["ids"] and set(frame.data.get("s", "x")) == {"x"}


def test_a_new_shard_can_change_a_columns_type(tmp_path):
    write_lines(tmp_path / "data/a.jsonl", [{"n": 1, "v": [1, 2]}])
    assert Inline(None, tmp_path / "data").all()["n"].dtype == np.int64
    write_lines(tmp_path / "data/b.jsonl", [{"n": 0.5, "v": [3], "s": "new"}])
    assert Inline(None, tmp_path / "data").lists() == {"n": [1, 0.5], "v": [[1, 2], [3]], "s": [None, "new"]}


def test_pruning_spares_what_is_held_what_is_recent_and_what_is_not_ours(tmp_path, cache):
    write_shard(tmp_path / "data", "jsonl", range(9))
    held, ended = filtered(tmp_path), filtered(tmp_path, version=1)
    (cache / "notes.txt").write_text("mine")
    ended.usage.release(), calls(tmp_path)
    assert [group.is_held for group in cache_pruning.list_groups()] == [True, False]
    assert cache_pruning.prune(os.stat(tmp_path / "code.py").st_mtime - 60) == 0 < cache_pruning.prune(float("inf"))
    assert held.lists()["n"] == [1, 2, 4, 5, 7, 8]
    held.usage.release()
    cache_pruning.prune(float("inf"))
    assert not cache_pruning.list_groups() and (cache / "notes.txt").exists()


def queue_of(count, budget=1000):
    return JobQueue(Pass("", "", [Job(b"", b"", 1)] * count, budget))


def test_a_job_that_another_service_has_is_waited_for_last():
    queue = queue_of(2)
    queue.finish(queue.take()[0], JobResult(is_taken=True))
    assert [queue.take(), queue.take(), queue.take()] == [(1, False), (0, True), None]


def test_the_failure_that_comes_first_in_the_data_is_reported():
    queue = queue_of(3)
    for number, _ in reversed([queue.take(), queue.take()]):
        queue.finish(number, JobResult(error={"id": number}))
    assert queue.take() is None and queue.result().error == {"id": 0}


def test_a_pass_stops_once_its_size_is_hopeless():
    queue, done = queue_of(100), 0
    while taken := queue.take():
        queue.finish(taken[0], JobResult(30))
        done += 1
    assert (done, queue.result().size) == (8, 3000)
