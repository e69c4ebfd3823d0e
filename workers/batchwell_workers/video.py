"""Video through PyAV: a list of its frames, and any of them as a decode from the start would give it."""

import bisect
import contextlib
import re
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from batchwell.frame import Array
from batchwell_workers import extras, status
from batchwell_workers.decode import MAX_PIXELS
from batchwell_workers.packed import KEPT
from batchwell_workers.storage import Item, Span

# Of each frame, in the order shown: its time, whether a decode may start there, and a checksum or 0.
FRAME = np.dtype([("time", "<i8"), ("is_key", "?"), ("checksum", "<u4")])

# In these, each packet is one frame and carries its time, so that listing them needs no decoding.
_PLAIN_CONTAINERS = {"mp4", "matroska"}
_PLAIN_CODECS = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "png", "rawvideo", "dnxhd"}
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders: unknown, and progressive
_B_FRAME, _MOST_HELD = 3, 16  # FFmpeg's number for that kind, and the most that come in a row
_OPEN = 4  # videos in each worker
_TRIES = 3  # keyframes, before starting from the very start


class BadVideo(ValueError):
    pass


def _av() -> Any:
    return extras.need("av", "video", "a video")


def _open(item: Item) -> tuple[Any, Any]:
    # A file may be a playlist in disguise, which FFmpeg would follow onto the network.
    container = _av().open(
        f"file:{item.path.absolute()}", container_options={"protocol_whitelist": "file"}, metadata_errors="replace"
    )
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        container.close()
        raise BadVideo("it has no video that can be decoded")
    stream.codec_context.thread_count = 1
    # Damage would be painted over. H.264 marks the frame instead, and if told to raise, does so after a seek too.
    strict = {} if stream.codec_context.name == "h264" else {"err_detect": "explode"}
    stream.codec_context.options = {**strict, "max_pixels": str(MAX_PIXELS)}
    return container, stream


@contextlib.contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except _av().FFmpegError as error:
        if isinstance(error, OSError | MemoryError) and not isinstance(error, PermissionError):
            raise
        raise BadVideo(f"it is damaged, or is no video ({error.strerror})") from None


def _checksum(frame: Any) -> int:
    plane = frame.planes[0]
    lines = np.frombuffer(plane, np.uint8, plane.line_size * plane.height).reshape(plane.height, -1)
    return zlib.crc32(lines[::4, : plane.width].tobytes()) | 1


def list_frames(item: Item, progress: Callable[[float], None]) -> Array:
    with _damage():
        frames = _listed(item, progress, decode=False)
        if frames is None:
            frames = _listed(item, progress, decode=True)
    if frames is None or not len(frames):
        raise BadVideo("it has no frames")
    return frames


def _listed(item: Item, progress: Callable[[float], None], decode: bool) -> Array | None:
    """None where the packets do not tell."""
    container, stream = _open(item)
    with container:
        is_plain = (
            _PLAIN_CONTAINERS & set(container.format.name.split(","))
            and stream.codec_context.codec.canonical_name in _PLAIN_CODECS
        )
        if not decode and not (is_plain and getattr(stream.codec_context, "field_order", 0) in _PROGRESSIVE):
            return None
        rows, packets = [], 0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise BadVideo(f"it is truncated or damaged at about frame {packets}")
            packets += bool(packet.size)
            progress((packet.pos or 0) / item.stamp.size)
            if decode:
                rows += [(frame.pts, frame.key_frame, _checksum(frame)) for frame in packet.decode()]
            elif packet.size and not packet.is_discard:
                rows.append((packet.pts, packet.is_keyframe, 0))
        has_times = all(time is not None for time, _, _ in rows)
        frames = np.array(rows if has_times else [(0, False, checksum) for _, _, checksum in rows], FRAME)
        frames = frames if decode else frames[np.argsort(frames["time"])]
        if len(frames) > 1 and not (np.diff(frames["time"]) > 0).all():
            frames["time"], frames["is_key"] = -1, False  # they can only be counted, from the start
            return frames if decode else None
        if len(frames):
            _check_whole(container, stream, packets, frames)
    return frames if decode or (len(frames) and frames["is_key"].any()) else None


