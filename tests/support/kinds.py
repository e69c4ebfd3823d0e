"""Packed, bucketed, changing and sampler-driven streams over one small table, and the batches that each must give."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.documents import write_lines
from support.histories import snapshot
from support.inline import photo, save
from support.service import CAST, Served, frames, write_config

TOKENIZER = Path(__file__).parents[2] / "examples" / "data" / "tokenizer"
EPOCHS, ROWS = 3, 4
CROP, FLIP = {"op": "random_resized_crop", "size": 8}, {"op": "flip"}
PAD = {"op": "pad", "field": "input_ids"}
PACK, BUCKETS = {"pack": {"length": 8}, "ops": []}, {"buckets": {"by": "input_ids", "budget": 20}}
EXCLUDED = [3, 5, 11]
EXCLUDE = {"epoch": 1, "offset": 2, "exclude": EXCLUDED}
CHANGES = [{"epoch": 1, "ops": [CROP, FLIP, PAD]}, EXCLUDE]
# The values of `x` in each file. `grown` gains its second file with epoch 1, and `shrunk` loses it.
FILES = {"a": range(22), "b": range(22, 35)}


def row(x):
    return {"x": x, "input_ids": [x + 1] * (2 + x % 5), "image": f"{x}.png"}


def picture(x):
    return photo(12, 12, x)


def table(path="a", **keys):
    source = {"type": "table", "path": f"{{data}}/{path}", "images": ["image"]}
    return {"source": source, "ops": [CROP, PAD], **({} if "buckets" in keys else {"batch_size": ROWS}), **keys}


def phased(first, second, samples, **keys):
    later = {"at": samples + 3, "streams": {first: 1, second: 2}}
    return {"source": {"type": "mix", "samples": samples, "phases": [{"at": 0, "streams": {first: 1}}, later]}, **keys}


STREAMS = {
    "plain": table(),
    "packed": table(**PACK),
    "bucketed": table(**BUCKETS),
    "changed": table(changes=CHANGES),
    "phased": phased("plain", "other", 18, batch_size=ROWS),
    "grown": table("grown"),
    "shrunk": table("shrunk"),
    "packed_changed": table(**PACK, changes=[EXCLUDE]),
    "packed_phased": phased("packed", "packed_other", 10, batch_size=ROWS),
    "packed_grown": table("grown", **PACK),
    "bucketed_changed": table(**BUCKETS, changes=CHANGES),
    "bucketed_phased": phased("bucketed", "bucketed_other", 5),
    "bucketed_grown": table("grown", **BUCKETS),
}
CHILDREN = {"other": table("b"), "packed_other": table("b", **PACK), "bucketed_other": table("b", **BUCKETS)}


class Kind(NamedTuple):
    stream: str
    sampler: list | None = None
    batch_sampler: list | None = None

    @property
    def given(self):
        """The batches of ids that the trainer gives in each epoch, if any."""
        ids = self.sampler or []
        return self.batch_sampler or [ids[at : at + ROWS] for at in range(0, len(ids), ROWS)]

    @property
    def options(self):
        return {"sampler": self.sampler, "batch_sampler": self.batch_sampler}


IDS, BATCHES = [5, 5, 0, 8, 3, 6, 1, 3, 7, 2] * 3, [[9, 3], [0], [5, 5, 10, 1, 2], [3, 7, 4]] * 2
KINDS = {name: Kind(name) for name in STREAMS if name != "plain"} | {
    "sampler": Kind("plain", IDS),
    "batch_sampler": Kind("plain", None, BATCHES),
    "sampler_packed": Kind("packed_changed", IDS),
    "sampler_changed": Kind("changed", None, BATCHES),
    "sampler_grown": Kind("grown", IDS),
}


def call(name, **keys):
    return {"op": "call", "call": f"{CAST}:{name}", **keys}


def variant(name, end):
    """A stream with large batches, with rows that are slow to read, or with some bad samples that it skips."""
    stream = (STREAMS | CHILDREN)[name]
    if end == ".large":
        return stream | {"batch_ops": [call("add_ballast")]}
    if end == ".slow" and "phases" in stream["source"]:
        return stream | {"ops": [call("dawdle")]}
    if end and "phases" in stream["source"]:
        phases = stream["source"]["phases"]
        phases = [each | {"streams": {child + end: w for child, w in each["streams"].items()}} for each in phases]
        return stream | {"source": stream["source"] | {"phases": phases}}
    if not end:
        return stream
    op = call("dawdle" if end == ".slow" else "refuse_sevenths", deterministic=end == ".skips" or "pack" in stream)
    at = len(stream["ops"]) if end == ".slow" else 0

    def with_op(keys):
        return keys | {"ops": [*keys["ops"][:at], op, *keys["ops"][at:]]} if "ops" in keys else keys

    return with_op(stream) | {"changes": [*map(with_op, stream.get("changes", []))], "on_error": "skip"}


def streams_at(data, ends=("",)):
    streams = {name + end: variant(name, end) for name in STREAMS | CHILDREN for end in ends}
    return json.loads(json.dumps(streams).replace("{data}", str(data)))


def write_data(folder, ends=("",)):
    """Write the tables into `folder`/data, and the snapshot in which `grown` and `shrunk` change with epoch 1."""
    data = folder / "data"
    for name, values in FILES.items():
        write_lines(data / name / f"{name}.jsonl", map(row, values))
        for x in range(35):
            save(data / name / f"{x}.png", picture(x))
    for name in ("grown", "shrunk"):
        shutil.copytree(data / "a", data / name)
    shutil.copy(data / "b/b.jsonl", data / "shrunk")
    changing = {name: keys for name, keys in streams_at(data, ends).items() if "grown" in name or "shrunk" in name}
    snapshot(config := write_config(folder, changing))
    (data / "shrunk/b.jsonl").rename(data / "grown/b.jsonl")
    snapshot(config, "--epoch", 1)
    shutil.copy(data / "b/b.jsonl", data / "shrunk")  # put back, it serves the past


@contextlib.contextmanager
def service(folder, name, data=None, ends=("",), **server):
    """A service of all streams, with a config of its own beside the data in `folder`."""
    (own := folder / name).mkdir()
    shutil.copy(folder / "config.lock", own)
    with contextlib.closing(Served(own, streams_at(data or folder / "data", ends), **server)) as served:
        yield served


def reference(served, kind, end="", rank=0, world_size=1):
    """The frames of each epoch, read without batchwell's client."""
    path, headers, epochs = f"/v1/streams/{kind.stream}{end}", {"Batchwell-History": "1"}, []
    for epoch in range(EPOCHS):
        query = f"epoch={epoch}&rank={rank}&world_size={world_size}"
        offsets = np.cumsum([0, *map(len, kind.given)])
        answers = [
            served.post(f"{path}/batch?{query}&offset={offset}", {"ids": ids}, headers=headers)
            for ids, offset in zip(kind.given, offsets, strict=False)
        ] or [served.get(f"{path}/batches?{query}&epochs=1", headers=headers)]
        epochs.append([frame for answer in answers for frame in frames(answer) if frame.type == "batch"])
        assert epochs[-1], [frame.header for frame in frames(answers[0])]
    return epochs
