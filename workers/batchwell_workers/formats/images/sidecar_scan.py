"""Finds the annotation files of each image, and adds them to the index. `sidecars.py` reads them from there."""

import contextlib
import os
import posixpath
import re
from collections.abc import Collection, Sequence

import numpy as np

from batchwell.errors import ConfigError, counted, printable
from batchwell_workers.formats.annotations import known_classes, voc
from batchwell_workers.formats.annotations.objects import save_names
from batchwell_workers.formats.images import pairing, reader, yolo
from batchwell_workers.formats.images.sidecar_files import read_rows
from batchwell_workers.formats.images.sidecars import ABSENT, Annotated, given_keys, image_reader
from batchwell_workers.storage import files, layout, listing
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Folder, Item, is_url
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.usercode.context import Context

_TEXT = {".txt", ".csv"}
_ROWS = {".npy", ".json", *_TEXT}
_SUFFIXES: dict[str, list[Collection[str]]] = {  # a folder's files of a later kind count only if it has no earlier
    "masks": [layout.IMAGE_SUFFIXES | {".npy"}],
    "keypoints": [_ROWS],
    "boxes": [_ROWS, {".xml"}],
    "captions": [{".txt", ".caption"}],
}


def suffixes_beside(params: Annotated) -> set[str]:
    """Return the suffixes of the annotation files that lie beside the images."""
    return {layout.suffix(pattern) for pattern in given_keys(params).values() if "{stem}" in pattern}


