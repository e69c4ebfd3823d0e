"""Packed rows: their arithmetic, their fields, and the data that they can be made from."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchwell
from batchwell import ConfigError
from batchwell_workers.order import packing
from support.documents import joined, random_documents, unpack, write_lines, write_megatron
from support.inline import Inline

DOCUMENTS = random_documents(60, 40)


def rows_of(plan):
    pieces = list(zip(*(array.tolist() for array in plan[1:]), strict=True))
    return [pieces[first:end] for first, end in zip(plan.rows, plan.rows[1:], strict=False)]


def packed(tmp_path, rows, stream=None, **pack):
    path = write_lines(tmp_path / "a.jsonl", [row if isinstance(row, dict) else {"input_ids": row} for row in rows])
    return Inline(None, path, stream={"pack": {"length": 16, **pack}, **(stream or {})})


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(1, 20), st.sampled_from([3, 1 << 18]))
def test_concat_cuts_the_joined_documents(lengths, length, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_BLOCK", block)
        rows = rows_of(packing.concat(np.arange(len(lengths)), np.array(lengths, np.uint8), length))
    tokens = [(id, at) for id, size in enumerate(lengths) for at in range(size)]
    found = [[(id, start + at) for id, start, size in row for at in range(size)] for row in rows]
    assert found == [tokens[at : at + length] for at in range(0, len(tokens), length)]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.sampled_from([1, 7, 30, 50, 300]))
def test_fit_fills_rows_as_best_fit_decreasing_does(lengths, length):
    pieces = [(id, at, min(length, size - at)) for id, size in enumerate(lengths) for at in range(0, size, length)]
    rooms = []
    for _, _, size in sorted(pieces, key=lambda piece: -piece[2]):
        fitting = [at for at, room in enumerate(rooms) if room >= size]
        rooms += [] if fitting else [length]
        rooms[min(fitting, key=rooms.__getitem__, default=-1)] -= size
    rows = rows_of(packing.fit(np.arange(len(lengths)), np.array(lengths, np.uint8), length))
    assert sorted(piece for row in rows for piece in row) == pieces
    assert sorted(length - sum(piece[2] for piece in row) for row in rows) == sorted(rooms)


def test_fit_leaves_under_a_hundredth_of_padding_when_documents_are_a_fifth_of_a_row():
    lengths = np.random.default_rng(0).lognormal(5.75, 0.75, 5000).clip(8, 2048).astype(np.int64)
    rows = len(packing.fit(np.arange(5000), lengths, 2048).rows) - 1
    assert 380 < lengths.mean() < 440 and lengths.sum() / (rows * 2048) > 0.99


@pytest.mark.parametrize(
    ("pack", "fingerprint", "digest"),
    [
        ({}, "084d1e2f77ec3b7c2234008c", "f634a353fb85d6df"),
        (
            {"method": "fit", "overflow": "split", "seed": 7, "segment_ids": True},
            "72972e013b85311cb9a9f4db",
            "d0cb4496fb3794ee",
        ),
    ],
)
def test_golden_fingerprints_and_frames(tmp_path, pack, fingerprint, digest):
    documents = [[(at * 7 + token) % 1000 for token in range(at * 11 % 37 + 1)] for at in range(5000)]
    stream = Inline(None, write_megatron(tmp_path / "a", documents), stream={"pack": {"length": 32, **pack}})
    assert (stream.fingerprint, hashlib.sha256(stream.encoded(shuffle=True)).hexdigest()[:16]) == (fingerprint, digest)


@pytest.mark.parametrize("format", ["jsonl", "parquet", "arrow", "megatron", "sentences", "dataset"])
def test_every_token_comes_once_from_any_source(tmp_path, format):
    keys, table = {}, pa.table({"input_ids": DOCUMENTS, "id": range(60)})
    if format == "jsonl":
        path = write_lines(tmp_path / "a.jsonl", table.to_pylist())
    elif format == "parquet":
        pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=7)
    elif format == "arrow":
        with pa.ipc.new_file(path := tmp_path / "a.arrow", table.schema) as file:
            file.write_table(table, 9)
    elif format == "dataset":
        (tmp_path / "listed.py").write_text(f"DOCUMENTS = {DOCUMENTS}")
        path, keys = None, {"call": f"{tmp_path}/listed.py:DOCUMENTS"}
    else:
        path = write_megatron(tmp_path / "a", DOCUMENTS, "int32", 3 if format == "sentences" else None)
    stream = Inline("dataset" if keys else None, path, stream={"pack": {"length": 16, "pad": 70_000}}, **keys)
    frame = stream.frame()
    assert joined(frame, pad=70_000) == dict(enumerate(DOCUMENTS))
    assert stream.samples == -(-sum(map(len, DOCUMENTS)) // 16) and frame.header["ids"] == list(range(stream.samples))
    is_first = frame.data["position_ids"][:-1] == 0
    assert (frame.data["labels"][:-1] == np.where(is_first, -100, frame.data["input_ids"][:-1])).all()
    assert ("drops the fields id." in stream.notes) == (format in ("jsonl", "parquet", "arrow"))


def test_rows_of_one_length_and_windows_of_a_token_file(tmp_path):
    np.arange(1, 61, dtype="<u2").tofile(tmp_path / "a.bin")
    pack = {"length": 16, "field": "tokens"}
    stream = Inline("tokens", tmp_path / "a.bin", stream={"pack": pack}, dtype="uint16", length=6)
    assert joined(stream.frame()) == {id: list(range(1 + 6 * id, 7 + 6 * id)) for id in range(10)}


def test_the_seed_of_pack_shuffles_the_documents_and_an_epoch_only_the_rows(tmp_path):
    stream, other = packed(tmp_path, DOCUMENTS), packed(tmp_path, DOCUMENTS, seed=1)
    rows = stream.frame().header["documents"]
    assert rows != other.frame().header["documents"] and stream.fingerprint != other.fingerprint
    shuffled = stream.frame(shuffle=True, epoch=3)
    assert shuffled.header["documents"] == [rows[id] for id in shuffled.header["ids"]] != rows


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_fit_cuts_only_what_is_too_long_and_counts_the_loss(tmp_path, overflow):
    stream = packed(tmp_path, DOCUMENTS, method="fit", overflow=overflow)
    frame, kept = stream.frame(), {"split": 99, "truncate": 16, "drop": 0}[overflow]
    expected = {id: tokens if len(tokens) <= 16 else tokens[:kept] for id, tokens in enumerate(DOCUMENTS)}
    pieces = {id: sorted(t[at : at + 16] for at in range(0, len(t), 16)) for id, t in expected.items() if t}
    assert {id: sorted(own) for id, own in unpack(frame.data, frame.header["documents"]).items()} == pieces
    assert f"loses {sum(map(len, DOCUMENTS)) - sum(map(len, expected.values())):,} tokens" in stream.notes


def test_labels_masks_segments_and_carried_fields(tmp_path):
    rows = [
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 9], "w": [0.5, 1, 1, 2], "n": [1, 2, 3, -4]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "w": [1, 1, 3], "n": [1, 2, 3]},
        {"input_ids": [8, 9], "labels": [0, -1], "assistant_masks": [1, 1], "w": [1, 1], "n": [0, 2**40]},
    ]
    frame = packed(tmp_path, rows, method="fit", carry=["w", "n"], segment_ids=True, length=11).frame()
    assert frame.header["documents"] == [[0, 1, 2]]
    assert {name: field[0].tolist() for name, field in frame.data.items()} == {
        "input_ids": [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0, 1, 0, 1],
        "labels": [-100, -100, 3, 9, -100, -100, 7, -100, -1, -100, -100],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 3, 3, 0, 0],
        "w": [0.5, 1, 1, 2, 1, 1, 3, 1, 1, 0, 0],
        "n": [1, 2, 3, -4, 1, 2, 3, 0, 2**40, 0, 0],
    }


def test_rows_without_a_label_and_empty_documents_are_counted(tmp_path):
    rows = [{"input_ids": [1] * 12, "labels": [-100] * 5 + [1] + [-100] * 6}, {"input_ids": [], "labels": []}]
    stream = packed(tmp_path, rows, length=4)
    assert "2 of its 3 rows have no label" in stream.notes
    assert "left out 1 empty document, first sample id 1 (a.jsonl, line 2)" in stream.notes


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"input_ids": [1, -5]}, "holds -5, and a token id cannot be negative"),
        ({"input_ids": [1, 2.5]}, "holds 2.5, and needs whole numbers"),
        ({"input_ids": [1, None]}, "holds nan"),
        ({"input_ids": "some text"}, "not a list of numbers. Add a `tokenize` op"),
        ({"input_ids": [[1], [2, 3]]}, "not a flat list"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' has 1 item, and 'input_ids' has 2 tokens"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "it is padded already"),
    ],
)
def test_a_bad_document_is_named_with_its_line_or_left_out(tmp_path, row, reason):
    rows = [[1, 2, 3], row, [4]]
    with pytest.raises(ConfigError, match=rf"sample id 1 \(a.jsonl, line 2\).*{reason}.*on_error"):
        packed(tmp_path, rows)
    stream = packed(tmp_path, rows, {"on_error": "skip"})
    assert joined(stream.frame()) == {0: [1, 2, 3], 2: [4]} and reason in stream.notes
    with pytest.raises(ConfigError, match="1 bad sample, past its max_bad of 0"):
        packed(tmp_path, rows, {"on_error": "skip", "max_bad": 0})


def test_a_number_beyond_int64_is_never_stored_wrongly(tmp_path):
    pq.write_table(pa.table({"input_ids": pa.array([[1], [2**63 + 5]], pa.list_(pa.uint64()))}), tmp_path / "a.parquet")
    with pytest.raises(ConfigError, match=rf"\(a.parquet, row 1\).*holds {2**63 + 5}"):
        Inline(None, tmp_path / "a.parquet", stream={"pack": {"length": 4}})
    assert joined(packed(tmp_path, [[255, 256], [2**32, 2**62]]).frame()) == {0: [255, 256], 1: [2**32, 2**62]}


@pytest.mark.parametrize(
    ("stream", "pack", "message"),
    [
        (
            {},
            {"method": "fit"},
            r'longer than a row of 16 tokens. The first is sample id 0 \(a.jsonl, line 1\).*"split"',
        ),
        ({}, {"overflow": "drop"}, "concat cuts rows and loses nothing"),
        ({}, {"lenght": 3}, "unknown key 'lenght'. Did you mean 'length'"),
        ({}, {"length": 0}, "pack.length is 0"),
        ({}, {"carry": ["labels"]}, "pack makes itself"),
        ({}, {"field": "ids"}, "no field 'ids'.*input_ids"),
        ({"pack": 2048}, {}, "as in { length = 2048 }"),
        ({"weights": "balanced"}, {}, "weights cannot go with pack"),
        ({"ops": [{"op": "pad", "field": "input_ids"}]}, {}, r"ops\[0\] \(pad\) cannot come before pack"),
        ({"ops": [{"op": "call", "call": "copy:copy"}]}, {}, "mark it with deterministic = true"),
    ],
)
def test_refusals(tmp_path, stream, pack, message):
    with pytest.raises(ConfigError, match=message):
        packed(tmp_path, DOCUMENTS, stream, **pack)


def test_a_mix_of_packed_streams_is_a_mix_by_tokens(tmp_path):
    def child(name, documents, length=16):
        return {"source": {"path": str(write_megatron(tmp_path / name, documents))}, "pack": {"length": length}}

    others = {"long": child("long", [[1] * 400] * 8), "short": child("short", [[2] * 4] * 80)}
    frame = (stream := Inline("mix", None, others=others, streams={"long": 1, "short": 1}, samples=80)).frame()
    assert np.bincount(frame.data["input_ids"].reshape(-1)).tolist() == [0, 640, 640]
    assert [len(row) for row in frame.header["documents"]] == [
        4 if o == "short" else 1 for o in frame.header["origins"]
    ]
    assert "short: 40 of an epoch, so it repeats its 20 rows 2.00 times" in stream.plan.scan_result.summary
    with pytest.raises(ConfigError, match="same length"):
        Inline("mix", None, others=others | {"long": child("long", [[1]], 8)}, streams={"long": 1, "short": 1})


def test_a_large_plan_is_stored_and_gives_the_same_rows(tmp_path, monkeypatch):
    expected = packed(tmp_path, DOCUMENTS, method="fit", overflow="split").encoded()
    monkeypatch.setattr("batchwell_workers.pipeline.packing_scan._STORED_FROM", 1)
    assert packed(tmp_path, DOCUMENTS, method="fit", overflow="split").encoded() == expected
    monkeypatch.setattr(packing, "fit", None)
    assert packed(tmp_path, DOCUMENTS, method="fit", overflow="split").encoded() == expected


def test_megatron_pairs_by_any_of_their_names_and_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    a, b = write_megatron(tmp_path / "data/a", [[1, 2], [], [3]]), write_megatron(tmp_path / "b", [[70_000]], "int32")
    for path in (a, a.with_suffix(".idx"), a.with_suffix(""), a.parent, a.parent / "a*"):
        assert Inline(None, path).lists() == {"input_ids": [[1, 2], [], [3]]}
    stream = Inline(
        "tokens", None, stream={"source": {"type": "tokens", "path": [str(b), str(a)]}, "pack": {"length": 3}}
    )
    assert joined(stream.frame()) == {0: [70_000], 1: [1, 2], 3: [3]} and not (tmp_path / "cache").exists()
    with pytest.raises(ConfigError, match="name .*a.bin twice"):
        Inline(None, None, stream={"source": {"path": [str(a), str(a.parent)]}})


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], "One is truncated"),
        (".idx", lambda data: data[:-8], "its header promises"),
        (".idx", lambda data: data[:42] + b"\1" + data[43:], "is damaged"),
        (".idx", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_megatron_pair(tmp_path, suffix, change, message):
    path = write_megatron(tmp_path / "a", [[1, 2], [3]])
    path.with_suffix(suffix).write_bytes(change(path.with_suffix(suffix).read_bytes()))
    with pytest.raises(ConfigError, match=message):
        Inline(None, path)


def test_flatten_packed(tmp_path):
    batch = packed(tmp_path, [[1] * 5, [2] * 3, [3] * 4], length=8, method="fit").all() | {"ids": np.arange(2)}
    flat = batchwell.flatten_packed(batch)
    assert flat["input_ids"].tolist() == [[1] * 5 + [2] * 3 + [3] * 4 + [0] * 4] and flat["ids"].shape == (2,)
    assert flat["cu_seq_lens_q"].tolist() == flat["cu_seq_lens_k"].tolist() == [0, 5, 8, 12, 16]
    assert (
        flat["cu_seq_lens_q"].dtype == np.int32 and json.dumps([flat["max_length_q"], flat["max_length_k"]]) == "[5, 5]"
    )
    with pytest.raises(ConfigError, match="Set `pack`"):
        batchwell.flatten_packed({"input_ids": batch["input_ids"]})
