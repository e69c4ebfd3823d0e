"""What the service and a worker say to each other: a length, then msgpack. Batches never pass this way."""

import struct
from typing import Any

import msgspec

from batchwell.address import Address
from batchwell_workers.index import Survey
from batchwell_workers.spec import StreamSpec

Wire = dict[str, Any]  # an error, as Error.to_wire gives it

LENGTH = struct.Struct("<I")


class Descriptors(msgspec.Struct):
    """The files that a worker inherits."""

    channel: int
    lifeline: int
    status: int
    arena: int
    index: int
    parcel: int | None


class Plan(msgspec.Struct):
    """A scanned stream."""

    name: str
    spec: StreamSpec
    fingerprint: str
    survey: Survey
    has_user_code: bool
    samples: int  # of an epoch; 0 for a generator
    members: int  # different samples of its own source that it can draw
    origins: list[str] = []  # a mix's children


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


class Opened(_Message):
    pass


class Build(_Message):
    """Answered by Built, Failed or NeedSpace. The space is the service's guess, and may be none."""

    stream: str
    address: Address
    format: str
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


class Failed(_Message):
    error: Wire
    bad: list[Wire] = []


class Outcomes(_Message):
    each: list[NeedSpace | Built | Failed]


def generator_place(step: int, offset: int, rows: int) -> dict[str, Any]:
    return {"step": step, "epoch": 0, "offset": offset, "next": {"epoch": 0, "offset": offset + rows}}


PROBES = ("fields", "digests", "audit")  # formats that the service asks for itself: nobody's batch

ToWorker = Scan | Open | Build | Burst | Pull | Space
Outcome = NeedSpace | Built | Finished | Failed | Outcomes
FromWorker = Progress | Open | Opened | Outcome

_ENCODER = msgspec.msgpack.Encoder()


def pack(message: ToWorker | FromWorker) -> bytes:
    payload = _ENCODER.encode(message)
    return LENGTH.pack(len(payload)) + payload


def frame_limit(memory: int) -> int:
    """Half, so that one frame can be built while another is sent."""
    return memory // 2