def _beside(pattern: str, name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.normpath(posixpath.join(folder, pattern.replace("{stem}", posixpath.splitext(base)[0])))


def claimed(params: Annotated, context: Context, root: Folder, names: Sequence[str]) -> set[str]:
    """Return the names that are masks, and so must not be served as images."""
    pattern = params.masks
    if not pattern:
        return set()
    if "{stem}" not in pattern:
        folder, ending = _mirror(params, context, pattern)
        inside = posixpath.relpath(str(folder), str(root))
        if ending and inside == ".":
            return {name for name in names if name.endswith(ending)}
        return {name for name in names if name.startswith(f"{inside}/")}
    masks = {mask for name in names if (mask := _beside(pattern, name)) != name}
    if "/" not in pattern and not re.match(r"\{stem\}\.\w+$", pattern):  # also a mask whose image is gone
        is_mask = re.compile(re.escape(pattern).replace(re.escape("{stem}"), ".+")).fullmatch
        masks |= {name for name in names if is_mask(posixpath.basename(name))}
    return masks


def _mirror(params: Annotated, context: Context, text: str) -> tuple[Folder, str]:
    """Return the folder that a key names, and the ending that it gives for the files."""
    text, ending = pairing.split_ending(text)
    return params.folder(text if is_url(text) else os.path.abspath(context.path(text))), ending


def scan(params: Annotated, context: Context, root: Folder, names: Sequence[str], index: IndexBuilder) -> None:
    """Find the annotation files of each image in `names`, and add them to the index."""
    for key, pattern in given_keys(params).items():
        folder, own, stamps = _find(params, context, root, key, pattern, names)
        present = [at for at, stamp in enumerate(stamps) if stamp != ABSENT]
        if len(present) < len(names):
            first = stamps.index(ABSENT)
            example = f"{printable(names[first])} has no {printable(folder.show(own[first]))}"
            if not present:
                usual = "{stem}_mask.png" if key == "masks" else "{stem}.txt"
                raise ConfigError(f'no file of {key} is found: {example}. Write it like "{usual}", or name a folder.')
            one, many = ("has none", "have none") if key == "boxes" else ("is a bad sample", "are bad samples")
            wordings = f"file lacks its {key}, and {one}", f"files lack their {key}, and {many}"
            index.note(f"{counted(len(names) - len(present), *wordings)}: {example}.")
        Listed.save(index, folder, list(map(os.fsencode, own)), np.array(stamps), f"{key}/")
        looked_at = [Item(folder, own[present[at]], stamps[present[at]]) for at in files.evenly(len(present), 128)]
        listing.add_bytes_to_fingerprint(index, looked_at, 4)
        if key == "masks":
            pictures = [item for item in looked_at if layout.suffix(item.name) != ".npy"]
            image_reader(params, context, index.opened()).inspect_files("mask", pictures, index)
            if classes := known_classes.mask_classes(str(looked_at[0])):
                save_names(index, "mask classes", classes)
        if key == "boxes" and layout.suffix(looked_at[0].name) == ".xml":
            if params.yolo:
                raise ConfigError(f"yolo is set, but {looked_at[0]} is XML. Leave yolo out.")
            items = [Item(folder, name, stamp) for name, stamp in zip(own, stamps, strict=True)]
            voc.scan(items, getattr(params, "box_classes", None), context.pinned is not None, index)
        elif key == "boxes":
            filled = [at for at in present if stamps[at].size]  # an image with no objects has an empty file
            sample = [Item(folder, own[filled[at]], stamps[filled[at]]) for at in reader.inspected(len(filled))]
            _scan_boxes(params, sample or looked_at[:1], index)


def _find(
    params: Annotated, context: Context, root: Folder, key: str, pattern: str, names: Sequence[str]
) -> tuple[Folder, list[str], list[Stamp]]:
    """Return the folder of a key's files, and the name and the stamp of each image's file, which may be absent."""
    if "{stem}" in pattern:
        own = [_beside(pattern, name) for name in names]
        return root, own, [stamp or ABSENT for stamp in root.stamps(own)]
    folder, ending = _mirror(params, context, pattern)
    pairs = zip(names, pairing.pair(folder, ending, key, _SUFFIXES[key], names), strict=True)
    found = [pair or (posixpath.splitext(name)[0] + (ending or ".*"), ABSENT) for name, pair in pairs]
    return folder, [name for name, _ in found], [stamp for _, stamp in found]


def _scan_boxes(params: Annotated, items: list[Item], index: IndexBuilder) -> None:
    """Find whether these files are YOLO's labels, and of which kind."""
    contents, kind = [], params.yolo
    texts = [item for item in items if layout.suffix(item.name) in _TEXT]
    for item in texts:
        with contextlib.suppress(ValueError, OSError):  # the error is reported when a batch needs the file
            contents.append(read_rows(item, "boxes", even=False))
    rows = [row for own in contents if yolo.are_labels(own) for row in own]
    is_txt = any(layout.suffix(item.name) == ".txt" for item in texts)
    is_plain = is_txt and any(len(own[0]) == 5 for own in contents if own)
    is_background = is_txt and not any(item.stamp.size for item in items)  # it needs the fields of the other splits
    if kind is None and (rows or is_plain or is_background):
        kind = yolo.kind_of(rows, str(texts[0].folder))
    index.scan_result.meta["yolo"] = kind
    has_more = any(len(row) > 5 for row in rows)
    if kind and (has_more or not is_plain):  # release 0.1.0 read only five columns in .txt files as YOLO's
        index.add_to_fingerprint(f"YOLO {kind}")
    if kind == "boxes" and has_more:
        index.note(
            "the YOLO labels have further numbers after each box, which are left out. If they are keypoints, "
            'yolo = "poses" on an `images` source serves them.'
        )
    if kind == "poses":
        shape = getattr(params, "keypoint_shape", None) or yolo.keypoint_shape(rows, f"the files of {params.boxes}")
        index.scan_result.meta["keypoint shape"] = list(shape)
        index.add_to_fingerprint(repr(tuple(shape)))
    if classes := getattr(params, "box_classes", None):
        if not kind and any(contents):
            raise ConfigError("box_classes is set, but these boxes have no classes, as YOLO's labels and XML have.")
        save_names(index, "box classes", dict(enumerate(classes)))
