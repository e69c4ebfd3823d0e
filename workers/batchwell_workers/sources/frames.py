"""The `frames` source, which serves windows of consecutive frames from folders of images and from videos."""

import contextlib
import itertools
import operator
import os
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted, printable, some
from batchwell_workers.formats.images import decode, sidecar_scan, sidecars
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.images.reader import Decode, Orientation, inspected
from batchwell_workers.formats.images.yolo import Kind
from batchwell_workers.formats.video import frames as video
from batchwell_workers.formats.video import numbering
from batchwell_workers.formats.video.reader import Videos
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.runtime.clock import clock
from batchwell_workers.runtime.sample_cache import CacheSection
from batchwell_workers.sources.base import Source
from batchwell_workers.sources.class_folders import class_list, save_labels
from batchwell_workers.sources.windows import Windowed, Windows
from batchwell_workers.storage import files, layout, listing, placeholders
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.pinned import Pinned
from batchwell_workers.storage.unpack import Unpacker


class FramesParams(Windowed, frozen=True, kw_only=True):
    masks: str | None = None
    keypoints: str | None = None
    boxes: str | None = None
    yolo: Kind | None = None
    decode: Decode = None
    orientation: Orientation = None
    classes: bool = False
    number: Annotated[int, msgspec.Meta(ge=1)] | None = None
    max_step: Annotated[float, msgspec.Meta(gt=0)] | None = None


class _Clip(NamedTuple):
    name: str
    items: list[Item]  # its frames, or its one video
    runs: list[int]
    frames: Array | None = None  # the frame index of a video; None for a clip of image files


