"""Opening a video, and listing its frames, if possible without decoding them."""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats.images.decode import MAX_PIXELS
from batchwell_workers.runtime import extras
from batchwell_workers.storage.folders import Item

# One entry for each frame, in display order: its timestamp, whether it is a keyframe, and a checksum or 0.
FRAME = np.dtype([("time", "<i8"), ("is_key", "?"), ("checksum", "<u4")])

# In these formats each packet is one frame with its timestamp, so the frames can be listed without decoding.
_PLAIN_CONTAINERS = {"mp4", "matroska"}
_PLAIN_CODECS = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "png", "rawvideo", "dnxhd"}
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders: unknown, and progressive
I_FRAME, B_FRAME = 1, 3  # as FFmpeg numbers them


class BadVideo(ValueError):
    pass


def pyav() -> Any:
    return extras.need("av", "video", "a video")


def open_video(item: Item) -> tuple[Any, Any]:
    # A file may be a playlist in disguise, which FFmpeg would follow onto the network.
    options: dict[str, Any] = {"container_options": {"protocol_whitelist": "file"}}
    if pyav().__version__.startswith("18."):  # which would refuse a title that is not UTF-8
        options["metadata_errors"] = "replace"
    container = pyav().open(f"file:{item.path.absolute()}", **options)
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        container.close()
        raise BadVideo("it has no video that can be decoded")
    stream.codec_context.thread_count = 1
    # By default FFmpeg conceals damage. H.264 flags the frame instead, and with "explode" would raise after a seek too.
    strict = {} if stream.codec_context.name == "h264" else {"err_detect": "explode"}
    stream.codec_context.options = {**strict, "max_pixels": str(MAX_PIXELS)}
    return container, stream


@contextlib.contextmanager
def damage() -> Iterator[None]:
    try:
        yield
    except pyav().FFmpegError as error:
        if isinstance(error, OSError | MemoryError) and not isinstance(error, PermissionError):
            raise
        raise BadVideo(f"it is damaged, or is no video ({error.strerror})") from None


def checksum_of(frame: Any) -> int:
    plane = frame.planes[0]
    lines = np.frombuffer(plane, np.uint8, plane.line_size * plane.height).reshape(plane.height, -1)
    return zlib.crc32(lines[::4, : plane.width].tobytes()) | 1


def list_frames(item: Item, progress: Callable[[float], None]) -> Array:
    with damage():
        frames = _listed(item, progress, decode=False)
        if frames is None or (frames := _as_decoded(item, frames)) is None:
            frames = _listed(item, progress, decode=True)
    if frames is None or not len(frames):
        raise BadVideo("it has no frames")
    return frames


def _listed(item: Item, progress: Callable[[float], None], decode: bool) -> Array | None:
    """List the frames from the packets, or by decoding if `decode` is set.

    Returns None if the packets are not enough.
    """
    container, stream = open_video(item)
    with container:
        is_plain = (
            _PLAIN_CONTAINERS & set(container.format.name.split(","))
            and stream.codec_context.codec.canonical_name in _PLAIN_CODECS
        )
        if not decode and not (is_plain and getattr(stream.codec_context, "field_order", 0) in _PROGRESSIVE):
            return None
        rows, packets, end = [], 0, 0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise BadVideo(f"it is truncated or damaged at about frame {packets}")
            packets, end = packets + bool(packet.size), max(end, (packet.pts or 0) + (packet.duration or 0))
            progress((packet.pos or 0) / item.stamp.size)
            if decode:
                rows += [(frame.pts, frame.key_frame, checksum_of(frame)) for frame in packet.decode()]
            elif packet.size and not packet.is_discard:
                rows.append((packet.pts, packet.is_keyframe, 0))
        has_times = all(time is not None for time, _, _ in rows)
        frames = np.array(rows if has_times else [(0, False, checksum) for _, _, checksum in rows], FRAME)
        frames = frames if decode else frames[np.argsort(frames["time"])]
        if len(frames) > 1 and not (np.diff(frames["time"]) > 0).all():
            frames["time"], frames["is_key"] = -1, False  # such frames can only be found by counting from the start
            return frames if decode else None
        if len(frames):
            _check_whole(container, stream, packets, frames, end)
    return frames if decode or (len(frames) and frames["is_key"].any()) else None


def _as_decoded(item: Item, frames: Array) -> Array | None:
    """Drop the leading frames that a cut has left undecodable. Returns None if the keyframes are not I-frames."""
    container, stream = open_video(item)
    with container:
        if not frames["is_key"][0]:
            first = next(container.decode(stream), None)
            frames = frames[frames["time"] >= first.pts] if first else frames[:0]
        if stream.codec_context.name == "h264" and (keys := frames["time"][1:][frames["is_key"][1:]]).size:
            container.seek(int(keys[0]), stream=stream)
            if getattr(next(container.decode(stream), None), "pict_type", None) != I_FRAME:
                return None
    return frames


def _check_whole(container: Any, stream: Any, packets: int, frames: Array, end: int) -> None:
    """Raise BadVideo if the video is shorter than its header says. FFmpeg does not report a cut between two packets."""
    length = float((max(end, frames["time"][-1]) - min(frames["time"][0], 0)) * stream.time_base)
    stated = re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", ""))
    promised = 0.0
    if stated and "matroska" in container.format.name:
        promised = int(stated[1]) * 3600 + int(stated[2]) * 60 + float(stated[3])
    elif stream.duration and packets < stream.frames:
        promised = float(stream.duration * stream.time_base)
    step = float(np.diff(frames["time"]).max(initial=0) * stream.time_base) or promised
    if promised > length + 2 * step + 0.01:
        raise BadVideo(f"it is truncated: it ends after {length:.2f} s of {promised:.2f}")
