"""Wraps every kind of graph node as one function from requests to outputs."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from batchwell.errors import ConfigError, NodeError
from batchwell_workers.graphs.model import Model
from batchwell_workers.graphs.onnx import OnnxModel
from batchwell_workers.graphs.prepare import Prepare
from batchwell_workers.graphs.remote import RemoteModel
from batchwell_workers.order.rng import Key, name_key
from batchwell_workers.pipeline.fingerprint import portable
from batchwell_workers.protocol.messages import OpenNode
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime import failures
from batchwell_workers.usercode import seeding
from batchwell_workers.usercode.calling import construct
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.library import Library

_STAGES = ("preprocess", "midprocess", "postprocess")


class Node:
    def __init__(self, opening: OpenNode, library: Library) -> None:
        spec, where = opening.spec, f"graphs.{opening.graph}.nodes.{opening.name}"
        self._key, self._takes_list = name_key(opening.name), spec.max_batch > 1
        batch_ops = opening.stream.batch_ops if opening.stream else []
        if any(each["op"] not in ("mixup", "cutmix") for table in batch_ops for each in table.get("ops", [table])):
            raise ConfigError(
                f"{where}: its stream has batch_ops, which a node does not run. Name a stream that does all in `ops`."
            )
        stream = msgspec.structs.replace(
            opening.stream or StreamSpec(source={}, ops=spec.ops or []), collate=None, batch_ops=[]
        )
        context = Context(library, stream)
        self.model: Model | None = None
        self._prepare: Prepare | None = None
        self._stages: list[Callable[[Any], Any]] = []
        self._postprocess: Callable[[Any, Any], Any] | None = None  # set if postprocess also takes the request
        target = None
        with failures.at(where):
            if spec.model is not None or spec.url is not None:
                self.model = (RemoteModel if spec.model is None else OnnxModel)(spec, context)
                self._stages = [self.model]
            if spec.call is not None:
                target = self._adopt(spec.call, context.resolve(spec.call), spec.args)
            elif not self.model:
                self._prepare = Prepare(opening.name, where, stream, context)
        self._seed = seeding.Seeder(target)
        definition = [
            [spec.after, portable(spec.args), spec.feed, spec.fetched, (spec.device or "cpu").partition(":")[0]],
            [context.code, self.model and self.model.digest, self._prepare and self._prepare.definition],
        ]
        self.digest = blake2b(json.dumps(definition, sort_keys=True, default=str).encode()).hexdigest()

    def _adopt(self, call: str, target: Any, args: Mapping[str, Any]) -> Any:
        """Set up the node's stages from the user's function or class. Return the function, or the class's instance."""
        if inspect.isclass(target):
            target, args = construct(f"building {call}", functools.partial(target, **args)), {}
        stages = {name: getattr(target, name) for name in _STAGES if hasattr(target, name)}
        if self.model and ("midprocess" in stages or not stages):
            raise ConfigError(f"its model is the midprocess, so {call} must have only preprocess or postprocess.")
        for name, stage in (stages or {"": target}).items():
            if name == "postprocess" and not _takes(stage, 1, args) and _takes(stage, 2, args):
                self._postprocess = functools.partial(stages.pop(name), **args)
                break
            if not _takes(stage, 1, args):
                raise ConfigError(
                    f"{call}{name and '.'}{name} must be a plain function of one request, with args = {dict(args)}; "
                    f"or a class must have {', '.join(_STAGES)} or __call__."
                )
        ours = {name: functools.partial(stage, **args) for name, stage in stages.items()}
        found = [ours.get("preprocess"), self.model or ours.get("midprocess"), ours.get("postprocess")]
        has_stages = stages or self._postprocess
        self._stages = [stage for stage in found if stage] if has_stages else [functools.partial(target, **args)]
        return target

    def __call__(self, requests: list[dict[str, Any]], place: Key | None) -> list[Any]:
        """Return an output for each request. The output of a failed request may be an exception."""
        place = place and place._replace(stream=place.stream ^ self._key)
        if self._prepare:
            return [self._prepare(request, place) for request in requests]
        if place:
            self._seed(place.draws(0))
        value = given = requests if self._takes_list else requests[0]
        for stage in self._stages:
            value = stage(_without_failures(value))
        if self._postprocess:
            value = self._postprocess(_without_failures(value), given)
        if not self._takes_list:
            return [value]
        if not isinstance(value, list | tuple) or len(value) != len(requests):
            gave = f"{len(value)} answers" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
            raise NodeError(f"it gave {gave} for {len(requests)} requests. With max_batch above 1, return a list.")
        return list(value)


def _without_failures(value: Any) -> Any:
    """Return `value`, or raise the first exception that the previous stage put in it as a request's result.

    The requests are then run one by one, so the exception reaches only the request that caused it.
    """
    for item in value if isinstance(value, list) else ():
        if isinstance(item, Exception):
            raise item
    return value


def _takes(function: Any, count: int, args: Mapping[str, Any]) -> bool:
    if not callable(function) or any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        return False
    try:
        inspect.signature(function).bind(*[None] * count, **args)
    except TypeError:
        return False
    except ValueError:
        return True  # some built-ins have no signature
    return True
