"""Settings that a script has changed in its own modules, on their way to the workers of `local()`.

A worker imports those modules afresh, so it would miss `config.SIZE = 512`, which a DataLoader's forked worker sees.
"""

import argparse
import contextlib
import dataclasses
import enum
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_MOST_PARTS = 10_000  # more is data, not a setting
_SCALARS = (str, bytes, int, float, complex, type(None), PurePath, enum.Enum, range, np.generic)
_INSTALLED = tuple(
    f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


class Settings(NamedTuple):
    """Those of one module, by `NAME` or `Class.NAME`."""

    forms: dict[str, str | None]  # None for what is no plain data
    values: bytes


_trainers: dict[str, Settings] = {}  # in a worker, by module


def is_installed(path: Path | str) -> bool:
    return str(path).startswith(_INSTALLED) or "/site-packages/" in str(path)


def capture() -> dict[str, Settings]:
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and not (is_installed(file) or name.startswith(("batchwell", "__"))):
            values = dict(_variables(module))
            forms = {key: _form(value) for key, value in values.items()}
            try:
                found[name] = Settings(forms, pickle.dumps({key: values[key] for key in forms if forms[key]}))
            except Exception:  # a class of its own may pickle in any way
                found[name] = Settings(forms, b"")
    return found


def adopt(trainers: dict[str, Settings]) -> None:
    _trainers.update(trainers)


def restore(module: ModuleType) -> list[str]:
    """As soon as it is imported, so that those who import from it get the same. Gives the names that stay behind."""
    if not (theirs := _trainers.get(module.__name__)):
        return []
    own = {key: _form(value) for key, value in _variables(module)}
    changed = [key for key, form in theirs.forms.items() if own.get(key) != form]
    # A private flag says that this process has done something, which the worker has yet to do.
    plain = [key for key in changed if theirs.forms[key] and not (_is_private(key) and theirs.forms[key] == "True")]
    others = [key for key in changed if not theirs.forms[key]]
    if not others:  # or `loaded = True` would arrive without what was loaded
        with contextlib.suppress(Exception):
            values = pickle.loads(theirs.values) if plain else {}
            for key in plain:
                owner, _, name = key.rpartition(".")
                setattr(getattr(module, owner) if owner else module, name, values[key])
            return []
    return [f"{module.__name__}.{key}" for key in (*plain, *others) if not _is_private(key)]


def _is_private(key: str) -> bool:
    return key.rpartition(".")[2].startswith("_")


def _variables(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        is_own_class = issubclass(type(value), type) and vars(value).get("__module__") == module.__name__
        named = [(f"{name}.{key}", each) for key, each in vars(value).items()] if is_own_class else [(name, value)]
        yield from ((key, each) for key, each in named if not key.endswith("__"))


def _form(value: Any) -> str | None:
    """Equal for equal plain data: scalars, small arrays, and containers and config objects of them."""
    parts, pending = [], [value]
    for part in pending:
        kind = type(part)  # not isinstance, which would wake a lazy proxy
        if issubclass(kind, _SCALARS):
            parts.append(repr(part))
        elif kind is np.ndarray and part.size <= _MOST_PARTS:
            parts.append(f"{part.dtype}{part.tolist()}")
        elif issubclass(kind, dict | list | tuple | set | frozenset) and len(part) <= _MOST_PARTS:
            parts.append(f"{kind.__name__} of {len(part)}")
            is_set = issubclass(kind, set | frozenset)
            pending += part.items() if issubclass(kind, dict) else sorted(part, key=repr) if is_set else part
        elif _is_config(kind) and (attributes := getattr(part, "__dict__", None)) is not None:
            parts.append(kind.__name__)
            pending.append(attributes)
        else:
            return None
        if len(pending) > _MOST_PARTS:
            return None
    return ", ".join(parts)


def _is_config(kind: type) -> bool:
    """Objects of installed libraries are left alone: they may stand for something in the process."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users = isinstance(file, str) and not is_installed(file)
    return is_users or kind in (argparse.Namespace, SimpleNamespace) or dataclasses.is_dataclass(kind)
