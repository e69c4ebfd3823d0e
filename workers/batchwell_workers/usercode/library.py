"""Loads the object that a `call` key names, and calls it with seeded random number generators."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from batchwell._local import pickled_objects
from batchwell.errors import ConfigError, counted, some, suggest
from batchwell_workers.order.rng import Draws
from batchwell_workers.runtime import notes, status
from batchwell_workers.usercode import seeding, snapshot

T = TypeVar("T")

_RNG_NAME = re.compile(r"_*(.*rng.*|rand.*|gen|generator|rnd|r|g|)")
_OWN_FOLDER = str(Path(__file__).parents[1])


def describe_failure(error: BaseException) -> str:
    """Format an exception with its traceback. If user code was involved, leave out batchwell's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in summary.stack if not frame.filename.startswith((_OWN_FOLDER, "<frozen"))]
    if not theirs and summary.stack and isinstance(error, ValueError | OSError):
        # This is how our readers refuse a bad file. The message says it all, and our frames would not help the user.
        return f"{type(error).__name__}: {error!s:.1000}"
    summary.stack = traceback.StackSummary.from_list(theirs or summary.stack)
    text = "".join(summary.format())
    text = text if len(text) < 20_000 else f"{text[:8000]}\n...\n{text[-8000:]}"
    return f"{type(error).__name__}: {error!s:.1000}\n\nIn the worker:\n{text.rstrip()}"


def construct(what: str, make: Callable[[], T], args: Mapping[str, Any] | None = None) -> T:
    """Run the user's start-up code `make`, and convert its failure into a ConfigError.

    All workers and streams use the same seed for it, so they agree on any random split that it makes.
    """
    seeding.seed_globals(Draws(b"construct"))
    try:
        with status.running(what):
            return make()
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        given = "" if args is None else f" with args = {args}"  # shown only in errors: args may hold secrets
        raise ConfigError(f"{what}{given} failed with {describe_failure(error)}") from error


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
            snapshot.install()
            self._pickled_objects, missed = construct(
                "unpickling what local() was given", lambda: pickled_objects.unpack(descriptor, snapshot.SnapshotLoader)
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
        snapshot.install()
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
            digest.update(blake2b(snapshot.read(file).replace(b"\r\n", b"\n")).digest())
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
        if file.suffix == ".py" and not file.is_relative_to(_OWN_FOLDER):
            for each in snapshot.reachable(file, [file.parent]):
                digest.update(snapshot.read(each))
        return digest.hexdigest()

    def _load_module(self, name: str) -> tuple[ModuleType, list[Path]]:
        if not re.fullmatch(r"\w+(\.\w+)*", name):
            raise ConfigError(f"{name!r} is neither a .py file nor a module's name.")
        module = construct(f"importing {name}", lambda: importlib.import_module(name))
        file = Path(getattr(module, "__file__", None) or "")
        if file.suffix != ".py":
            return module, []
        top = file.parents[name.count(".") + (file.name == "__init__.py")]
        return module, snapshot.reachable(file, [top])

    def _load_file(self, place: str) -> tuple[ModuleType, list[Path]]:
        file = (self.root / os.path.expanduser(place)).resolve()
        try:
            snapshot.read(file)
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}. A relative path starts at {self.root}.") from None
        top = file.parent
        in_package = any(level for level, _ in snapshot.imports(file))
        while in_package and (top == file.parent or (top / "__init__.py").exists()) and top != top.parent:
            top = top.parent
        roots = [top, self.root.resolve()]
        files = snapshot.reachable(file, roots)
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
    spec = importlib.util.spec_from_file_location(name, file, loader=snapshot.SnapshotLoader(name, str(file)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class UserFunction:
    """A user's function that takes `arity` positional arguments and optionally `rng`.

    If `target` is a class, it is instantiated once with `args`, and the instance is called.
    """

    def __init__(self, call: str, target: Any, args: Mapping[str, Any], arity: int) -> None:
        if inspect.isclass(target):
            kind, given = target, args
            target, args = construct(f"building {call}", lambda: kind(**given)), {}
        if not callable(target):
            raise ConfigError(f"{call} is a {type(target).__name__}, which cannot be called.")
        self.target, self._args = target, args
        self.seed = seeding.Seeder(target)
        self._rng = _rng_parameter(call, target, args, arity)

    def __call__(self, draws: Draws, *values: Any) -> Any:
        self.seed(draws)
        if self._rng is None:
            return self.target(*values, **self._args)
        if self._rng:
            return self.target(*values, **self._args, **{self._rng: draws.generator()})
        return self.target(*values, draws.generator(), **self._args)


def _rng_parameter(call: str, target: Any, args: Mapping[str, Any], arity: int) -> str | None:
    """Return how to pass the random generator: a keyword's name, "" for by position, or None for not at all."""
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return None  # some built-ins have no signature
    problem, spare = None, "".join(list(signature.parameters)[arity : arity + 1])
    # An extra parameter gets the generator only if its name suggests so. It may be one that `args` left out.
    ways = ["rng", None] if "rng" in signature.parameters else [None]
    for way in [*ways, ""] if _RNG_NAME.fullmatch(spare) else ways:
        try:
            signature.bind(*[None] * (arity + (way == "")), **args, **({way: None} if way else {}))
        except TypeError as error:
            problem = problem or error
        else:
            return way
    raise ConfigError(
        f"{call}{signature} cannot be called with {counted(arity, 'argument')}, an optional rng and "
        f"args = {dict(args)}: {problem}."
    )
