"""What the service and a worker say to each other: a length, then msgpack. Batches never pass this way."""

import math
import struct
from typing import Any, Literal

import msgspec

from batchwell._wire.address import Address
from batchwell_workers.graphs.spec import NodeSpec
from batchwell_workers.order.rng import Key
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime.clock import Timing
from batchwell_workers.storage.index import ScanResult, to_fingerprint

Wire = dict[str, Any]  # an error, as Error.to_wire gives it
# Why a batch is built. Only "serve" counts in the metrics and uses the sample cache. A "probe" lets the service or a
# person look at a batch. An "audit" builds no batch, but reports which of its samples are bad.
Purpose = Literal["serve", "probe", "audit"]

LENGTH = struct.Struct("<I")


class Descriptors(msgspec.Struct):
    """The files that a worker inherits."""

    channel: int
    lifeline: int
    status: int
    arena: int
    index: int | None
    pickled_objects: int | None
    cache: int | None


class Plan(msgspec.Struct):
    """A scanned stream."""

    name: str
    spec: StreamSpec
    fingerprint: str
    scan_result: ScanResult
    has_user_code: bool
    samples: int  # that have an address in each epoch
    members: int  # different samples of its own source that it can draw
    origins: list[str] = []  # a mix's children

    @property
    def is_generator(self) -> bool:
        return self.spec.kind == "generator"

    def pass_through(self, graph_fingerprint: str) -> None:
        """A graph is opened after the scan, since its nodes may want a scanned stream's ops."""
        self.fingerprint = to_fingerprint(f"{self.fingerprint} {graph_fingerprint}".encode())
        self.has_user_code = True


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Scan(_Message):
    """Index these streams. Answered by any number of Progress, then Open (for all workers) or Failed."""

    specs: dict[str, StreamSpec]


class Progress(_Message):
    what: str
    done: int
    total: int | None


class Open(_Message):
    """Get ready to build. Answered by Opened or Failed; after Failed, the other streams still work."""

    plans: list[Plan]
    code: dict[str, bytes]
    code_time: float = math.inf  # when it was read


class Opened(_Message):
    pass


class Build(_Message):
    """Answered by Built, Failed or NeedSpace. The space is the service's guess, and may be none."""

    stream: str
    address: Address
    format: str  # how the batch is encoded
    purpose: Purpose
    offset: int
    capacity: int
    frame_limit: int
    refused: dict[int, Wire]  # by mark: samples that have killed workers


class Burst(_Message):
    """Several brief builds, answered together by Outcomes. One that does not fit its space is dropped."""

    builds: list[Build]


class Pull(_Message):
    """For a generator's next batch. Answered by NeedSpace, Finished or Failed."""

    stream: str
    worker: int
    workers: int
    batch_size: int
    last: str
    run: str
    frame_limit: int


class Finished(_Message):
    pass


class NeedSpace(_Message):
    """The guess was too small, and is given back. Answered by Space."""

    size: int
    rows: int = 0


class Space(_Message):
    """Answered by Built or Failed. With no offset, the worker drops the batch and says nothing."""

    offset: int | None
    place: dict[str, Any] = {}  # of a generator's batch among all of them, as keys of its header


class Built(_Message):
    size: int
    bad: list[Wire]
    seconds: float = 0.0
    fields: dict[str, Any] | None = None  # of a generator, which cannot be probed
    timing: Timing | None = None
    cache: tuple[int, int] = (0, 0)  # hits and misses
    notes: list[str] = []


class Failed(_Message):
    error: Wire
    bad: list[Wire] = []
    notes: list[str] = []  # which may explain the error


class Outcomes(_Message):
    each: list[NeedSpace | Built | Failed]


class Ask(_Message):
    """The build's space holds its batch as a message, for its stream's graph. Answered by Done."""

    size: int


class OpenNode(_Message):
    """Get ready to run a graph's node. Answered by NodeOpened or Failed; after Failed, each Run tries again."""

    graph: str
    name: str
    spec: NodeSpec
    stream: StreamSpec | None  # whose ops it applies
    message_limit: int
    code: dict[str, bytes]
    digest: str = ""  # that the node's first worker found


class NodeOpened(_Message):
    digest: str
    code: dict[str, bytes]
    inputs: list[dict[str, Any]]  # of a model, as the Open Inference Protocol lists them
    outputs: list[dict[str, Any]]


class Payload(msgspec.Struct, array_like=True, gc=False):
    """A request, or a node's output: in `data`, or else at `offset` in the graph's arena."""

    form: str
    size: int
    data: bytes | None = None
    offset: int = 0
    room: int = 0  # leased at `offset`
    holders: int = 1
    detail: Any = None  # what its form needs to be read


class Task(msgspec.Struct, array_like=True, gc=False):
    """One request at one node."""

    inputs: list[Payload]
    form: str  # of the output; empty if that goes to other nodes
    detail: Any  # what that form needs to be written
    place: Key | None  # of a stream's batch, whose draws it keys
    offset: int = 0
    room: int = 0
    envelope: bytes | None = None  # from the `Done` of the node that read the inference request


class Run(_Message):
    """Answered by Ran. More may be sent before that, and they are answered in order."""

    number: int
    tasks: list[Task]


class Done(_Message, gc=False):
    output: Payload | None = None
    error: Wire | None = None
    envelope: bytes | None = None  # of an inference request: what it asks of its answer. The service only passes it on


class Ran(_Message):
    """With nothing in `each`, the tasks failed together, and it is not known by whose fault."""

    each: list[Done]
    seconds: float


def generator_place(step: int, offset: int, rows: int) -> dict[str, Any]:
    return {"step": step, "epoch": 0, "offset": offset, "next": {"epoch": 0, "offset": offset + rows}}


Opening = Scan | Open | OpenNode
Work = Build | Burst | Pull | Space | Done | Run
ToWorker = Opening | Work
Outcome = NeedSpace | Built | Finished | Failed | Outcomes | Ask | Ran
FromWorker = Progress | Open | Opened | NodeOpened | Outcome

_ENCODER = msgspec.msgpack.Encoder()


def pack(message: ToWorker | FromWorker) -> bytes:
    payload = _ENCODER.encode(message)
    return LENGTH.pack(len(payload)) + payload


def frame_limit(memory: int) -> int:
    """Half, so that one frame can be built while another is sent."""
    return memory // 2
