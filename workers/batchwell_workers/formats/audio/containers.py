"""Checks that an audio file is as long as its header says.

libsndfile does not. Without a word, it gives what is left of a truncated file, and stops early if a header states too
little. These checks read only a few bytes at each end of the file.
"""

import re
import struct
from typing import NamedTuple

from batchwell_workers.formats.audio.encoded import Encoded, Patch
from batchwell_workers.storage import placeholders

_MAX_CHUNKS = 1024  # before a WAV's samples
_MAX_OGG_PAGE = 65_307
_MAX_PADDING = 64 << 10  # zero bytes before an MP3's first frame
_MP3_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
_TAG = re.compile(rb"ID3|TAG|APETAGEX")


class BadAudio(ValueError):
    pass


class Container(NamedTuple):
    """What the decoder must know of a file's format."""

    is_mp3: bool = False
    hides_length: bool = False  # an MP3 with no length in its header, for which libsndfile would guess one
    without_length: Patch | None = None  # clears a FLAC's stated length, so that the decoder goes on to the real end


def check(encoded: Encoded) -> Container:
    """Raise BadAudio if the file has no known format, or if its size contradicts its header."""
    if not encoded.size:
        raise BadAudio("the file is empty")
    start = _after_tags(encoded, 0)
    head = encoded.read(start, 32)
    if head[:4] in (b"RIFF", b"RIFX", b"RF64") and head[8:12] == b"WAVE":
        _check_wav(encoded, start, ">" if head[:4] == b"RIFX" else "<")
    elif head[:4] == b"fLaC" and len(head) == 32:
        return Container(without_length=Patch(start + 21, bytes([head[21] & 0xF0, 0, 0, 0, 0])))
    elif head[:4] == b"OggS":
        _check_ogg(encoded, serial=head[14:18])
    elif head[:4] == b"FORM" and head[8:11] == b"AIF":
        _check_present(int.from_bytes(head[4:8]) - 1, encoded.size - start - 8)  # a last padding byte may be missing
    elif head[:7] == b"NIST_1A":
        _check_sphere(encoded)
    else:
        return _check_mp3(encoded, start)
    return Container()


def _after_tags(encoded: Encoded, at: int) -> int:
    """Return where the ID3v2 tags that start at `at` end."""
    while len(head := encoded.read(at, 10)) == 10 and head[:3] == b"ID3":
        size = head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9]
        at += 10 + size + (10 if head[5] & 0x10 else 0)
    return at


def _check_present(stated: int, present: int) -> None:
    if stated > present:
        raise BadAudio(
            f"it is truncated, or its header's length is wrong: the header states {stated:,} bytes of audio, and "
            f"{max(present, 0):,} are there"
        )


def _understated(stated: int, present: int) -> BadAudio:
    return BadAudio(
        f"its header's length is wrong: it states {stated:,} bytes of audio, and {present:,} are there. Were files "
        "joined, or was the recording never closed? Convert it again, as with ffmpeg"
    )


def _check_wav(encoded: Encoded, start: int, order: str) -> None:
    at, long_size = start + 12, None
    for _ in range(_MAX_CHUNKS):
        if len(head := encoded.read(at, 24)) < 8:
            break
        name, size = struct.unpack_from(f"{order}4sI", head)
        if name == b"ds64" and len(head) == 24:  # RF64 keeps the real size here
            long_size = int.from_bytes(head[16:], "little")
        if name == b"data":
            _check_samples(encoded, at + 8, size if long_size is None else long_size, order)
            return
        at += 8 + size + size % 2
    raise BadAudio("it is truncated or damaged: the WAV has no samples")


def _check_samples(encoded: Encoded, start: int, size: int, order: str) -> None:
    present = encoded.size - start
    # A program that writes to a pipe cannot know the size, and states the largest number instead.
    if present < size and (0x7FFF0000 <= size <= 0x80000000 or 0xFFFFFF00 <= size <= 0xFFFFFFFF):
        return
    _check_present(size, present)
    if present - size > 8 and not any(_is_metadata(encoded, start + size + pad, order) for pad in {0, size % 2}):
        raise _understated(size, present)


def _is_metadata(encoded: Encoded, at: int, order: str) -> bool:
    """Return whether a chunk or a tag starts here, and not more samples or another file."""
    head = encoded.read(at, 8).ljust(8, b"\0")
    name, size = struct.unpack(f"{order}4sI", head)
    is_chunk = re.fullmatch(rb"[\w ]{4}", name) and name != b"RIFF" and at + size <= encoded.size
    return bool(is_chunk or _TAG.match(head))


def _check_ogg(encoded: Encoded, serial: bytes) -> None:
    tail = encoded.read(max(0, encoded.size - _MAX_OGG_PAGE), _MAX_OGG_PAGE)
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    is_whole = len(page) > 27 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
    if not (page.startswith(b"OggS") and is_whole and page[5] & 0x04):
        raise BadAudio("it is truncated: its last Ogg page is cut off, or does not end the stream")
    if page[14:18] != serial:
        raise BadAudio(
            "it holds several Ogg streams, of which only the first would be read. Convert it, as with ffmpeg"
        )


def _check_sphere(encoded: Encoded) -> None:
    header = encoded.read(0, 1024)
    if b"shorten" in header:
        raise BadAudio("it is a NIST SPHERE file compressed with Shorten. Convert it with sph2pipe")
    numbers = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d{1,18})", header)}
    frame = numbers.get(b"channel_count", 1) * numbers.get(b"sample_n_bytes", 1)
    _check_present(numbers.get(b"sample_count", 0) * frame, encoded.size - 1024)


def _check_mp3(encoded: Encoded, start: int) -> Container:
    if encoded.read(start, 1) == b"\0" and start:
        start += len(padding := encoded.read(start, _MAX_PADDING)) - len(padding.lstrip(b"\0"))
    frame = encoded.read(start, 64)
    if not _MP3_SYNC.match(frame):
        raise BadAudio(_why_unknown(encoded))
    # An encoder states the length in a first frame of silence: flags, and then the counts of frames and of bytes.
    stated = re.search(rb"(?s)(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", frame[13:])
    if not (stated and stated[1][0] & 1 and any(stated[2])):
        return Container(is_mp3=True, hides_length=True)
    if stated[1][0] & 2 and (size := int.from_bytes(stated[3])):
        _check_present(size * 99 // 100, encoded.size - start)  # encoders differ in whether they count the tags
        end = start + size + (128 if encoded.read(start + size, 3) == b"TAG" else 0)
        if encoded.size - end > size // 100 and _MP3_SYNC.match(encoded.read(_after_tags(encoded, end), 2)):
            raise _understated(size, encoded.size - start)
    return Container(is_mp3=True)


def _why_unknown(encoded: Encoded) -> str:
    head = encoded.read(0, placeholders.HEAD_SIZE)
    if stand_in := placeholders.describe(head):
        return f"it {stand_in}"
    if head[4:8] == b"ftyp" or head.startswith((b"\x1a\x45\xdf\xa3", b"\xff\xf1", b"\xff\xf9")):
        return "it is MP4, AAC or WebM audio, which cannot be read. Convert it to FLAC or Opus, as with ffmpeg"
    return f"it is no WAV, FLAC, MP3 or Ogg file, or it is truncated or damaged ({head[:12]!r}...)"
