"""Windows over folders of frames and over rows, on frames whose pixels say which they are."""

import h5py
import numpy as np
import pytest

from batchwell import ConfigError, SampleError
from batchwell_workers.formats.images.decode import decode_image
from support.inline import Inline, photo, save


def write_frames(folder, names, first=0, size=(6, 8)):
    for at, name in enumerate(names):
        save(folder / f"{name}.png", np.full((*size, 3), first + at, np.uint8))
    return folder


def shown(stream, **address):
    return stream.all(**address)["image"][:, :, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["frame_8", "frame_9", "frame_10", "frame_11"], [0, 1, 2]),
        (["frame_9998", "frame_9999", "frame_10000"], [0, 1]),
        ([1, 2, 4, 5, 6], [0, 2, 3]),
        ([0, 5, 10, 15, 25, 30], [0, 1, 2, 4]),
        ([1700000000000, 1700000000033, 1700000000067, 1700000000100, 1700000009000], [0, 1, 2]),
        (["1305031102.9", "1305031102.95", "1305031103.001", "1305031104.0"], [0, 1]),
        (["IMG_20231231_235958", "IMG_20231231_235959", "IMG_20240101_000000", "IMG_20240101_000100"], [0, 1]),
        (["2024-01-01 12-00-59.900", "2024-01-01 12-00-59.950", "2024-01-01 12-01-00.000"], [0, 1]),
        (["cam2_1_640x480", "cam2_2_640x480", "cam2_3_640x480"], [0, 1]),
        (["1_17000", "2_17040", "3_17090"], [0, 1]),
        (["left_1", "left_2", "right_1", "right_2"], [0, 2]),
        (["v1_1", "v1_2", "v1_3", "v2_1", "v2_2"], [0, 1, 3]),
        (["v1_1", "v1_2", "v2_3", "v2_4"], [0, 2]),
        (["1_0.9", "2_0.1", "3_0.5"], [0, 1]),
        (["1_80", "2_90", "3_80", "4_90"], [0, 1, 2]),
        (["t_0.0", "t_0.25", "t_0.5"], [0, 1]),
        (["1403636605_900000000", "1403636605_950000000", "1403636606_000000000"], [0, 1]),
        (["20230130_115800_0000", "20230130_115800_0001", "20230130_115801_0002"], [0, 1]),
        (["2024-01-01_12-00-58.86", "2024-01-01_12-00-58.93", "2024-01-01_12-00-59.00"], [0, 1]),
        (["20240101T120059.933000512", "20240101T120059.966500100", "20240101T120100.000130609"], [0, 1]),
        (["20240101_120000.0001", "20240101_120000.0002", "20240102_120000.0001", "20240102_120000.0002"], [0, 2]),
        (["20240101_120000.9", "20240101_120000.10", "20240101_120000.11"], [0, 1]),
        ([f"2024010{day}_120000.{count:02}" for day in (1, 2) for count in (0, 1)], [0, 2]),
        (["a", "b", "c"], [0, 1]),
    ],
)
def test_frames_are_in_order_and_no_window_crosses_a_hole_or_a_clip(tmp_path, names, pairs):
    stream = Inline("frames", write_frames(tmp_path, names), window=2)
    assert shown(stream) == [[at, at + 1] for at in pairs]


def test_a_camera_after_a_dot_is_no_part_of_a_second(tmp_path):
    write_frames(tmp_path, [f"20240101_12000{second}.{camera}" for camera in (1, 2) for second in (0, 1, 2)])
    with pytest.raises(ConfigError, match="number = 1 or number = 2"):
        Inline("frames", tmp_path)
    assert shown(Inline("frames", tmp_path, window=3, number=1)) == [[0, 1, 2], [3, 4, 5]]


def test_an_order_that_goes_back_in_time_is_refused(tmp_path):
    write_frames(tmp_path, [f"20240101_12000{at // 2}_{(at % 2) * 50 + 9 - at:02}" for at in range(8)])
    with pytest.raises(ConfigError, match="by their times it does not"):
        Inline("frames", tmp_path)


def test_names_that_could_be_counted_in_two_ways(tmp_path):
    write_frames(tmp_path, [f"{frame}_{face}" for face in (0, 1) for frame in (1, 2, 3)])
    with pytest.raises(ConfigError, match="number = 1 or number = 2"):
        Inline("frames", tmp_path)
    assert shown(Inline("frames", tmp_path, window=3, number=1)) == [[0, 1, 2], [3, 4, 5]]
    save(tmp_path / "1_0.jpg", np.zeros((6, 8, 3), np.uint8))
    with pytest.raises(ConfigError, match="1_0.jpg and 1_0.png .* the same number"):
        Inline("frames", tmp_path, number=1)


@pytest.fixture
def clips(tmp_path):
    for name, first, count in (("a/clip2", 0, 7), ("a/clip10", 100, 2), ("b/clip1", 200, 5)):
        write_frames(tmp_path / "clips" / name, range(1, count + 1), first)
    return tmp_path / "clips"


