"""The user's source files as they were when the service started.

Every worker imports from the snapshot, so one that is respawned after an edit runs the same code as the rest.
"""

import ast
import math
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from batchwell._local.module_settings import is_installed
from batchwell_workers.runtime import notes
from batchwell_workers.usercode import seeding

sources: dict[str, bytes] = {}
taken_at = math.inf  # the time at which the scan ended


def read(path: Path | str) -> bytes:
    if str(path) not in sources:
        sources[str(path)] = Path(path).read_bytes()
    return sources[str(path)]


def _is_edited(file: Path) -> bool:
    """Return whether a file of the user's was modified after the snapshot was taken.

    This matters for a module that the snapshot missed, because it is imported by a computed name while a sample is
    read. Hidden folders are ignored, since libraries write generated modules there.
    """
    is_users = file.is_relative_to(root := Path.cwd()) and "/." not in f"/{file.relative_to(root)}"
    return is_users and taken_at < file.stat().st_mtime <= time.time()


class SnapshotLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        if self.path not in sources and _is_edited(Path(self.path)):
            notes.add(f"{self.path} was written after the service started, so workers may differ in its text.")
        return compile(read(self.path), self.path, "exec", dont_inherit=True)


class _SeedingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        seeding.seed_libraries()  # otherwise a draw right after `import torch` would differ between workers


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            if name in seeding.LIBRARIES:
                spec.loader = _SeedingLoader(name, spec.origin)
            elif not is_installed(spec.origin) and not name.startswith("batchwell"):
                spec.loader = SnapshotLoader(name, spec.origin)
        return spec


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each import in a file, even inside functions, as its number of leading dots and the parts of its name."""
    try:
        tree = ast.parse(read(file))
    except (SyntaxError, ValueError):
        return  # importing the file will give a better error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)


def reachable(file: Path, roots: Sequence[Path]) -> list[Path]:
    """Return `file` and the files under `roots` that it imports, directly or indirectly.

    The imports are read from the source text, not from sys.modules, so the result does not depend on what ran before.
    """
    found = [file]
    for current in found:
        for level, parts in [] if is_installed(current) else imports(current):
            for root in current.parents[level - 1 : level] if level else roots:
                stems = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
                candidates = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
                if hits := [path for path in candidates if path.is_file()]:
                    found += [path for path in hits if path not in found]
                    break
    return found
