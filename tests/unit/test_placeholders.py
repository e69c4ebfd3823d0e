"""Files that stand in for data that was never downloaded."""

import numpy as np
import pytest

from batchwell import ConfigError
from batchwell_service.config.target import read_target
from batchwell_workers.storage.placeholders import describe
from support.inline import Inline

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 123456\n"
DVC = b"outs:\n- md5: " + b"a3" * 16 + b"\n  size: 1234\n  hash: md5\n  path: train.csv\n"
ANNEXED = ".git/annex/objects/Xk/2p/SHA256E-s12--ab.csv/SHA256E-s12--ab.csv"
PLACEHOLDERS = [
    (LFS, "Git LFS pointer.*git lfs pull"),
    (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
    (b"/annex/objects/SHA256E-s12--ab.csv\n", "git-annex pointer.*git annex get"),
    (f"../{ANNEXED}".encode(), "git-annex pointer"),
    (DVC, "DVC pointer.*dvc pull"),
    (b"md5: 12\nfrozen: true\ndeps:\n- path: a\n" + DVC.replace(b"\n", b"\r\n"), "DVC pointer"),
    (b"\n\n<!DOCTYPE html>\n<html><title>Google Drive - Virus scan warning</title></html>", "HTML page"),
    (b"<html>\r\n<head><title>404 Not Found</title></head></html>", "HTML page"),
    (b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>AccessDenied</Code></Error>', "XML error"),
    (b"404: Not Found", "error message"),
    (b"Entry not found", "error message"),
]
SOURCES = {
    "train.bin": {"dtype": "uint16", "length": 2},
    **{f"train.{suffix}": {} for suffix in ("csv", "jsonl", "csv.gz", "parquet", "npy", "npz", "h5", "tar", "mp4")},
}


@pytest.mark.parametrize(("content", "complaint"), PLACEHOLDERS)
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_refuses_a_placeholder(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{name} is .*{complaint}") as refusal:
        Inline(None, tmp_path / name, **SOURCES[name])
    assert "never downloaded" in str(refusal.value)


@pytest.mark.parametrize(
    "head",
    [b"", b"version,url\n1,a\n", b"html\n<html></html>\n", b"404,1\n", b"outs: 3\n", b"<mediawiki>", b"Not Found,n\n"],
)
def test_data_that_resembles_a_placeholder_is_none(head):
    assert describe(head) is None


def test_one_pointer_among_many_files_is_found(tmp_path):
    for number in range(100):
        np.arange(8, dtype=np.uint16).tofile(tmp_path / f"{number}.bin")
    (tmp_path / "41.bin").write_bytes(LFS)
    with pytest.raises(ConfigError, match="41.bin is a Git LFS pointer"):
        Inline("tokens", tmp_path, dtype="uint16", length=2)


def test_a_file_that_git_annex_or_dvc_has_not_fetched_is_named(tmp_path):
    for folder in ("annex", "dvc"):
        (tmp_path / folder).mkdir()
    (tmp_path / "annex" / "train.csv").symlink_to(ANNEXED)
    (tmp_path / "dvc" / "train.csv.dvc").write_bytes(DVC)
    for folder, fix in (("annex", "git annex get"), ("dvc", "dvc pull")):
        for path in ("", "train.csv", "{train,test}.csv"):
            for kind in ("table", None):
                with pytest.raises(ConfigError, match=f"train.csv .*never downloaded.*{fix}"):
                    Inline(kind, tmp_path / folder / path)
        with pytest.raises(ConfigError, match=fix):
            read_target(str(tmp_path / folder / "train.csv"))
    (tmp_path / "dvc" / "more.csv").write_text("x\n1\n")
    assert "train.csv is missing" in Inline("table", tmp_path / "dvc").notes
    (tmp_path / "dvc" / "train.csv").write_text("x\n2\n")
    assert "missing" not in Inline("table", tmp_path / "dvc").notes
