"""Detects whether a dataset's `__getitems__`, which DataLoader prefers, may give other samples than `__getitem__`."""

import inspect
import sys
from typing import Any

_MAX_NESTING = 32


def may_differ(dataset: Any, depth: int = 0) -> bool:
    """Return whether the dataset's `__getitems__` may give other samples than its `__getitem__`.

    The answer is False if the dataset lacks the method, or uses a library's version that only calls `__getitem__`.
    """
    # With getattr, a wrapper that forwards unknown names would expose its inner dataset's method and be bypassed.
    method = inspect.getattr_static(dataset, "__getitems__", None)
    if method is None:
        return False
    if depth > _MAX_NESTING:
        return True
    for module, name in (("torch.utils.data", "Subset"), ("torch.utils.data", "StackDataset"), ("datasets", "Dataset")):
        kind: Any = getattr(sys.modules.get(module), name, None)
        if method is not getattr(kind, "__getitems__", None):
            continue
        is_overridden = type(dataset).__getitem__ is not kind.__getitem__
        if module == "datasets":  # its __getitems__ passes the list of ids to __getitem__
            return is_overridden
        # torch's __getitems__ would bypass a subclass's __getitem__, which the subclass's author never intends.
        return not is_overridden and any(may_differ(inner, depth + 1) for inner in _inner(dataset))
    return True


def _inner(dataset: Any) -> list[Any]:
    """Return the datasets inside a StackDataset or a Subset."""
    stacked = vars(dataset).get("datasets", [vars(dataset).get("dataset")])
    return list(stacked.values() if isinstance(stacked, dict) else stacked)
