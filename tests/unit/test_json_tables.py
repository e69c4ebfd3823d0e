"""JSON tables. The right value is always that of `json.loads`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell import ConfigError, SampleError
from support.inline import Inline

SKIP = {"on_error": "skip"}
RECORDS = [{"n": 1, "s": "a"}, {"n": 2, "s": "b"}, {"n": 3, "s": "c"}]
COLUMNS = {"n": [1, 2, 3], "s": ["a", "b", "c"]}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "values",
    [
        [{"city": "Oslo", "n": 1}, {"to": "x"}],
        [[{"city": "Oslo", "n": 1}], [{"to": "x"}, {}]],
        [[{"n": 1}], [{"n": 2.5}]],
        [[{"a": 1, "b": 2}], [{"b": 3, "a": 4}]],
        [[{"role": "user", "content": "hi"}], [{"role": "user", "content": [{"type": "text"}], "calls": None}]],
        [[[1], [2.5, 3]], []],
        ["text", [{"type": "image"}], None],
        [{}, {}],
    ],
)
def test_a_value_that_is_served_whole_is_as_it_was_written(tmp_path, values):
    path = write_lines(tmp_path / "a.jsonl", [{"args": value} for value in values])
    for ops in ([], [{"op": "call", "call": "copy:copy"}]):  # by columns, and by rows
        assert json.dumps(Inline("table", path, ops).all()["args"]) == json.dumps(values)


_leaves = st.none() | st.booleans() | st.integers(-5, 5) | st.sampled_from([0.5, 2.0, "", "é"])
_values = st.recursive(
    _leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner)
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), _values), min_size=1, max_size=4))
def test_any_objects_in_a_list_are_served_as_written(tmp_path, objects):
    path = write_lines(tmp_path / "a.jsonl", [{"calls": [each]} for each in objects])
    assert json.dumps(Inline("table", path).all()["calls"]) == json.dumps([[each] for each in objects])


def test_the_notes_name_the_type_that_splits_an_object_or_keeps_it_whole(tmp_path):
    differing = write_lines(tmp_path / "a.jsonl", [{"x": {"a": "p"}}, {"x": {"b": "q"}}])
    assert 'types = { "x" = "fields" }' in Inline("table", differing).notes
    assert Inline("table", differing, types={"x": "fields"}).lists() == {"x/a": ["p", None], "x/b": [None, "q"]}
    optional = write_lines(tmp_path / "b.jsonl", [{"x": {"a": 1, "b": 2}}, {"x": {"a": 3}}])
    assert 'types = { "x" = "json" }' in Inline("table", optional).notes
    assert Inline("table", optional, types={"x": "json"}).lists() == {"x": [{"a": 1, "b": 2}, {"a": 3}]}


def test_a_record_keeps_its_fields_round_a_member_that_is_whole(tmp_path):
    rows = [{"tool": {"name": "f", "args": {"n": 1}}}, {"tool": {"name": "g", "args": {"to": "x"}}}]
    stream = Inline("table", write_lines(tmp_path / "a.jsonl", rows))
    assert stream.lists() == {"tool/name": ["f", "g"], "tool/args": [{"n": 1}, {"to": "x"}]}


def test_what_a_frame_cannot_carry_is_json_text(tmp_path):
    values = [[{"n": 2**70}], json.loads("[" * 40 + "]" * 40)]
    stream = Inline("table", write_lines(tmp_path / "a.jsonl", [dict(zip("ab", values, strict=True))]))
    assert [json.loads(rows[0]) for rows in stream.lists().values()] == values and "'b' is text" in stream.notes


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "key"), [({"version": 1, "data": RECORDS}, "data"), ({"a": [], "b": {"rows": RECORDS}}, "b/rows")]
)
def test_samples_inside_a_wrapper(tmp_path, document, key, indent):
    (path := tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    with pytest.raises(ConfigError, match=f'records = "{key}"'):
        Inline(None, path)
    assert Inline(None, path, records=key).lists() == COLUMNS
    assert Inline(None, path, records=False).samples == 1
    with pytest.raises(ConfigError, match=f"no array of objects at records = 'rows'.*{key}"):
        Inline(None, path, records="rows")


def test_a_table_that_is_written_by_columns_is_not_one_sample(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(COLUMNS))
    with pytest.raises(ConfigError, match='orient="records"'):
        Inline(None, path)


def test_several_files_of_one_object_are_samples_with_a_warning(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"data": RECORDS}))
    stream = Inline("table", tmp_path / "*.json")
    assert stream.lists() == {"data": [RECORDS] * 2} and 'records = "data"' in stream.notes
    assert not Inline("table", tmp_path / "*.json", records=False).notes
    assert Inline("table", write_lines(tmp_path / "lines.json", RECORDS)).lists() == COLUMNS


BROKEN = {
    "cut.jsonl": (b'{"n": 9, "s": "x', "is not JSON"),
    "surrogate.jsonl": (b'{"n": 9, "s": "\\ud83d"}', "lone surrogate"),
    "bytes.jsonl": (b'{"n": 9, "s": "\xe9"}', "is not UTF-8"),
    "number.jsonl": (b"5", "one JSON object"),
    "short.csv": (b"9", "has 1 cell,"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_line_is_a_bad_sample_and_the_rest_is_served(tmp_path, name):
    line, reason = BROKEN[name]
    good = [b"n,s", b"1,a", b"2,b"] if name.endswith("csv") else [b"", b'{"n":1,"s":"a"}', b'{"n":2,"s":"b"}']
    (tmp_path / f"0{name}").write_bytes(b"\n".join(good))
    (tmp_path / f"1{name}").write_bytes(b"\n".join([*good, line, *good[1:], line]))
    stream = Inline("table", tmp_path, stream=SKIP)
    frame = stream.frame()
    assert frame.header["replaced"] == [4, 7] and frame.data["n"].dtype == "int64"
    assert frame.data["n"][frame.header["valid"]].tolist() == [1, 2] * 3
    assert stream.lists(batch_size=2, offset=5) == {"n": [1, 2], "s": ["a", "b"]}
    assert isinstance(stream.bad[0], SampleError) and f"line 4 of {tmp_path}/1{name}" in str(stream.bad[0])
    assert "2 rows cannot be read" in stream.notes
    with pytest.raises(ConfigError, match=f'line 4 of .*{reason}.*on_error = "skip"'):
        Inline("table", tmp_path)


def test_a_surrogate_in_a_column_that_is_left_out_does_no_harm(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"n": 1, "s": "\ud83d"}])
    assert Inline("table", path, fields=["n"]).lists() == {"n": [1]}


def test_a_file_in_another_format_is_not_skipped_line_by_line(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"n": 1}\n' + json.dumps(RECORDS[0], indent=2))
    with pytest.raises(ConfigError, match="4 rows cannot be read, which is too many.*line 2"):
        Inline("table", path, stream=SKIP)


def test_numbers_that_other_loaders_round_or_retype(tmp_path):
    rows = [{"whole": 1.0, "exact": 0.7, "id": 2**53 + 1}, {"whole": 2.0, "exact": 0.3, "id": None}]
    (path := tmp_path / "a.json").write_text(json.dumps({"data": rows}))
    stream = Inline(None, path, records="data")
    assert stream.lists() == {"whole": [1, 2], "exact": [0.7, 0.3], "id": [str(2**53 + 1), None]}
    assert stream.all()["whole"].dtype == "float64" and "too long for float64" in stream.notes


def test_a_question_mark_in_a_local_name_does_not_hide_the_format(tmp_path):
    write_lines(tmp_path / "why?.jsonl", [{"text": "a"}, {"text": "b"}, {"text": "c"}])
    assert Inline("table", tmp_path).lists() == {"text": ["a", "b", "c"]}
