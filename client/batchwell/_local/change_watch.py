"""Detects changes to the objects that a script gave to `local()`. The workers hold only a copy of them."""

import time
from collections.abc import Mapping
from typing import Any

from batchwell._local import module_settings, pickled_objects

_CHEAP = 0.05  # seconds of CPU; a comparison that takes less is always made
_SPACING = 20  # after a slower comparison, wait this many times its cost, so that comparing takes about 5% of the time


class ChangeWatch:
    """Compares objects with their state when the watch was created, using checksums of their pickles."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._checksums = {name: pickled_objects.checksum(value) for name, value in objects.items()}
        self._attributes = {name: _attribute_ids(value) for name, value in objects.items()}
        self._settings = module_settings.capture()
        self._due = 0.0
        self.can_be_sent = True  # as of the last comparison

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def changed_objects(self) -> list[str]:
        """Return the names of the changed objects. Where attributes were reassigned, name those attributes instead."""
        started, changed = time.thread_time(), []
        checksums = {name: pickled_objects.checksum(value) for name, value in self._objects.items()}
        self.can_be_sent = None not in checksums.values()
        for name, value in self._objects.items():
            if checksums[name] != self._checksums[name]:
                assigned = _attribute_ids(value).items() - self._attributes[name].items()
                changed += sorted(f"{name}.{key}" for key, _ in assigned) or [name]
        cost = time.thread_time() - started
        self._due = time.monotonic() + _SPACING * cost if cost > _CHEAP else 0.0
        return changed

    def changed_settings(self) -> list[str]:
        """Return the names of changed variables in the script's modules and classes. No pickle includes these."""
        return module_settings.differing(self._settings)


def _attribute_ids(value: Any) -> dict[str, int]:
    return {key: id(each) for key, each in getattr(value, "__dict__", {}).items()}
