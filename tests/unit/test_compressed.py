"""Compressed tables and shards, and the entries that they get in the cache folder."""

import bz2
import functools
import gzip
import hashlib
import lzma
import struct
import zlib

import msgpack
import pyarrow as pa
import pytest

from batchwell import ConfigError
from batchwell_workers.storage.compressed import zstd
from support.inline import Inline
from support.shards import write_tar

SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0note"


def with_long_window(data):
    """A stream of unknown size declares the whole window, as `zstd --long=31` does in a pipe."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    packed = compressor.compress(data) + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(packed)
    return packed


def in_frames(data):
    return SKIPPABLE + zstd.compress(data[:5]) + SKIPPABLE + zstd.compress(data[5:]) + SKIPPABLE


@pytest.fixture(params=["a.csv", "a.jsonl", "a.tar"])
def plain(request, tmp_path):
    """The name and the bytes of a file whose field `cls` is 1 and then 2."""
    write_tar(tmp_path / "made", {"0.cls": b"1", "1.cls": b"2"})
    contents = {"a.csv": b"cls\n1\n2\n", "a.jsonl": b'{"cls": 1}\n{"cls": 2}\n'}
    return request.param, contents.get(request.param) or (tmp_path / "made").read_bytes()


@pytest.mark.parametrize("compress", [zstd.compress, with_long_window, in_frames])
def test_zstandard(tmp_path, plain, compress):
    name, data = plain
    (tmp_path / f"{name}.zst").write_bytes(compress(data))
    assert Inline(None, tmp_path / f"{name}.zst").lists() == Inline(None, tmp_path).lists() == {"cls": [1, 2]}


@pytest.mark.parametrize("codec", [zstd, bz2, gzip, lzma])
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:10] + bytes(len(data))])
def test_a_damaged_file_is_named(tmp_path, plain, codec, damage):
    name, data = plain
    (tmp_path / name).write_bytes(damage(codec.compress(data)))
    with pytest.raises(ConfigError, match=f"{name} is truncated or damaged"):
        Inline(None, tmp_path / name)


@pytest.mark.parametrize(
    ("suffix", "compression", "compress"),
    [
        ("", "LZ4", functools.partial(pa.compress, codec="lz4")),
        ("", "LZMA", functools.partial(lzma.compress, format=lzma.FORMAT_ALONE)),
        (".br", "Brotli", functools.partial(pa.compress, codec="brotli")),
    ],
)
def test_another_compression_is_refused_by_name(tmp_path, plain, suffix, compression, compress):
    name, data = plain
    (tmp_path / (name + suffix)).write_bytes(compress(data))
    for kind in (None, "tar" if name == "a.tar" else "table"):
        with pytest.raises(ConfigError, match=f"compressed with {compression}, which is not read"):
            Inline(kind, tmp_path / (name + suffix))


def test_text_that_is_only_named_like_a_compression_is_read(tmp_path):
    (tmp_path / "corpus.br").write_text("ger\ndemat\n")
    assert Inline("table", tmp_path / "corpus.br").lists() == {"ger": ["demat"]}


def test_a_compressed_copy_beside_its_original_is_left_out(tmp_path, plain):
    name, data = plain
    (tmp_path / name).write_bytes(data)
    (tmp_path / f"{name}.zst").write_bytes(zstd.compress(data))
    stream = Inline(None, tmp_path)
    assert stream.lists() == {"cls": [1, 2]} and f"{name}.zst" in stream.notes


def test_patterns_with_one_first_file_have_an_entry_each(tmp_path):
    for number in range(4):
        (tmp_path / f"part-{number}.csv").write_text(f"n\n{number}\n")
    first, second = (Inline("table", tmp_path / f"part-{{0,1,{last}}}.csv") for last in (2, 3))
    assert (first.lists(), second.lists()) == ({"n": [0, 1, 2]}, {"n": [0, 1, 3]})


def test_two_names_for_one_file_have_an_entry_each(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n")
    (tmp_path / "b.csv").symlink_to("a.csv")
    streams = [Inline("table", tmp_path / name) for name in ("a.csv", "b.csv")]
    assert [stream.lists() for stream in streams] == [{"n": [1]}] * 2


def write_first_release_entry(cache, path, slots, heap, record):
    """Write a table of one row as release 0.1.0 did. Its content shows whether it is what a stream then serves."""

    def digest(text):
        return hashlib.blake2b(text.encode(), digest_size=16)

    layout = msgpack.packb({"slots": slots, "notes": [], "classes": {}, "lengths": [1], "heap": len(heap)})
    content = heap + struct.pack("<2q", *record) + layout + struct.pack("<Q", len(layout))
    status = path.stat()
    origin = digest(repr([(path.name, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))])).digest()
    (entry := cache / "unpacked-v1" / digest("\0".join([str(path), "1", "table {}"])).hexdigest()).parent.mkdir()
    entry.write_bytes(content + struct.pack("<8sI16sQI", b"BWUNPACK", 1, origin, len(content), zlib.crc32(content)))


@pytest.mark.parametrize(("row", "is_reused"), [('{"n": 1, "s": "a"}', True), ('{"calls": [{"a": 1}]}', False)])
def test_an_entry_of_the_first_release_is_reused_unless_it_may_be_misread(tmp_path, monkeypatch, row, is_reused):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path))
    (path := tmp_path / "a.jsonl").write_text(row)
    kind = "text" if is_reused else "value"
    write_first_release_entry(
        tmp_path, path, [[["s"], kind, "", []]], b"\xa3old", [0, 4] if kind == "value" else [1, 3]
    )
    assert (Inline("table", path).lists() == {"s": ["old"]}) == is_reused
    assert (tmp_path / "results-v1").exists() != is_reused
