"""Whether a data set's `__getitems__`, which a DataLoader prefers, can give other samples than its `__getitem__`."""

import inspect
import sys
from typing import Any

_MAX_NESTING = 32


def may_differ(dataset: Any, depth: int = 0) -> bool:
    """False for a data set without the method, and for the libraries' own, which only call `__getitem__`."""
    # Not getattr: a wrapper that forwards unknown names would lend its inner data set's method, and be bypassed.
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
        if module == "datasets":  # it passes the list of ids to __getitem__
            return is_overridden
        # torch's would bypass a subclass's __getitem__, which is never what the subclass's author meant.
        return not is_overridden and any(may_differ(inner, depth + 1) for inner in _inner(dataset))
    return True


def _inner(dataset: Any) -> list[Any]:
    """The data sets inside a StackDataset or a Subset."""
    stacked = vars(dataset).get("datasets", [vars(dataset).get("dataset")])
    return list(stacked.values() if isinstance(stacked, dict) else stacked)
