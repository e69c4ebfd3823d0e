"""The public face as plain data: each key is something that a user's program may rely on."""

import argparse
import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from pathlib import Path
from unittest.mock import Mock

import msgspec

import batchwell
import batchwell_service
import batchwell_workers
from batchwell._local import dataloader_args, local_loader, stream_table
from batchwell._sample_info import SampleInfo
from batchwell.errors import _CODES
from batchwell_service import cli
from batchwell_service.cluster.routes import ClusterRoutes
from batchwell_service.config.settings import Server
from batchwell_service.http import batches, given_ids, query
from batchwell_service.http.routes import routes
from batchwell_workers.graphs.spec import GraphSpec, NodeSpec
from batchwell_workers.ops import OPS, op_class
from batchwell_workers.order import phases
from batchwell_workers.order.mix import MixParams
from batchwell_workers.pipeline.generator_stream import GeneratorParams
from batchwell_workers.protocol.changes import CHANGEABLE
from batchwell_workers.protocol.spec import BucketSpec, PackSpec, StreamSpec
from batchwell_workers.sources import SOURCES, source_class

ADAPTERS = ("batchwell.keras", "batchwell.lightning", "batchwell.transformers", "batchwell.trl")

_SPECIAL = ("__call__", "__getitem__", "__len__", "__iter__", "__aiter__", "__enter__", "__aenter__")
_FOLDERS = [Path(package.__file__).parent for package in (batchwell, batchwell_workers, batchwell_service)]


def signatures(module, with_members=True):
    """Each exported name, each member that batchwell gives it, and each parameter of those."""
    face = {}
    for name in module.__all__:
        thing, label = getattr(module, name), f"{module.__name__}.{name}"
        kinds = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("batchwell")]
        members = {key: member for kind in reversed(kinds) for key, member in vars(kind).items()}
        face |= _parameters(label, thing) | {f"{label} is a {kind.__name__}": "" for kind in _bases(thing)}
        for key, member in members.items() if with_members else ():
            if not key.startswith("_") or (member is not None and key in _SPECIAL):
                face |= _parameters(f"{label}.{key}", member if inspect.isfunction(member) else lambda: None)
        for kind in kinds if with_members else ():
            face |= {f"{label}.{key}": "" for key in _attributes(kind)}
    return face


def _attributes(kind):
    """The public attributes that a class's methods set."""
    methods = [each for each in vars(kind).values() if inspect.isfunction(each)]
    ours = [each for each in methods if Path(each.__code__.co_filename).is_relative_to(_FOLDERS[0])]
    nodes = (node for each in ours for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(each)))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if ast.unparse(node.value) == "self" and not node.attr.startswith("_")]


def _bases(thing):
    return [kind for kind in getattr(thing, "__mro__", ())[1:-1] if issubclass(kind, Exception)]


def _parameters(label, function):
    face = {label: ""}
    for at, (name, each) in enumerate(inspect.signature(function).parameters.items()):
        is_plain = isinstance(each.default, str | int | float | tuple | None)
        default = "required" if each.default is each.empty else repr(each.default) if is_plain else "optional"
        is_rest, place = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD), f"at {at}, "
        face[f"{label}: {name}"] = "any" if is_rest else place * (each.kind != each.KEYWORD_ONLY) + default
    return face


def _keys():
    """With their defaults, which may never change: a key at its default stays out of the fingerprint."""
    tables = {"server": Server, "stream": StreamSpec, "graph": GraphSpec, "node": NodeSpec}
    tables |= {
        "pack": PackSpec,
        "buckets": BucketSpec,
        "mix with phases": phases.PhasedMixParams,
        "phase": phases.PhaseParams,
    }
    tables |= {"source mix": MixParams, "source generator": GeneratorParams}
    tables |= {f"op {name}": op_class(place) for name, place in OPS.items()}
    tables |= {f"source {name}": source_class(name).Params for name in SOURCES}
    face = dict.fromkeys(tables, "")
    for label, table in tables.items():
        for field in msgspec.structs.fields(table):
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            face[f"{label}: {field.name}"] = "required" if field.required else repr(default)
            face |= {f"{label}: {field.name} = {choice!r}": "" for choice in _choices(field.type)}
    return face


