"""The worker's part of `check --all`: reads a range of samples, and reports the bad ones and the shapes of the rest."""

import json
from typing import Any

import numpy as np

from batchwell._wire.address import Address
from batchwell.errors import SampleError
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Column
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.protocols import BuildHooks, Pick
from batchwell_workers.pipeline.source_stream import SourceStreamSetup
from batchwell_workers.protocol.excluded import among
from batchwell_workers.storage import mapped

STRUCTURE = ""  # a pseudo field name, whose form is the list of the sample's fields
MAX_FORMS = 3  # the most distinct forms that are reported for one field


def audit(setup: SourceStreamSetup, address: Address, hooks: BuildHooks) -> bytes:
    """Read the samples at `address`, and return JSON that lists the bad samples and each field's forms.

    The address counts the stream's members in order, and ignores their weights.
    """
    mapped.begin()
    stream, (series, position) = setup.stream, address
    offsets = series.rows(position.offset)
    ids, places = setup.selection.ids_of(np.arange(offsets.start, offsets.stop)), np.array(offsets)
    for exclusion in stream.exclusions.listed:
        if exclusion.start == (0, 0) and not setup.spec.pack:
            is_served = ~among(ids, exclusion.ids)
            ids, places = ids[is_served], places[is_served]
    bad: list[dict[str, Any]] = []
    forms: dict[str, dict[str, int]] = {}
    if len(ids) and (columns := stream.reader.read_columns(ids)) is not None:
        for field in stream.builder.from_columns(columns, ids.tolist()).fields.values():
            if isinstance(field, Column):
                np.asarray(field)
        return json.dumps({"bad": bad, "forms": forms}).encode()
    prefetched, stream_key = stream.reader.prefetch(np.zeros_like(ids), ids), name_key(setup.name)
    for offset, id, given in zip(places.tolist(), ids.tolist(), prefetched, strict=True):
        try:
            row = stream.rows.read(Pick(0, id, Key(series.seed, stream_key, 0, offset), offset), given, hooks)
        except SampleError as error:
            bad.append({"code": error.code, "message": error.to_wire()["message"].partition("\n")[0][:500]})
            continue
        if setup.spec.collate:  # it decides itself which samples can share a batch
            continue
        for name, form in _forms(row.leaves, setup.steps.ragged):
            if len(seen := forms.setdefault(name, {})) < MAX_FORMS:
                seen.setdefault(form, id)
    return json.dumps({"bad": bad, "forms": forms}).encode()


def _forms(leaves: dict[str, Any], ragged: set[str]) -> list[tuple[str, str]]:
    """Return each field's form, such as its dtype and shape. Samples can share a batch only if their forms match."""
    fields = [(name, _form(leaf)) for name, leaf in leaves.items() if name not in ragged]
    return [(STRUCTURE, ", ".join(sorted(leaves))[:300]), *fields]


def _form(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray) and leaf.ndim:
        return f"{leaf.dtype} {leaf.shape}"
    return "text or None" if tree.is_value(leaf) else "a number"
