"""Checks how deeply a parsed document is nested, before any recursive code sees it."""

from typing import Any

_BRANCHES = frozenset({dict, list})


def is_deeper_than(limit: int, document: dict[str, Any]) -> bool:
    """Return whether a document of plain dicts and lists has more than `limit` levels of them."""
    level: list[Any] = [document]
    for _ in range(limit):
        children = (node.values() if type(node) is dict else node for node in level)
        if not (level := [child for each in children for child in each if type(child) in _BRANCHES]):
            return False
    return True
