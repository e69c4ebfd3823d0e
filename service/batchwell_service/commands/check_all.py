"""`batchwell check --all`: make every sample once, and list the bad ones."""

import asyncio
import json
from collections.abc import Iterator

from batchwell._wire.address import Address, Position, Series
from batchwell.errors import Error, SampleError
from batchwell_service.commands.findings import Findings
from batchwell_service.engine import Engine
from batchwell_service.runtime.console import Bars
from batchwell_service.streams.probes import build_one

MAX_LISTED = 100_000
_MOST_ROWS = 4096


class _Audit:
    """Reads every sample of a stream, and collects the bad samples and the differing forms of each field."""

    def __init__(self, engine: Engine, findings: Findings, bars: Bars) -> None:
        self._engine, self._findings, self._bars, plan = engine, findings, bars, findings.stream.plan
        self._plan = plan.all_definitions[plan.audited]
        self.bad: dict[int, list[dict[str, str]]] = {}  # by offset, so that the list is in order
        self.forms: dict[str, dict[str, int]] = {}
        self.done = self.count = 0

    def stretches(self) -> Iterator[tuple[int, int]]:
        size = min(self._plan.spec.batch_size, _MOST_ROWS)
        return ((at, min(size, self._plan.members - at)) for at in range(0, self._plan.members, size))

    async def work(self, stretches: Iterator[tuple[int, int]]) -> None:
        for start, size in stretches:
            await self._read(start, size)

    async def _read(self, start: int, size: int) -> None:
        series = Series(self._plan.members, size, 0, 1, self._plan.spec.seed, False, "keep")
        try:
            found = json.loads(
                await build_one(
                    self._engine, self._findings.stream, Address(series, Position(0, start)), "json", purpose="audit"
                )
            )
        except SampleError as error:  # a sample killed its workers; bisect so that the other samples are still read
            if size > 1:
                await self._read(start, size // 2)
                await self._read(start + size // 2, size - size // 2)
                return
            found = {"bad": [{"code": error.code, "message": str(error).partition("\n")[0]}], "forms": {}}
        if found["bad"] and self.count < MAX_LISTED:
            self.bad[start] = found["bad"]
        for name, forms in found["forms"].items():
            seen = self.forms.setdefault(name, {})
            seen |= {form: id for form, id in forms.items() if form not in seen and len(seen) < 3}
        self.done, self.count = self.done + size, self.count + len(found["bad"])
        self._bars.update(f"reading all of {self._plan.name}", self.done, self._plan.members)


async def read_all(engine: Engine, findings: Findings) -> None:
    with Bars() as bars:
        audit = _Audit(engine, findings, bars)
        stretches = audit.stretches()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(2 * engine.pool.size):
                    group.create_task(audit.work(stretches))
        except* Error as errors:
            raise errors.exceptions[0] from None
    spec = findings.stream.plan.spec
    findings.read = f"all {audit.done:,} samples, {audit.count:,} bad"
    skips = spec.on_error == "skip" and audit.count <= findings.stream.max_bad
    for bad in (bad for start in sorted(audit.bad) for bad in audit.bad[start]):
        (findings.warnings if skips and bad["code"] == "sample_failed" else findings.problems).append(bad["message"])
    for name, forms in audit.forms.items():
        if len(forms) > 1:
            listed = "; ".join(f"{form} in sample {id}" for form, id in forms.items())
            what = f"field {name!r} differs" if name else "the fields differ"
            findings.problems.append(f"{what} between samples, which then cannot share a batch: {listed}.")
