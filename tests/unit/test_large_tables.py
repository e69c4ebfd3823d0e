"""The fast ways through a table, for blocks of regular CSV rows and for short values, give what the slow ways give."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell import ConfigError
from batchwell_workers.formats.tables import delimited, regular_rows
from batchwell_workers.formats.tables.dialect import Dialect
from support.inline import Inline

TEXTS = ["cat", "日本", '"a,b"', '"say ""hi"""', '""', '"two\nlines"', '"a\r\n\r\nb"']
ODD_LINES = ["", ",", "\u3000,\x1f", "n,text", "1", "1,a,", "1,a,b", '1,5" disk', "\ufeff1,a", "1,a\x1a", "1,a\r2,b"]
FATAL_LINES = ['1,"a"b', '1,"open', "1,\udcff"]


def outcome(path, **keys):
    try:
        stream = Inline("table", path, stream={"on_error": "skip"}, **keys)
    except ConfigError as error:
        return str(error)
    return stream.fingerprint, stream.notes, stream.encoded(), list(map(str, stream.bad))


@pytest.mark.parametrize("footer", [None, 2])
@pytest.mark.parametrize("odd", ODD_LINES + FATAL_LINES)
def test_blocks_of_regular_rows_are_read_as_the_csv_module_reads_them(tmp_path, monkeypatch, odd, footer):
    draw = random.Random(ascii(odd))
    lines = [f"{at},{draw.choice(TEXTS)}" for at in range(150)]
    lines[70] = lines[-2] = odd
    text = ("\r\n" if footer else "\n").join(["n,text", *lines, ""])
    (path := tmp_path / "a.csv").write_bytes(text.encode(errors="surrogateescape"))
    monkeypatch.setattr(delimited, "BLOCK", 200)
    fast = outcome(path, footer=footer)
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "other cache"))
    monkeypatch.setattr(regular_rows, "split", lambda *arguments: None)
    assert fast == outcome(path, footer=footer)


def test_a_block_leaves_its_last_rows_and_an_open_cell():
    dialect = Dialect(",", True, None, names=["n", "text"])
    found = regular_rows.split('1,"a\nb"\n2,c\n3,d\n4,"e\n', dialect, leave=1, may_span_lines=True)
    assert [column.to_pylist() for column in found.columns] == [["1", "2"], ["a\nb", "c"]]
    assert (found.lines.tolist(), found.line_count, found.rest) == ([0, 2], 3, '3,d\n4,"e\n')


@pytest.mark.parametrize("unpack", ["1GiB", 0])
@pytest.mark.parametrize("texts", [["a", None, "", "日本"], ["a\0", "b"], ["", None], ["long" * 50, "b"]])
def test_many_texts_are_gathered_as_they_were_written(tmp_path, texts, unpack):
    rows = texts * 200
    pq.write_table(pa.table({"n": range(len(rows)), "text": rows}), tmp_path / "a.parquet", row_group_size=150)
    batch = Inline("table", tmp_path / "a.parquet", unpack=unpack).lists(shuffle=True)
    assert batch["text"] == [rows[n] for n in batch["n"]]


@pytest.mark.parametrize("lists", [[[1, 2], [], None, [3]], [[[1, 2]], [[3, 4], [5, 6]]], [[], None]])
def test_many_short_lists_are_gathered_as_they_were_written(tmp_path, lists):
    rows = [*lists * 100, lists[0] or [7]]
    pq.write_table(pa.table({"n": range(len(rows)), "ids": rows}), tmp_path / "a.parquet")
    batch = Inline("table", tmp_path / "a.parquet").lists(shuffle=True, batch_size=100)
    assert batch["ids"] == [rows[n] or [] for n in batch["n"]]
