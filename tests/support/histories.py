"""Data and readers for the tests of streams that change."""

import contextlib
import io
import json
import tomllib

from batchwell_service import cli
from support.inline import Inline
from support.service import write_config


def shard(path, values, **columns):
    """Write a row for each value, with `input_ids` of varied length that all equal it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"x": x, "group": f"g{x % 7}", "input_ids": [x] * (2 + x % 5), **columns} for x in values)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def table(path, **keys):
    return {"source": {"type": "table", "path": str(path), "fields": ["x", "group", "input_ids"]}, **keys}


def snapshot(config, *flags):
    """Run the command in this process, which saves starting one. Returns its output, and raises its errors."""
    from batchwell_service.commands import snapshot as command

    with contextlib.redirect_stdout(io.StringIO()) as out:
        command.run(cli._parse(["snapshot", str(config), "--workers", "1", *map(str, flags)]))
    return out.getvalue()


def opened(streams, name="test", lock=None):
    others = {key: stream for key, stream in streams.items() if key != name}
    source = dict(streams[name]["source"])
    keys = {key: value for key, value in streams[name].items() if key != "source"}
    return Inline(source.pop("type", None), source.pop("path", None), (), keys, others, lock, **source)


class Project:
    """A config in a folder, whose stream `test` is read in this process."""

    def __init__(self, folder, **streams):
        self.config, self.lock = write_config(folder, streams), folder / "config.lock"

    def snapshot(self, *flags):
        return snapshot(self.config, *flags)

    def open(self):
        streams = tomllib.loads(self.config.read_text())["streams"]
        return opened(streams, lock=self.lock.read_bytes() if self.lock.exists() else None)


def epoch(stream, number, batch_size=4):
    """Return the frames of a shuffled epoch."""
    size, samples = 1 if stream.plan.is_bucketed else batch_size, stream.plan.history.samples_in(number)
    return [stream.frame(batch_size=size, shuffle=True, epoch=number, offset=at) for at in range(0, samples, size)]


def raw(stream, *numbers):
    return [frame.bytes for number in numbers for frame in epoch(stream, number)]


def values(stream, number, field="x"):
    return [value for frame in epoch(stream, number) for value in list(frame.data[field])]
