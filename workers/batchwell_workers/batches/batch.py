"""A built batch, and what a person needs to know to look at it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batchwell._wire.frame import Array
from batchwell_workers.batches.columns import Field


class DisplayHints(NamedTuple):
    """What a field is, and what has to be undone before a person can look at it."""

    kind: str = "image"
    undo: tuple[Callable[[Array], Array], ...] = ()
    is_bgr: bool = False

    def undone_by(self, undo: Callable[[Array], Array]) -> "DisplayHints":
        return self._replace(undo=(undo, *self.undo))


class Legend(NamedTuple):
    classes: list[str] | None = None
    display_hints: Mapping[str, DisplayHints] = {}
    annotated: str | None = None  # the field that keypoints and boxes lie on
    locate: Callable[[int], str | None] = lambda row: None  # a row's file


class Batch(NamedTuple):
    header: dict[str, Any]
    structure: Any
    fields: dict[str, Field]
    legend: Legend
