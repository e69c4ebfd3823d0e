"""The messages between the service and a worker.

Each message is a length followed by msgpack. Batches go through shared memory and never through these messages.
"""

import math
import struct
from typing import Any, Literal

import msgspec

from batchwell._wire.address import Address
from batchwell_workers.graphs.spec import NodeSpec
from batchwell_workers.order.rng import Key
from batchwell_workers.protocol.jobs import Job, JobResult, Pass
from batchwell_workers.protocol.plan import Growth, Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime.clock import Timing
from batchwell_workers.storage.index import ScanResult

Wire = dict[str, Any]  # an error in the form that Error.to_wire returns
# Why a batch is built. Only "serve" counts in the metrics and uses the sample cache. A "probe" lets the service or a
# person look at a batch. An "audit" builds no batch, but reports which of its samples are bad. Nor does a
# "lookup", which says where one sample is served, and whose format holds the question.
Purpose = Literal["serve", "probe", "audit", "lookup"]

LENGTH = struct.Struct("<I")


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Scan(_Message):
    """Asks a worker to index these streams.

    The worker replies with any number of Progress and StartPass messages, then with Failed or with an Open for all
    workers.
    """

    specs: dict[str, StreamSpec]
    usage: str  # the name of the service's record in the cache folder
    lock: bytes | None = None  # the snapshot file
    returns_snapshots: bool = False
    probes: bool = False  # whether to build a row of each definition. A reload's workers get no jobs until it is done


class PassContext(msgspec.Struct):
    """What a worker needs for any job of one pass."""

    stream: str
    spec: StreamSpec
    definition: int  # the number of the stream's definition that the pass is for
    settled: StreamSpec  # that definition's keys, with what the scan has decided about them
    scan_result: ScanResult  # as far as the scan has come
    kind: str
    budget: int
    growth: Growth


class StartPass(_Message):
    """Asks the service to share a pass among the workers. The sender does jobs too, until it gets PassEnded."""

    context: PassContext
    todo: Pass
    code: dict[str, bytes]  # the user's code as the scanning worker has read it


class DoJob(_Message):
    """Asks a worker to do one job. The worker replies with any number of Progress messages, and then with JobEnded."""

    job: Job
    waits: bool  # whether to wait if another service has taken the job
    context: PassContext | None = None  # sent with a worker's first job of a pass, like `code`
    code: dict[str, bytes] = {}


class JobEnded(_Message):
    result: JobResult
    notes: list[str] = []


class PassEnded(_Message):
    result: JobResult
    notes: list[str] = []  # of all jobs


class Progress(_Message):
    what: str
    done: int
    total: int | None


class Open(_Message):
    """Asks a worker to open the scanned streams.

    The worker replies with Opened or Failed. If one stream fails to open, the other streams still work.
    """

    plans: list[Plan]
    code: dict[str, bytes]
    code_time: float = math.inf  # when `code` was read

    def for_workers(self) -> "Open":
        """Return a copy without the lists of bad samples, which can be long, and which only the service needs."""
        replace = msgspec.structs.replace
        plans = [replace(plan, scan_result=replace(plan.scan_result, left_out=[])) for plan in self.plans]
        return replace(self, plans=plans)


class Opened(_Message):
    pass


class Build(_Message):
    """Asks a worker to build one batch. The worker replies with Built, Failed or NeedSpace.

    `offset` and `capacity` give the arena space that the service reserved from its guess of the batch's size. The
    capacity may be 0.
    """

    stream: str
    address: Address
    format: str  # how the batch is encoded
    purpose: Purpose
    offset: int
    capacity: int
    frame_limit: int
    refused: dict[int, Wire]  # errors for the samples that have killed workers, keyed by `status.mark`
    ids: bytes = b""  # the rows' members, if the trainer has given them
    part: tuple[int, int] | None = None  # to read only one part of the rows: its number, and how many there are
    parts: list[tuple[int, int]] = []  # the offset and the size in the arena of each part that has been read
    is_suspect: bool = False  # whether a worker has been lost on this batch


class Burst(_Message):
    """Asks a worker for several quick builds, and gets one Outcomes reply.

    A batch that does not fit its reserved space is dropped, and its outcome is NeedSpace.
    """

    builds: list[Build]


