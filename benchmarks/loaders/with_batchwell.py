"""batchwell. The variant names the transport and what is turned on or off."""

from pathlib import Path

import numpy as np
from common import JOB, WORKERS, drive, files, for_ever

import batchwell

OPS = {"photos": "train", "phone": "val"}
words = JOB.variant.split()


def config():
    source = {"path": JOB.path, **({"fields": ["image"]} if JOB.work == "rows" else {})}
    stream = {
        "source": source,
        "ops": OPS.get(JOB.work, []),
        "batch_size": JOB.batch,
        "scale_jpeg": "full" not in words,
    }
    return {
        "streams": {"default": stream},
        "server": {"workers": WORKERS, "cache": "auto" if "cache" in words else "0"},
    }


def batches(loader):
    """Its own ids follow another order of the files."""
    ids = {str(Path(path).relative_to(JOB.path)): id for id, path in enumerate(files())} if JOB.work in OPS else None
    for batch in for_ever(loader):
        images = batch.get("image", next(iter(batch.values()))) if isinstance(batch, dict) else batch
        yield images, [ids[path] for path in batch["path"]] if ids else loader.info.ids


if "local" in words:
    drive(batches(batchwell.local(np.load(JOB.path, mmap_mode="r"), JOB.batch, workers=WORKERS)))
elif "serve" in words:
    with batchwell.serve(config()) as service:
        print(f"benchmark: {service.url}", flush=True)
        service.wait()
else:
    service = None if JOB.url else batchwell.serve(config())
    transport = next((word for word in words if word in ("ws", "auto")), "http")
    drive(
        batches(batchwell.Loader(JOB.url or service.url, seed=JOB.seed, transport=transport, compress="zstd" in words))
    )
