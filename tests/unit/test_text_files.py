"""A folder of text files as a source of documents."""

import pytest

from batchwell import ConfigError, SampleError
from support.inline import Inline

TEXT = "Grüße\nline two\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_each_file_is_a_document_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "sub").mkdir()
    for name in ("10.txt", "9.md", "sub/a.TXT"):
        (tmp_path / name).write_text(TEXT, encoding, newline=ending)
    assert Inline(None, tmp_path).lists() == {"text": [TEXT] * 3, "path": ["9.md", "10.txt", "sub/a.TXT"]}


def test_a_legacy_encoding_must_be_named(tmp_path):
    (tmp_path / "a.txt").write_text(f"first\n{TEXT}", "cp1252")
    with pytest.raises(SampleError, match=r'\(a.txt\).*line 2 is not UTF-8.*encoding = "cp1252"'):
        Inline(None, tmp_path).all()
    assert Inline(None, tmp_path, encoding="cp1252").lists()["text"] == [f"first\n{TEXT}"]


def test_a_readme_beside_unknown_data_is_no_data_set(tmp_path):
    for name in ("README.md", "a.xyz"):
        (tmp_path / name).write_text("words")
    with pytest.raises(ConfigError, match="holds only"):
        Inline(None, tmp_path)
