"""The `images` source, which serves a folder of images. The folders directly under it are the classes."""

import itertools
import os
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, some
from batchwell_workers.formats.images import sidecars
from batchwell_workers.formats.images.decode import read_image
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.images.reader import Decode, Orientation, picture_size
from batchwell_workers.formats.images.yolo import Kind
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import UNREAD, Source, placeholder
from batchwell_workers.sources.class_folders import Classes, check_classes, choose_classes
from batchwell_workers.storage import files, layout, listing, vision_layouts
from batchwell_workers.storage.folders import Folder, Item, LocalFolder
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listing import Listed
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.pinned import FilesFound

_FINGERPRINT_FILES, _FINGERPRINT_PIECES = 128, 4


class ImagesParams(listing.Located, frozen=True, kw_only=True):
    masks: str | None = None
    keypoints: str | None = None
    boxes: str | None = None
    captions: str | None = None
    yolo: Kind | None = None
    classes: Classes = True
    decode: Decode = None
    orientation: Orientation = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(self.classes)
        if self.split:
            raise ConfigError(f"images take no split. Name its folder in the path, as in {self.path}/{self.split}.")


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

    def scan(self, index: IndexBuilder) -> int:
        root = self.params.as_folder(self.context)
        if isinstance(root, LocalFolder) and not root.path.is_dir():
            raise ConfigError(f"{root} is a file. Give the folder that holds the images.")
        if self.context.pinned:
            folders = _in_folders(self.context.pinned.items(root))
        else:
            self._check_layout(root, index)
            folders = _list(root, index, sidecars.suffixes_beside(self.params))
        if self.context.only_lists:
            raise FilesFound([item for folder in folders for item in folder.items(root)])
        for note in root.notes:
            index.note(note)
        if self.params.masks:
            masks = sidecars.claimed(
                self.params, self.context, root, [os.fsdecode(n) for f in folders for n in f.names]
            )
            if not (folders := [folder for folder in folders if folder.leave_out(masks)]):
                raise ConfigError(f"every image in {root} is a mask, by masks = {self.params.masks!r}.")
        classes = self._classes(root, folders, index)
        if classes is not None:
            folders = [folder for folder in folders if folder.top]
            labels = {name: label for label, name in enumerate(classes)}
            counts = [len(folder.names) for folder in folders]
            index.add("labels", np.repeat(np.array([labels[folder.top] for folder in folders], np.int64), counts))
            index.scan_result.classes = [printable(name) for name in classes]
        names = [name for folder in folders for name in folder.names]
        stamps = np.concatenate([np.array(folder.stamps, np.int64) for folder in folders]).reshape(-1, 2)
        Listed.save(index, root, names, stamps)
        index.scan_result.uneven_image = "image"
        listed = Listed(index.opened(), self.params)
        sample = [listed[id] for id in files.evenly(len(names), _FINGERPRINT_FILES)]
        listing.add_bytes_to_fingerprint(index, sample, _FINGERPRINT_PIECES)
        sidecars.image_reader(self.params, self.context, index.opened()).inspect_files("image", sample, index)
        if self.params.masks or self.params.keypoints or self.params.boxes or self.params.captions:
            sidecars.scan(self.params, self.context, root, list(map(os.fsdecode, names)), index)
        return len(names)

    def _check_layout(self, root: Folder, index: IndexBuilder) -> None:
        """Refuse a detection or segmentation data set, whose folders would be mistaken for classes.

        A config that names annotation files or sets `classes` was written with the layout in mind, so it is served.
        """
        params = self.params
        is_annotated = params.masks or params.keypoints or params.boxes
        if params.classes is True and not is_annotated:
            vision_layouts.refuse(root)
        elif params.classes is True and (found := vision_layouts.recognise(root)):
            index.note(f"{root} is laid out as {found.name}, so `label` means nothing. Set classes = false.")
        elif params.classes is False and not is_annotated and (found := vision_layouts.recognise(root)):
            index.note(f"{root} is laid out as {found.name}, but all its images are served alike, masks included.")

    def _classes(self, root: Folder, folders: list[_Folder], index: IndexBuilder) -> list[str] | None:
        counts = Counter[str]()
        for folder in filter(lambda folder: folder.top, folders):
            counts[folder.top] += len(folder.names)
        loose = [os.fsdecode(name) for folder in folders if not folder.top for name in folder.names]
        return choose_classes(self.params.classes, root, counts, loose, "images", index, self.context.pinned)

    def open(self, index: Index) -> None:
        self._files = Listed(index, self.params)
        self._labels = index.get("labels")
        self._images = sidecars.image_reader(self.params, self.context, index)
        self._sidecars = sidecars.Sidecars(index, self.params, self._images)
        self.ragged = self._sidecars.ragged
        is_annotated = self.params.masks or self.params.keypoints or self.params.boxes
        self.decoded = None if is_annotated else ("image", "label", "path", "caption")

    def files(self) -> list[SourceFile]:
        labels = itertools.repeat(None) if self._labels is None else self._labels.tolist()
        return [
            SourceFile.of([self._files[id]], 1, self._files.name(id), label, self._sidecars.versions(id))
            for id, label in zip(range(len(self._files)), labels, strict=False)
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
        return sample | self._sidecars.read(id, picture_size(sample["image"]), item)

    def skim(self, id: int, field: str) -> Any:
        if field == "path":
            return {"path": self._files.name(id)}
        size = self._images.size_of_file(field, self._files[id]) if field == "image" else None
        return {"image": placeholder(*size, 3)} if size else UNREAD

    def locate(self, id: int) -> str:
        return self._files.name(id)

    def labels(self, ids: Ids, field: str) -> Array:
        if self._labels is None or field not in ("", "label"):
            raise ConfigError("images are balanced by `label`, which needs a folder for each class.")
        return self._labels[ids]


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
