"""One worker's part of a generator stream. It groups the samples that user code yields into batches."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec

from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import Batch, Legend
from batchwell_workers.order.rng import SOURCE_STAGE, Key, name_key
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.collator import Collator
from batchwell_workers.pipeline.fingerprint import fingerprint
from batchwell_workers.pipeline.protocols import BuildHooks
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.messages import Pull
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.status import NO_SAMPLE
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library

_END = object()


class GeneratorParams(msgspec.Struct, frozen=True):
    call: str
    args: dict[str, Any] = {}
    batched: bool = False
    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None


class GeneratorStream:
    def __init__(self, name: str, spec: StreamSpec, library: Library) -> None:
        self.name, self._spec, self._context = name, spec, Context(library, spec)
        self._params = parse(spec.source, GeneratorParams, f"streams.{name}.source", also=["type"])
        self._steps = Steps(name, spec, self._context)
        self._collator = Collator(name, spec, self._steps)
        with failures.at(f"streams.{name}.source"):
            self._function = self._context.function(self._params.call, self._params.args, 2)
        self._samples: Iterator[Any] | None = None
        self._count = 0

    def scan(self, index: IndexBuilder) -> Plan:
        self._steps.scan(index)
        digest = fingerprint(self.name, self._spec, self._params, self._steps, self._context.code, index)
        return Plan(self.name, self._spec, digest, index.scan_result, True, 0, 0)

    def open(self, plan: Plan, index_descriptor: int) -> Self:
        self.plan = plan
        self._steps.attach(Index(index_descriptor, plan.scan_result))
        self._steps.inherit(())
        return self

    def adopt(self, plan: Plan) -> None:
        self.plan = plan

    def pull(self, pull: Pull, hooks: BuildHooks) -> Batch | None:
        """Return the next batch, or None when the generator has finished.

        The header lacks the batch's position in the stream, which the service assigns across all workers.
        """
        first = Key(self._spec.seed, name_key(self.name), pull.worker, self._count)
        self._samples = self._samples or self._run(pull, first)
        rows: list[Any] = []
        ids, size = [], 0
        while len(rows) < pull.batch_size:
            id, trace = self._count * pull.workers + pull.worker, SampleTrace()
            hooks.begin(id)
            clock.switch("read")
            try:
                if (sample := next(self._samples, _END)) is _END:
                    break
                sample = self._steps.apply(sample, first._replace(offset=self._count), id, trace)
                rows.append(self._collator.to_row(sample, trace))
            except (Exception, SystemExit) as error:
                raise failures.explain(error, self.name, id, None, trace.stage, tries=1) from error
            ids.append(id)
            self._count += 1
            if (size := size + self._collator.weigh(rows[-1])) > hooks.frame_limit:
                raise failures.too_large(size * pull.batch_size // len(rows), hooks.frame_limit)
        hooks.begin(NO_SAMPLE)
        real = len(rows)
        if not real or (real < pull.batch_size and pull.last == "drop"):
            return None
        count = pull.batch_size if pull.last == "pad" else real
        rows, ids = (list(itertools.islice(itertools.cycle(part), count)) for part in (rows, ids))
        header = {
            "type": "batch",
            "stream": self.name,
            "fingerprint": self.plan.fingerprint,
            "run": pull.run,
            "ids": ids,
        }
        header |= {"valid": [at < real for at in range(count)], "replaced": []}
        return Batch(header, *self._collator.from_rows(rows, ids, first), Legend())

    def _run(self, pull: Pull, key: Key) -> Iterator[Any]:
        made = self._function(key.draws(SOURCE_STAGE), pull.worker, pull.workers)
        if not isinstance(made, Iterable) or isinstance(made, Mapping | str | bytes) or inspect.isasyncgen(made):
            raise ConfigError(f"{self._params.call} returned a {type(made).__name__}; it must yield samples.")
        for sample in made:
            if sample is None:
                raise ValueError(f"{self._params.call} yielded None instead of a sample")
            yield from _split(tree.private_copy(sample)) if self._params.batched else [tree.private_copy(sample)]


def _split(batch: Any) -> list[Any]:
    if isinstance(batch, list) and any(getattr(part, "ndim", 0) > 0 for part in batch):
        raise ConfigError(
            "a yielded list of arrays may be fields or rows. Yield a tuple or a dict of fields, or one array."
        )
    return _rows(batch, tree.LONE)


def _rows(node: Any, name: str) -> list[Any]:
    if isinstance(node, Mapping | tuple) and node:
        keys = list(node) if isinstance(node, Mapping) else range(len(node))
        columns = [_rows(node[key], str(key)) for key in keys]
        if len(set(map(len, columns))) > 1:
            lengths = ", ".join(f"{key}: {len(column)}" for key, column in zip(keys, columns, strict=True))
            raise ValueError(f"the fields of a yielded batch differ in length ({lengths})")
        return [
            dict(zip(keys, row, strict=True)) if isinstance(node, Mapping) else row
            for row in zip(*columns, strict=True)
        ]
    if not (isinstance(node, list) or getattr(node, "ndim", 0) > 0):
        raise ConfigError(f"batched is true, but the yielded {name!r} is {node!r:.40}, which has no rows to split.")
    return list(node)
