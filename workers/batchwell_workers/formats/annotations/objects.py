"""The objects in a source's images. The scan reads them once, and stores them as arrays that all workers share."""

from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable
from batchwell_workers.formats.images.decode import read_image
from batchwell_workers.formats.images.reader import ImageReader
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder, starts

Size = tuple[int, ...]  # the height and the width


class Faults:
    """Counts the faults of annotation files by kind, and keeps an example of each."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def add(self, kind: str, example: str, count: int = 1) -> None:
        self._counts[kind] += count
        self._examples.setdefault(kind, example)

    def note(self, index: IndexBuilder) -> None:
        for kind, count in self._counts.items():
            index.note(f"{kind}: {count:,}. The first: {self._examples[kind]}.")


class ObjectsBuilder:
    """Collects objects in any order. An entry is an image as the annotations list it, numbered from 0."""

    def __init__(self, entries: int, *fields: str) -> None:
        """`fields` are the whole numbers that each object has beside its box."""
        self.sizes = np.zeros((entries, 2), np.int64)  # as the annotations state them, or 0
        self.bad: dict[int, str] = {}  # why an entry is a bad sample
        self.faults = Faults()
        self._fields, self._owners, self._corners, self._numbers = fields, array("q"), array("f"), array("q")

    def add(self, entry: int, corners: tuple[float, ...], *numbers: int) -> None:
        self._owners.append(entry)
        self._corners.extend(corners)
        self._numbers.extend(numbers)

    def save(self, index: IndexBuilder, entries: Array, name_object: Callable[[int, int], str]) -> None:
        """Store the objects. `entries` has each sample's entry. `name_object` takes an entry and an object's number.

        The caller adds each sample's `digest` to the fingerprint. The entries of other images stay out of it, so that
        a file can grow under a snapshot.
        """
        owners, boxes = np.array(self._owners, np.int64), np.array(self._corners, np.float32).reshape(-1, 4)
        bad = [self.bad[entry] for entry in entries.tolist() if entry in self.bad]
        if len(bad) == len(entries):
            raise ConfigError(f"no image has annotations that can be read. The first: {bad[0]}.")
        if bad:
            self.faults.add("images whose annotations cannot be read, which are bad samples", bad[0], len(bad))
        self._count_odd_boxes(owners, boxes, name_object)
        self.faults.note(index)
        numbers = np.array(self._numbers, np.int64).reshape(-1, len(self._fields))
        columns = dict(zip(self._fields, numbers.T, strict=True))
        arrays = {"entries": entries, "sizes": self.sizes, "order": np.argsort(owners, kind="stable"), "boxes": boxes}
        arrays["starts"] = starts(np.bincount(owners, minlength=len(self.sizes)))
        for name, values in (arrays | columns).items():
            index.add(f"objects/{name}", values, in_fingerprint=False)
        reasons = [printable(self.bad.get(entry, "")).encode() for entry in range(len(self.sizes))]
        index.add_texts("objects/reasons", reasons, in_fingerprint=False)
        index.scan_result.meta["object fields"] = ["boxes", *self._fields]
        # As with YOLO's labels, the boxes are corners whatever box_format says.
        index.scan_result.meta["yolo"] = "boxes"

    def _count_odd_boxes(self, owners: Array, boxes: Array, name_object: Callable[[int, int], str]) -> None:
        sides = self.sizes[owners][:, ::-1]
        # Rounding leaves many boxes outside by up to a pixel.
        is_outside = ((boxes[:, :2] < -1) | ((boxes[:, 2:] > sides + 1) & (sides > 0))).any(1)
        is_empty = (boxes[:, 2:] == boxes[:, :2]).any(1)
        for kind, is_odd in (("reach outside their image", is_outside), ("have no area", is_empty)):
            if len(odd := np.flatnonzero(is_odd)):
                example = name_object(int(owners[odd[0]]), int(odd[0]))
                self.faults.add(f"boxes that {kind}, which are served as they are", example, len(odd))


class Objects:
    """Reads what an ObjectsBuilder has stored."""

    def __init__(self, index: Index) -> None:
        self.entries, self._sizes = index["objects/entries"], index["objects/sizes"]
        self._order, self._starts = index["objects/order"], index["objects/starts"]
        self._reasons = index.texts("objects/reasons")
        self.columns = {field: index[f"objects/{field}"] for field in index.meta["object fields"]}

    def of(self, id: int) -> Array:
        """Return the numbers of a sample's objects."""
        entry = self.entries[id]
        return self._order[self._starts[entry] : self._starts[entry + 1]]

    def read(self, id: int, size: Size, image: Item, images: ImageReader, file: object) -> dict[str, Any]:
        """Return the fields of a sample whose image has this size. The other arguments are for messages."""
        entry = self.entries[id]
        if reason := self._reasons[entry]:
            raise ValueError(reason.decode())
        stated = tuple(self._sizes[entry].tolist())
        if all(stated) and stated != size:
            advice = images.advise_turn(read_image(image)) if stated == size[::-1] else ""
            raise ValueError(
                f"{file} gives the image {stated[1]}×{stated[0]} pixels, and it has {size[1]}×{size[0]}. "
                + (advice or "If the image was resized, its annotations no longer fit it")
            )
        own = self.of(id)
        return {field: column[own] for field, column in self.columns.items()}

    def digest(self, id: int, *more: bytes) -> bytes:
        """Return a value that changes whenever a sample's objects do, or `more`."""
        entry, own = self.entries[id], self.of(id)
        parts = [self._sizes[entry].tobytes(), *(column[own].tobytes() for column in self.columns.values()), *more]
        return blake2b(b"".join(parts) + (b"bad" if self._reasons[entry] else b""), digest_size=16).digest()


def save_names(index: IndexBuilder, key: str, names: Mapping[int, str]) -> None:
    """Record the names of the "box classes" or the "mask classes", for the contact sheet."""
    index.scan_result.meta[key] = [[number, printable(name)] for number, name in sorted(names.items())]
