"""Computes a stream's fingerprint. Saved states hold it, so its inputs must never change for an existing config."""

import json
import os
from collections.abc import Sequence
from typing import Any

import msgspec

from batchwell_workers.ops.base import Op
from batchwell_workers.order.permutation import ORDER_VERSION
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.params import chosen
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.storage.index import IndexBuilder, to_fingerprint

# A trainer may override the first four keys. The others are included in another form, or do not affect a batch.
_STREAM_KEYS_LEFT_OUT = (
    "batch_size",
    "shuffle",
    "seed",
    "last",
    "source",
    "ops",
    "batch_ops",
    "collate",
    "max_bad",
    "weights",
    "outputs",
    "filter",
    "exclude",
    "changes",
)
# The index and the code's digest already represent the data and code that these keys select.
_SOURCE_KEYS_LEFT_OUT = (
    "path",
    "root",
    "masks",
    "keypoints",
    "boxes",
    "captions",
    "coco",
    "metadata",
    "image_list",
    "mask_classes",
    "split",
    "call",
    "unpack",
    "options",
    "retry",
    "decode",
    "orientation",
    "apply_attributes",
    "matlab_samples",
)


def fingerprint(
    name: str, spec: StreamSpec, source: msgspec.Struct, steps: Steps, code: list[str], index: IndexBuilder
) -> str:
    definition = {
        "order": ORDER_VERSION,
        "name": name,  # the random draws depend on the name
        "stream": {key: value for key, value in chosen(spec).items() if key not in _STREAM_KEYS_LEFT_OUT},
        "steps": describe_steps([(spec.kind, source), *steps.named]),
        "code": code,
    }
    if contents := steps.contents():
        definition["contents"] = contents
    if steps.batch_ops.counts_classes:
        definition["classes"] = len(index.scan_result.classes or ())
    if steps.converts_for_torchvision:
        definition["torchvision"] = "converted"
    text = json.dumps(definition, sort_keys=True, default=str)
    return to_fingerprint(text.encode() + index.digest.digest())


def describe_steps(steps: Sequence[tuple[str, msgspec.Struct]]) -> list[Any]:
    return [
        [kind, {key: portable(value) for key, value in chosen(step).items() if key not in _left_out(step)}]
        for kind, step in steps
    ]


def _left_out(step: msgspec.Struct) -> tuple[str, ...]:
    return ("call", *step.keys_without_effect) if isinstance(step, Op) else _SOURCE_KEYS_LEFT_OUT


def portable(value: Any) -> Any:
    """Shorten the absolute paths in `args` to their last part, because they differ between replicas."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    if isinstance(value, str) and os.path.isabs(value) and os.path.exists(value):
        return os.path.basename(value.rstrip("/"))
    return value
