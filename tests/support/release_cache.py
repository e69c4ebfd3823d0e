"""A cache folder as a release writes it, with each kind of entry that a source behind a URL can have.

The key of an entry for a local file holds the file's absolute path and its change time, which no checkout can repeat.
So these sources lie in fsspec's file system in memory, where a file has the same URL and version on every machine.
"""

import contextlib
import gzip
import os
from unittest import mock

import fsspec

from batchwell_workers.storage.cache_usage import read_record
from support.documents import write_lines
from support.histories import opened
from support.release_project import document, write_pictures
from support.release_vectors import rows_of
from support.shards import write_tar

_URL = "memory://released"
_DOCUMENTS = {"type": "table", "path": f"{_URL}/documents.jsonl"}
STREAMS = {
    "an unpacked table": {"source": {"type": "table", "path": f"{_URL}/rows.csv"}},
    "tokens and a packing plan": {"source": _DOCUMENTS, "pack": {"length": 9, "method": "fit"}},
    "tokens with labels": {
        "source": {"type": "table", "path": f"{_URL}/labelled.jsonl"},
        "pack": {"length": 9, "carry": ["weight"]},
    },
    "lengths": {"source": _DOCUMENTS, "buckets": {"by": "input_ids", "budget": 20}},
    "hashes": {"source": _DOCUMENTS, "subset": "0%:70%", "subset_by": "group"},
    "a filter's verdicts": {"source": _DOCUMENTS, "filter": "PROJECT/own.py:keep"},
    "image sizes": {
        "source": {"type": "images", "path": f"{_URL}/pictures"},
        "ops": [{"op": "fit_bucket"}, {"op": "select", "fields": ["path"]}],
        "buckets": {"by": "aspect", "size": 8, "multiple": 2, "rows": 3},
    },
    "an unpacked shard and its index": {"source": {"type": "tar", "path": f"{_URL}/shard.tar.gz"}},
}


def _write_sources(folder):
    write_pictures(folder / "pictures")
    write_lines(folder / "documents.jsonl", documents := [document(x) for x in range(12)])
    labelled = (each | {"labels": each["input_ids"], "weight": [0.5] * len(each["input_ids"])} for each in documents)
    write_lines(folder / "labelled.jsonl", labelled)
    (folder / "rows.csv").write_text("n,s\n" + "".join(f"{at}.5,né {at}\n" for at in range(9)), "utf-8")
    write_tar(plain := folder / "shard.tar", {f"{at}.cls": b"%d" % at for at in range(4)})
    (folder / "shard.tar.gz").write_bytes(gzip.compress(plain.read_bytes(), mtime=0))
    plain.unlink()


@contextlib.contextmanager
def using(release, cache):
    """Put a release's sources in memory, and make `cache` the cache folder."""
    memory, folder = fsspec.filesystem("memory"), release / "cached"
    memory.pipe({f"{_URL}/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*.*")})
    try:
        # The record of a use names the working folder.
        with mock.patch.dict(os.environ, BATCHWELL_CACHE_DIR=str(cache)), contextlib.chdir("/"):
            yield
    finally:
        memory.rm(_URL, recursive=True)


def read(release, stream):
    """Open a stream. Return its fingerprint and first rows, and the entries of the cache that it uses."""
    if "filter" in stream:
        stream = stream | {"filter": stream["filter"].replace("PROJECT", str(release / "project"))}
    # Only the plan of many documents is stored. With labels, its key holds the cache folder's own path.
    smallest = 50_000 if "carry" in stream.get("pack", {}) else 1
    with mock.patch("batchwell_workers.pipeline.packing_scan._STORED_FROM", smallest):
        inline = opened({"test": stream})
    frame = inline.frame(shuffle=True)
    used = {entry for _, entries in read_record(inline.usage._path) for entry in entries}
    inline.usage.release()
    return {"fingerprint": inline.fingerprint, "rows": rows_of(frame.data), "entries": sorted(used)}


def record(release):
    """Write the sources and the cache folder. Returns the JSON files' contents, by name."""
    _write_sources(release / "cached")
    with using(release, release / "cache"):
        found = [{"holds": name, "stream": stream, **read(release, stream)} for name, stream in STREAMS.items()]
    for lock in (release / "cache").rglob("*.lock"):
        lock.unlink()
    return {"cache.json": found}
