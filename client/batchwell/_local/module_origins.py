"""Records where a script's modules came from, so that the workers of `local()` can import them too.

A worker cannot find every module by name. pytest, torch.hub and plugin systems load a module by its path, or from a
folder that they then remove from sys.path.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType

Origins = dict[str, tuple[str | None, list[str] | None]]  # by name: its file, and its folders if it is a package


def capture() -> Origins:
    found: Origins = {}
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        if "." in name or not isinstance(spec, ModuleSpec) or spec.name != name:
            continue  # a package finds its own modules
        folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        if str(spec.origin).endswith(".py"):
            found[name] = str(spec.origin), folders
        elif folders and spec.origin is None:
            found[name] = None, folders
    return found


class Finder:
    """Imports modules from their recorded origins. It goes last in sys.meta_path, so it is only a fallback."""

    def __init__(self, origins: Origins, loader: type[SourceFileLoader]) -> None:
        self._origins, self._loader = origins, loader

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._origins:
            return None
        file, folders = self._origins[name]
        if file:
            loader = self._loader(name, file)
            return spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = folders
        return spec
