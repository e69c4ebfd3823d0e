"""A small project with every order and every random op, which a release stores with its golden vectors.

The tests serve the stored copy. So this file may grow without changing what earlier releases are held to.
"""

import shutil
import wave

import numpy as np

from support.documents import write_lines
from support.histories import snapshot
from support.service import Served, toml

_CODE = 'def keep(sample):\n    return sample["x"] % 3 != 0\n\n\ndef negate(values):\n    return -values\n'
_DOCUMENTS = {"path": "documents.jsonl", "fields": ["x", "group", "input_ids"]}
_GROWING = _DOCUMENTS | {"path": "growing"}
_PHASES = [{"at": 0, "streams": {"filter": 3, "hashed": 1}}, {"at": 25, "streams": {"filter": 0.1, "exclude": 0.7}}]
_CHANGES = [{"epoch": 0, "offset": 8, "exclude": [1, 4, 9, 16]}, {"epoch": 1, "weights": "balanced:group"}]
_FIT = {"length": 5, "method": "fit", "seed": 3}
ORDERS = {
    "concat": {"source": _DOCUMENTS, "pack": {"length": 16, "segment_ids": True}},
    "fit": {"source": _DOCUMENTS, "pack": {"length": 11, "method": "fit"}},
    **{rule: {"source": _DOCUMENTS, "pack": _FIT | {"overflow": rule}} for rule in ("split", "truncate", "drop")},
    "lengths": {"source": _DOCUMENTS, "buckets": {"by": "input_ids", "budget": 20}},
    "edges": {"source": _DOCUMENTS, "buckets": {"by": "x", "rows": 5, "edges": [7, 30]}},
    "aspect": {
        "source": {"path": "pictures"},
        "ops": [{"op": "fit_bucket", "crop": "random"}, {"op": "select", "fields": ["original_size", "crop_top_left"]}],
        "buckets": {"by": "aspect", "size": 8, "multiple": 2, "rows": 3},
    },
    "mixed-buckets": {"source": {"type": "mix", "streams": {"lengths": 2, "edges": 1}}},
    "filter": {"source": _DOCUMENTS, "filter": "own.py:keep"},
    "hashed": {"source": _DOCUMENTS, "subset": "20%:80%", "subset_by": "group"},
    "exclude": {"source": _DOCUMENTS, "exclude": [0, 2, 3]},
    "changes": {"source": _DOCUMENTS, "changes": _CHANGES},
    "phases": {"source": {"type": "mix", "phases": _PHASES, "samples": 18}},
    "grown": {"source": _GROWING, "subset": "0%:75%"},
    "grown-packed": {"source": _GROWING, "pack": {"length": 12}},
    "grown-buckets": {"source": _GROWING, "buckets": {"by": "input_ids", "budget": 20}},
}


def _on(*fields, ops=(), batch_ops=()):
    return {"source": {"path": "arrays.npz", "fields": list(fields)}, "ops": list(ops), "batch_ops": list(batch_ops)}


def _floats(op, **keys):
    return _on("floats", ops=[{"op": op, "field": "floats", **keys}])


def _sound(op, **keys):
    return _on("audio", ops=[{"op": op, "rate": 8000, **keys}])


