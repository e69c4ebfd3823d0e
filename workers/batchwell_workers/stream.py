"""A stream in a worker: order, then source, then ops, then collation."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from batchwell.address import Address
from batchwell.errors import ConfigError, Error, RequestError, SampleError
from batchwell_workers import collate, failures, order, tree
from batchwell_workers.columns import Field
from batchwell_workers.context import Context
from batchwell_workers.fingerprint import fingerprint
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.messages import Plan
from batchwell_workers.ops import make_op
from batchwell_workers.params import show_size
from batchwell_workers.rng import COLLATE_STAGE, SOURCE_STAGE, Draws, Key, name_key
from batchwell_workers.sources import make_source
from batchwell_workers.sources.base import ColumnSource, split_rows
from batchwell_workers.spec import StreamSpec
from batchwell_workers.status import NO_SAMPLE
from batchwell_workers.usercode import Library, describe_failure

_REPLACEMENTS = 32  # tried for one bad sample
_ROWS_TO_JUDGE = 256  # before a batch is refused for its likely size
_UNREAD = object()


class Batch(NamedTuple):
    header: dict[str, Any]
    structure: Any
    fields: dict[str, Field]
    classes: list[str] | None


class Watch(NamedTuple):
    """A build's ties to whoever runs it."""

    frame_limit: int
    begin: Callable[[int], None]  # told each sample's id before it is touched; may refuse it by raising
    bad: Callable[[Error], None]  # told of each sample that is replaced


def too_large(size: int, limit: int) -> RequestError:
    return RequestError(
        f"this batch takes {show_size(size)} or more, and the limit for a frame is {show_size(limit)}, half of the "
        f'service\'s memory. Use a smaller batch_size, or set memory = "{-(-size * 2.1 // 2**20):.0f}MiB" or more.',
        "frame_too_large",
    )


@contextmanager
def _at(where: str) -> Iterator[None]:
    """Start a config error with the key that it is about."""
    try:
        yield
    except ConfigError as error:
        if str(error).startswith(where):
            raise
        raise ConfigError(f"{where}: {error}") from error.__cause__


