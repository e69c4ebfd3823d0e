"""A trainer that runs under any release. It answers each JSON line on stdin, a function and its arguments, with one."""

import asyncio
import hashlib
import itertools
import json
import sys
from pathlib import Path

import numpy as np

import batchwell


def about():
    return [batchwell.__version__, batchwell.__file__]


def _digest(value):
    if isinstance(value, dict):
        return {str(name): _digest(each) for name, each in value.items()}
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    return [type(value).__name__, *map(_digest, value)] if isinstance(value, list | tuple) else repr(value)


def read(url, stream, state=None, steps=None, epochs=1, skip=0, **options):
    """Return the batches, and the error that ended them, if any."""
    answer = {"batches": [], "error": None}
    try:
        with batchwell.Loader(url, stream, timeout=30, **options) as loader:
            if state:
                loader.load_state_dict(state)
            if skip:
                loader.skip(skip)
            for batch in itertools.islice((batch for _ in range(epochs) for batch in loader), steps):
                answer["batches"].append(loader.info._asdict() | {"data": _digest(batch)})
                answer["maps the arena"] = "memfd:batchwell" in Path("/proc/self/maps").read_text()
            answer["state"] = loader.state_dict() if loader.samples else None
    except batchwell.Error as error:
        answer["error"] = f"{type(error).__name__}: {error}"
    return answer


def fetch(url, stream, step):
    """Return one batch twice: from a Loader, and from an AsyncLoader."""

    async def awaited():
        async with batchwell.AsyncLoader(url, stream) as loader:
            return await loader[step]

    with batchwell.Loader(url, stream) as loader:
        return [_digest(loader[step]), _digest(asyncio.run(awaited())), len(loader)]


def report(url, stream, run):
    with batchwell.Loader(url, stream) as loader, batchwell.Reporter(run, loader, stdout=False) as reporter:
        for loss, _ in zip((2.5, 1.5), loader, strict=False):
            reporter.log(loss=loss)
        reporter.preview(loader, lambda batch: (batch["image"][:1], batch["label"]), epoch=0)


def ask(url, graph, size):
    request = {"x": np.arange(size, dtype="<f4"), "nested": {"text": "né", "bytes": b"\0", "list": [1, None]}}
    with batchwell.Graph(url, graph) as call:
        return _digest(request), _digest(call(request))


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, words, options = json.loads(line)
        print(json.dumps(globals()[name](*words, **options)), file=answers, flush=True)