def test_window_stride_and_gap(clips):
    stream = Inline("frames", clips, window=3, stride=2, gap=2, classes=True)
    rows = stream.lists()
    assert shown(stream) == [[0, 2, 4], [2, 4, 6], [200, 202, 204]] and stream.all()["image"].shape == (3, 3, 6, 8, 3)
    assert rows["frame"] == [[0, 2, 4], [2, 4, 6], [0, 2, 4]] and rows["clip"] == ["a/clip2", "a/clip2", "b/clip1"]
    assert (rows["label"], stream.classes) == ([0, 0, 1], ["a", "b"]) and "1 of 3" in stream.notes
    with pytest.raises(ConfigError, match="needs 9 frames in a row, and the longest run has 7"):
        Inline("frames", clips, window=5, gap=2)


def test_a_random_gap_is_one_draw_a_window_and_stays_in_its_clip(clips):
    stream = Inline("frames", clips, window=3, gap=[1, 3])
    windows = [window for epoch in range(300) for window in shown(stream, epoch=epoch)]
    assert all(80 < windows.count([0, gap, 2 * gap]) < 120 for gap in (1, 2, 3)) and len(windows) == 300


def test_max_step_says_what_a_hole_is(tmp_path):
    write_frames(tmp_path, [1, 2, 3, 5, 9])
    assert "2 holes" in Inline("frames", tmp_path).notes
    assert shown(Inline("frames", tmp_path, window=4, max_step=2)) == [[0, 1, 2, 3]]


def test_a_subset_takes_whole_clips_whatever_the_window(tmp_path):
    for clip in range(10):
        write_frames(tmp_path / f"{clip}", [1, 2, 3, 4, 9, 10, 11][: 3 + clip % 5])
    train, val = (
        set(Inline("frames", tmp_path, stream={"subset": subset}, window=window).all()["clip"])
        for subset, window in (("0%:70%", 3), ("70%:100%", 1))
    )
    assert (len(train), val) == (7, set(map(str, range(10))) - train)


def test_a_lone_clip_is_cut_by_time(tmp_path):
    write_frames(tmp_path, range(10))
    train, val = (Inline("frames", tmp_path, stream={"subset": subset}, window=3) for subset in (":60%", "60%:"))
    assert [window[0] for window in shown(train)] == [0, 1, 2, 3] and shown(val) == [[6, 7, 8], [7, 8, 9]]


def test_a_frame_of_another_size_or_a_damaged_one_is_named(tmp_path):
    write_frames(write_frames(tmp_path, [1, 2]), [3], size=(9, 9))
    with pytest.raises(SampleError, match="2.png is 6×8 but 3.png is 9×9"):
        Inline("frames", tmp_path, window=2).all()
    (tmp_path / "3.png").write_bytes(b"")
    with pytest.raises(SampleError, match="3.png: the file is empty"):
        Inline("frames", tmp_path, window=3).all()


@pytest.mark.parametrize("kind", ["npz", "h5", "csv"])
def test_windows_over_rows_cross_no_key_and_no_file(tmp_path, kind):
    for part, (steps, keys) in enumerate([(range(9), "aaaabbccc"), (range(9, 12), "ccc")]):
        path, columns = tmp_path / f"{part}.{kind}", {"t": list(steps), "episode": list(keys)}
        if kind == "npz":
            np.savez(path, **columns)
        elif kind == "csv":
            path.write_text("t,episode\n" + "".join(f"{t},{key}\n" for t, key in zip(steps, keys, strict=True)))
        else:
            with h5py.File(path, "w") as file:
                file.update(columns)
    rows = Inline(None, tmp_path, window=3, key="episode").lists()
    assert rows["t"] == [[0, 1, 2], [1, 2, 3], [6, 7, 8], [9, 10, 11]] and rows["episode"][2] == ["c"] * 3
    assert Inline(None, tmp_path, window=2, stride=4, gap=2).lists()["t"] == [[0, 2], [4, 6], [9, 11]]
    random = Inline(None, tmp_path, window=2, gap=[1, 3], key="episode")
    assert {tuple(random.lists(epoch=epoch)["t"][0]) for epoch in range(30)} == {(0, 1), (0, 2), (0, 3)}
    shares = [Inline(None, tmp_path, stream={"subset": s}, window=2, key="episode").lists() for s in (":34%", "34%:")]
    assert sorted(len({key for key, _ in share["episode"]}) for share in shares) == [1, 2]
    with pytest.raises(ConfigError, match="no field 'episod'. Did you mean 'episode'"):
        Inline(None, tmp_path, window=2, key="episod")


def test_a_key_that_changes_where_a_block_ends_and_one_that_is_missing(tmp_path):
    np.savez(tmp_path / "a.npz", key=np.arange(3 << 16) >> 16)
    assert Inline("arrays", tmp_path / "a.npz", window=2, key="key").samples == (3 << 16) - 3
    np.savez(tmp_path / "a.npz", key=[1, 1, np.nan])
    with pytest.raises(ConfigError, match="missing in row 2"):
        Inline("arrays", tmp_path / "a.npz", window=2, key="key")


def test_jpeg_frames_of_changing_sizes_are_each_their_own_pixels(tmp_path):
    paths = [save(tmp_path / f"{at // 3}" / f"{at}.jpg", photo(20 + at // 3 % 2, 30, at)) for at in range(9)]
    windows = Inline("frames", tmp_path, stream={"ragged": ["image"]}, window=2).all()["image"]
    for window, first in zip(windows, [0, 1, 3, 4, 6, 7], strict=True):
        assert (window == [decode_image(path.read_bytes()) for path in paths[first : first + 2]]).all()
