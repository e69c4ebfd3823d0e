"""The stream key `batch_ops`: ops that run on the stacked batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.errors import ConfigError, Error, SampleError
from batchwell_workers.batches import collate, tree
from batchwell_workers.batches.collate import Collated
from batchwell_workers.batches.columns import Column, Ragged, Values
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.call import Call
from batchwell_workers.ops.mixup import MixingOp
from batchwell_workers.order.rng import Key
from batchwell_workers.pipeline.chain import Chain
from batchwell_workers.runtime import failures
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.failures import describe_failure

_FIRST_STAGE = 2**33


class BatchOps(Chain):
    def __init__(self, tables: list[Any], stream: str) -> None:
        super().__init__(tables, stream, "batch_ops", _FIRST_STAGE)
        # Whether the width of the labels is the stream's number of classes, which must then be in the fingerprint.
        self.counts_classes = any(isinstance(op, MixingOp) and not op.num_classes for _, op in self.named)
        self._check_labels_alike(stream)

    def _check_labels_alike(self, stream: str) -> None:
        """The first op that mixes a label makes its rows in every batch, so a later op's keys would have no effect."""
        firsts: dict[str, MixingOp] = {}
        for op in (op for _, op in self.named if isinstance(op, MixingOp)):
            first = firsts.setdefault(op.label, op)
            for key in ("num_classes", "label_smoothing"):
                if getattr(op, key) and getattr(op, key) != getattr(first, key):
                    raise ConfigError(
                        f"{stream}.batch_ops: {key} is {getattr(op, key)} on only a later one of the ops that mix "
                        f"{op.label!r}. The first of them makes the class shares for all, so set it there."
                    )

    def _check_belongs(self, op: Op) -> None:
        if not (op.mixes_rows or op.batched or isinstance(op, Call)):
            raise ConfigError("it acts on one sample. Put it in the stream's `ops`.")

    def run(self, collated: Collated, ids: Sequence[int], key: Key) -> Collated:
        """Return the batch after all ops. `key` is the random key of its first row."""
        batch = _as_tree(collated.structure, collated.fields)
        ragged = {name for name, field in collated.fields.items() if isinstance(field, Ragged)}
        for at, listed in enumerate(self.ops):
            clock.switch(self._timed[at])
            op, draws = listed.resolve(self.draws(at, key, key.offset))
            try:
                with failures.at(self._places[at]):
                    batch = listed.pass_over(batch)
                    if isinstance(op, Call):
                        made = op(tree.map_leaves(batch, _plain), draws)
                        batch = _as_tree(*collate.adopt(made, ids, ragged))
                    elif op:
                        batch = op(batch, draws) if op.mixes_rows else op.apply_batch(batch)
            except Error:
                raise
            except (Exception, SystemExit) as error:
                message = f"{self._places[at]} failed on ids {ids!s:.200} with {describe_failure(error)}"
                raise SampleError(message, "collate_failed") from error
        return collate.adopt(batch, ids, ())


def _as_tree(node: Any, fields: dict[str, Any]) -> Any:
    if isinstance(node, dict):
        return {key: _as_tree(child, fields) for key, child in node.items()}
    return tuple(_as_tree(child, fields) for child in node) if isinstance(node, list) else fields[node]


def _plain(field: Any) -> Any:
    """Return a field as a trainer would get it."""
    if isinstance(field, Values) and field.is_lone:
        return field.rows[0]
    return np.asarray(field) if isinstance(field, Column) else list(field.rows) if hasattr(field, "rows") else field
