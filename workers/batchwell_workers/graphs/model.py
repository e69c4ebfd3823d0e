"""The base of local and remote models. It finds a model's inputs in a request, and batches several requests."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, NodeError, RequestError, suggest
from batchwell_workers.batches import tree
from batchwell_workers.graphs.inference import DATATYPES, exactly
from batchwell_workers.graphs.spec import NodeSpec


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: list[int]  # -1 for a side of any length


class _Fed(NamedTuple):
    tensors: dict[str, Array]
    is_lone: bool  # the request had no batch axis, so its outputs get none


class Model(ABC):
    """A callable model. It maps a dict to a dict, or a list of dicts to a list of dicts."""

    digest = ""

    def __init__(self, spec: NodeSpec) -> None:
        self.spec = spec
        self.inputs: list[Tensor] = []  # empty if the inputs are unknown
        self.outputs: list[Tensor] = []

    @abstractmethod
    def infer(self, tensors: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
        """Run the model and return the named outputs, or all outputs if `outputs` is empty."""

    def check_names(self) -> None:
        for key, names, tensors in (
            ("feed", self.spec.feed, self.inputs),
            ("fetch", self.spec.fetched.values(), self.outputs),
        ):
            known = [tensor.name for tensor in tensors]
            if known and (unknown := [name for name in names if name not in known]):
                raise ConfigError(f"{key} names {unknown[0]!r}, which the model lacks. {suggest(unknown[0], known)}")

    def __call__(self, given: Any) -> Any:
        if not isinstance(given, list):
            return self._run([self._feed(given)])[0]
        fed = [self._feed(request) for request in given]
        groups: dict[Any, list[int]] = {}
        for at, (tensors, _) in enumerate(fed):
            groups.setdefault(self._batching_key(tensors) or at, []).append(at)
        answers = {
            at: answer
            for ats in groups.values()
            for at, answer in zip(ats, self._run([fed[at] for at in ats]), strict=True)
        }
        return [answers[at] for at in range(len(given))]

    def _batching_key(self, tensors: dict[str, Array]) -> Any:
        """Return a key that is equal for requests that can share a model run, or None if it must run alone."""
        if not self.inputs or any(tensor.shape[:1] != [-1] for tensor in (*self.inputs, *self.outputs)):
            return None
        if len({array.shape[:1] for array in tensors.values()}) > 1:
            return None
        return tuple(array.shape[1:] for array in tensors.values())

    def _run(self, group: list[_Fed]) -> list[dict[str, Any]]:
        fetched, first = self.spec.fetched, group[0].tensors
        joined = {name: np.concatenate([fed.tensors[name] for fed in group]) for name in first} if group[1:] else first
        outputs = self.infer(joined, list(dict.fromkeys(fetched.values())))
        if missing := [name for name in fetched.values() if name not in outputs]:
            raise NodeError(f"fetch names {missing[0]!r}, which the model did not give. {suggest(missing[0], outputs)}")
        outputs = {field: outputs[name] for field, name in fetched.items()} or outputs
        if len(group) == 1:
            parts = [outputs]
        else:
            ends = np.cumsum([0, *(len(next(iter(fed.tensors.values()))) for fed in group)])
            if any(len(rows) != ends[-1] for rows in outputs.values()):
                return [self._run([fed])[0] for fed in group]
            parts = [{name: rows[a:b] for name, rows in outputs.items()} for a, b in itertools.pairwise(ends)]
        return [_lone(part) if fed.is_lone else part for fed, part in zip(group, parts, strict=True)]

    def _feed(self, request: Any) -> _Fed:
        if not isinstance(request, Mapping):
            raise NodeError(f"a model takes a dict of its inputs, not {request!r:.80}.")
        fields = tree.leaves_of(request, in_lists=False)
        if not self.inputs:
            return _Fed({name: self._field(name, fields) for name in self.spec.feed} or dict(request), False)
        tensors, lone = {}, set()
        for name, datatype, shape in self.inputs:
            try:
                array = exactly(self._field(name, fields), DATATYPES[datatype])
            except (ValueError, OverflowError) as error:
                raise RequestError(f"the model's input {name!r} is {datatype}, and {error!s:.200}.") from None
            is_lone = array.ndim == len(shape) - 1 and shape[0] in (-1, 1)
            tensors[name] = array[None] if is_lone else array
            sides = tensors[name].shape
            if shape and (len(sides) != len(shape) or any(w not in (-1, s) for w, s in zip(shape, sides, strict=True))):
                raise RequestError(f"the model's input {name!r} has shape {shape}, not {list(array.shape)}.")
            lone |= {is_lone} if shape else set()
        return _Fed(tensors, lone == {True})

    def _field(self, name: str, fields: dict[str, Any]) -> Any:
        field = self.spec.feed.get(name, name)
        if field in fields:
            return fields[field]
        arrays = [leaf for leaf in fields.values() if getattr(leaf, "ndim", 0)]
        if len(self.inputs) == len(arrays) == 1 and not self.spec.feed:
            return arrays[0]
        raise RequestError(
            f"the model's input {name!r} needs the field {field!r}, and it was given {list(fields)!s:.300}. "
            "Send that field, or name another in the node's `feed`."
        )


def _lone(outputs: dict[str, Any]) -> dict[str, Any]:
    """Remove the batch axis from the outputs that have exactly one row."""
    has_one_row = {name: isinstance(rows, list) or getattr(rows, "ndim", 0) for name, rows in outputs.items()}
    return {name: rows[0] if has_one_row[name] and len(rows) == 1 else rows for name, rows in outputs.items()}
