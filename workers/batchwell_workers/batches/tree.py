"""Samples as trees: walking them, naming their fields, and the kinds of leaf that can be sent."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from batchwell._wire.batch import MAX_DEPTH as MAX_DEPTH
from batchwell._wire.leaves import is_instance, to_key
from batchwell._wire.leaves import to_array as to_array
from batchwell.errors import ConfigError, some, suggest

LONE = "data"  # the field name of a sample that is a single leaf
MAX_FIELDS = 65_536
MAX_FIELD_DEPTH = MAX_DEPTH - 2  # of the nesting inside one field: a sample and a batch add a level each

_PLAIN = (np.ndarray, np.generic, int, float, complex, str, bytes, type(None), PurePath, frozenset)


class ListValue(list[Any]):
    """A list that is one value, not a branch: a row of words, or a JSON array."""


class DictValue(dict[Any, Any]):
    """A dict that is one value, not a branch, so its keys may differ between samples."""


def as_value(value: Any) -> Any:
    return ListValue(value) if type(value) is list else DictValue(value) if type(value) is dict else value


def flatten(sample: Any, is_leaf: Callable[[str, Any], bool]) -> tuple[Any, dict[str, Any]]:
    """Return a sample's structure, and its leaves by name. `is_leaf` may stop the walk at a list or a tuple."""
    leaves: dict[str, Any] = {}

    def walk(node: Any, name: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"the sample is nested more than {MAX_DEPTH} deep, or holds itself")
        prefix = f"{name}/" if depth else ""
        if isinstance(node, Mapping) and not is_value(node):
            return {to_key(key): walk(child, f"{prefix}{to_key(key)}", depth + 1) for key, child in node.items()}
        name = name if depth else LONE
        if isinstance(node, list | tuple) and not (is_value(node) or is_leaf(name, node)):
            return [walk(child, f"{prefix}{at}", depth + 1) for at, child in enumerate(node)]
        if name in leaves:
            raise ValueError(f"two fields are both named {name!r}; rename one")
        if len(leaves) == MAX_FIELDS:
            raise ValueError(f"the sample has over {MAX_FIELDS} fields; return a long list as one array")
        leaves[name] = node
        return name

    return walk(sample, "", 0), leaves


def leaves_of(sample: Any, in_lists: bool = True) -> dict[str, Any]:
    """Return a sample's leaves by name. With `in_lists` false, a list or a tuple counts as one leaf."""
    return flatten(sample, lambda name, node: not in_lists)[1]


def map_leaves(node: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return a copy of the tree, with `change` applied to each leaf, except those of a long list of Python numbers."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the sample is nested more than {MAX_DEPTH} deep, or holds itself")
    if isinstance(node, Mapping):
        return like(node, {key: map_leaves(child, change, depth + 1) for key, child in node.items()})
    if _is_long_number_list(node):
        return like(node, list(node))
    if isinstance(node, list | tuple):
        return like(node, [map_leaves(child, change, depth + 1) for child in node])
    return change(node)


def _is_long_number_list(node: Any) -> bool:
    """Whether a node is a list such as of token ids, where a Python call for each would cost more than tokenizing."""
    return isinstance(node, list) and len(node) > 8 and set(map(type, node)) <= {int, float}


def like(node: Any, children: Any) -> Any:
    """Return `children`, a list or a dict, in the same kind of container as `node`."""
    if is_value(node):
        return as_value(children)
    if hasattr(node, "_make"):
        return node._make(children)
    return tuple(children) if isinstance(node, tuple) else children


def private_copy(sample: Any) -> Any:
    """Return a deep copy of a sample, since the code that made it may reuse a buffer or return its own data."""
    return map_leaves(sample, _copy_leaf)


def writable(sample: Any) -> Any:
    """Return the sample with writable, C-contiguous arrays.

    User code may write to an array in place, or pass it to a library that needs plain strides.
    """
    return map_leaves(sample, lambda leaf: np.require(leaf, None, ["C", "W"]) if type(leaf) is np.ndarray else leaf)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if is_instance(leaf, "torch", "Tensor"):
        return leaf.detach().clone()
    if is_instance(leaf, "PIL.Image", "Image"):
        return leaf.copy()
    return bytes(leaf) if isinstance(leaf, bytearray | memoryview) else leaf


def check_plain(sample: Any, also: tuple[type, ...] = ()) -> None:
    """Raise TypeError unless every leaf has a type that another worker is sure to unpickle as it was.

    An object of a user's class might be unpickled differently, or might need to write to its read-only arrays.
    """

    def check(leaf: Any) -> None:
        is_known = is_instance(leaf, "torch", "Tensor") or is_instance(leaf, "PIL.Image", "Image")
        if not (is_known or isinstance(leaf, _PLAIN + also)):
            raise TypeError(f"a {type(leaf).__name__} is not plain data")

    map_leaves(sample, check)


def weigh(node: Any) -> int:
    """Estimate how many bytes a sample's leaves hold."""
    if isinstance(node, dict | list | tuple):
        children = node.values() if isinstance(node, dict) else node
        return len(node) if _is_long_number_list(node) else sum(map(weigh, children))
    return len(node) if isinstance(node, str | bytes) else int(getattr(node, "nbytes", 1))


def is_value(leaf: Any) -> bool:
    """Whether a leaf travels in the header rather than as an array."""
    return leaf is None or isinstance(leaf, str | bytes | ListValue | DictValue)


def find(sample: Any, name: str) -> list[Any] | None:
    """Return the keys that lead to the field or branch called `name`, or None if there is none."""
    if isinstance(sample, Mapping):
        if name in sample:
            return [name]
        children: Any = sample.items()
    elif isinstance(sample, list | tuple):
        children = enumerate(sample)
    else:
        return None
    for key, child in children:
        if name == str(key):
            return [key]
        if name.startswith(f"{key}/") and (rest := find(child, name[len(str(key)) + 1 :])):
            return [key, *rest]
    return None


def path_to(sample: Any, name: str) -> list[Any]:
    if (path := find(sample, name)) is not None:
        return path
    if name == LONE and not isinstance(sample, Mapping):
        return []
    raise missing_field(name, leaves_of(sample))


def nest(leaves: Iterable[tuple[Sequence[str], Any]]) -> dict[str, Any]:
    """Build nested dicts from pairs of a path and a leaf."""
    root: dict[str, Any] = {}
    for path, leaf in leaves:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or path[-1] in node:
            raise ConfigError(f"the field {'/'.join(path)!r} collides with another. Rename one in `fields`.")
        node[path[-1]] = leaf
    return root


def missing_field(name: str, known: Collection[str]) -> ConfigError:
    is_tuple = "0" in known and not name[:1].isdigit()
    fix = f"A tuple's fields are named by place: {some(list(known), 8)}." if is_tuple else suggest(name, known)
    return ConfigError(f"the sample has no field {name!r}. {fix}")


def get(sample: Any, path: list[Any]) -> Any:
    for key in path:
        sample = sample[key]
    return sample


def put(sample: Any, path: list[Any], value: Any) -> Any:
    """Return a copy of the sample with the field at `path` set to `value`. The original is not changed."""
    if not path:
        return value
    children: Any = dict(sample) if isinstance(sample, Mapping) else list(sample)
    children[path[0]] = put(sample[path[0]], path[1:], value) if len(path) > 1 else value
    return like(sample, children)
