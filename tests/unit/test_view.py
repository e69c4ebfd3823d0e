"""format=view, without a service. The page that draws it is tested in a browser."""

import base64
import io
import json
import wave
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from batchwell._wire.frame import BFLOAT16
from batchwell.errors import RequestError
from batchwell_workers.batches.viewer.values import exact
from batchwell_workers.protocol.view import ViewRequest
from support import audio, exhibits
from support.documents import write_lines
from support.inline import Inline, photo_folder
from support.scenes import ANNOTATIONS, RAGGED, Scenes

TOKENIZER = str(Path(__file__).parents[2] / "examples/data/tokenizer")


def ask(stream, **request):
    return json.loads(stream.encoded(ViewRequest(**request).as_format()))


def views(stream, row=0):
    return {view["name"]: view for view in ask(stream, part="row", row=row)["rows"][0]["views"]}


def original(stream, field, row=0):
    (url,) = ask(stream, part="originals", field=field, row=row)["pictures"]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint64"])
def test_a_number_reads_back_as_itself(dtype):
    numbers = np.frombuffer(np.random.default_rng(0).bytes(8000), dtype)
    assert np.array_equal(np.array(exact(numbers)).astype(dtype), numbers, equal_nan=True)


def test_bfloat16_has_its_own_shortest_digits():
    numbers = np.array([0x3DCD, 0x3F81, 0x7F7F, 0x7FC0, 0xFF80, 0x8000], "<u2").view(BFLOAT16)
    assert exact(numbers) == ["0.1", "1.01", "3.39e+38", "nan", "-inf", "-0.0"]


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((28, 28), "uint8", "pictures"),
        ((3, 40, 50), "float32", "pictures"),
        ((32, 32, 13), "uint16", "pictures"),
        ((8, 2), "float32", "signal"),
        ((12, 500), "float16", "signal"),
        ((500,), "int16", "signal"),
        ((100, 1), "bool", "signal"),
        ((4,), "float64", "values"),
        ((4, 4), "float32", "values"),
        ((500,), "int64", "values"),
        ((20,), "complex64", "values"),
        ((2, 2, 2, 2, 2), "float32", "values"),
        ((0, 3), "float32", "values"),
    ],
)
def test_an_array_is_shown_by_its_shape_and_in_each_other_way_that_is_offered(tmp_path, shape, dtype, kind):
    rows = np.random.default_rng(0).uniform(0, 200, (2, *shape)).astype(dtype)
    if rows.dtype.kind == "f":
        rows[1] = np.resize([np.nan, np.inf, np.finfo(dtype).max, np.finfo(dtype).min], shape)
    np.savez(tmp_path / "a.npz", x=rows)
    stream = Inline("arrays", tmp_path / "a.npz")
    assert [row["views"][0]["kind"] for row in ask(stream)["rows"]] == [kind] * 2
    for part in views(stream)["x"]["kinds"]:
        for row, start in ((0, 0), (1, 0), (0, 10**15)):
            answer = stream.encoded(ViewRequest(part, row, field="x", start=start).as_format())
            view = json.loads(answer, parse_constant=pytest.fail)  # JSON has no NaN
            assert view["start"] <= view["stop"] <= view["total"]


def test_a_normalized_image_is_restored_and_annotations_are_drawn(tmp_path):
    folder, ops = photo_folder(tmp_path, 2), [{"op": "resize", "size": [40, 50]}]
    normalized = Inline("images", folder, [*ops, {"op": "normalize"}, {"op": "channels_first"}])
    assert np.array_equal(original(normalized, "image"), Inline("images", folder, ops).all()["image"][0])
    keys = {"annotations": ANNOTATIONS, "ragged": [*RAGGED, "image", "mask"]}
    scenes = Inline("dataset", None, stream=keys, call="support.scenes:Scenes")
    assert np.array_equal(original(scenes, "image", 5), Scenes()[5]["image"])  # it has no objects
    assert (original(scenes, "image", 1) != Scenes()[1]["image"]).any()


