"""A built batch, and the information that is needed to display it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batchwell._wire.frame import Array
from batchwell_workers.batches.columns import Field

Decode = Callable[[list[int]], str]  # turns token ids into text


class DisplayHints(NamedTuple):
    """What the ops have done to a field: its kind, its layout, and what to undo before it is displayed."""

    kind: str = "image"
    undo: tuple[Callable[[Array], Array], ...] = ()
    is_bgr: bool = False
    is_time_last: bool = False  # whether a spectrogram is bands × frames
    is_padded_left: bool = False

    def undone_by(self, undo: Callable[[Array], Array]) -> "DisplayHints":
        return self._replace(undo=(undo, *self.undo))


class Legend(NamedTuple):
    classes: list[str] | None = None
    display_hints: Mapping[str, DisplayHints] = {}
    annotated: str | None = None  # the field that keypoints and boxes are drawn on
    locate: Callable[[int], str | None] = lambda row: None  # returns the file that a row came from
    decoders: Mapping[str, Decode] = {}  # by field
    names: Mapping[str, Mapping[int, str]] = {}  # the class names of "boxes" and of "mask", by number


class Batch(NamedTuple):
    header: dict[str, Any]
    structure: Any
    fields: dict[str, Field]
    legend: Legend
