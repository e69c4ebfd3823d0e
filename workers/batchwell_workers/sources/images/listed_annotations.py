"""The files that speak of all images of an `images` source at once: `image_list`, `coco` and `metadata`.

An image is served only if each of these files names it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwell.errors import ConfigError, counted, printable
from batchwell_workers.formats.annotations.coco import CocoObjects, CocoScan
from batchwell_workers.formats.annotations.objects import Size
from batchwell_workers.formats.images.reader import ImageReader
from batchwell_workers.sources.images.metadata import Metadata
from batchwell_workers.sources.images.name_lists import Entries, ImageFinder, named_file, read_list
from batchwell_workers.sources.images.params import ImagesParams
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context


class ListedAnnotations:
    def __init__(self, params: ImagesParams, context: Context) -> None:
        self._params, self._context = params, context
        self.metadata = Metadata(params.metadata, params, context) if params.metadata else None
        self._coco: CocoObjects | None = None
        self._coco_fields = ["boxes", "box_labels", "iscrowd", "image_id", *params.coco_fields] if params.coco else []
        self._classes = params.classes if isinstance(params.classes, list) else None

    def __bool__(self) -> bool:
        return bool(self._params.image_list or self._params.coco or self.metadata)

    @property
    def suffixes(self) -> set[str]:
        """The suffixes of these files, which may lie among the images."""
        paths = (self._params.image_list, self._params.coco, self.metadata and self.metadata.path)
        return {layout.suffix(path) for path in paths if path}

    def scan(self, root: Folder, images: Sequence[str], index: IndexBuilder) -> set[str]:
        """Read the files, and return those of `images` that are not served."""
        params, finder, kept = self._params, ImageFinder(root, images), list(images)

        def keep(entries: Entries, is_choice: bool = False) -> dict[str, int]:
            places = finder.match(entries, index)
            if not is_choice and (others := [name for name in kept if name not in places]):
                count = counted(len(others), "image")
                index.note(f"left out {count} that {entries.file} does not name. The first: {printable(others[0])}.")
            kept[:] = [name for name in kept if name in places]
            if not kept:
                raise ConfigError(f"{entries.file} names none of the images that the source's other files name.")
            return places

        if params.image_list:
            keep(read_list(named_file(params, "image_list", params.image_list, self._context)), is_choice=True)
        if self.metadata:
            self._rows = keep(self.metadata.scan(finder, index))
        if params.coco:
            file = named_file(params, "coco", params.coco, self._context)
            self._coco_scan = CocoScan(file, params.coco_fields, index)
            self._entries = keep(Entries(file, self._coco_scan.names, "images[{}]".format))
        return set(images).difference(kept)

    def save(self, images: Sequence[str], taken: Sequence[str], index: IndexBuilder) -> None:
        """Store what the files say about the images that are served. `taken` are the fields that those have anyway."""
        if self._params.coco:
            self._coco_scan.save(np.array([self._entries[name] for name in images], np.int64))
            del self._coco_scan, self._entries  # this worker goes on to serve batches
        if self.metadata:
            rows = np.array([self._rows[name] for name in images], np.int64)
            self.metadata.save(rows, [*taken, *self._coco_fields], self._classes, index)
            del self._rows

    @property
    def has_labels(self) -> bool:
        """Whether `label` comes from the metadata, and so not from class folders."""
        return bool(self.metadata and "label" in self.metadata.table.columns)

    @property
    def fields(self) -> list[str]:
        """The names of the fields that the files add, and of the fields nested in those."""
        columns = self.metadata.table.columns if self.metadata else {}
        nested = (f"{name}/{leaf}" for name, leaves in columns.items() for leaf in leaves if leaf)
        return [*self._coco_fields, *(name for name in columns if name != "image"), *nested]

    def open(self, index: Index) -> None:
        self.ragged: list[str] = []
        if self._params.coco:
            self._coco = CocoObjects(index, self._params.coco_fields, layout.without_query(self._params.coco))
            self.ragged += self._coco.ragged
        if self.metadata:
            self.metadata.open(index)
            self.ragged += self.metadata.ragged

    def read(self, id: int, size: Size, image: Item, images: ImageReader) -> dict[str, Any]:
        fields = self._coco.read(id, size, image, images) if self._coco else {}
        return fields | self.metadata.read(id) if self.metadata else fields

    def skim(self, id: int, field: str) -> dict[str, Any] | None:
        """Return part of a sample that has this field, if that needs no image."""
        if self._coco and field == "image_id":
            return {field: self._coco.image_id(id)}
        return self.metadata.read(id) if self.metadata and field.partition("/")[0] in self.metadata.columns else None

    def versions(self) -> Iterator[list[bytes]]:
        """Yield for each sample in turn the values that change whenever its fields may have."""
        of_table = [self.metadata.version()] if self.metadata else []
        return ([*of_table, self._coco.digest(id)] if self._coco else of_table for id in itertools.count())