class FramesSource(Source[FramesParams]):
    Params = FramesParams
    costly = True
    _cache_section: CacheSection | None = None
    _shape: tuple[int, ...] = (0, 0, 3)

    def scan(self, index: IndexBuilder) -> int:
        items = listing.find(self.params, self.context, index, layout.IMAGE_SUFFIXES | layout.VIDEO_SUFFIXES)
        root = items[0].folder
        masks = sidecar_scan.claimed(self.params, self.context, root, [item.name for item in items])
        images = [
            item for item in items if layout.suffix(item.name) in layout.IMAGE_SUFFIXES and item.name not in masks
        ]
        videos = [item for item in items if layout.suffix(item.name) not in layout.IMAGE_SUFFIXES]
        clips = [*self._of_images(images, index), *self._of_videos(videos, index)]
        if not clips:
            raise ConfigError(
                f"{root} holds no frames, and no video that can be read. {' '.join(index.scan_result.notes)}"
            )
        clips.sort(key=lambda clip: files.natural(clip.name))
        if pinned := self.context.pinned:
            clips.sort(key=lambda clip: pinned.generation_of(clip.items[0].name))
        items = [item for clip in clips for item in clip.items]
        Listed.save(index, root, [os.fsencode(item.name) for item in items], np.array([item.stamp for item in items]))
        listing.add_bytes_to_fingerprint(
            index, [items[at] for at in files.evenly(len(items), 128)], 4 if images else 16
        )
        if videos and (self.params.decode, self.params.orientation) != (None, None):
            raise ConfigError(f"decode and orientation are for frames in image files, and {videos[0]} is a video.")
        sample = [images[at] for at in inspected(len(images))]
        sidecars.image_reader(self.params, self.context, index.opened()).inspect_files("image", sample, index)
        sidecar_scan.scan(self.params, self.context, root, [item.name for item in items], index)
        index.add_texts("clips", [printable(clip.name).encode() for clip in clips], in_fingerprint=False)
        index.add("first rows", starts(sum(clip.runs) for clip in clips))
        index.add("first files", starts(len(clip.items) for clip in clips))
        listed = [np.zeros(0, video.FRAME) if clip.frames is None else clip.frames for clip in clips]
        index.add("first frames", starts(map(len, listed)))
        index.add("frames", np.concatenate(listed).view(np.uint8), in_fingerprint=False)
        if self.params.classes:
            _label(clips, index, self.context.pinned)
        index.scan_result.uneven_image = "image"
        runs = np.array([length for clip in clips for length in clip.runs])
        numbers = np.repeat(np.arange(len(clips)), [len(clip.runs) for clip in clips])
        return Windows.save(index, runs, numbers, self.params.reach, self.params.stride, "frames")

    def _of_images(self, images: list[Item], index: IndexBuilder) -> Iterator[_Clip]:
        folders: dict[str, dict[str, Item]] = {}
        for item in images:
            folder, _, name = item.name.rpartition("/")
            folders.setdefault(folder, {})[name] = item
        holes: list[str] = []
        notes: list[str] = []
        for folder, items in folders.items():
            where = folder or images[0].folder.name
            found = numbering.clips(
                list(items), printable(where), self.params.number, self.params.max_step, notes.append
            )
            for clip in found:
                name = where if len(found) == 1 else f"{folder}/{clip.pattern}".lstrip("/")
                holes += [f"{where}/{clip.names[end - 1]}" for end in np.cumsum(clip.runs[:-1])]
                yield _Clip(name if folder or len(found) > 1 else ".", [items[own] for own in clip.names], clip.runs)
        if notes:
            more = f" The same goes for {counted(len(notes) - 1, 'more folder')}." if len(notes) > 1 else ""
            index.note(notes[0] + more)
        if holes:
            index.note(
                f"the numbering has {counted(len(holes), 'hole')}, which no window crosses: after {some(holes)}."
            )

    def _of_videos(self, videos: list[Item], index: IndexBuilder) -> Iterator[_Clip]:
        indexer, bad = Unpacker(index, None), []
        for done, item in enumerate(videos):
            report = partial(_report, index, done, len(videos))
            try:
                listed = indexer.kept([item], "frames", lambda: video.list_frames(item, report).tobytes())  # noqa: B023
            except video.BadVideo as error:
                placeholder = placeholders.describe(item.head(placeholders.HEAD_SIZE))
                if not self.context.skips:
                    problem = f"{item} {placeholder}" if placeholder else f"{item}: {error}. Copy it again"
                    raise ConfigError(f'{problem}, or set on_error = "skip" to leave it out.') from None
                bad.append(f"{item.name} ({placeholder or error})")
                continue
            frames = np.frombuffer(listed, video.FRAME)
            if len(frames) > 1 and frames["time"][0] == frames["time"][1]:
                index.note("some videos have no usable times, so each read starts at the first frame. MP4 is faster.")
            yield _Clip(item.name, [item], [len(frames)], frames)
        if bad:
            index.note(f"left out {counted(len(bad), 'video')} that cannot be read: {some(bad, 10)}.")

    def open(self, index: Index) -> None:
        self._files, self._names, self._labels = Listed(index, self.params), index.texts("clips"), index.get("labels")
        self._rows, self._first_files, self._first_frames = (
            index[f"first {what}"] for what in ("rows", "files", "frames")
        )
        self._samples = index.samples
        self._frames, self._videos = index["frames"].view(video.FRAME), Videos()
        self._images = sidecars.image_reader(self.params, self.context, index)
        self._windows, self._sidecars = Windows(index), sidecars.Sidecars(index, self.params, self._images)
        self.random, self.ragged = self.params.gaps[0] != self.params.gaps[1], self._sidecars.ragged

    def files(self) -> list[SourceFile]:
        """Return a run for each clip."""
        counts = np.diff(np.searchsorted(self._windows.first_rows(np.arange(self._samples)), self._rows)).tolist()
        found = []
        for clip, (first, end) in enumerate(itertools.pairwise(self._first_files.tolist())):
            label = None if self._labels is None else int(self._labels[clip])
            facts = self._names[clip], label, [self._sidecars.versions(at) for at in range(first, end)]
            found.append(SourceFile.of([self._files[at] for at in range(first, end)], counts[clip], *facts))
        return found

    def _place(self, id: int) -> tuple[int, int]:
        """Return a window's clip, and the position of the window's first frame in that clip."""
        row = self._windows.first_rows(np.array([id]))[0]
        clip = int(np.searchsorted(self._rows, row, "right")) - 1
        return clip, int(row - self._rows[clip])

    def _may_need(self, first: int) -> set[int]:
        """Return the positions of the frames that a window starting at `first` may need, before its gap is drawn."""
        low, high = self.params.gaps
        return {
            first + at * gap for at in range(self.params.window or 1) for gap in range(low, min(high, low + 64) + 1)
        }

    def cache_parts(self, source_key: str, is_kept_whole: bool) -> bool:
        overlap = self.params.stride < self.params.reach
        self._cache_section = None if is_kept_whole and not overlap else CacheSection(f"{source_key}/frames")
        return self._cache_section is not None

    def _number(self, clip: int, place: int) -> int:
        return int(self._rows[clip]) + place

    def expect(self, ids: list[int]) -> None:
        if len(self._frames):
            wanted = ((clip, place) for clip, first in map(self._place, ids) for place in self._may_need(first))
            self._videos.expect(wanted)

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        clip, first = self._place(id)
        places, file = first + self.params.steps(draws), int(self._first_files[clip])
        frames = self._frames[self._first_frames[clip] : self._first_frames[clip + 1]]
        kept: dict[int, Any] = {
            place: self._cache_section and self._cache_section.get(self._number(clip, place))
            for place in places.tolist()
        }
        if len(frames):
            clock.switch("decode")
            missing = [place for place, image in kept.items() if image is None]
            images = self._videos.read(clip, self._files[file], frames, missing, self._may_need(first))
            for place, image in zip(missing, images, strict=True):
                kept[place] = self._keep(clip, place, image)
            _check_sizes(list(kept.values()), [f"frame {place}" for place in places])
            window = np.stack(list(kept.values()))
            clock.switch("read")
            annotations = self._sidecars.read_video(file, places, len(frames), window.shape[1:3])
        else:
            window = self._decode(clip, kept, cache(hint) if callable(hint) else None)
            annotations = [
                self._sidecars.read(at, window.shape[1:3], self._files[at]) for at in (file + places).tolist()
            ]
        sample: dict[str, Any] = {"image": window, "frame": places, "clip": self._names[clip].decode()}
        if self._labels is not None:
            sample["label"] = int(self._labels[clip])
        return sample | sidecars.stacked(annotations)

    def _keep(self, clip: int, place: int, image: Array) -> Array:
        if self._cache_section and self._cache_section.has_room:
            self._cache_section.put(self._number(clip, place), np.ascontiguousarray(image))
        return image

    def _decode(self, clip: int, kept: dict[int, Array | None], hint: Hint | None) -> Array:
        """Decode the frames that are None in `kept`, and return the whole window.

        Frames are decoded directly into the window's array, on the guess that they have the size of the previous
        window's frames.
        """
        window, file = np.empty((len(kept), *self._shape), np.uint8), int(self._first_files[clip])
        outs, images = list(window), []
        for (place, image), out in zip(kept.items(), outs, strict=True):
            if image is None and self._cache_section and self._cache_section.has_room:
                with contextlib.suppress(decode.BadImage):  # the damage may lie below the crop
                    image = self._keep(clip, place, self._decoded(self._files[file + place], None, out))
            images.append(self._decoded(self._files[file + place], hint, out) if image is None else image)
        if any(image.shape != images[0].shape for image in images):
            _check_sizes(images, [self._files.name(file + place) for place in kept])
        self._shape = images[0].shape
        return window if all(map(operator.is_, images, outs)) else np.stack(images)

    def _decoded(self, item: Item, hint: Hint | None, out: Array) -> Array:
        try:
            pixels = self._images.read("image", decode.read_image(item), hint, out)
        except decode.BadImage as error:
            raise decode.BadImage(f"{printable(item.name)}: {error}") from None
        if pixels.ndim == 4:
            raise decode.BadImage(f"{printable(item.name)} has {len(pixels)} pages, and a frame must be one picture")
        return pixels

    def locate(self, id: int) -> str:
        clip, first = self._place(id)
        is_video = self._first_frames[clip] < self._first_frames[clip + 1]
        return self._files.name(int(self._first_files[clip]) + (0 if is_video else first))

    def labels(self, ids: Ids, field: str) -> Array:
        clips = np.searchsorted(self._rows, self._windows.first_rows(ids), "right") - 1
        if field == "clip":
            return clips
        if self._labels is None or field not in ("", "label"):
            raise ConfigError('frames are balanced by `label`, which needs classes = true, or as "balanced:clip".')
        return self._labels[clips]

    def share(self, low: Fraction, high: Fraction) -> Ids | range:
        return self._windows.share(low, high)


def _report(index: IndexBuilder, done: int, count: int, share: float) -> None:
    index.progress(f"indexing {counted(count, 'video')}", int((done + share) * 100), count * 100)


def _label(clips: list[_Clip], index: IndexBuilder, pinned: Pinned | None) -> None:
    tops = [clip.items[0].name.rpartition("/")[0].partition("/")[0] for clip in clips]
    if "" in tops:
        raise ConfigError(f"classes is true, but {clips[tops.index('')].items[0]} is in no class's folder.")
    find = partial(class_list, clips[0].items[0].folder, index)
    classes = (pinned.classes(tops, find) if pinned else find()) or []
    if unknown := set(tops) - set(classes):
        raise ConfigError(f"classes is true, but {min(unknown)!r} is no class of the training split.")
    save_labels(index, classes, tops)


def _check_sizes(images: list[Array], names: list[str]) -> None:
    for image, name in zip(images, names, strict=True):
        if image.shape != images[0].shape:
            sizes = [
                f"{printable(own)} is {one.shape[0]}×{one.shape[1]}"
                for one, own in ((images[0], names[0]), (image, name))
            ]
            raise ValueError(f"the frames of a clip differ in size: {' but '.join(sizes)}")
