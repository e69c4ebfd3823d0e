"""A built batch, and the information that is needed to display it."""

from collections.abc import Callable, Mapping, Sequence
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
    lengths: str | None = None  # the field that holds its length before padding
    is_spectrogram: bool = False
    is_audio: bool = False
    rate: int | None = None  # of audio, if an op states it

    def undone_by(self, undo: Callable[[Array], Array]) -> "DisplayHints":
        return self._replace(undo=(undo, *self.undo))


class Piece(NamedTuple):
    """The part of a document that a packed row holds."""

    document: int
    offset: int
    length: int


class Provenance(NamedTuple):
    """Where a row came from, in words for a person."""

    place: str | None = None  # its file, with its line if it has one
    pieces: Sequence[Piece] = ()  # of a packed row, in order, also the excluded ones
    describe_document: Callable[[int], str | None] = lambda id: None


class Legend(NamedTuple):
    classes: list[str] | None = None
    display_hints: Mapping[str, DisplayHints] = {}
    annotated: str | None = None  # the field that keypoints and boxes are drawn on
    locate: Callable[[int], str | None] = lambda row: None  # returns the file that a row came from
    decoders: Mapping[str, Decode] = {}  # by field
    names: Mapping[str, Mapping[int, str]] = {}  # the class names of "boxes" and of "mask", by number
    audio_rate: int | None = None  # the source's
    provenance: Callable[[int], Provenance] = lambda row: Provenance()


class Batch(NamedTuple):
    header: dict[str, Any]
    structure: Any
    fields: dict[str, Field]
    legend: Legend