def test_an_excluded_document_is_padding_and_the_others_keep_their_names(tmp_path):
    lines = write_lines(tmp_path / "a.jsonl", [{"input_ids": [10 * n + 1, 10 * n + 2, 10 * n + 3]} for n in range(5)])
    stream = Inline(None, lines, stream={"pack": {"length": 20, "method": "fit"}, "exclude": [1]})
    view = views(stream)["input_ids"]
    named = {each["place"]: each["stretches"] for each in view["segments"] if not each["padding"]}
    assert not view["decoded"] and len(view["segments"]) == 6
    assert named == {
        f"a.jsonl, line {n + 1}": [
            {"text": f" {10 * n + 1}", "tokens": 1, "loss": False},
            {"text": f" {10 * n + 2} {10 * n + 3}", "tokens": 2, "loss": True},
        ]
        for n in (0, 2, 3, 4)
    }
    printed = stream.encoded("tokens").decode()  # as `batchwell check` shows it
    assert all(f"document {n}:  {10 * n + 1}[[" in printed for n in (0, 2, 3, 4))


def test_text_survives_the_cuts_between_stretches_and_pages(tmp_path):
    text = "🙂你好 " * 1500  # each of these characters is several tokens
    lines = write_lines(tmp_path / "a.jsonl", [{"text": text}])
    stream = Inline(None, lines, [{"op": "tokenize", "tokenizer": TOKENIZER}], {"pack": {"length": 20_000}})
    shown, start = "", 0
    while start < 20_000:
        view = ask(stream, part="tokens", field="input_ids", start=start)
        shown += "".join(stretch["text"] for segment in view["segments"] for stretch in segment["stretches"])
        start = view["stop"]
    assert shown == f"{text}<|end|>"


def test_sound_is_the_row_without_its_padding_also_in_a_mix(tmp_path):
    clips = {"source": {"type": "audio", "path": str(audio.clip_folder(tmp_path, 2, 8000))}}
    ops = [
        {"op": "rename", "fields": {"audio": "wave"}},
        {"op": "pad", "field": "wave", "side": "left", "lengths": "n"},
    ]
    stream = Inline("mix", None, ops, others={"clips": clips}, streams={"clips": 1})
    batch, rows = stream.all(), ask(stream)["rows"]
    row = int(np.argmin(batch["n"]))
    assert (rows[row]["origin"], rows[row]["place"]) == ("clips", "no/0.flac")
    with wave.open(io.BytesIO(stream.encoded(ViewRequest("sound", row, field="wave").as_format()))) as file:
        assert (file.getframerate(), file.getnframes()) == (8000, 800)
        assert np.allclose(np.frombuffer(file.readframes(800), "<i2") / 32767, batch["wave"][row, -800:], atol=1e-4)


def test_a_field_of_the_whole_batch_is_given_to_no_row():
    keys = {"collate": f"{exhibits.__file__}:flatten"}
    found = ask(Inline("dataset", None, stream=keys, call=f"{exhibits.__file__}:Signals"))
    assert [row["views"] for row in found["rows"]] == [[]] * 4 and found["whole"][0]["shape"] == [1, 20]


def test_rows_of_arrays_and_tokens_name_their_files(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["runs/0/x"], file["runs/1/x"] = np.zeros(3), np.zeros(4)
    for name, count in (("one", 3), ("two", 4)):
        np.savez(tmp_path / f"{name}.npz", x=np.zeros(count))
        np.arange(1, 4 * count + 1, dtype="uint16").tofile(tmp_path / f"{name}.bin")
    for stream, last in (
        (Inline("arrays", tmp_path / "*.npz", window=2), "two.npz, row 2"),
        (Inline("hdf5", tmp_path / "a.h5", group="runs/*"), "a.h5, /runs/1, row 3"),
        (Inline("tokens", tmp_path / "*.bin", dtype="uint16", length=4, stride=2), "two.bin, token 12"),
    ):
        assert ask(stream)["rows"][-1]["place"] == last


def test_a_wrong_request_is_told_what_there_is():
    stream = Inline("dataset", None, call=f"{exhibits.__file__}:Signals")
    for request, message in (
        ({"row": 4}, "rows 0 to 3"),
        ({"part": "values", "field": "lead"}, "leads"),
        ({"part": "originals", "field": "pulse"}, "Use part=signal or values"),
        ({"part": "sound", "field": "pulse"}, "known sample rate"),
    ):
        with pytest.raises(RequestError, match=message):
            ask(stream, **request)
