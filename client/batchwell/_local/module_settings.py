"""Detects variables that a script has changed in its own modules, which the workers of `local()` would miss.

A worker imports those modules afresh, so it lacks `config.SIZE = 512`, which a DataLoader's forked worker sees. The
variables are compared, but never copied. Copying would apply an import's own changes twice, and would bring unseeded
random values into the workers.
"""

import argparse
import contextlib
import dataclasses
import enum
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Settings = dict[str, dict[str, int]]  # checksums by module, then by `NAME` or `Class.NAME`

_MOST_PARTS = 10_000  # a value with more parts is data rather than a setting, and only its size is compared
_SCALARS = (int, float, complex, type(None), PurePath, enum.Enum, range, np.generic)
_INSTALLED = tuple(
    f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


def is_installed(path: Path | str) -> bool:
    return str(path).startswith(_INSTALLED) or "/site-packages/" in str(path)


def capture() -> Settings:
    """Return checksums of the public variables of the user's imported modules and their classes."""
    found: Settings = {}
    for name, module in list(sys.modules.items()):
        if _is_users(module) and not name.startswith(("batchwell", "__")):
            found[name] = {}
            for key, value in _variables(module):
                with contextlib.suppress(Exception):  # a class of the user's may fail in any way
                    if form := _comparable_text(value):
                        found[name][key] = zlib.crc32(form.encode())
    return found


def differing(theirs: Settings) -> list[str]:
    """Return the names of the variables that differ from `theirs`, in the modules that both sides have imported."""
    return [
        f"{module}.{key}"
        for module, own in capture().items()
        for key, checksum in theirs.get(module, {}).items()
        if own.get(key) != checksum
    ]


def _is_users(module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and not is_installed(file)


def _variables(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Yield the public variables of a module and of its classes. Private ones are usually caches or flags."""
    for name, value in list(vars(module).items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
            yield from ((f"{name}.{key}", each) for key, each in vars(value).items() if not key.startswith("_"))
        elif not name.startswith("_"):
            yield name, value


def _comparable_text(value: Any) -> str | None:
    """Return text that is equal for equal values, or None if the value is not plain data.

    Plain data is scalars, arrays, and containers and config objects of them. A function is compared by its name.
    """
    if type(value) is FunctionType:  # top level only: a container of functions is a registry that imports fill
        return value.__code__.co_name
    parts, pending = [], [value]
    for part in pending:
        kind = type(part)  # not isinstance, which would make a lazy proxy load its target
        room = _MOST_PARTS - len(pending)
        if issubclass(kind, str | bytes):
            parts.append(repr(part[:_MOST_PARTS]))
        elif issubclass(kind, _SCALARS):
            parts.append(repr(part))
        elif kind is np.ndarray and not part.dtype.hasobject:
            parts.append(f"{part.dtype}{part.shape}{zlib.crc32(part.tobytes()) if part.size <= room else ''}")
        elif issubclass(kind, dict | list | tuple | set | frozenset):
            parts.append(f"{kind.__name__} of {len(part)}")
            if len(part) <= room:
                is_set = issubclass(kind, set | frozenset)
                pending += part.items() if issubclass(kind, dict) else sorted(part, key=repr) if is_set else part
        elif _is_config(kind) and (attributes := getattr(part, "__dict__", None)) is not None:
            parts.append(kind.__name__)
            pending.append(attributes)
        else:
            return None
    return ", ".join(parts)


def _is_config(kind: type) -> bool:
    """Whether objects of this class are compared by their attributes.

    Most classes of installed libraries are not, because their objects may represent a resource of the process.
    """
    is_users = _is_users(sys.modules.get(kind.__module__))
    return is_users or kind in (argparse.Namespace, SimpleNamespace) or dataclasses.is_dataclass(kind)
