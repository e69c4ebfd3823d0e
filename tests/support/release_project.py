"""A small project with every order and every random op, and the golden vectors and states that a release makes of it.

A release stores the project itself, and each request beside its answer. So this file may grow without changing what
earlier releases are held to.
"""

import contextlib
import io
import itertools
import pickle
import shutil
import wave

import numpy as np

from batchwell import Loader
from support.documents import write_lines
from support.histories import snapshot
from support.public_face import json_fields
from support.service import Frame, Served, eventually, toml

PICKLED_PORT = b"54321"
# Resizing and Pillow's colour ops may differ by a level or two between libraries, and floats in their last digits.
TOLERANCE = {"uint8": 2.5, "float32": 2e-3, "float64": 2e-3}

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


def _write_project(folder):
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
    return Served(project, project / "config.toml", workers=1, env={"BATCHWELL_SERVER_RUNS": str(scratch / "runs")})


def _numbers(row):
    """An image as the mean of each quarter and its deviation, and any other array as its first values."""
    if row.ndim < 2 or row.shape[0] < 8 or row.shape[1] < 8:
        return row.ravel()[:20].astype(float).round(4).tolist()
    quarters = [part for half in np.array_split(row.astype(float), 2) for part in np.array_split(half, 2, axis=1)]
    return np.append([part.mean((0, 1)) for part in quarters], row.astype(float).std()).round(4).tolist()


def rows_of(fields):
    """Each field's dtype and rows. Whole numbers and text are exact, and other arrays are summed up by `_numbers`."""
    found = {}
    for name, rows in fields.items():
        kind = rows[0].dtype.name if isinstance(rows[0], np.ndarray | np.generic) else "value"
        found[name] = [kind, [_numbers(row) if kind in TOLERANCE else np.asarray(row).tolist() for row in rows]]
    return found


def assert_rows(found, saved, where):
    assert found.keys() == saved.keys(), where
    for name, (kind, rows) in saved.items():
        assert (found[name][0], len(found[name][1])) == (kind, len(rows)), (where, name)
        for ours, theirs in zip(found[name][1], rows, strict=True):
            if kind in TOLERANCE:
                np.testing.assert_allclose(ours, theirs, 0, TOLERANCE[kind], err_msg=f"{name} of {where}")
            else:
                assert ours == theirs, (where, name)


def ask(served, path, ids=None):
    """Return the bytes of the frames at a path under /v1/streams."""
    path, headers = f"/v1/streams/{path}", {"Batchwell-History": "1"}
    return served.get(path, headers=headers) if ids is None else served.post(path, {"ids": ids}, headers=headers)


def batches_in(data):
    file = io.BytesIO(data)
    while file.tell() < len(data):
        frame = Frame(file.read)
        assert frame.type != "error", frame.header
        if frame.type == "batch":
            yield frame


def order_of(served, path):
    """What an order decides, for each of these keys as a list with an item for each batch."""
    headers = [frame.header for frame in batches_in(ask(served, path))]
    order = {key: [header.get(key) for header in headers] for key in ("ids", "origins", "documents", "replaced")}
    order["not valid"] = [[row for row, valid in enumerate(header["valid"]) if not valid] for header in headers]
    order["fingerprints"] = list(dict.fromkeys(header["fingerprint"] for header in headers))
    return {key: values for key, values in order.items() if any(values)}


def _size(stream, rows):
    return "" if "buckets" in ORDERS[stream] or stream == "mixed-buckets" else f"&batch_size={rows}"


def _orders(served):
    addresses = [
        "epochs=3&seed=0",
        f"epochs=1&seed={2**64 - 1}&epoch={10**9}&offset=0",
        "epochs=2&seed=7&rank=2&world_size=3&last=pad",
        "epochs=1&shuffle=false&last=drop&epoch=1&offset=0",
    ]
    paths = [f"{stream}/batches?{address}{_size(stream, 4)}" for stream in ORDERS for address in addresses]
    return [{"path": path, "order": order_of(served, path)} for path in paths]


