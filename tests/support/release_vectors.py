"""The golden vectors, states and frames that a release makes of its project. Each request is stored with its answer."""

import contextlib
import io
import itertools
import pickle

import numpy as np

from batchwell import Loader
from support.charts import curves
from support.public_face import json_fields
from support.release_project import DRAWS, ORDERS, serve_project, write_project
from support.service import Frame, eventually

PICKLED_PORT = b"54321"
# Resizing and Pillow's colour ops may differ by a level or two between libraries, and floats in their last digits.
TOLERANCE = {"uint8": 2.5, "float32": 2e-3, "float64": 2e-3}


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


def _charts(served):
    """The run's charts, and the batches behind each point of its loss."""
    yield (charts := "/v1/runs/a%20run/charts"), served.json(charts)
    for _, _, point in (point for line in curves(served, "a run")["loss"]["lines"] for point in line["points"]):
        answer = served.json(batches := f"/v1/runs/a%20run/batches?metric=loss&point={point}")
        answer.pop("reason", None)  # its wording is no promise
        yield batches, answer


def holds(found, promised):
    """Whether JSON is as promised, apart from keys that were added."""
    if isinstance(promised, dict) and isinstance(found, dict):
        return all(key in found and holds(found[key], value) for key, value in promised.items())
    if isinstance(promised, list) and isinstance(found, list):
        return len(found) == len(promised) and all(map(holds, found, promised))
    return found == promised


def _has_heard_a_trainer(status):
    return any(trainer["step"] is not None for stream in status["streams"] for trainer in stream["trainers"])


def record(release, scratch):
    """Write the project and the binary files. Returns the JSON files' contents, by name."""
    write_project(release / "project")
    with contextlib.closing(serve_project(release, scratch)) as served:
        with watching_fields(served) as fields:
            eventually(lambda: _has_heard_a_trainer(served.json("/v1/status")))
            files = {"fields.json": sorted(fields())}
        files |= {"orders.json": _orders(served), "batches.json": list(_batches(served))}
        files |= {"states.json": list(_states(served.url)), "charts.json": list(_charts(served))}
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