_ONLY_LENGTH = [{"op": "pad", "field": "audio", "length": 99}, {"op": "select", "fields": ["audio_length"]}]
_MIXING = {"field": "floats", "num_classes": 2, "alpha": 0.8}
DRAWS = {
    **{op: _on("image", "boxes", ops=[{"op": op}]) for op in ("rand_augment", "trivial_augment", "flip", "affine")},
    **{op: _on("image", "boxes", ops=[{"op": op, "size": 12}]) for op in ("random_crop", "random_resized_crop")},
    "mosaic": _on("image", "boxes", ops=[{"op": "mosaic", "size": 32, "p": 0.8}]),
    **{op: _floats(op) for op in ("warp", "color_jitter", "blur", "solarize")},
    "gray": _floats("gray", channels=3, p=0.5),
    "call": _floats("call", call="own.py:negate", p=0.5),
    "erase": _floats("erase", value="random", p=0.8),
    "one_of": _on("floats", ops=[{"op": "one_of", "ops": [_floats(op)["ops"][0] for op in ("blur", "erase")]}]),
    **{op: _on("floats", "label", batch_ops=[{"op": op, **_MIXING}]) for op in ("mixup", "cutmix")},
    "time_crop": _sound("time_crop", seconds=0.002),
    **{op: _sound(op) for op in ("gain", "add_noise")},
    "recorded_noise": _sound("add_noise", path="noise.wav"),
    "speed": _on("audio", ops=[*_sound("speed")["ops"], *_ONLY_LENGTH]),  # the values depend on the resampler
    "spec_augment": _on("input_features", ops=[{"op": "spec_augment", "frequency_width": 3}]),
}


def document(x):
    return {"x": x, "group": f"g{x % 7}", "input_ids": [100 * x + at + 1 for at in range(1 + x * x % 7)]}


def write_pictures(folder):
    folder.mkdir(parents=True)
    for at in range(10):
        width, height = 8 + at * 5 % 13, 8 + at * 3 % 11
        (folder / f"{at}.pgm").write_bytes(b"P5 %d %d 255\n" % (width, height) + bytes([20 * at]) * (width * height))


def write_project(folder):
    write_lines(folder / "documents.jsonl", map(document, range(24)))
    write_pictures(folder / "pictures")
    (folder / "own.py").write_text(_CODE)
    id, y, x, channel = np.ogrid[:8, :16, :16, :3]
    texture = ((id * 31 + y * y * 7 + x * (x + y) * 13 + channel * 41) % 97 / 97).astype("<f4")
    np.savez(
        folder / "arrays.npz",
        image=(20 + 6 * id + (2 + 3 * channel) * x + (8 - 3 * channel) * y).astype(np.uint8),
        boxes=np.array([[[1 + at % 3, 2, 9 + at % 5, 14 - at % 4]] for at in range(8)], "<f4"),
        floats=texture[:, :8, :8],
        label=np.arange(8, dtype="<i8") % 2,
        audio=texture[..., 0].reshape(8, -1)[:, :64] - 0.5,
        input_features=texture[:, :, :8, 1] + 1,
    )
    with wave.open(str(folder / "noise.wav"), "wb") as noise:
        noise.setparams((1, 2, 8000, 0, "NONE", ""))
        noise.writeframes((np.arange(200) ** 2 * 977 % 20_000 - 10_000).astype("<i2").tobytes())

    def write_config(streams, more=""):
        tables = "".join(f"{name} = {toml(stream)}\n" for name, stream in streams.items())
        (folder / "config.toml").write_text(f"[streams]\n{tables}{more}")

    # Three generations: files are added at epoch 1, and one is left out from epoch 2 on.
    write_config({name: stream for name, stream in ORDERS.items() if stream["source"] is _GROWING})
    write_lines(folder / "growing/b.jsonl", map(document, range(8)))
    first = write_lines(folder / "growing/c.jsonl", map(document, range(8, 14)))
    snapshot(folder / "config.toml")
    write_lines(folder / "growing/a.jsonl", map(document, range(14, 22)))
    snapshot(folder / "config.toml", "--epoch", 1)
    first.unlink()
    snapshot(folder / "config.toml", "--epoch", 2)
    write_lines(first, map(document, range(8, 14)))
    write_config(ORDERS | DRAWS, '\n[graphs.flip.nodes.only]\nstream = "flip"\n')


def serve_project(release, scratch):
    project = shutil.copytree(release / "project", scratch / "project")
    runs = shutil.copytree(release / "runs", scratch / "runs")
    return Served(project, project / "config.toml", workers=1, env={"BATCHWELL_SERVER_RUNS": str(runs)})
