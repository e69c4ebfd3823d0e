"""Seeks to video frames. Frames that are decoded on the way are kept if the batch will need them."""

import bisect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats.video.frames import B_FRAME, I_FRAME, BadVideo, checksum_of, damage, open_video, pyav
from batchwell_workers.runtime import status
from batchwell_workers.storage.chunks import CACHE_SIZE
from batchwell_workers.storage.folders import Item

_MOST_HELD = 16  # the most consecutive B-frames that are held back
_OPEN = 4  # open videos of a source in each worker
_TRIES = 3  # keyframes to try before decoding from the start of the video


class Reader:
    """Reads the frames of one video. It continues from its current position unless a keyframe is nearer."""

    def __init__(self, item: Item, frames: Array) -> None:
        self._item, self._frames = item, frames
        self._is_timed = len(frames) > 1 and frames["time"][0] != frames["time"][1]
        self._container: Any = None
        self._decoded: Iterator[tuple[int, Any]] = iter(())
        self._at: int | None = None  # the number of the last frame decoded
        self._skips: Callable[[int], bool] = lambda number: False
        self._converter = pyav().video.reformatter.VideoReformatter()

    def close(self) -> None:
        self._decoded, self._at = iter(()), None
        if self._container:
            self._container.close()
        self._container = None

    def read(self, wanted: list[int], soon: Container[int], keep: Callable[[int, Any], None]) -> dict[int, Any]:
        """Return the frames `wanted`, which must be in ascending order, by number.

        Frames in `soon` that are decoded on the way are passed to `keep`.
        """
        found: dict[int, Any] = {}
        self._skips = lambda number: number < wanted[0] and number not in soon
        for number in wanted:
            found[number] = self._find(number, soon, keep)
        return found

    def _find(self, wanted: int, soon: Container[int], keep: Callable[[int, Any], None]) -> Any:
        starts: list[int | None] = [*self._keys_before(wanted), 0]
        if self._at is not None and (starts[0] or 0) <= self._at + 1 <= wanted:
            starts.insert(0, None)
        checksum, reason, failures = self._frames["checksum"][wanted], "it does not come out of the decoder", 0
        for start in starts:
            try:
                with damage():
                    if start is not None:
                        self._start_at(start)
                    for number, frame in self._decoded:
                        self._at = number
                        if number in soon:
                            keep(number, frame)
                        if number == wanted:
                            return frame
                        if number > wanted:
                            break
            except BadVideo as error:
                self.close()
                reason, failures = str(error), failures + (start is not None)
                if failures > 1 and not checksum:  # it failed from two keyframes, so the seek is not the cause
                    break
        self.close()
        raise BadVideo(f"frame {wanted} cannot be decoded: {reason}")

    def _keys_before(self, number: int) -> list[int]:
        """Return a few keyframes at or before frame `number`, nearest first.

        There are several to try, because some frames that are marked as keyframes still depend on earlier frames.
        """
        keys: list[int] = []
        for end in range(number + 1, 1, -4096):
            start = max(end - 4096, 1)
            keys += (start + np.flatnonzero(self._frames["is_key"][start:end])[::-1][:_TRIES]).tolist()
            if len(keys) >= _TRIES:
                break
        return keys[:_TRIES]

    def _start_at(self, key: int) -> None:
        if not key or not self._container:
            self.close()
            self._container, self._stream = open_video(self._item)
        if key:
            self._container.seek(int(self._frames["time"][key]), stream=self._stream)
        self._decoded, self._at = self._decode(key), None

    def _number(self, time: int | None) -> int | None:
        times = self._frames["time"]
        at = bisect.bisect_left(times, time) if time is not None else len(times)
        return at if at < len(times) and times[at] == time else None

    def _decode(self, key: int) -> Iterator[tuple[int, Any]]:
        """Yield the undamaged frames from keyframe `key` on, with their numbers.

        A B-frame is held back until the later frame that it is predicted from has also decoded without damage.
        """
        codec, skipped, last = self._stream.codec_context, set(), None
        may_skip = codec.name == "h264" and not self._frames["checksum"][0]
        held: list[tuple[int, Any]] = []
        for packet in self._container.demux(self._stream):
            status.beat()
            if may_skip and (own := self._number(packet.pts)) is not None:
                codec.skip_frame = "NONREF" if self._skips(own) else "DEFAULT"
                skipped |= {own} if self._skips(own) else set()
            for frame in packet.decode():
                number = self._number(frame.pts) if self._is_timed else 0 if last is None else last + 1
                if number is None or number >= len(self._frames):
                    continue
                if checksum := self._frames["checksum"][number]:
                    if checksum != checksum_of(frame):  # the frame depends on frames before the seek point
                        continue
                elif last is None and key and frame.pict_type != I_FRAME:
                    if number < key:
                        continue
                    return  # it is marked as a keyframe, but is not an I-frame
                elif last is not None and not skipped.issuperset(range(last + 1, number)):
                    raise BadVideo(f"it is damaged before frame {number}")
                if frame.is_corrupt:
                    raise BadVideo(f"it is damaged at frame {number}")
                held.append((last := number, frame))
                if frame.pict_type != B_FRAME or len(held) > _MOST_HELD:
                    yield from held
                    held, skipped = [], {own for own in skipped if own > number}
        yield from held

    def pixels(self, frame: Any) -> Array:
        rgb: Array = self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return rgb
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x, y is shown at ax + cy, bx + dy
        upright, down, across = (rgb, d, a) if abs(a) >= abs(b) else (rgb.swapaxes(0, 1), b, c)
        return upright[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


class Videos:
    """One source's open video readers, and the frames decoded on the way that the batch will still need."""

    def __init__(self) -> None:
        self._readers: OrderedDict[int, Reader] = OrderedDict()
        self._soon: dict[int, Counter[int]] = {}
        self._kept: dict[tuple[int, int], Any] = {}
        self._size = 0

    def expect(self, frames: Iterable[tuple[int, int]]) -> None:
        """Announce the frames that the batch will need, each as a pair of video number and frame number."""
        self._soon, self._kept, self._size = defaultdict(Counter), {}, 0
        for video, number in frames:
            self._soon[video][number] += 1

    def read(self, video: int, item: Item, frames: Array, numbers: list[int], expected: Iterable[int]) -> list[Array]:
        """Return the pixels of the frames `numbers`.

        `expected` lists the frames that `expect` announced for this window.
        """
        if video not in self._readers:
            self._readers[video] = Reader(item, frames)
            if len(self._readers) > _OPEN:
                self._readers.popitem(last=False)[1].close()
        self._readers.move_to_end(video)
        reader, soon = self._readers[video], self._soon.get(video, Counter())
        found = {number: self._kept[video, number] for number in numbers if (video, number) in self._kept}
        for number in expected:
            soon[number] -= 1
            if soon[number] <= 0:
                del soon[number]
                self._size -= _bytes_of(self._kept.pop((video, number), None))

        def keep(number: int, frame: Any) -> None:
            if (video, number) not in self._kept and self._size + _bytes_of(frame) <= CACHE_SIZE:
                self._kept[video, number], self._size = frame, self._size + _bytes_of(frame)

        try:
            found |= reader.read([number for number in numbers if number not in found], soon, keep)
        finally:
            item.check()  # a changed file must be reported as such, not as a bad sample
        return [reader.pixels(found[number]) for number in numbers]


def _bytes_of(frame: Any) -> int:
    return sum(plane.buffer_size for plane in frame.planes) if frame else 0