def _choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]


def _names():
    """The names that no signature and no table of keys shows."""
    source = "".join(file.read_text() for folder in _FOLDERS for file in folder.rglob("*.py"))
    ops = {name: op_class(place) for name, place in OPS.items()}
    groups = {
        "module": [each.name for each in pkgutil.iter_modules(batchwell.__path__) if not each.name.startswith("_")],
        "sample_info()": SampleInfo._fields,
        "local()": [*stream_table.STREAM_KEYS, *local_loader._SERVER_KEYS, *dataloader_args._WITHOUT_EFFECT],
        "change": CHANGEABLE,
        "batch op": [name for name, op in ops.items() if True in (op.mixes_rows, op.batched)],
        "parameter": [*query.ADDRESS, *query.POSITION, *query.START_AND_STOP, *given_ids.PARAMETERS],
        "format": batches._FORMATS,
        "header": re.findall(r'"(Batchwell-[\w-]+)"', source),
        "variable": re.findall(r'"(BATCHWELL_(?!TEST_)\w+)"', source),
    }
    return {f"{label} {name}": "" for label, names in groups.items() for name in sorted(names)}


def _commands():
    (commands,) = (each.choices for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    face = {f"command {name}": "" for name in commands}
    for name, parser in commands.items():
        for action in parser._actions:
            for word in action.option_strings or [action.metavar]:
                face[f"command {name}: {word}"] = "required" if action.required else repr(action.default)
                face |= {f"command {name}: {word} = {choice!r}": "" for choice in action.choices or ()}
    return face


def face():
    served = {"route": routes(Mock(), Mock(), Mock()), "route on Ray": ClusterRoutes(Mock(), Mock()).all()}
    wire = {f"{label} {route.method} {route.path}": "" for label, each in served.items() for route in each}
    wire |= {f"error {code}": f"{status} {kind.__name__}" for code, (status, kind) in _CODES.items()}
    return signatures(batchwell) | _commands() | _keys() | _names() | wire


def adapters():
    """What needs a framework to be imported. The adapters' members are the frameworks' own hooks."""
    from batchwell._loader.device_ops import _OPS

    on_device = {f"device op {name}: {key}": "" for name, op in _OPS.items() for key in ("field", *op.keys)}
    faces = (signatures(importlib.import_module(name), with_members=False) for name in ADAPTERS)
    return {key: value for face in faces for key, value in face.items()} | on_device


def broken(promised, today):
    """What is gone or changed, and what is newly required of a call or a table that worked."""
    by_name = {key: re.sub(r"^at \d+, ", "", value) for key, value in today.items()}  # a keyword may gain a position
    changed = [key for key, value in promised.items() if value not in (today.get(key), by_name.get(key))]
    new = [key for key in today.keys() - promised.keys() if today[key].endswith("required")]
    return changed + [key for key in new if key.partition(": ")[0] in promised]


def json_fields(served, stream):
    """The fields of the JSON routes and the metrics' names, while a trainer reads from `stream`."""

    def paths(value, path):
        yield path
        if isinstance(value, dict) and not path.endswith(("/stages", "/fields")):  # those keys are the data's own
            yield from (each for key, item in value.items() for each in paths(item, f"{path}/{key}"))
        elif isinstance(value, list):
            yield from (each for item in value for each in paths(item, path))

    about = f"/v1/streams/{stream}"
    asked = [
        "/",
        "/v1/status",
        "/v1/streams",
        "/v1/graphs",
        "/v1/runs",
        "/v1/runs/a%20run",
        about,
        f"{about}/samples/0",
        f"{about}/batches/0?format=json",
    ]
    metrics = (line["metric"] for line in served.json("/metrics?format=json"))
    own = {name for name in metrics if not re.search(rf"/stages/|/trainers/|^streams/(?!{stream}/)", name)}
    return {path for route in asked for path in paths(served.json(route), f"{route} ")} | {f"metric {n}" for n in own}
