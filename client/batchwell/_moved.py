"""Keeps the module names of release 0.1.0 importable. Old pickled loaders and some programs refer to them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "address": "_wire.address",
    "batch": "_wire.batch",
    "compression": "_wire.compression",
    "course": "_loader.batch_requests",
    "cursor": "_loader.cursor",
    "endpoint": "_transport.endpoint",
    "frame": "_wire.frame",
    "launch": "_local.child_service",
    "leaves": "_wire.leaves",
    "local_loader": "_local.local_loader",
    "message": "_wire.message",
    "points": "_wire.points",
    "present": "_loader.presenter",
    "remote": "_transport.remote_stream",
    "sampler": "_loader.sampler",
    "tensors": "_loader.tensors",
}
_RENAMED = {"Generated": "GeneratorRequest", "_LocalLoader": "LocalLoader"}


class _OldNames:
    """A `sys.meta_path` finder and loader that fills each old module with the contents of its successor."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "batchwell" and module in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        current = importlib.import_module(f"batchwell.{_MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update({name: value for name, value in vars(current).items() if not name.startswith("__")})
        vars(module).update({old: vars(current)[new] for old, new in _RENAMED.items() if new in vars(current)})


def install() -> None:
    sys.meta_path.append(_OldNames())
