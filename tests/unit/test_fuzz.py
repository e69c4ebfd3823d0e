"""The parsers that we wrote, on damaged and made-up input: a right result or a clear error, and nothing else.

`pytest tests/unit/test_fuzz.py --hypothesis-profile long` runs them for longer, with new draws.
"""

import contextlib
import csv
import io
import subprocess
import tarfile

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from batchwell import ConfigError, ProtocolError, RequestError, SampleError, StreamChanged
from batchwell._wire.address import MAX_POSITION, Series
from batchwell._wire.message import pack_message, unpack_message
from batchwell_service.http import query
from batchwell_service.streams.served_stream import ServedStream
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.storage import layout, listing
from batchwell_workers.storage.index import ScanResult
from support.inline import Inline


def damaged(data, places=None):
    """`data` with a few bytes changed, and perhaps cut short."""

    def apply(changes, length):
        copy = bytearray(data)
        for at, byte in changes:
            copy[at] = byte
        return bytes(copy[:length])

    byte = st.integers(0, 255) | st.sampled_from(b"\0\x80\xff0127 /xLKS")
    changes = st.lists(st.tuples(st.sampled_from(places or range(len(data))), byte), max_size=6)
    return st.builds(apply, changes, st.just(len(data)) | st.integers(0, len(data)))


def text_of(*parts, size=12):
    return st.lists(st.sampled_from(parts), max_size=size).map("".join)


@given(damaged(bytes(pack_message({"x": np.ones((2, 3), "f4"), "in": {"r": [np.ones(2), "t"]}, "n": 1}).join())))
def test_frames(data):
    with contextlib.suppress(ProtocolError):
        assert isinstance(unpack_message(data), dict)


KEYS = (*query.ADDRESS, *query.START_AND_STOP)
NUMBERS = st.sampled_from([0, 1, 2, 7, 103, 2**20, 2**53 - 1, 2**64, -1]).map(str)


@given(
    st.dictionaries(
        st.sampled_from(KEYS), NUMBERS | st.sampled_from(["true", "drop", "pad", ""]) | st.text(), max_size=4
    )
)
def test_queries(parameters):
    plan = Plan("s", StreamSpec(source={"type": "images"}), "0", ScanResult(), False, 103, 103)
    try:
        address_range = query.Query(parameters.items(), KEYS).address_range(stream := ServedStream(plan), False)
    except (ConfigError, RequestError, StreamChanged):
        return
    for _, (series, position) in zip(range(3), address_range.addresses(stream), strict=False):
        assert isinstance(series, Series) and series.rank < series.world_size and series.has_step(position.offset)
        assert position.offset < 103 and position.epoch * 103 + position.offset < MAX_POSITION


@given(text_of(",", ";", "\t", '"', "\n", "\r\n", "a", "b", "1", "2.5", " ", "sep=", "\ufeff", "\0", "é", "-", size=30))
@example(text=', "')
def test_any_text_as_csv(tmp_path, text):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    with contextlib.suppress(ConfigError):
        stream = Inline("table", path)
        assert {len(column) for column in stream.all().values()} == {stream.samples}


@given(
    st.lists(text_of(",", ";", "\t", '"', "\n", "x", " ", "|", size=5), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_csv_from_pythons_writer_is_read_back_or_refused(tmp_path, cells, separator):
    cells = [f"w{cell}w" for cell in cells]
    with open(path := tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(cells)])
    with contextlib.suppress(ConfigError):
        assert Inline("table", path).lists() == {"id": list(range(len(cells))), "text": cells}


@given(text_of("{", "}", ",", "..", "0", "09", "9" * 18, "a", "/", "*", "[", "]", "?"))
def test_any_pattern(pattern):
    for path in (f"/nowhere/{pattern}", f"https://host/{pattern}"):
        base, rest = layout.split_pattern(path)
        assert path.startswith(base) and path.endswith(rest)
    with contextlib.suppress(ConfigError):
        assert isinstance(next(listing.expand(pattern)), str)


# Ends of unequal padding, as in {1..010}, are left out: bash pads to the wider, and we to the first.


_ENDS = st.integers(0, 11)
# Ends of unequal padding, as in {1..010}, are left out: bash pads to the wider, and we to the first.
_RANGES = st.builds("{{{0:0{2}}..{1:0{2}}}}".format, _ENDS, _ENDS, st.integers(1, 3))


@given(st.lists(_RANGES | st.sampled_from(["{a,b}", "{,x}"]), max_size=2).map("".join))
def test_braces_expand_as_in_bash(pattern):
    with contextlib.suppress(ConfigError):
        ours = list(listing.expand(f"s{pattern}"))
        assert ours == subprocess.check_output(["bash", "-c", f"echo s{pattern}"], text=True).split()


def _shard():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name in ("0.bin", "é" * 60 + ".bin", "2.bin"):
            member = tarfile.TarInfo(name)
            member.size = 3
            archive.addfile(member, io.BytesIO(b"abc"))
    return file.getvalue()[: 10 * 512]


def _with_checksums(data):
    """Otherwise nearly every change would be caught by its header's checksum."""
    data = bytearray(data)
    for at in (at for at in (0, 1024, 2048, 3072) if at + 512 <= len(data)):
        data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
    return bytes(data)


_FIELDS = [start + at for start in (0, 1024, 2048, 3072) for at in (0, 1, 2, 124, 125, 133, 134, 156, 157)]


@given(damaged(_shard(), [*_FIELDS, *range(1536, 1550)]).map(_with_checksums))
@example(data=_with_checksums(_shard()[:1148] + b"\x80" + _shard()[1149:]))  # a size of 2^87 bytes
def test_tar_indexes(tmp_path, data):
    (path := tmp_path / "a.tar").write_bytes(data)
    with contextlib.suppress(ConfigError, SampleError):
        ours = [cell for column in Inline("tar", path).all().values() for cell in column if isinstance(cell, bytes)]
        with tarfile.open(path) as archive:
            theirs = [file.read() for file in map(archive.extractfile, archive) if file]
        assert set(ours) <= set(theirs)
