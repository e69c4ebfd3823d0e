"""Run as a program, this records a release in tests/released."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import batchwell
from support import release_cache, release_vectors
from support.public_face import adapters, face
from support.service import Served

RELEASES = Path(__file__).parents[1] / "released"
STREAMS = {
    "plain": {"source": {"path": "rows"}, "ops": [{"op": "random_crop", "size": 3}, {"op": "flip"}]},
    "subset": {"source": {"path": "rows"}, "subset": "10%:60%"},
    "weights": {"source": {"path": "rows"}, "weights": "balanced", "samples": 30},
    "mix": {"source": {"type": "mix", "streams": {"subset": 3, "weights": 1}}},
}
ADDRESSES = [
    {"seed": 0, "epoch": 0},
    {"seed": 2**64 - 1, "epoch": 10**9},
    {"seed": 7, "epoch": 3, "rank": 2, "world_size": 3, "last": "pad"},
    {"seed": 7, "epoch": 1, "shuffle": False, "last": "drop"},
]


def serve_rows(folder, runs):
    folder.mkdir(exist_ok=True)
    ids = np.arange(40, dtype="<i8")
    image = (ids[:, None] * 5 + np.arange(75)).astype(np.uint8).reshape(40, 5, 5, 3)
    for name, array in {"image": image, "label": ids // 30, "name": np.char.add("né ", ids.astype("<U2"))}.items():
        np.save(folder / f"{name}.npy", array)
    return Served(folder.parent, STREAMS, workers=1, runs=runs)


def epoch_ids(url, stream, epoch, **options):
    with batchwell.Loader(url, stream, batch_size=4, **options) as loader:
        loader.set_epoch(epoch)
        return [id for _ in loader for id in loader.info.ids]


def _record_rows(release, scratch):
    """Record what every release has since the first. Returns the JSON files' contents, by name."""
    with contextlib.closing(serve_rows(scratch / "rows", release / "runs")) as served:
        asked = [{"stream": stream, **address} for stream in STREAMS for address in ADDRESSES]
        order = [each | {"ids": epoch_ids(served.url, **each)} for each in asked]
        with batchwell.Loader(served.url, "plain", batch_size=4, seed=5) as loader:
            loader.set_epoch(2)
            with batchwell.Reporter("a run", loader, logdir=scratch, stdout=False) as reporter:
                for loss, _ in zip((2.5, 1.5, 1), loader, strict=False):
                    reporter.log(loss=loss)
                reporter.log(accuracy=0.5, epoch=2)
                reporter.preview(loader, lambda batch: (batch["image"][:1], batch["label"]), epoch=2)
                reporter.log(loss=float("nan"), step=23)
            state = loader.state_dict()
        (release / "resumed.frame").write_bytes(served.get("/v1/streams/plain/batches/23?batch_size=4&seed=5"))
    return {"order.json": order, "state.json": state}


def record(version):
    if version != batchwell.__version__:
        sys.exit(f"the code is version {batchwell.__version__}, not {version}. Set __version__ first.")
    if (RELEASES / version).exists():
        sys.exit(f"{RELEASES / version} exists. Remove it only if that version was never released.")
    with tempfile.TemporaryDirectory() as folder:
        scratch, release = Path(folder), Path(folder, version)
        release.mkdir()
        os.environ |= {"BATCHWELL_CACHE_DIR": str(scratch / "cache"), "KERAS_BACKEND": "torch"}
        files = _record_rows(release, scratch) | release_vectors.record(release, scratch)
        files |= release_cache.record(release) | {"face.json": face(), "adapters.json": adapters()}
        for name, value in files.items():
            lines = ",\n".join(map(json.dumps, value))
            text = f"[\n{lines}\n]" if isinstance(value, list) else json.dumps(value, indent=0)
            (release / name).write_text(text + "\n")
        for file in [path for path in release.rglob("*") if path.is_file()]:
            if any(os.fsencode(path) in file.read_bytes() for path in (scratch, RELEASES.parents[1])):
                sys.exit(f"{file.relative_to(release)} holds a path of this machine, so nothing was recorded.")
        shutil.copytree(release, RELEASES / version)


if __name__ == "__main__":
    record(sys.argv[1])
