"""The `images` source, which serves a folder of images. The folders directly under it are the classes."""

import itertools
import os
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, some
from batchwell_workers.formats.annotations.objects import save_names
from batchwell_workers.formats.images import sidecar_scan, sidecars
from batchwell_workers.formats.images.decode import read_image
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.images.reader import picture_size
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import UNREAD, Source, placeholder
from batchwell_workers.sources.class_folders import choose_classes, save_labels
from batchwell_workers.sources.images.listed_annotations import ListedAnnotations
from batchwell_workers.sources.images.params import ImagesParams
from batchwell_workers.storage import files, layout, listing, vision_layouts
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.folders import Folder, Item, LocalFolder
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.pinned import FilesFound
from batchwell_workers.storage.vision_layouts import beside
from batchwell_workers.usercode.context import Context

_FINGERPRINT_FILES, _FINGERPRINT_PIECES = 128, 4
_MAX_LISTED_LABEL = 100_000  # `classes` has a name for every number up to the largest label


class _Folder:
    """The images directly in one folder."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.top = prefix.partition("/")[0]
        self.names: list[bytes] = []
        self.stamps = array("q")

    def items(self, root: Folder) -> Iterator[Item]:
        stamps = map(files.Stamp, self.stamps[::2], self.stamps[1::2])
        return (Item(root, os.fsdecode(name), stamp) for name, stamp in zip(self.names, stamps, strict=True))

    def leave_out(self, names: set[str]) -> int:
        """Remove the images with these names, and return how many are left."""
        kept = [at for at, name in enumerate(self.names) if os.fsdecode(name) not in names]
        self.names = [self.names[at] for at in kept]
        self.stamps = array("q", (number for at in kept for number in self.stamps[2 * at : 2 * at + 2]))
        return len(kept)


class ImagesSource(Source[ImagesParams]):
    Params = ImagesParams
    costly = True

    def __init__(self, params: ImagesParams, context: Context) -> None:
        super().__init__(params, context)
        self._listed = ListedAnnotations(params, context)
        self._key = "image/" if params.metadata else ""  # of the list of images in the index, which the table shares

    def scan(self, index: IndexBuilder) -> int:
        root = self.params.as_folder(self.context)
        if isinstance(root, LocalFolder) and not root.path.is_dir():
            raise ConfigError(f"{root} is a file. Give the folder that holds the images.")
        if self.context.pinned:
            folders = _in_folders(self.context.pinned.items(root))
        else:
            self._check_layout(root, index)
            folders = _list(root, index, {*sidecar_scan.suffixes_beside(self.params), *self._listed.suffixes})
        if self.context.only_lists:
            raise FilesFound([item for folder in folders for item in folder.items(root)])
        for note in root.notes:
            index.note(note)
        if self.params.masks:
            masks = sidecar_scan.claimed(self.params, self.context, root, _names_in(folders))
            if not (folders := [folder for folder in folders if folder.leave_out(masks)]):
                raise ConfigError(f"every image in {root} is a mask, by masks = {self.params.masks!r}.")
        if self._listed:
            unlisted = self._listed.scan(root, _names_in(folders), index)
            folders = [folder for folder in folders if folder.leave_out(unlisted)]
        if named := beside.masks_among(folder.names for folder in folders):
            index.note(
                f"these seem to be the masks of other images, and are served as images: {some(named, 2)}. To pair "
                f'them, set masks = "{{stem}}{beside.MASK_ENDING}" on the source.'
            )
        classes = self._classes(root, folders, index)
        if classes is not None:
            folders = [folder for folder in folders if folder.top]
            save_labels(index, classes, [folder.top for folder in folders], [len(folder.names) for folder in folders])
        names = [name for folder in folders for name in folder.names]
        stamps = np.concatenate([np.array(folder.stamps, np.int64) for folder in folders]).reshape(-1, 2)
        Listed.save(index, root, names, stamps, self._key)
        index.scan_result.uneven_image = "image"
        index.scan_result.is_named_by_file = not any(b"?" in name for name in names)  # errors cut what looks signed
        listed = Listed(index.opened(), self.params, self._key)
        sample = [listed[id] for id in files.evenly(len(names), _FINGERPRINT_FILES)]
        listing.add_bytes_to_fingerprint(index, sample, _FINGERPRINT_PIECES)
        images = sidecars.image_reader(self.params, self.context, index.opened(), self._listed.fields)
        images.inspect_files("image", sample, index)
        if self.params.masks or self.params.keypoints or self.params.boxes or self.params.captions:
            sidecar_scan.scan(self.params, self.context, root, _names_in(folders), index)
        if self._listed:
            self._listed.save(_names_in(folders), self._own_fields(index), index)
        self._name_classes(index)
        return len(names)

    def _own_fields(self, index: IndexBuilder) -> list[str]:
        """Return the fields that a sample has without its metadata."""
        params, meta = self.params, index.scan_result.meta
        fields = ["image", "path", *(field for key, field in sidecars.FIELDS.items() if getattr(params, key))]
        fields += ["label"] if "labels" in index.scan_result.arrays else []
        fields += ["box_labels"] if meta.get("yolo") else []
        return [*fields, *meta.get("object fields", ()), *(["keypoints"] if params.yolo == "poses" else [])]

    def _name_classes(self, index: IndexBuilder) -> None:
        """Where images have no `label`, let the stream's classes name the labels of the boxes."""
        found = index.scan_result
        if self.params.mask_classes:
            save_names(index, "mask classes", dict(enumerate(self.params.mask_classes)))
        names = dict(found.meta.get("box classes", ()))
        has_label = "labels" in found.arrays or "label" in found.meta.get("metadata columns", ())
        if names and not has_label and min(names) >= 0 and max(names) <= _MAX_LISTED_LABEL:
            found.classes = [names.get(label, f"unused {label}") for label in range(max(names) + 1)]

    def _check_layout(self, root: Folder, index: IndexBuilder) -> None:
        """Refuse a detection or segmentation data set, whose folders would be mistaken for classes.

        A config that names annotation files or sets `classes` was written with the layout in mind, so it is served.
        """
        params = self.params
        if params.coco or params.metadata:
            return
        if params.classes is True and not params.has_geometry and not params.image_list:
            vision_layouts.refuse(root)
        elif params.classes is True and (found := vision_layouts.recognise(root)):
            index.note(f"{root} is laid out as {found.name}, so `label` means nothing. Set classes = false.")
        elif params.classes is False and not params.has_geometry and (found := vision_layouts.recognise(root)):
            index.note(f"{root} is laid out as {found.name}, but all its images are served alike, masks included.")

    def _classes(self, root: Folder, folders: list[_Folder], index: IndexBuilder) -> list[str] | None:
        given = self.params.classes
        if self._listed.has_labels or (given is True and (self.params.coco or self.params.metadata)):
            return None
        counts = Counter[str]()
        for folder in filter(lambda folder: folder.top, folders):
            counts[folder.top] += len(folder.names)
        loose = _names_in([folder for folder in folders if not folder.top])
        # Without class folders, the classes in a snapshot are those of the boxes.
        return choose_classes(given, root, counts, loose, "image", index, self.context.pinned if counts else None)

    def open(self, index: Index) -> None:
        self._files = Listed(index, self.params, self._key)
        self._labels = index.get("labels")
        self._listed.open(index)
        self._images = sidecars.image_reader(self.params, self.context, index, self._listed.fields)
        self._sidecars = sidecars.Sidecars(index, self.params, self._images)
        self.ragged = [*self._sidecars.ragged, *self._listed.ragged]
        self.decoded = None if self.params.has_geometry else ("image", "label", "path", "caption", *self._listed.fields)

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        assert self._listed.metadata
        return self._listed.metadata.table.do_job(kind, index, report, pieces, out)

    def types(self) -> dict[str, str]:
        return self._listed.metadata.table.types() if self._listed.metadata else {}

    def files(self) -> list[SourceFile]:
        labels = itertools.repeat(None) if self._labels is None else self._labels.tolist()
        return [
            SourceFile.of([self._files[id]], 1, self._files.name(id), label, self._sidecars.versions(id), *listed)
            for id, label, listed in zip(range(len(self._files)), labels, self._listed.versions(), strict=False)
        ]

    def sample_counts(self) -> Iterator[tuple[str, int]]:
        return ((self._files.folder.show(self._files[id].name), 1) for id in range(len(self._files)))

    def expect(self, ids: list[int]) -> None:
        self._files.folder.expect(itertools.chain((self._files[id].whole() for id in ids), self._sidecars.spans(ids)))

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        item = self._files[id]
        sample: dict[str, Any] = {"image": self._images.read("image", read_image(item), hint)}
        if self._labels is not None:
            sample["label"] = int(self._labels[id])
        sample["path"] = self._files.name(id)
        size = picture_size(sample["image"])
        return sample | self._sidecars.read(id, size, item) | self._listed.read(id, size, item, self._images)

    def skim(self, id: int, field: str) -> Any:
        if field == "path":
            return {"path": self._files.name(id)}
        if fields := self._listed.skim(id, field):
            return fields
        size = self._images.size_of_file(field, self._files[id]) if field == "image" else None
        return {"image": placeholder(*size, 3)} if size else UNREAD

    def locate(self, id: int) -> str:
        return self._files.name(id)

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        if self._labels is not None and field in ("", "label"):
            return self._labels[ids]
        if self._listed.metadata:
            return self._listed.metadata.labels(ids, field)
        advice = (
            " An image may have boxes of many classes, so give a .npy of weights." if "boxes" in self.ragged else ""
        )
        raise ConfigError(f"images are balanced by `label`, which needs a folder for each class, or metadata.{advice}")


