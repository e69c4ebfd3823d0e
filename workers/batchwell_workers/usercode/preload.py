"""Finds the large libraries that the user's code will import, so that a launcher can import them once for all workers.

The user's own modules are never imported here. They may open files, connect or start threads as they are imported, and
forked workers must not share any of those.
"""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from batchwell._local import pickled_objects
from batchwell._local.module_settings import is_installed
from batchwell_workers.usercode import code_snapshot

# Importing these starts no thread and opens no device. Arrow, and so pandas, start a thread.
LIBRARIES = ("torch", "torchvision", "torchaudio", "timm", "cv2", "albumentations", "h5py")

# Code that does this may mean it to happen before a library is imported.
_SETS_UP_IMPORTS = re.compile(rb"environ\[[^\n]*\]\s*=[^=]|environ\.(update|setdefault)|putenv|load_dotenv|sys\.path\b")


def libraries_used(root: Path, calls: list[str], pickled_descriptor: int | None) -> list[str]:
    """Return those of LIBRARIES that these calls, or the objects that `local()` has sent, seem to need."""
    places = {call.strip().rpartition(":")[0] for call in calls} - {pickled_objects.MODULE, ""}
    names = {place.partition(".")[0] for place in places}
    entries = [(file, [file.parent, root]) for place in places for file in _files_of(root, place)]
    origins: dict[str, str | None] = {}
    if pickled_descriptor is not None:
        origins, named = pickled_objects.modules_named(pickled_descriptor)
        names |= named
        own = [Path(file) for name in named if (file := origins[name]) and not is_installed(file)]
        entries += [(file, [file.parent, file.parents[1]]) for file in own if "batchwell" not in file.parent.name]
    with contextlib.suppress(OSError):  # a worker reports a file that cannot be read
        files = {each for file, roots in entries for each in code_snapshot.reachable(file, roots)}
        if not any(_SETS_UP_IMPORTS.search(code_snapshot.read(file)) for file in files):
            names |= {parts[0] for file in files for level, parts in code_snapshot.imports(file) if not level}
            names -= {file.parent.name if file.stem == "__init__" else file.stem for file in files}  # the user's own
            return [name for name in LIBRARIES if name in names and _is_the_installed_one(name, origins)]
    return []


def _files_of(root: Path, place: str) -> Iterator[Path]:
    stem = root.joinpath(*place.split("."))
    paths = [root / os.path.expanduser(place)] if place.endswith(".py") else [stem / "__init__.py", Path(f"{stem}.py")]
    return (path.resolve() for path in paths if os.path.isfile(path))


def _is_the_installed_one(name: str, origins: dict[str, str | None]) -> bool:
    """Return whether importing `name` here gives an installed library, and the same one that the script has."""
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin and is_installed(spec.origin) and origins.get(name, spec.origin) == spec.origin)
