"""Settings that a script has changed in its own modules, which the workers of `local()` would miss in silence.

A worker imports those modules afresh, so it lacks `config.SIZE = 512`, which a DataLoader's forked worker sees.
They are only compared. Copying them would apply an import's own changes twice, and bring along unseeded draws.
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

_MOST_PARTS = 10_000  # more is data, and only its size is compared
_SCALARS = (int, float, complex, type(None), PurePath, enum.Enum, range, np.generic)
_INSTALLED = tuple(
    f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


def is_installed(path: Path | str) -> bool:
    return str(path).startswith(_INSTALLED) or "/site-packages/" in str(path)


def capture() -> Settings:
    found: Settings = {}
    for name, module in list(sys.modules.items()):
        if _is_users(module) and not name.startswith(("batchwell", "__")):
            found[name] = {}
            for key, value in _variables(module):
                with contextlib.suppress(Exception):  # a class of the user's may fail in any way
                    if form := _form(value):
                        found[name][key] = zlib.crc32(form.encode())
    return found


def differing(theirs: Settings) -> list[str]:
    """Of the modules that this process has imported too."""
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
    """The public ones: a private one is a cache or a flag."""
    for name, value in list(vars(module).items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
            yield from ((f"{name}.{key}", each) for key, each in vars(value).items() if not key.startswith("_"))
        elif not name.startswith("_"):
            yield name, value


def _form(value: Any) -> str | None:
    """Equal for equal plain data: scalars, arrays, and containers and config objects of them. None for other things."""
    if type(value) is FunctionType:  # not within a container, which is a registry that other imports fill
        return value.__code__.co_name
    parts, pending = [], [value]
    for part in pending:
        kind = type(part)  # not isinstance, which would wake a lazy proxy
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
    """Objects of installed libraries are left alone: they may stand for something in the process."""
    is_users = _is_users(sys.modules.get(kind.__module__))
    return is_users or kind in (argparse.Namespace, SimpleNamespace) or dataclasses.is_dataclass(kind)