class Pull(_Message):
    """Asks a worker for a generator's next batch. The worker replies with NeedSpace, Finished or Failed."""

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
    """Tells the service that the reserved space was too small, and releases it. The service replies with Space."""

    size: int
    rows: int = 0


class Space(_Message):
    """Grants arena space to a worker, which replies with Built or Failed.

    If `offset` is None, the worker drops the batch and does not reply.
    """

    offset: int | None
    place: dict[str, Any] = {}  # header keys that give a generator batch's position in its stream


class Contents(msgspec.Struct, array_like=True, gc=False):
    """What a batch consists of, for the monitoring."""

    rows: dict[str, int]  # of each child of a mix
    padding: dict[str, tuple[int, int]]  # for each padded field: its items that are padding, and all its items


class Built(_Message):
    size: int
    rows: int
    bad: list[Wire]
    seconds: float = 0.0
    fields: dict[str, Any] | None = None  # set only for a generator, whose fields cannot be probed
    timing: Timing | None = None
    cache: tuple[int, int] = (0, 0)  # hits and misses
    notes: list[str] = []
    contents: Contents | None = None


class Failed(_Message):
    error: Wire
    bad: list[Wire] = []
    notes: list[str] = []  # warnings, which may explain the error


class Outcomes(_Message):
    each: list[NeedSpace | Built | Failed]


class Ask(_Message):
    """Asks the service to run a batch through its stream's graph. The service replies with Done.

    The worker has written the batch into the build's arena space, as a message of `size` bytes.
    """

    size: int


class OpenNode(_Message):
    """Asks a worker to open a graph's node.

    The worker replies with NodeOpened or Failed. After Failed, each Run tries to open the node again.
    """

    graph: str
    name: str
    spec: NodeSpec
    stream: StreamSpec | None  # the stream whose ops the node applies
    message_limit: int
    code: dict[str, bytes]
    digest: str = ""  # the digest that the node's first worker computed


class NodeOpened(_Message):
    digest: str
    code: dict[str, bytes]
    inputs: list[dict[str, Any]]  # the model's inputs, as the Open Inference Protocol lists them
    outputs: list[dict[str, Any]]


class Payload(msgspec.Struct, array_like=True, gc=False):
    """A request or a node's output. Its bytes are in `data`, or else at `offset` in the graph's arena."""

    form: str
    size: int
    data: bytes | None = None
    offset: int = 0
    room: int = 0  # the number of bytes leased at `offset`
    holders: int = 1
    detail: Any = None  # extra information that the reader of `form` needs


class Task(msgspec.Struct, array_like=True, gc=False):
    """One request for one node to process."""

    inputs: list[Payload]
    form: str  # the output's form; empty if the output goes to other nodes
    detail: Any  # extra information that the writer of `form` needs
    place: Key | None  # the random key, if the request is a stream's batch
    offset: int = 0
    room: int = 0
    envelope: bytes | None = None  # from the `Done` of the node that read the inference request


class Run(_Message):
    """Asks a node's worker to run some tasks.

    The worker replies with Ran. The service may send more Run messages before that, and the replies come in order.
    """

    number: int
    tasks: list[Task]


class Done(_Message, gc=False):
    output: Payload | None = None
    error: Wire | None = None
    envelope: bytes | None = None  # an inference request's options for its response; the service only forwards them


class Ran(_Message):
    """The results of a Run. An empty `each` means that the tasks failed together and the culprit is unknown."""

    each: list[Done]
    seconds: float


def generator_place(step: int, offset: int, rows: int) -> dict[str, Any]:
    """Return the header keys that give a generator batch's position in its stream."""
    return {"step": step, "epoch": 0, "offset": offset, "next": {"epoch": 0, "offset": offset + rows}}


Opening = Scan | DoJob | PassEnded | Open | OpenNode
Work = Build | Burst | Pull | Space | Done | Run
ToWorker = Opening | Work
Outcome = NeedSpace | Built | Finished | Failed | Outcomes | Ask | Ran
FromWorker = Progress | StartPass | JobEnded | Open | Opened | NodeOpened | Outcome

_ENCODER = msgspec.msgpack.Encoder()


def pack(message: ToWorker | FromWorker) -> bytes:
    payload = _ENCODER.encode(message)
    return LENGTH.pack(len(payload)) + payload


def frame_limit(memory: int) -> int:
    """Return the largest allowed frame: half of `memory`, so that one frame can be built while another is sent."""
    return memory // 2
