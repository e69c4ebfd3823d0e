"""A list of ops that run one after another: a stream's own, or those of one of its outputs."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from batchwell import parcel
from batchwell.errors import ConfigError
from batchwell.frame import Array
from batchwell_workers import failures
from batchwell_workers.batches import tree
from batchwell_workers.batches.collate import Look
from batchwell_workers.clock import clock
from batchwell_workers.context import Context
from batchwell_workers.ops import make_op
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.call import Call
from batchwell_workers.ops.color import Bgr, ColorJitter, Gray
from batchwell_workers.ops.fields import Rename, Select
from batchwell_workers.ops.hull import HullMask
from batchwell_workers.ops.numbers import Cast, ChannelsFirst, Normalize
from batchwell_workers.rng import Draws, Key, name_key


class Trail:
    """The stage that a sample has reached, for the message if it fails there."""

    stage = "reading it"


def draws_for(random: bool, key: Key, id: int, stage: int) -> Draws:
    """What is not random is keyed by its id alone, so that it is the same in every epoch whatever it does."""
    return (key if random else Key(0, 0, 0, id)).draws(stage)


def _title(table: Mapping[str, Any]) -> str:
    return str(table.get("call", table["op"])).rpartition("/")[2].removeprefix(f"{parcel.MODULE}:")


def _reversed(pixels: Array) -> Array:
    return pixels[..., ::-1]


class Chain:
    def __init__(self, tables: list[Any], stream: str, label: str = "ops", first_stage: int = 1) -> None:
        self._places = [f"{stream}.{label}[{at}]" for at in range(len(tables))]
        self.ops = [make_op(table, place) for table, place in zip(tables, self._places, strict=True)]
        self.named = [
            (f"{label} {table['op']}".removeprefix("ops "), op) for table, op in zip(tables, self.ops, strict=True)
        ]
        self._stages = [f"{label}[{at}] ({table['op']})" for at, table in enumerate(tables)]
        self._timed = [f"{label}[{at}] {_title(table)}" for at, table in enumerate(tables)]
        self._first_stage = first_stage

    def open(self, context: Context, looks: Mapping[str, Look]) -> None:
        """`looks` are those of the fields that arrive."""
        self.looks = dict(looks)
        for op, place in zip(self.ops, self._places, strict=True):
            with failures.at(place):
                vars(op)["window"] = context.window
                op.open(context)
                self._track(op)
            if isinstance(op, Rename):  # what follows an image goes on following it under another name
                context = copy.copy(context)
                renamed = {op.renamed(name) or name: kind for name, kind in context.annotations.items()}
                context.annotations = {**context.annotations, **renamed}
                context.annotated = op.renamed(context.annotated) or context.annotated
        self.context = context

    def _track(self, op: Op) -> None:
        look = self.looks.get(getattr(op, "field", ""), Look())
        if isinstance(op, Gray | ColorJitter) and look.is_bgr:
            raise ConfigError("it expects RGB. Put bgr after it.")
        if isinstance(op, Normalize | Bgr):
            undo = op.undo if isinstance(op, Normalize) else _reversed
            self.looks[op.field] = Look(look.kind, (undo, *look.undo), look.is_bgr != isinstance(op, Bgr))
        elif isinstance(op, Rename):
            self.looks |= {new: self.looks.pop(old) for old, new in op.fields.items() if old in self.looks}
        elif isinstance(op, HullMask):
            self.looks[op.mask] = Look("mask")

    def renamed(self, ragged: Collection[str]) -> set[str]:
        names = set(ragged)
        for op in self.ops:
            names = set(filter(None, map(op.renamed, names)))
        return names

    def draws(self, at: int, key: Key, id: int) -> Draws:
        return draws_for(self.ops[at].random, key, id, (self._first_stage + at) % 2**64)

    def apply(self, sample: Any, key: Key, id: int, trail: Trail, start: int = 0, stop: int | None = None) -> Any:
        for at, op in enumerate(self.ops[start:stop], start):
            trail.stage = self._stages[at]
            clock.switch(self._timed[at])
            sample = self._acting(op, sample)(sample, self.draws(at, key, id))
        return sample

    def _acting(self, op: Op, sample: Any) -> Op:
        return op

    def apply_batch(self, columns: Any) -> Any:
        for op, place, stage in zip(self.ops, self._places, self._timed, strict=True):
            clock.switch(stage)
            with failures.at(place):
                columns = op.apply_batch(columns)
        return columns


class Output(Chain):
    """Makes the field `name`. Its draws are keyed by that name, so other outputs may come and go."""

    def __init__(self, name: str, tables: list[Any], stream: str) -> None:
        super().__init__(tables, stream, f"outputs.{name}", name_key(name))
        self.name = name
        self.named.append((f"outputs.{name}", Op()))  # an output may have no ops
        self._selected = self.ops[-1].fields if self.ops and isinstance(self.ops[-1], Select) else None

    def open(self, context: Context, looks: Mapping[str, Look]) -> None:
        super().open(context, looks)
        self._is_annotation = self.looks.get(self.name, Look()).kind != "image" or self.name in context.annotations
        self._calls = any(isinstance(op, Call) for op in self.ops)
        is_plain = all(getattr(op, "field", None) == "image" and not isinstance(op, HullMask) for op in self.ops)
        self._needs_all = self._is_annotation or not is_plain  # otherwise no annotation is moved for nothing

    def made_of(self) -> dict[str, str]:
        """For each field that this makes, the field of the branch's sample that it is."""
        if self._selected and len(self._selected) > 1:
            return {f"{self.name}/{field}": field for field in self._selected}
        return {self.name: self._selected[0] if self._selected else self.name if self._is_annotation else "image"}

    def make(self, sample: Mapping[str, Any], key: Key, id: int, trail: Trail) -> Any:
        own = sample if self._needs_all else {"image": sample["image"]}
        own = self.apply(tree.private_copy(own) if self._calls else own, key, id, trail)  # user code may write in place
        if self._selected and len(self._selected) > 1:
            return own
        (field,) = self.made_of().values()
        return tree.get(
            own,
            (self._is_annotation and tree.find(own, field)) or tree.path_to(own, field if self._selected else "image"),
        )

    def _acting(self, op: Op, sample: Any) -> Op:
        """In the branch of an annotation, what changes numbers or layout is meant for it."""
        (field, *others) = self.made_of().values()
        is_aimed = not others and self.looks.get(field, Look()).kind != "image" and tree.find(sample, field)
        if is_aimed and isinstance(op, Cast | ChannelsFirst | Normalize) and op.field == "image":
            aimed = msgspec.structs.replace(op, field=field)
            vars(aimed).update(vars(op))
            return aimed
        return op
