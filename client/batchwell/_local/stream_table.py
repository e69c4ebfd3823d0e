"""Turns the arguments of `local()` into a stream's config, and the objects that the config names."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchwell._local import pickled_objects
from batchwell._wire.leaves import is_instance
from batchwell.errors import ConfigError

ARRAY_KEYS = ("subset", "weights")
STREAM_KEYS = (
    "ragged",
    "version",
    "deterministic",
    "on_error",
    "max_bad",
    "subset",
    "weights",
    "samples",
    "outputs",
    "annotations",
    "box_format",
    "filter",
    "pack",
    "buckets",
    "subset_by",
    "exclude",
    "changes",
    "batch_ops",
)


def stream_table(
    stream: dict[str, Any], dataset: Any, collate: Callable[..., Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the stream's keys, with a name in place of each function and array, and those objects by name."""
    objects: dict[str, Any] = {}

    def send(name: str, value: Any) -> str:
        objects[name] = value
        return f"{pickled_objects.MODULE}:{name}"

    def tables(prefix: str, ops: Any) -> Any:
        if not isinstance(ops, list | tuple):
            return ops
        return [table(f"{prefix}{at}", op) for at, op in enumerate(ops)]

    def table(name: str, op: Any) -> Any:
        op = {"op": "call", "call": op} if callable(op) else op
        if isinstance(op, Mapping) and callable(op.get("call")):
            return {**op, "call": send(name, op["call"])}
        if isinstance(op, Mapping) and op.get("op") == "one_of" and "ops" in op:
            return {**op, "ops": tables(f"{name}_", op["ops"])}
        return op

    def with_objects_sent(keys: Any, tag: str) -> Any:
        """Return the keys of the stream or of a change, in which names stand for its functions and arrays."""
        if not isinstance(keys, Mapping):
            return keys
        keys = {
            key: tables(f"{key.removesuffix('s')}{tag}", value) if key in ("ops", "batch_ops") else value
            for key, value in keys.items()
        }
        for key in ARRAY_KEYS:
            if _is_array(keys.get(key)):
                keys[key] = send(key + tag, keys[key])
        if isinstance(outputs := keys.get("outputs"), Mapping):
            keys["outputs"] = {name: tables(f"output{tag}{at}_", ops) for at, (name, ops) in enumerate(outputs.items())}
        if _is_array(excluded := keys.get("exclude")) and not isinstance(excluded, list):
            keys["exclude"] = as_array("exclude", excluded).tolist()
        elif isinstance(excluded, list):
            keys["exclude"] = [item.item() if isinstance(item, np.generic) else item for item in excluded]
        return keys

    stream["source"] = {"type": "dataset", "call": send("dataset", dataset)}
    if stream.get("deterministic") == "dataset":
        stream["source"]["deterministic"], stream["deterministic"] = True, False
    stream = with_objects_sent(stream, "")
    if isinstance(changes := stream.get("changes"), list | tuple):
        stream["changes"] = [with_objects_sent(change, f"_change{at}_") for at, change in enumerate(changes)]
    if callable(stream.get("filter")):
        stream["filter"] = send("filter", stream["filter"])
    if collate:
        stream["collate"] = send("collate", collate)
    return stream, objects


def _is_array(value: Any) -> bool:
    is_listed = isinstance(value, list | tuple | range | set | frozenset) or hasattr(value, "__array__")
    return is_listed and not isinstance(value, str)


def as_array(key: str, value: Any) -> Any:
    if isinstance(value, set | frozenset) and key.startswith("weights"):
        raise ConfigError("weights is a set, which has no order. Give a list, with a number for each sample.")
    try:
        if is_instance(value, "torch", "Tensor"):
            value = value.detach().cpu()
            value = (value.double() if value.is_floating_point() else value).numpy()  # NumPy has no bfloat16
        return np.asarray(sorted(value) if isinstance(value, set | frozenset) else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"{key} is not a flat list of numbers: {error}") from None
