"""Sends a stream's batch to a graph as a request, and merges the answer's fields into the batch."""

from typing import Any

from batchwell._wire.message import Packed, pack_message
from batchwell.errors import ConfigError, NodeError, counted
from batchwell_workers.batches import collate, tree
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.collate import Collated
from batchwell_workers.batches.columns import Column, Field, rows_of


def as_trainer_sees(collated: Collated) -> Any:
    return tree.map_leaves(collated.structure, lambda name: rows_of(collated.fields[name]))


def request_for(batch: Batch) -> Packed:
    if not isinstance(batch.structure, dict):
        raise ConfigError(
            f"stream {batch.header['stream']!r} has a graph, which takes a dict, and its samples are not dicts. "
            "Name their fields in a `call` op."
        )
    return pack_message(as_trainer_sees(Collated(batch.structure, batch.fields)))


def with_answer(batch: Batch, answer: dict[Any, Any]) -> Batch:
    """Merge a graph's answer into the batch. Its fields replace batch fields of the same name, or are added."""
    ids = batch.header["ids"]
    ragged = [name for name, leaf in tree.leaves_of(answer, in_lists=False).items() if isinstance(leaf, list)]
    ragged = [name for name in ragged if not _is_numbers(tree.get(answer, tree.path_to(answer, name)))]
    added = collate.adopt(answer, ids, ragged)
    for name, field in added.fields.items():
        usual = _length(batch.fields[name]) if name in batch.fields else len(ids)  # `collate` may change the count
        if _length(field) != usual:
            raise NodeError(
                f"stream {batch.header['stream']!r}: its graph's answer {name!r} has {counted(_length(field), 'row')} "
                f"for a batch of {len(ids)}. Nodes are given the whole batch, and must give a row for each sample."
            )
    structure, fields = batch.structure | added.structure, batch.fields | added.fields
    names = tree.leaves_of(structure).values()
    return batch._replace(structure=structure, fields={name: fields[name] for name in names})


def _is_numbers(rows: list[Any]) -> bool:
    return all(isinstance(row, int | float) for row in rows)


def _length(field: Field) -> int:
    return (field.shape or (0,))[0] if isinstance(field, Column) else len(field.rows)