class Stream:
    """Made in every worker. One of them calls `scan`; all of them then `open` its plan."""

    def __init__(self, name: str, spec: StreamSpec, library: Library) -> None:
        self.name, self._spec, self._key = name, spec, name_key(name)
        self._context = context = Context(library, spec.deterministic)
        self._where = where = f"streams.{name}"
        self._ops = [make_op(table, f"{where}.ops[{at}]") for at, table in enumerate(spec.ops)]
        with _at(f"{where}.source"):
            self._source = make_source(spec.source, context, f"{where}.source")
        for at, op in enumerate(self._ops):
            with _at(f"{where}.ops[{at}]"):
                op.open(context)
        with _at(f"{where}.collate"):
            self._collate = context.function(spec.collate, {}, 1) if spec.collate else None

    def scan(self, builder: IndexBuilder) -> Plan:
        with _at(f"{self._where}.source"):
            builder.survey.samples = self._source.scan(builder)
        builder.cover(str(builder.survey.samples))
        steps, code = [self._source.params, *self._ops], self._context.code
        digest = fingerprint(self.name, self._spec, steps, code, builder.digest.digest())
        return Plan(self.name, self._spec, digest, builder.survey, has_user_code=bool(code))

    def open(self, plan: Plan, index_descriptor: int) -> None:
        self._plan = plan
        with _at(f"{self._where}.source"):
            self._source.open(Index(index_descriptor, plan.survey))

    def locate(self, id: int) -> str | None:
        return self._source.locate(id)

    def build(self, address: Address, watch: Watch) -> Batch:
        series, position = address
        offsets = series.rows(position.offset)
        ids = order.ids_at(series.samples, series.seed, series.shuffle, position.epoch, offsets)
        real = max(0, min(len(offsets), series.samples - offsets.start))
        header: dict[str, Any] = {
            "type": "batch",
            "stream": self.name,
            "fingerprint": self._plan.fingerprint,
            "step": series.step_of(position),
            "epoch": position.epoch,
            "offset": position.offset,
            "next": series.after(position)._asdict(),
            "ids": ids.tolist(),
            "valid": [True] * real + [False] * (len(offsets) - real),
            "replaced": [],
        }
        samples: Sequence[Any] = [_UNREAD] * len(ids)
        if isinstance(self._source, ColumnSource):
            columns = self._source.gather(ids)
            if (size := tree.weigh(columns)) > watch.frame_limit * 8:  # ops may yet shrink it
                raise too_large(size, watch.frame_limit)
            if not self._collate and all(op.batched for op in self._ops):
                collated = collate.adopt(self._apply_to_columns(columns), header["ids"], self._spec.ragged)
                return Batch(header, *collated, self._plan.survey.classes)
            samples = split_rows(columns, len(ids))
        first = Key(series.seed, self._key, position.epoch, offsets.start % series.samples)
        rows = self._rows(header, (Key(*first[:3], offset % series.samples) for offset in offsets), samples, watch)
        watch.begin(NO_SAMPLE)
        return Batch(header, *self._collated(rows, header["ids"], first), self._plan.survey.classes)

    def _apply_to_columns(self, columns: Any) -> Any:
        for at, op in enumerate(self._ops):
            with _at(f"{self._where}.ops[{at}]"):
                columns = op.apply_batch(columns)
        return columns

    def _rows(self, header: dict[str, Any], keys: Iterator[Key], samples: Sequence[Any], watch: Watch) -> list[Any]:
        rows, size = [], 0
        for at, (id, key, sample) in enumerate(zip(header["ids"], keys, samples, strict=True)):
            try:
                row = self._row(id, key, sample, watch)
            except SampleError as error:
                if self._spec.on_error != "skip" or error.code != "sample_failed":
                    raise
                watch.bad(error)
                header["ids"][at], row = self._replace(error, id, key, watch)
                header["valid"][at] = False
                header["replaced"].append(at)
            rows.append(row)
            # Refused before the worker has filled its own memory with it.
            size += tree.weigh(row if self._collate else row.leaves)
            limit, likely = watch.frame_limit * (8 if self._collate else 1), size * len(samples) // len(rows)
            if size > limit or (len(rows) >= _ROWS_TO_JUDGE and likely > 8 * limit):
                raise too_large(likely, watch.frame_limit)
        return rows

    def _replace(self, error: SampleError, bad: int, key: Key, watch: Watch) -> tuple[int, Any]:
        for attempt in range(_REPLACEMENTS):
            id = order.replacement(self._plan.survey.samples, key.seed, bad, attempt)
            try:
                return id, self._row(id, key, _UNREAD, watch)
            except SampleError as other:
                if other.code != "sample_failed":
                    raise
                watch.bad(other)
        message = f"{_REPLACEMENTS} replacements for a bad sample were bad too. The first: {error}"
        raise SampleError(message, "too_many_bad_samples", id=error.id, file=error.file)

    def _row(self, id: int, key: Key, given: Any, watch: Watch) -> Any:
        pauses = iter(failures.PAUSES)
        while True:
            watch.begin(id)
            stage = "reading it"
            try:
                sample, given = self._read(id, key) if given is _UNREAD else given, _UNREAD
                for at, op in enumerate(self._ops):
                    stage = f"ops[{at}] ({self._spec.ops[at]['op']})"
                    sample = op(sample, self._draws(op.random, key, id, at + 1))
                stage = "serializing it"
                return tree.writable(sample) if self._collate else collate.to_row(sample, self._spec.ragged)
            except (Exception, SystemExit) as error:
                pause = next(pauses, None) if failures.may_pass(error) and not isinstance(error, Error) else None
                if pause is None:
                    raise failures.explain(error, self.name, id, self.locate(id), stage) from error
            time.sleep(pause)

    def _read(self, id: int, key: Key) -> Any:
        lines = self._ops[0].lines(self._draws(self._ops[0].random, key, id, 1)) if self._ops else None
        return self._source.read(id, self._draws(self._source.random, key, id, SOURCE_STAGE), lines)

    def _draws(self, random: bool, key: Key, id: int, stage: int) -> Draws:
        """What is not random is keyed by its id alone, so that it is the same in every epoch whatever it does."""
        return (key if random else Key(0, 0, 0, id)).draws(stage)

    def _collated(self, rows: list[Any], ids: list[int], key: Key) -> collate.Collated:
        try:
            if not self._collate:
                return collate.stack(rows, ids, self._spec.ragged)
            batch = self._collate(key.draws(COLLATE_STAGE), rows)
            if batch is None:
                raise ConfigError(f"{self._spec.collate} returned None; it must return the batch.")
            return collate.adopt(batch, ids, self._spec.ragged)
        except Error as error:
            raise type(error)(f"stream {self.name!r}: {error}", error.code) from error
        except (Exception, SystemExit) as error:
            message = f"stream {self.name!r}: collating ids {ids!s:.200} failed with {describe_failure(error)}"
            raise SampleError(message, "collate_failed") from error
