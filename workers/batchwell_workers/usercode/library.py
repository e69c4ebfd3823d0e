"""Loads the object that a `call` key names."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path
from types import ModuleType
from typing import Any

from batchwell._local import pickled_objects
from batchwell.errors import ConfigError, some, suggest
from batchwell_workers.runtime import notes
from batchwell_workers.runtime.failures import OWN_FOLDER
from batchwell_workers.usercode import code_snapshot
from batchwell_workers.usercode.calling import construct


class Library:
    """The user's code in one process. `root` is the folder that relative paths start from."""

    def __init__(self, root: Path, pickled_descriptor: int | None = None) -> None:
        self.root = root
        self._pickled_descriptor = pickled_descriptor
        self._pickled_objects: dict[str, Any] | None = None
        self._files: dict[Path, ModuleType] = {}
        self._imported: dict[str, Path] = {}  # by top-level name

    def unpickle_objects(self) -> dict[str, Any]:
        descriptor = self._pickled_descriptor
        if self._pickled_objects is None and descriptor is not None:
            code_snapshot.install()
            self._pickled_objects, missed = construct(
                "unpickling what local() was given",
                lambda: pickled_objects.unpack(descriptor, code_snapshot.SnapshotLoader),
            )
            if missed:
                notes.add(
                    f"workers import your modules afresh, and so differ from the script in {some(missed)}. If samples "
                    "depend on such a value, make it an attribute of the dataset."
                )
        return self._pickled_objects or {}

    def resolve(self, call: str) -> tuple[Any, str]:
        """Return the object that `call` names, and the text that represents it in a fingerprint."""
        place, _, name = call.strip().rpartition(":")
        if not place or not name:
            raise ConfigError(f"{call!r} must be 'file.py:name' or 'module:name'.")
        if place == pickled_objects.MODULE and name in self.unpickle_objects():
            target = self.unpickle_objects()[name]
            return target, "" if name != "dataset" else type(target).__name__
        code_snapshot.install()
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))
        is_file = place.endswith(".py")
        module, files = self._load_file(place) if is_file else self._load_module(place)
        target = module
        for part in name.split("."):
            if not hasattr(target, part):
                names = [known for known in dir(target) if not known.startswith("_")]
                raise ConfigError(f"{place} has no {name!r}. {suggest(part, names)}")
            target = getattr(target, part)
        digest = blake2b(digest_size=16)
        for file in files:
            digest.update(blake2b(code_snapshot.read(file).replace(b"\r\n", b"\n")).digest())
        return target, f"{Path(place).name if is_file else place}:{name}:{digest.hexdigest()}"

    def describe_code(self, call: str) -> str:
        """Return a text that changes when the code behind `call` does.

        A fingerprint leaves out the functions that `local()` sent, but results that they made must not outlast them.
        """
        target, identity = self.resolve(call)
        if identity:
            return identity
        import cloudpickle

        digest = blake2b(cloudpickle.dumps(target), digest_size=16)
        file = Path(getattr(inspect.getmodule(target), "__file__", None) or "")  # such code is pickled by its name
        if file.suffix == ".py" and not file.is_relative_to(OWN_FOLDER):
            for each in code_snapshot.reachable(file, [file.parent]):
                digest.update(code_snapshot.read(each))
        return digest.hexdigest()

    def _load_module(self, name: str) -> tuple[ModuleType, list[Path]]:
        if not re.fullmatch(r"\w+(\.\w+)*", name):
            raise ConfigError(f"{name!r} is neither a .py file nor a module's name.")
        module = construct(f"importing {name}", lambda: importlib.import_module(name))
        file = Path(getattr(module, "__file__", None) or "")
        if file.suffix != ".py":
            return module, []
        top = file.parents[name.count(".") + (file.name == "__init__.py")]
        return module, code_snapshot.reachable(file, [top])

    def _load_file(self, place: str) -> tuple[ModuleType, list[Path]]:
        file = (self.root / os.path.expanduser(place)).resolve()
        try:
            code_snapshot.read(file)
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}. A relative path starts at {self.root}.") from None
        top = file.parent
        in_package = any(level for level, _ in code_snapshot.imports(file))
        while in_package and (top == file.parent or (top / "__init__.py").exists()) and top != top.parent:
            top = top.parent
        roots = [top, self.root.resolve()]
        files = code_snapshot.reachable(file, roots)
        self._check_names(files[not in_package :], roots, file)
        if file not in self._files:
            sys.path.insert(0, str(top))
            dotted = ".".join(file.relative_to(top).with_suffix("").parts)
            load = (lambda: importlib.import_module(dotted)) if in_package else (lambda: _run_file(file))
            self._files[file] = construct(f"importing {place}", load)
        return self._files[file], files

    def _check_names(self, imported: Iterable[Path], roots: list[Path], entry: Path) -> None:
        """Raise ConfigError if an imported module has the same name as another file of user code.

        Two files may share a name only if both are named by `call` and neither is imported.
        """
        for file in imported:
            root = next((root for root in roots if file.is_relative_to(root)), file.parent)
            top = root / file.relative_to(root).parts[0]
            _check_same(top, self._imported.setdefault(top.stem, top))
        for file in (entry, *self._files):
            if (other := self._imported.get(file.stem)) and not file.is_relative_to(other):
                _check_same(file, other)


def _check_same(one: Path, other: Path) -> None:
    if one != other:
        raise ConfigError(
            f"{one} and {other} are both imported as {one.stem!r}, and one process holds one module "
            "of a name. Rename one, or serve those streams apart."
        )


def _run_file(file: Path) -> ModuleType:
    name = file.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(file):
        return sys.modules[name]
    if name in sys.modules or name in sys.stdlib_module_names or not name.isidentifier():
        name = f"_batchwell_user_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file, loader=code_snapshot.SnapshotLoader(name, str(file)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
