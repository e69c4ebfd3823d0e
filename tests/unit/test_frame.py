import contextlib
import io
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell import ProtocolError
from batchwell._loader.presenter import Presenter
from batchwell._wire.address import Address, Position, Series
from batchwell._wire.batch import accept
from batchwell._wire.frame import DTYPES, pack_head, read_frame
from batchwell._wire.history import History, Period
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.collate import stack, to_row
from batchwell_workers.batches.encode import encode
from support.service import frames

ADDRESS = Address(Series(10, 2, 0, 1, 0, False, "keep"), Position(0, 0))
HISTORY = History([Period(0, 0, "f", ADDRESS.series.samples)])
HEADER = {"type": "batch", "fingerprint": "f", "epoch": 0, "offset": 0, "ids": [0, 1], "valid": [True, True]}


def encoded(samples, ragged=()):
    rows = [to_row(sample, ragged) for sample in samples]
    frame = encode(Batch(HEADER, *stack(rows, range(len(rows)), ragged), None), "frame")
    out = np.full(frame.size, 0xAB, np.uint8)
    frame.write(out)
    return out.tobytes()


def read(data, **options):
    file = io.BytesIO(data)

    def read_into(view):
        if file.readinto(view) < len(view):
            raise EOFError

    return read_frame(read_into, **options)


def present(data):
    presenter = Presenter("numpy", False, None, None, False)
    return presenter(presenter.stage().convert(accept(read(data), HISTORY, ADDRESS)))


GOOD = encoded([{"a": np.arange(5), "b": (np.ones((n, 2)), "text")} for n in (1, 2)], ["b/0"])


@given(
    st.lists(st.tuples(st.sampled_from(sorted(set(DTYPES) - {"bfloat16"})), st.lists(st.integers(0, 4), max_size=3)))
)
def test_any_arrays_come_back_as_they_went(kinds):
    samples = [
        {
            f"f{at}": np.random.default_rng(row).integers(0, 9, shape).astype(dtype)
            for at, (dtype, shape) in enumerate(kinds)
        }
        for row in range(2)
    ]
    data = encoded(samples)
    (independent,), ours = frames(data), present(data)
    for name in samples[0]:
        expected = np.stack([sample[name] for sample in samples])
        np.testing.assert_array_equal(ours[name], expected, strict=True)
        np.testing.assert_array_equal(independent.data[name], expected, strict=True)
        assert ours[name].flags.writeable


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(0, 320), st.integers(0, 255)), min_size=1, max_size=4), st.integers(0, 2000))
def test_mutated_bytes_give_a_batch_or_a_protocol_error(changes, length):
    data = bytearray(GOOD)
    for at, byte in changes:
        data[at % len(data)] = byte
    with contextlib.suppress(ProtocolError, EOFError):
        assert present(bytes(data[:length])) is not None


junk = st.recursive(
    st.none() | st.integers(-5, 2**63) | st.text(max_size=2) | st.sampled_from(["a", "int64", "O", "object"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "shape", "a"]), inner),
)


@settings(max_examples=600)
@given(st.sampled_from(["arrays", "values", "structure", "ids", "name", "dtype", "shape", "shapes", "offset"]), junk)
def test_mutated_headers_give_a_batch_or_a_protocol_error(key, value):
    (frame,) = frames(GOOD)
    header, size = frame.header, struct.unpack_from("<Q", GOOD, 8)[0]
    (header if key in ("arrays", "values", "structure", "ids") else header["arrays"][0])[key] = value
    with contextlib.suppress(ProtocolError):
        assert present(pack_head(header, size) + GOOD[-size:]) is not None


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (struct.pack("<4sIQ", b"BWL1", 2**32 - 1, 0), "limit"),
        (struct.pack("<4sIQ", b"BWL1", 8, 2**60), "limit"),
        (pack_head({"type": "batch", "arrays": []}, 2**30), "claims"),
        (
            pack_head({"type": "batch", "arrays": [{"name": "a", "dtype": "O", "shape": [1], "offset": 0}]}, 8),
            "malformed",
        ),
        (b"<html><body>Bad gateway", "expected a batchwell frame"),
    ],
)
def test_a_bad_frame_is_refused_without_allocating_for_it(data, complaint):
    tracemalloc.start()
    with pytest.raises(ProtocolError, match=complaint):
        read(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_unknown_types_and_keys_are_ignored():
    assert read(pack_head({"type": "news", "arrays": 5}, 3) + b"abc").size == 67
    header = msgpack.unpackb(GOOD[16 : 16 + struct.unpack_from("<I", GOOD, 4)[0]]) | {"later": 1}
    size = struct.unpack_from("<Q", GOOD, 8)[0]
    assert present(pack_head(header, size) + GOOD[-size:])["b"][1] == ["text", "text"]


def test_a_batch_for_another_address_is_never_handed_on():
    with pytest.raises(ProtocolError, match="asked for"):
        accept(read(GOOD), HISTORY, ADDRESS._replace(position=Position(0, 2)))


def test_a_small_field_does_not_keep_a_large_one_alive():
    batch = present(encoded([{"image": np.zeros(10_000), "label": 1}] * 2))
    assert batch["label"].base is None


def test_a_group_above_the_limit_is_refused():
    head = io.BytesIO(pack_head({"type": "group"}, 4 << 20))
    with pytest.raises(ProtocolError, match="group of frames claims"):
        read_frame(head.readinto, may_be_wrapped=True)
