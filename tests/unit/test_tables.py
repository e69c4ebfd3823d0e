import datetime
import decimal
import gzip
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell import ConfigError, SampleError, StreamChanged
from support.inline import Inline, photo, save

CLEAN = "name,mass,year\nAnn,1.5,2007\nBø,1200.25,2008\nCy,NA,2009\n"
ROWS = {"name": ["Ann", "Bø", "Cy"], "mass": [1.5, 1200.25, None], "year": [2007, 2008, 2009]}
both_budgets = pytest.mark.parametrize("unpack", ["1GiB", 0])


@pytest.fixture
def table(tmp_path):
    def open_table(content, name="a.csv", **keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Inline("table", tmp_path / name, **keys)

    return open_table


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n") + "\x1a",
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace("1200.25", "1.200,25").replace("1.5", "1,5"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Field notes\nBy hand\n\n" + CLEAN,
        "Field notes,,\n,,\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("Cy", "name,mass,year\nCy"),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
    ids=range(19),
)
def test_a_csv_as_people_save_it_reads_as_the_clean_one(table, content):
    stream = table(content)
    assert stream.lists() == ROWS and stream.all()["year"].dtype == np.int64


@pytest.mark.parametrize(
    ("content", "complaint", "keys", "rows"),
    [
        (CLEAN.encode("cp1252"), "line 3 .* not UTF-8.*cp1252", {"encoding": "cp1252"}, ROWS),
        ("a;b\n1,234;x\n", "'a' is ambiguous: '1,234' in line 2", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ("a;b\n1.234;x\n", "'a' is ambiguous", {"decimal": ","}, {"a": [1234], "b": ["x"]}),
        ('a,b\n"1,5",x\n', "'a' is ambiguous", {"types": {"a": "text"}}, {"a": ["1,5"], "b": ["x"]}),
        ("1,2.5\n3,4.5\n", "looks like data", {"header": ["a", "b"]}, {"a": [1, 3], "b": [2.5, 4.5]}),
        ("Notes\na,b\nx,y\n", "skip_rows = 1", {"skip_rows": 1}, {"a": ["x"], "b": ["y"]}),
        ('a,b\n"x,1\ny,2\n', "line 2 .* quote that is not closed", {"quotes": False}, {"a": ['"x', "y"], "b": [1, 2]}),
        (CLEAN + "Total,1201.75,\n", "line 5 .* row of totals", {"footer": 1}, ROWS),
        (CLEAN.replace("Ann", ",kg,AD\nAnn"), "line 2 .* subheader = 1", {"subheader": 1}, ROWS),
        ("Who,What,When\n" + CLEAN, "line 2 .* skip_rows = 1", {"skip_rows": 1}, ROWS),
        ('a\tb\n"x\t1\ny"\t2\n', "line 2 .* whole rows", {"quotes": False}, {"a": ['"x', 'y"'], "b": [1, 2]}),
        ('a,b\n"x\\"y",1\n', "set `escape`", {"escape": "\\"}, {"a": ['x"y'], "b": [1]}),
        ("a\tb\n8,20\t1.234\n", "'b' is ambiguous", {"types": {"a": "text"}}, {"a": ["8,20"], "b": [1.234]}),
        ("a.jpg,cat\nb.jpg,dog\n", "like data", {"header": ["f", "c"]}, {"f": ["a.jpg", "b.jpg"], "c": ["cat", "dog"]}),
        ("a,a,b\n1,2,3\n", "two columns named 'a'", {"fields": {"c": "b"}}, {"c": [3]}),
    ],
    ids=range(15),
)
def test_an_ambiguous_file_is_refused_with_the_key_that_settles_it(table, content, complaint, keys, rows):
    with pytest.raises(ConfigError, match=complaint):
        table(content)
    assert table(content, **keys).lists() == rows


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", CLEAN + "Di,3", "line 5 of .*a.csv has 2 cells"),
        ("a.csv", CLEAN + "Di, Jr,3,2010\n", "line 5 .* lacks its quotes"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "a,b\n", "has no rows"),
        ("a.csv", b"PK\x03\x04xx", "Excel"),
        ("a.csv", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "line 2 of .*a.jsonl is not JSON"),
        ("a.jsonl", '{"a": 1}\n5\n', "line 2 .* one JSON object"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "line 1 .* nested too deeply"),
        ("a.parquet", "PAR1 and no more", "a.parquet is truncated"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused_with_its_line(table, name, content, complaint):
    with pytest.raises(ConfigError, match=complaint):
        table(content, name)


def test_a_column_that_is_empty_in_every_row_is_missing(table):
    stream = table("n,gap,file\n1,,1.png\n2, ,2.png\n")
    assert stream.lists() == {"n": [1, 2], "gap": [None, None], "file": ["1.png", "2.png"]}
    assert stream.notes == "column 'gap' is empty in every row, and is served as NaN. `fields` can leave it out."
    assert table("n,gap\n1,\n", types={"gap": "text"}).lists()["gap"] == [""]


def test_text_is_kept_as_typed(table):
    stream = table(
        'word,zip,note,id,ok\nnull,007,"a\nb",12345678901234567890,TRUE\nNA,10, x ,1,false\n,3,"""",2,true\n'
    )
    assert stream.lists() == {
        "word": ["null", "NA", ""],
        "zip": ["007", "10", "3"],
        "note": ["a\nb", " x ", '"'],
        "id": ["12345678901234567890", "1", "2"],
        "ok": [True, False, True],
    }
    assert "'007' in line 2" in stream.notes and "too long" in stream.notes
    keys = {"missing": ["?"], "types": {"n": "number"}}
    assert table("n,s\n007,?\n?,NA\n", **keys).lists() == {"n": [7, None], "s": [None, "NA"]}
    assert table('a\tb\n"Hi" she said\t1\n', "a.tsv").lists()["a"] == ['"Hi" she said']


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_one_type_for_the_whole_column_however_late_it_shows(table, name):
    count, nothing = 150_000, "" if name == "a.csv" else None
    rows = [(at, nothing, at) for at in range(count)] + [(1.5, "late", "x")]
    if name == "a.csv":
        stream = table("n,s,m\n" + "".join(f"{n},{s},{m}\n" for n, s, m in rows), name)
    else:
        stream = table("".join(json.dumps({"n": n, "s": s, "m": m}) + "\n" for n, s, m in rows), name)
    assert stream.lists(batch_size=2, offset=count - 1) == {
        "n": [count - 1, 1.5],
        "s": [nothing, "late"],
        "m": ["149999", "x"],
    }
    assert stream.all(batch_size=1)["n"].dtype == np.float64 and "'m' is text" in stream.notes


def test_json_lines_and_a_json_array(table):
    rows = [
        {"ids": [1, 2], "xy": [0.5, 1], "who": {"age": 3, "tags": ["a"]}, "day": "2020-01-01"},
        {"ids": [], "xy": [2, 3], "who": {"tags": []}, "day": "2020-01-02", "more": float("nan")},
    ]
    expected = {"ids": [[1, 2], []], "xy": [[0.5, 1], [2, 3]], "who/age": [3, None], "who/tags": [["a"], []]}
    expected |= {"day": ["2020-01-01", "2020-01-02"], "more": [None, None]}
    lines = table("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), "a.jsonl")
    assert lines.lists() == table(json.dumps(rows, indent=2), "a.json").lists() == expected
    assert lines.all()["xy"].shape == (2, 2) and lines.all()["ids"][1].dtype == np.int64


@both_budgets
def test_parquet_types(tmp_path, unpack):
    columns = {
        "small": pa.array([1, 2, 3], pa.int8()),
        "holes": [1, None, 3],
        "huge": [2**62, None, 1],
        "flag": [True, None, False],
        "when": pa.array([5, None, 7], pa.timestamp("ms")),
        "day": [datetime.date(1970, 1, 2)] * 3,
        "price": [decimal.Decimal("1.25"), None, decimal.Decimal("2.50")],
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "blob": [b"\0", b"", None],
        "boxes": [[[1.0, 2.0]], None, [[3.0, 4.0], [5.0, 6.0]]],
        "fixed": pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
        "uneven": [[[1], [2, 3]], [], None],
        "people": [[{"a": 1}], [], [{"a": None}]],
        "nothing": [None] * 3,
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    stream = Inline("table", tmp_path / "a.parquet", unpack=unpack)
    expected = pa.table(columns).to_pydict() | {
        "huge": [str(2**62), None, "1"],
        "when": [5, -(2**63), 7],
        "day": [1] * 3,
    }
    expected["boxes"][1] = []
    assert stream.lists() == expected
    assert (stream.all()["small"].dtype, stream.all()["fixed"].dtype) == (np.int8, np.float32)
    assert all(f"'{name}'" in stream.notes for name in ("holes", "huge", "flag", "when", "price", "boxes", "uneven"))
    by_row = Inline(
        "table", tmp_path / "a.parquet", [{"op": "flip", "field": "boxes", "p": 0}], fields=["boxes", "people"]
    )
    assert by_row.lists(batch_size=1) == {"boxes": [[[1, 2]]], "people": [[{"a": 1}]]}


def test_many_row_groups_and_files_give_equal_bytes_within_and_beyond_the_budget(tmp_path):
    for year, start in ((2020, 0), (2021, 500)):
        ids = np.arange(start, start + 500)
        columns = {
            "n": ids.astype("i4" if start else "i8"),
            "s": [f"é{n}" for n in ids],
            "l": [[n] * (n % 3) for n in ids],
        }
        (tmp_path / f"year={year}").mkdir()
        pq.write_table(pa.table(columns), tmp_path / f"year={year}" / "part.parquet", row_group_size=37)
    within, beyond = Inline("table", tmp_path), Inline("table", tmp_path, unpack=100)
    assert within.encoded(shuffle=True) == beyond.encoded(shuffle=True) and "read by chunk" in beyond.notes
    ids, rows = within.frame(shuffle=True).header["ids"], within.lists(shuffle=True)
    assert rows == {
        "n": ids,
        "s": [f"é{n}" for n in ids],
        "l": [[n] * (n % 3) for n in ids],
        "year": [2020 + n // 500 for n in ids],
    }
    os.utime(tmp_path / "year=2020" / "part.parquet", (1, 1))
    assert within.lists(shuffle=True) == rows


def test_far_dates_from_spark_do_not_wrap_round(tmp_path):
    when = pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us"))
    pq.write_table(pa.table({"when": when}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    stream = Inline("table", tmp_path / "a.parquet")
    assert stream.lists()["when"] == when.cast("int64").to_pylist() and "timestamp[us]" in stream.notes


def test_files_must_share_their_columns(table, tmp_path):
    table("a,b\n1,x\n", "1.csv")
    table("b;a\ny;2.5\n", "2.csv")
    assert Inline("table", tmp_path).lists() == {"a": [1, 2.5], "b": ["x", "y"]}
    table("a,c\n3,z\n", "3.csv")
    with pytest.raises(ConfigError, match="3.csv differ in their columns: only one has 'b'"):
        Inline("table", tmp_path / "*.csv")
    assert Inline("table", tmp_path / "*.csv", fields=["a"]).lists() == {"a": [1, 2.5, 3]}


def test_a_second_start_reads_no_table_and_an_edit_is_seen(table, tmp_path, monkeypatch):
    first = table("Title\n" + CLEAN)
    with monkeypatch.context() as patch:
        patch.setattr("batchwell_workers.formats.tables.files.TableFiles", None)
        again = Inline("table", tmp_path / "a.csv")
    assert (again.lists(), again.notes, again.fingerprint) == (ROWS, first.notes, first.fingerprint)
    assert table("Title\n" + CLEAN.replace("2007", "1999")).lists()["year"][0] == 1999
    assert first.lists() == ROWS


def test_a_small_table_needs_no_cache_folder(table, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    stream = table(CLEAN)
    assert stream.lists() == ROWS and "BATCHWELL_CACHE_DIR" in stream.notes


def test_a_column_of_image_paths(table, tmp_path):
    save(tmp_path / "photos" / "é.png", photo())
    content, keys = (
        "file,label\né.png,3\ngone.png,4\n",
        {"fields": {"image": "file", "label": "label"}, "images": ["image"]},
    )
    with pytest.raises(ConfigError, match="row 0 names 'é.png'.*Set `root`"):
        table(content, **keys)
    stream = table(content, root=str(tmp_path / "photos"), **keys)
    assert (stream.all(batch_size=1)["image"][0] == photo()).all() and "row 1 names 'gone.png'" in stream.notes
    with pytest.raises(SampleError, match=r"id 1 \(gone.png\)"):
        stream.all()
    save(tmp_path / "photos" / "é.png", photo(seed=1))
    with pytest.raises(StreamChanged, match="é.png"):
        stream.all(batch_size=1)


def test_parquet_folders_as_other_tools_leave_them(tmp_path):
    def write(name, kind, classes):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        tensors = pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.int8(), [2, 1]), pa.array([[1, 2]], pa.list_(pa.int8(), 2))
        )
        features = json.dumps({"info": {"features": {"y": {"_type": "ClassLabel", "names": classes}}}})
        pq.write_table(
            pa.table({"x": tensors, "kind": kind, "y": [0]}, metadata={"huggingface": features}), tmp_path / name
        )

    write("0.parquet", pa.array(["a"]).dictionary_encode(), ["cat"])
    write("1.parquet", ["b"], ["dog"])
    write("_temporary/2.parquet", ["c"], ["dog"])
    with pytest.raises(ConfigError, match="number the classes of 'y' differently"):
        Inline("table", tmp_path)
    stream = Inline("table", tmp_path, fields=["x", "kind"])
    assert (stream.lists(), stream.classes) == ({"x": [[[1], [2]]] * 2, "kind": ["a", "b"]}, None)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ConfigError, match="Delta"):
        Inline("table", tmp_path)


def test_a_split_is_named_by_the_outermost_part_and_what_has_none_is_mentioned(tmp_path):
    (tmp_path / "train").mkdir()
    for at, name in enumerate(["train/blood_test.csv", "trainset.csv", "testset.csv", "more.csv"]):
        (tmp_path / name).write_text(f"n\n{at}\n")
    stream = Inline("table", tmp_path, split="train")
    assert stream.lists() == {"n": [0, 1]} and "more.csv" in stream.notes


def test_a_sample_without_a_label_is_no_class_of_its_own(tmp_path):
    (tmp_path / "a.csv").write_text("n,label\n-999.0,a\n1,\n2,b\n")
    stream = Inline("table", tmp_path / "a.csv", stream={"weights": "balanced", "samples": 4}, missing=["-999"])
    assert stream.lists() == {"n": [None, None, 2, 2], "label": ["a", "a", "b", "b"]} and "1 sample has" in stream.notes
