"""The public face as plain data. Run as a program, it records a release in tests/released."""

import argparse
import importlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import msgspec
import numpy as np

import batchwell
from batchwell.errors import _CODES
from batchwell_service import cli
from batchwell_service.cluster.routes import ClusterRoutes
from batchwell_service.config.settings import Server
from batchwell_service.http.routes import routes
from batchwell_workers.graphs.spec import GraphSpec, NodeSpec
from batchwell_workers.ops import OPS, op_class
from batchwell_workers.order.mix import MixParams
from batchwell_workers.pipeline.generator_stream import GeneratorParams
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.sources import SOURCES, source_class
from support.service import Served

RELEASES = Path(__file__).parents[1] / "released"
ADAPTERS = ("batchwell.keras", "batchwell.lightning", "batchwell.transformers")
STREAMS = {
    "plain": {"source": {"path": "rows"}, "ops": [{"op": "random_crop", "size": 3}, {"op": "flip"}]},
    "subset": {"source": {"path": "rows"}, "subset": "10%:60%"},
    "weights": {"source": {"path": "rows"}, "weights": "balanced", "samples": 30},
    "mix": {"source": {"type": "mix", "streams": {"subset": 3, "weights": 1}}},
}
ADDRESSES = [
    {"seed": 0, "epoch": 0},
    {"seed": 2**64 - 1, "epoch": 10**9},
    {"seed": 7, "epoch": 3, "rank": 2, "world_size": 3, "last": "pad"},
    {"seed": 7, "epoch": 1, "shuffle": False, "last": "drop"},
]


def signatures(module, with_members=True):
    """Each exported name, each member that batchwell gives it, and each parameter of those."""
    face = {}
    for name in module.__all__:
        thing, label = getattr(module, name), f"{module.__name__}.{name}"
        kinds = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("batchwell")]
        members = {key: member for kind in reversed(kinds) for key, member in vars(kind).items()}
        face |= _parameters(label, thing) | {f"{label} is a {kind.__name__}": "" for kind in _bases(thing)}
        for key, member in members.items() if with_members else ():
            if member is not None and (not key.startswith("_") or key in ("__call__", "__getitem__", "__len__")):
                face |= _parameters(f"{label}.{key}", member if inspect.isfunction(member) else lambda: None)
    return face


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
    tables |= {"source mix": MixParams, "source generator": GeneratorParams}
    tables |= {f"op {name}": op_class(place) for name, place in OPS.items()}
    tables |= {f"source {name}": source_class(name).Params for name in SOURCES}
    face = dict.fromkeys(tables, "")
    for label, table in tables.items():
        for field in msgspec.structs.fields(table):
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            face[f"{label}: {field.name}"] = "required" if field.required else repr(default)
    return face


def _commands():
    (commands,) = (each.choices for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    return {f"command {name}": "" for name in commands} | {
        f"command {name}: {word}": "required" if action.required else repr(action.default)
        for name, parser in commands.items()
        for action in parser._actions
        for word in action.option_strings or [action.metavar]
    }


def face():
    served = {"route": routes(Mock(), Mock(), Mock()), "route on Ray": ClusterRoutes(Mock(), Mock()).all()}
    wire = {f"{label} {route.method} {route.path}": "" for label, each in served.items() for route in each}
    wire |= {f"error {code}": f"{status} {kind.__name__}" for code, (status, kind) in _CODES.items()}
    return signatures(batchwell) | _commands() | _keys() | wire


def adapters():
    """Their members are the frameworks' own hooks."""
    faces = (signatures(importlib.import_module(name), with_members=False) for name in ADAPTERS)
    return {key: value for face in faces for key, value in face.items()}


def broken(promised, today):
    """What is gone or changed, and what is newly required of a call or a table that worked."""
    by_name = {key: re.sub(r"^at \d+, ", "", value) for key, value in today.items()}  # a keyword may gain a position
    changed = [key for key, value in promised.items() if value not in (today.get(key), by_name.get(key))]
    new = [key for key in today.keys() - promised.keys() if today[key].endswith("required")]
    return changed + [key for key in new if key.partition(": ")[0] in promised]


def serve_rows(folder, runs):
    folder.mkdir(exist_ok=True)
    ids = np.arange(40, dtype="<i8")
    image = (ids[:, None] * 5 + np.arange(75)).astype(np.uint8).reshape(40, 5, 5, 3)
    for name, array in {"image": image, "label": ids // 30, "name": np.char.add("né ", ids.astype("<U2"))}.items():
        np.save(folder / f"{name}.npy", array)
    return Served(folder.parent, STREAMS, workers=1, runs=runs)


def epoch_ids(url, stream, epoch, **options):
    with batchwell.Loader(url, stream, batch_size=4, **options) as loader:
        loader.set_epoch(epoch)
        return [id for _ in loader for id in loader.info.ids]


def record(release):
    def write(name, value):
        lines = [json.dumps(each) for each in value] if isinstance(value, list) else None
        text = "[\n" + ",\n".join(lines) + "\n]" if lines else json.dumps(value, indent=0)
        (release / name).write_text(text + "\n")

    release.mkdir()
    write("face.json", face())
    write("adapters.json", adapters())
    with tempfile.TemporaryDirectory() as folder:
        served = serve_rows(Path(folder, "rows"), release / "runs")
        asked = [{"stream": stream, **address} for stream in STREAMS for address in ADDRESSES]
        write("order.json", [each | {"ids": epoch_ids(served.url, **each)} for each in asked])
        with batchwell.Loader(served.url, "plain", batch_size=4, seed=5) as loader:
            loader.set_epoch(2)
            with batchwell.Reporter("a run", loader, logdir=folder, stdout=False) as reporter:
                for loss, _ in zip((2.5, 1.5, 1), loader, strict=False):
                    reporter.log(loss=loss)
                reporter.log(accuracy=0.5, epoch=2)
                reporter.preview(loader, lambda batch: (batch["image"][:1], batch["label"]), epoch=2)
            write("state.json", loader.state_dict())
        (release / "resumed.frame").write_bytes(served.get("/v1/streams/plain/batches/23?batch_size=4&seed=5"))
        served.close()


if __name__ == "__main__":
    record(RELEASES / sys.argv[1])