def _names_in(folders: list[_Folder]) -> list[str]:
    return [os.fsdecode(name) for folder in folders for name in folder.names]


def _in_folders(items: list[Item]) -> list[_Folder]:
    """Group files without changing their order, so a folder may come several times."""
    folders = []
    for prefix, own in itertools.groupby(items, key=lambda item: item.name[: item.name.rfind("/") + 1]):
        folders.append(folder := _Folder(prefix))
        for item in own:
            folder.names.append(os.fsencode(item.name))
            folder.stamps.extend(item.stamp)
    return folders


def _list(root: Folder, index: IndexBuilder, expected: Collection[str]) -> list[_Folder]:
    """List the folders that hold images, in torchvision's order.

    Other files are reported in a note, unless their suffix is in `expected`.
    """
    folders, others, count = [], Counter[str](), 0
    for prefix, entries in root.walk(lambda name: layout.suffix(name) in layout.IMAGE_SUFFIXES):
        folder = _Folder(prefix)
        for name, stamp in entries:
            if stamp is None:
                if layout.suffix(name) not in expected:
                    others[layout.suffix(name) or name] += 1
                    if not prefix and name in vision_layouts.metadata.NAMES:
                        index.note(f"{name} is not read. To serve its columns, name it with the source's key metadata.")
            else:
                folder.names.append(os.fsencode(prefix + name))
                folder.stamps.extend(stamp)
        index.progress(f"listing {printable(root.name)}", count := count + len(folder.names), None)
        if folder.names:
            folders.append(folder)
    kinds = some([f"{number} {suffix}" for suffix, number in others.most_common()], 5)
    if not folders:
        known = ", ".join(sorted(layout.IMAGE_SUFFIXES))
        raise ConfigError(f"{root} holds no images{f', only {kinds}' if others else ''}. Images end in {known}.")
    if others:
        index.note(f"left out files that are not named as images: {kinds}.")
    return sorted(folders, key=lambda folder: (folder.top, folder.prefix.rstrip("/")))