def _check_whole(container: Any, stream: Any, packets: int, frames: Array) -> None:
    """A file that was cut between two packets ends early without a word."""
    length = float((frames["time"][-1] - min(frames["time"][0], 0)) * stream.time_base)
    stated = re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", ""))
    promised = 0.0
    if stated and "matroska" in container.format.name:
        promised = int(stated[1]) * 3600 + int(stated[2]) * 60 + float(stated[3])
    elif stream.duration and packets < stream.frames:
        promised = float(stream.duration * stream.time_base)
    step = float(np.diff(frames["time"]).max(initial=0) * stream.time_base) or promised
    if promised > length + 2 * step + 0.01:
        raise BadVideo(f"it is truncated: it ends after {length:.2f} s of {promised:.2f}")


class Reader:
    """Decodes on from where it is, if no keyframe is nearer."""

    def __init__(self, item: Item, frames: Array) -> None:
        self._item, self._frames = item, frames
        self._is_timed = len(frames) > 1 and frames["time"][0] != frames["time"][1]
        self._container: Any = None
        self._decoded: Iterator[tuple[int, Any]] = iter(())
        self._at: int | None = None  # the last frame that came out
        self._skips: Callable[[int], bool] = lambda number: False
        self._converter = _av().video.reformatter.VideoReformatter()

    def close(self) -> None:
        self._decoded, self._at = iter(()), None
        if self._container:
            self._container.close()
        self._container = None

    def read(self, wanted: list[int], soon: Container[int], keep: Callable[[int, Any], None]) -> dict[int, Any]:
        """The frames `wanted`, which rise. Those among `soon` that pass on the way are handed to `keep`."""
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
                with _damage():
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
                if failures > 1 and not checksum:  # so it is no effect of the seek
                    break
        self.close()
        raise BadVideo(f"frame {wanted} cannot be decoded: {reason}")

    def _keys_before(self, number: int) -> list[int]:
        """The nearest first. Some that are marked as keyframes still need the frames before them."""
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
            self._container, self._stream = _open(self._item)
        if key:
            self._container.seek(int(self._frames["time"][key]), stream=self._stream)
        self._decoded, self._at = self._decode(), None

    def _number(self, time: int | None) -> int | None:
        times = self._frames["time"]
        at = bisect.bisect_left(times, time) if time is not None else len(times)
        return at if at < len(times) and times[at] == time else None

    def _decode(self) -> Iterator[tuple[int, Any]]:
        """Sound frames. A B-frame is held until the later frame that it is predicted from has come out sound too."""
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
                    if checksum != _checksum(frame):  # it lacks the frames before the seek
                        continue
                elif last is not None and not skipped.issuperset(range(last + 1, number)):
                    raise BadVideo(f"it is damaged before frame {number}")
                if frame.is_corrupt:
                    raise BadVideo(f"it is damaged at frame {number}")
                held.append((last := number, frame))
                if frame.pict_type != _B_FRAME or len(held) > _MOST_HELD:
                    yield from held
                    held, skipped = [], {own for own in skipped if own > number}
        yield from held

    def pixels(self, frame: Any) -> Array:
        rgb: Array = self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return np.rot90(rgb, round(frame.rotation / 90))


class Videos:
    """One source's open readers, and the frames that have passed them which the batch will need."""

    def __init__(self) -> None:
        self._readers: OrderedDict[int, Reader] = OrderedDict()
        self._soon: dict[int, Counter[int]] = {}
        self._kept: dict[tuple[int, int], Any] = {}
        self._size = 0

    def expect(self, frames: Iterable[tuple[int, int]]) -> None:
        """Each as its video and its number."""
        self._soon, self._kept, self._size = defaultdict(Counter), {}, 0
        for video, number in frames:
            self._soon[video][number] += 1

    def read(self, video: int, item: Item, frames: Array, numbers: list[int], expected: Iterable[int]) -> list[Array]:
        """`expected` are those that `expect` was told of for this window."""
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
                self._size -= _weight(self._kept.pop((video, number), None))

        def keep(number: int, frame: Any) -> None:
            if (video, number) not in self._kept and self._size + _weight(frame) <= KEPT:
                self._kept[video, number], self._size = frame, self._size + _weight(frame)

        try:
            found |= reader.read([number for number in numbers if number not in found], soon, keep)
        finally:
            Span(item, 0, 0).read()  # a file that has changed is no bad sample
        return [reader.pixels(found[number]) for number in numbers]


def _weight(frame: Any) -> int:
    return sum(plane.buffer_size for plane in frame.planes) if frame else 0
