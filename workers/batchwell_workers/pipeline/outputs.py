"""A branch of ops that makes one of a stream's outputs."""

from collections.abc import Mapping
from typing import Any

import msgspec

from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import ArrayOp, Op
from batchwell_workers.ops.drop_boxes import DropBoxes
from batchwell_workers.ops.fields import Select
from batchwell_workers.ops.geometry import GeometricOp
from batchwell_workers.ops.mosaic import Mosaic
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.chain import Chain, SampleTrace
from batchwell_workers.usercode.context import Context


class Output(Chain):
    """The ops that make the output field `name`.

    Their random draws are keyed by that name, so adding or removing other outputs does not change them.
    """

    def __init__(self, name: str, tables: list[Any], stream: str) -> None:
        super().__init__(tables, stream, f"outputs.{name}", name_key(name))
        self.name = name
        self.named.append((f"outputs.{name}", Op()))  # an output may have no ops
        self._selected = self.ops[-1].fields if self.ops and isinstance(self.ops[-1], Select) else None
        drops = any(isinstance(op, DropBoxes) for _, op in self.named)
        if drops and len(self._selected or ()) < 2:
            raise ConfigError(
                f"{stream}.outputs.{name}: drop_boxes would part the boxes from their labels. End the branch with "
                'all that belongs together, as in { op = "select", fields = ["image", "boxes", "box_labels"] }.'
            )
        self.moves = any(isinstance(op, GeometricOp) and op.field == "image" for _, op in self.named)

    def _check_belongs(self, op: Op) -> None:
        super()._check_belongs(op)
        if isinstance(op, Mosaic):
            raise ConfigError("a mosaic joins whole samples. Put it in the stream's `ops`.")

    def open(self, context: Context, display_hints: Mapping[str, DisplayHints]) -> None:
        super().open(context, display_hints)
        self._is_annotation = (
            self.display_hints.get(self.name, DisplayHints()).kind != "image" or self.name in context.annotations
        )
        self._calls = any(op.runs_user_code for _, op in self.named)
        is_plain = all(getattr(op, "field", None) == "image" and not op.new_fields for op in self.ops)
        self._needs_all = self._is_annotation or not is_plain  # if false, skip moving annotations that go unused

    def made_of(self) -> dict[str, str]:
        """Map each field that this output produces to the field of the branch's sample that it comes from."""
        if self._selected and len(self._selected) > 1:
            return {f"{self.name}/{field}": field for field in self._selected}
        return {self.name: self._selected[0] if self._selected else self.name if self._is_annotation else "image"}

    def make(self, sample: Mapping[str, Any], key: Key, id: int, trace: SampleTrace) -> Any:
        own = sample if self._needs_all else {"image": sample["image"]}
        own = self.apply(tree.private_copy(own) if self._calls else own, key, id, trace)  # user code may write in place
        if self._selected and len(self._selected) > 1:
            return own
        (field,) = self.made_of().values()
        path = tree.find(own, field) if self._is_annotation else None
        return tree.get(own, path or tree.path_to(own, field if self._selected else "image"))

    def _acting(self, op: Op, sample: Any) -> Op:
        """In a branch that outputs an annotation, redirect ops that change values or layout to that annotation."""
        (field, *others) = self.made_of().values()
        is_aimed = (
            not others and self.display_hints.get(field, DisplayHints()).kind != "image" and tree.find(sample, field)
        )
        if is_aimed and isinstance(op, ArrayOp) and not op.takes_picture and op.field == "image":
            aimed = msgspec.structs.replace(op, field=field)
            vars(aimed).update(vars(op))
            return aimed
        return op
