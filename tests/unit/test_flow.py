"""A graph's decisions and its codecs, without processes."""

import io
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from batchwell._wire.message import pack_message, unpack_message
from batchwell.errors import Error, NodeError, ProtocolError, RequestError
from batchwell_service.graphs.flow import Delivery, Flow
from batchwell_workers.graphs import inference
from batchwell_workers.graphs.forms import READERS
from batchwell_workers.graphs.spec import GraphSpec, NodeSpec
from batchwell_workers.protocol.messages import Payload
from support.service import Frame


def random_graph(chance):
    nodes = {}
    for at in range(count := chance.randint(1, 7)):
        unfollowed = [name for name in nodes if not any(name in node.after for node in nodes.values())]
        after = unfollowed if at == count - 1 else chance.sample(list(nodes), chance.randint(0, min(at, 2)))
        limits = {"queue": chance.randint(1, 4), "max_batch": chance.randint(1, 3), "workers": chance.randint(1, 3)}
        nodes[f"n{at}"] = NodeSpec(call="a.py:f", after=after, max_wait=chance.choice([0, 5]), **limits)
    return GraphSpec(nodes=nodes, memory="64KiB")


@given(st.integers(0, 2**32))
def test_any_graph_ends_every_request_once_within_its_bounds(seed):
    chance, now = random.Random(seed), 0.0
    flow, running, outcomes, left, seen = Flow(random_graph(chance)), [], {}, set(), set()

    def payload(id):
        size = chance.choice([10, 30_000])
        return flow.memory.hold(Payload("own", size, None, *flow.memory.lease(size), detail=id))

    def finish(id):
        return lambda outcome: outcomes.__setitem__(id, outcomes.get(id, ()) + (outcome,))  # noqa: RUF005

    admitted = 0
    while admitted < 40 or flow.requests or running:
        if admitted < 40 and chance.random() < 0.5 and not (flow.full_entry() or flow.memory.is_over):
            flow.admit(payload(admitted := admitted + 1), Delivery(), finish(admitted), now)
        if flow.requests and chance.random() < 0.02:
            flow.leave(request := chance.choice(list(flow.requests.values())))
            left.add(request.id)
        is_due = False
        for channel in reversed(flow.channels.values()):
            assert (
                sum(bool(item.inputs) and not (item.is_running or item.failures) for item in channel.items.values())
                <= channel.spec.queue
            )
            while sum(other is channel for other, _ in running) < channel.spec.workers and (
                items := flow.take(channel, now)
            ):
                if not isinstance(items, list):
                    is_due = True
                    break
                assert len(items) <= channel.spec.max_batch
                running.append((channel, items))
                for item in items:
                    flow.begin(channel, item)
                    assert [part.detail for part in item.inputs.values()] == [item.request.id] * len(channel.sources)
                    key = (channel.name, item.request.id, item.failures)
                    assert key not in seen
                    seen.add(key)
        assert running or is_due or not flow.requests, "deadlock"
        now += 1
        if running and chance.random() < 0.7:
            channel, items = running.pop(chance.randrange(len(running)))
            for item in items:
                if chance.random() < 0.05:
                    flow.fail(channel, item, NodeError(str(item.request.id)), 1)
                else:
                    flow.succeed(channel, item, payload(item.request.id), now)
    assert set(outcomes) == set(range(1, 41)) - left
    assert all((int(str(got)) if isinstance(got, Error) else got.detail) == id for id, (got,) in outcomes.items())
    assert flow.memory.held == 0 and flow.memory.lease(flow.memory.size).size
    assert not any(c.items or c.ready or c.line or c.placed for c in flow.channels.values())


def same(a, b):
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()) and b.flags.writeable
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    return type(a) is type(b) and (len(a) == len(b) and all(map(same, a, b)) if isinstance(a, list) else a == b)


arrays = hnp.arrays(
    st.sampled_from(["?", "u1", "i8", "f2", "f8"]), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
)
keys = st.sampled_from(["a", "b", "a/b", "a/0", "", "é", 0, "0"])
plain = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary()
)
trees = st.recursive(
    plain | arrays, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8
)


@given(st.dictionaries(keys, trees))
def test_a_message_comes_back_as_it_went(message):
    data = pack_message(message).join()
    assert Frame(io.BytesIO(data).read).type == "message" and same(message, unpack_message(data))


@given(st.data())
def test_a_damaged_request_is_refused_or_read(data):
    form = data.draw(st.sampled_from(["frame", "inference"]))
    message = {"x": np.arange(6).reshape(2, 3), "t": ["a", "b"]}
    packed, length = (pack_message(message), 0) if form == "frame" else inference.write_request(message, [], True)
    body = bytearray(packed.join())
    for _ in range(2):
        body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(READERS[form](bytes(body), length), dict)
    except RequestError as error:
        assert error.status == 400


def test_a_frame_must_be_whole_and_alone():
    data = pack_message({"x": np.ones(3)}).join()
    for wrong in (data[:-1], data + b"\0"):
        with pytest.raises(ProtocolError):
            unpack_message(wrong)


@given(st.dictionaries(st.sampled_from("abc"), arrays, min_size=1), st.booleans())
def test_tensors_come_back_from_the_inference_protocol(tensors, binary):
    tensors = tensors if binary else {name: np.nan_to_num(array)[...] for name, array in tensors.items()}
    packed, length = inference.write_request(tensors, [], binary)
    assert same(tensors, inference.read_request(packed.join(), length or packed.size))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([1.5], "i8"), ([256], "u1"), ([-1], "u8"), ([1e39], "f4"), (["1"], "f4"), ([2], "?"), ([1], "O")],
)
def test_no_number_is_changed_to_fit_a_model(value, dtype):
    with pytest.raises(ValueError, match="it holds"):
        inference.exactly(value, np.dtype(dtype))


@pytest.mark.parametrize("body", [b"{}", b'{"outputs": [{"name": "y"}]}'])
def test_a_model_servers_malformed_answer_is_explained(body):
    with pytest.raises(RequestError, match="not the Open Inference Protocol's JSON"):
        inference.read_response(body, len(body))
