"""A stream's plan: what one worker's scan has found, for the service and for all other workers."""

from typing import Literal

import msgspec

from batchwell._wire.history import History, Period
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.storage.index import ScanResult, to_fingerprint


class Growth(msgspec.Struct, frozen=True):
    """What every worker must know of a stream's snapshot."""

    epochs: tuple[int, ...] = (0,)  # the start of each generation
    has_removals: bool = False


class ChangeStart(msgspec.Struct, frozen=True, order=True):
    """A position from which a stream differs, and why. One position may have several of these."""

    epoch: int
    offset: int
    kind: Literal["change", "exclusion", "phase", "snapshot"]


class MixPlan(msgspec.Struct):
    """What the service needs to compare a mix's batches with its config. Children are in the order of `origins`."""

    sizes: list[int]  # the positions of each child's own epoch
    starts: list[int]  # of the phases, in positions across epochs. A mix without phases has one
    weights: list[dict[str, float]]  # for each phase, the configured shares
    quotas: list[int] = []  # without phases, each child's positions in an epoch


class Plan(msgspec.Struct):
    """The result of scanning a stream: all that a worker needs to open it."""

    name: str
    spec: StreamSpec
    fingerprint: str
    scan_result: ScanResult
    has_user_code: bool
    samples: int  # the number of positions in an epoch
    members: int  # the number of distinct samples that the stream can draw from its own source
    origins: list[str] = []  # the names of a mix's children
    bucketed_rows: int = 0  # with buckets, the rows of an epoch. For a mix, this is their mean over the epochs
    mix: MixPlan | None = None
    # For each origin, how `exclude` names the sample of a row. A packed row or a synthetic sample cannot be named.
    excluded_by: list[Literal["path", "id", None]] = []

    # Only for a stream that changes or excludes. The fields above then describe its first period.
    periods: list[Period] = []
    definitions: list["Plan"] = []
    exclusions: ScanResult | None = None
    changes: list[ChangeStart] = []

    # Only for a stream that has a snapshot.
    growth: Growth = Growth()
    whole_from: int = 0  # an epoch from which no batch needs a file that is gone
    gone_file: str | None = None  # in a definition: one without which its order cannot be planned
    snapshot: bytes = b""  # for `batchwell snapshot`: the stream's part of the file, as the scan has completed it

    @property
    def all_definitions(self) -> list["Plan"]:
        """`definitions`, or this plan itself if the stream has only one."""
        return self.definitions or [self]

    @property
    def audited(self) -> int:
        """The number of the definition that `check --all` reads: the last if the data has grown, or else the first."""
        return -1 if self.growth.epochs[1:] else 0

    @property
    def history(self) -> History:
        return History(self.periods or [Period(0, 0, self.fingerprint, self.samples)])

    @property
    def is_bucketed(self) -> bool:
        """Whether a position is a whole batch, and not one row."""
        return self.bucketed_rows > 0

    @property
    def unit(self) -> str:
        """What a position is called in messages."""
        return "batch" if self.is_bucketed else "row" if self.spec.pack else "sample"

    @property
    def is_generator(self) -> bool:
        return self.spec.kind == "generator"

    def pass_through(self, graph_fingerprint: str) -> None:
        """Add the fingerprint of the stream's graph to the stream's own.

        This is a separate step because graphs open after the scan: their nodes may use a scanned stream's ops.
        """

        def joined(fingerprint: str) -> str:
            return to_fingerprint(f"{fingerprint} {graph_fingerprint}".encode())

        self.fingerprint = joined(self.fingerprint)
        self.periods = [period._replace(fingerprint=joined(period.fingerprint)) for period in self.periods]
        self.has_user_code = True
