import os
import sys

import av
import numpy as np
import pytest

from batchwell import ConfigError, SampleError, StreamChanged
from batchwell_workers.formats.video import frames as video
from batchwell_workers.formats.video.reader import Reader
from support.inline import Inline
from support.video import X264, write_video


def in_sequence(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("b-frames.mp4", {}),
        ("open-gop.mp4", {"options": X264 | {"x264-params": "open-gop=1"}}),
        ("refresh.mp4", {"options": {"g": "10", "x264-params": "intra-refresh=1"}}),
        ("pan.mp4", {"options": {"g": "12", "tune": "zerolatency", "x264-params": "intra-refresh=1"}}),
        ("fragmented.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("trimmed.mp4", {"times": range(-5, 45)}),
        ("uneven.mkv", {"times": [at + at // 7 * 9 for at in range(50)]}),
        ("hevc.mov", {"codec": "libx265", "options": {"g": "12", "x265-params": "log-level=none"}}),
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"g": "12", "deadline": "realtime"}}),
        ("h264.avi", {}),
        ("xvid.avi", {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}}),
        ("broadcast.ts", {}),
        ("mpeg2.mpg", {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}}),
        ("raw.h264", {}),
        ("still.mp4", {"count": 1}),
    ],
)
def test_frames_out_of_order_equal_a_sequential_decode(tmp_path, name, keys):
    expected = in_sequence(write_video(tmp_path / name, **keys))
    window = min(3, len(expected))
    stream = Inline(None, tmp_path / name, window=window, gap=[1, 4])
    assert stream.samples == len(expected) - 4 * (window - 1)
    batches = [stream.all(shuffle=True, batch_size=1, offset=at) for at in range(stream.samples)]
    for batch in [*batches, stream.all(shuffle=True, epoch=1), stream.all()]:
        assert (batch["image"] == expected[batch["frame"]]).all() and batch["clip"][0] == name


def test_no_more_is_decoded_than_must_be(tmp_path, monkeypatch):
    decoded, decode = [], Reader._decode
    monkeypatch.setattr(Reader, "_decode", lambda self, key: (decoded.append(e[0]) or e for e in decode(self, key)))
    stream = Inline("frames", write_video(tmp_path / "a.mp4", count=120), window=2)
    stream.all(batch_size=1, offset=105)
    assert min(decoded) == 96 and max(decoded) == 106 and len(decoded) < 11
    decoded.clear()
    stream.all(batch_size=60)
    assert decoded == list(range(61))


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True)])
def test_a_phone_video_is_upright(tmp_path, degrees, mirrored):
    stored = in_sequence(write_video(tmp_path / "a.mp4", count=2, rotation=(degrees, mirrored)))
    expected = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert (Inline("frames", tmp_path / "a.mp4", window=2).all()["image"][0] == expected).all()


@pytest.mark.parametrize(("name", "first"), [("a.mkv", 3), ("a.mp4", 3), ("a.mkv", 9)])
def test_a_video_that_was_cut_without_encoding_it_again(tmp_path, name, first):
    whole = write_video(tmp_path / "whole.mp4", options=X264 | {"x264-params": "open-gop=1"})
    with av.open(whole) as source, av.open(tmp_path / name, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][first:]:
            packet.stream = stream
            target.mux(packet)
    batch = Inline("frames", tmp_path / name).all(shuffle=True)
    assert (batch["image"] == in_sequence(tmp_path / name)[batch["frame"]]).all() and len(batch["frame"]) > 30


@pytest.mark.parametrize(("name", "muxer"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_truncated_video_is_named_or_left_out(tmp_path, name, muxer, kept):
    write_video(tmp_path / "whole.mp4", count=3)
    os.truncate(path := write_video(tmp_path / name, muxer=muxer), int(path.stat().st_size * kept))
    with pytest.raises(ConfigError, match=f"{name}: it is .*(damaged|truncated)"):
        Inline("frames", tmp_path)
    stream = Inline("frames", tmp_path, stream={"on_error": "skip"})
    assert stream.samples == 3 and name in stream.notes


@pytest.mark.parametrize(("number", "part"), [(24, 0), (24, 0.5), (28, 0.5)])
def test_damage_inside_a_video_is_a_bad_sample_whatever_was_read_before(tmp_path, number, part):
    expected = in_sequence(path := write_video(tmp_path / "a.mp4"))
    with av.open(path) as container:
        start, size = [
            (pos, size) for _, pos, size in sorted((p.pts, p.pos, p.size) for p in container.demux() if p.size)
        ][number]
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes(size - (sound := 5 + int(size * part))), start + sound)
    with pytest.raises(SampleError, match=r"\(a.mp4\).*frame 27 cannot be decoded"):
        Inline("frames", path).all(batch_size=1, offset=27)
    stream = Inline("frames", path, stream={"on_error": "skip"})
    whole, shuffled = stream.frame(), stream.frame(shuffle=True)
    alone = [stream.frame(batch_size=1, offset=at).header["valid"][0] for at in reversed(range(50))][::-1]
    assert whole.header["valid"] == alone and sum(shuffled.header["valid"]) == sum(alone) > 30
    assert (whole.data["image"] == expected[whole.data["frame"]]).all()


def test_a_video_is_indexed_once_and_a_change_is_an_error(tmp_path, monkeypatch):
    first = Inline("frames", write_video(tmp_path / "a.avi"))
    monkeypatch.setattr(video, "list_frames", None)
    assert Inline("frames", tmp_path / "a.avi").encoded() == first.encoded()
    os.truncate(tmp_path / "a.avi", 99)
    with pytest.raises(StreamChanged, match="a.avi"):
        first.all()


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", count=1)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[video\]"'):
        Inline("frames", tmp_path)


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.avi", count=2)
    path.write_bytes(path.read_bytes().replace("café".encode(), b"caf\xe9!"))
    assert Inline("frames", path).all()["frame"].tolist() == [[0], [1]]


def test_annotations_of_a_video_that_are_no_npy_file_are_named(tmp_path):
    write_video(tmp_path / "a.mp4")
    (tmp_path / "a.txt").write_text("1 2 3 4\n")
    with pytest.raises(SampleError, match=r"a\.txt is no whole \.npy file"):
        Inline("frames", tmp_path, window=2, keypoints="{stem}.txt").all(batch_size=1)