def _batches(served):
    asked = [(f"{stream}/batches/1?seed=5{_size(stream, 3)}", None) for stream in ORDERS]
    asked += [(f"{stream}/batches/{step}?seed=5&batch_size=8", None) for stream in DRAWS for step in (0, 3)]
    # Enough rows to draw each of the transformations.
    asked += [(f"{stream}/batch?seed=1", [0] * 48) for stream in ("rand_augment", "trivial_augment")]
    for query in ("seed=0", "seed=9&epoch=2&offset=70", "seed=9&epoch=2&offset=70&rank=1&world_size=2"):
        asked += [
            (f"{stream}/batch?{query}", [3, 0, 3, 2]) for stream in ("gain", "mixup", "mosaic", "exclude", "filter")
        ]
    for path, ids in asked:
        (frame,) = batches_in(ask(served, path, ids))
        header = {key: frame.header[key] for key in ("fingerprint", "ids")}
        yield {"path": path, "ids": ids, "header": header, "rows": rows_of(frame.data)}


class CountingSampler:
    """A sampler with a state of its own, which only that state can resume."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        for _ in range(8):
            self.count += 1
            yield self.count * 3 % 8

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def open_loader(url, stream, options):
    sampler = {"sampler": CountingSampler()} if options.get("sampler") == "counting" else {}
    return Loader(url, stream, **options | sampler)


def next_batches(loader, batches):
    return [{"info": list(loader.info), "rows": rows_of(batch)} for batch in itertools.islice(batches, 2)]


def _states(url):
    loaders = [(stream, {"batch_size": 2}) for stream in ("concat", "changes", "phases", "grown")] + [("lengths", {})]
    loaders += [
        ("gain", {"sampler": [5, 0, 5, 2, 7, 1, 1, 3, 4], "batch_size": 2, "rank": 1, "world_size": 2}),
        ("gain", {"batch_sampler": [[1], [2, 3], [4, 4, 4], [0, 7], [6]]}),
        ("gain", {"sampler": "counting", "batch_size": 2}),
    ]
    for stream, options in loaders:
        with open_loader(url, stream, options | {"seed": 5}) as loader:
            loader.set_epoch(1)
            batches = iter(loader)
            next(batches), next(batches)
            state = loader.state_dict()
            following = next_batches(loader, batches)
        yield {"stream": stream, "options": options, "state": state, "following": following}


def _pickled_loaders(served):
    """Two loaders that have taken one batch, with the ids of their next."""
    for options in ({}, {"sampler": [5, 0, 5, 2, 7, 1]}):
        with Loader(served.url, "gain", batch_size=2, seed=3, **options) as loader:
            next(iter(loader))
            loader.load_state_dict(loader.state_dict())  # or the next loop would begin another epoch
            pickled = pickle.dumps(loader, protocol=4).replace(b":%d" % served.port, b":" + PICKLED_PORT)
            next(iter(loader))
            yield pickled, loader.info.ids


@contextlib.contextmanager
def watching_fields(served):
    """Yield a function that lists the JSON fields. Some appear only once the service has watched a trainer."""
    with Loader(served.url, "fit", batch_size=2) as loader:
        next(iter(loader))
        yield lambda: json_fields(served, "fit")


def _has_heard_a_trainer(status):
    return any(trainer["step"] is not None for stream in status["streams"] for trainer in stream["trainers"])


def record(release, scratch):
    """Write the project and the binary files. Returns the JSON files' contents, by name."""
    _write_project(release / "project")
    with contextlib.closing(serve_project(release, scratch)) as served:
        with watching_fields(served) as fields:
            eventually(lambda: _has_heard_a_trainer(served.json("/v1/status")))
            files = {"fields.json": sorted(fields())}
        files |= {"orders.json": _orders(served), "batches.json": list(_batches(served))}
        files["states.json"] = list(_states(served.url))
        (release / "loaders.pickle").write_bytes(pickle.dumps(list(_pickled_loaders(served)), protocol=4))
        last = served.json("/v1/streams/lengths")["samples"] - 1
        files["frames.json"] = [
            "concat/batches/0?batch_size=2",
            f"lengths/batch?epoch=0&offset={last}&rank=1&world_size=2",
            "changes/batch?epoch=0&offset=8&batch_size=12",
            "phases/batches/6?batch_size=4",
        ]
        (release / "batches.frames").write_bytes(b"".join(ask(served, path) for path in files["frames.json"]))
    return files
