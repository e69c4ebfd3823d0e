"""One small detection data set, whose second image has no boxes, in each source; and user code for it."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.inline import Inline, photo, save
from support.shards import encoded, write_tar

BOXES = [[[5.0, 10.0, 35.0, 40.0], [20.0, 5.0, 70.0, 55.0]], [], [[10.0, 10.0, 30.0, 50.0]]]
LABELS = [[1, 2], [], [2]]
ROWS = [{"boxes": boxes, "box_labels": labels} for boxes, labels in zip(BOXES, LABELS, strict=True)]
RAGGED = {"ragged": ["boxes", "box_labels"]}
FLIP = {"op": "flip", "p": 1}
FLIPPED = [[[80 - x2, y1, 80 - x1, y2] for x1, y1, x2, y2 in boxes] for boxes in BOXES]
XYWH = [[[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in boxes] for boxes in BOXES]


def listed(rows):
    return [row.astype(float).round(3).tolist() for row in rows]


def code(name):
    return f"{__file__}:{name}"


class Detections:
    """As data sets are usually written, with `np.array([])` where there is no box."""

    def __init__(self, boxes=BOXES, as_lists=False):
        self.boxes, self.make = boxes, list if as_lists else np.array

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, at):
        return {"image": photo(seed=at), "boxes": self.make(self.boxes[at]), "box_labels": self.make(LABELS[at])}


def unchanged(sample):
    return sample


def copied(value):
    return (
        {name: np.array(leaf) for name, leaf in value.items() if name != "path"} if type(value) is dict else value + 0
    )


def padded(boxes):
    return np.pad(boxes, [(0, 5 - len(boxes)), (0, 0)])


def rest(boxes):
    return boxes[1:]


def targets(samples):
    boxes = [{"boxes": np.array(each["boxes"]), "labels": np.array(each["box_labels"])} for each in samples]
    return [each["image"] for each in samples], boxes


def rebuilt_targets(samples):
    """Through lists, which lose the shape and the dtype of what is empty."""
    images, made = targets(samples)
    return images, [{name: np.array(leaf.tolist()) for name, leaf in each.items()} for each in made]


def hugging_face(folder, boxes=BOXES):
    image = {"bytes": encoded(photo()), "path": None}
    rows = [{"image": image, "objects": {"bbox": b, "category": c}} for b, c in zip(boxes, LABELS, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    return folder / "a.parquet"


def _images(folder, ops=(), stream=None):
    for at, row in enumerate(ROWS):
        save(folder / "images" / f"{at}.png", photo(seed=at))
        shares = np.reshape(row["boxes"], (-1, 2, 2)) / [80, 60]
        lines = [
            [label, *box.mean(0), *(box[1] - box[0])] for label, box in zip(row["box_labels"], shares, strict=True)
        ]
        (folder / "images" / f"{at}.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return Inline("images", folder / "images", ops, stream, boxes="{stem}.txt")


def _parquet(folder, ops=(), stream=None):
    rows = [{"image": {"bytes": encoded(photo(seed=at)), "path": None}, **row} for at, row in enumerate(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    return Inline("table", folder / "a.parquet", ops, stream)


def _json_lines(folder, ops=(), stream=None):
    lines = [json.dumps({"image": photo(seed=at).tolist(), **row}) for at, row in enumerate(ROWS)]
    (folder / "a.jsonl").write_text("\n".join(lines))
    return Inline("table", folder / "a.jsonl", ops, stream)


def _npy(value):
    np.save(file := io.BytesIO(), np.array(value))
    return file.getvalue()


def _tar(suffix, dump):
    def make(folder, ops=(), stream=None):
        members = {}
        for at, row in enumerate(ROWS):
            members[f"{at}.png"] = encoded(photo(seed=at))
            members |= {f"{at}.{name}.{suffix}": dump(value) for name, value in row.items()}
        fields = {"image": "png"} | {name: f"{name}.{suffix}" for name in ROWS[0]}
        return Inline("tar", write_tar(folder / "a.tar", members), ops, RAGGED | (stream or {}), fields=fields)

    return make


def _dataset(**args):
    def make(folder, ops=(), stream=None):
        return Inline("dataset", None, ops, RAGGED | (stream or {}), call=code("Detections"), args=args)

    return make


SOURCES = {
    "images": _images,
    "parquet": _parquet,
    "json lines": _json_lines,
    "tar of npy": _tar("npy", _npy),
    "tar of json": _tar("json", lambda value: json.dumps(value).encode()),
    "dataset of arrays": _dataset(),
    "dataset of lists": _dataset(as_lists=True),
}
