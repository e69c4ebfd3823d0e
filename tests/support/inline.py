"""A stream in the test's own process, for tests of sources and ops that need no service."""

import io
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from batchwell._wire.address import Address, Position, Series
from batchwell_workers.batches.encode import encode
from batchwell_workers.pipeline.catalog import Catalog
from batchwell_workers.pipeline.protocols import BuildHooks
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.snapshots.lock_file import read_lock
from batchwell_workers.storage.cache_usage import Usage
from batchwell_workers.usercode.library import Library
from support.service import Frame


class Inline:
    def __init__(self, type, path, ops=(), stream=None, others=None, lock=None, **keys):
        """`others` are further streams, for a mix."""
        source = {"type": type, "path": path and str(path), **keys}
        table = {"source": {key: value for key, value in source.items() if value is not None}, **(stream or {})}
        tables = {**(others or {}), "test": {"ops": ops if isinstance(ops, str) else list(ops), **table}}
        specs = {name: parse(table, StreamSpec, f"streams.{name}") for name, table in tables.items()}
        self.bad, self.snapshots = [], read_lock(lock)
        with tempfile.TemporaryFile() as index:
            self.usage = Usage()
            plans = Catalog(Library(Path.cwd()), index.fileno()).scan(
                specs, lambda *progress: None, self.usage, snapshots=self.snapshots
            )
            catalog = Catalog(Library(Path.cwd()), index.fileno())  # another, as in a worker that did not scan
            catalog.plans = msgspec.msgpack.decode(
                msgspec.msgpack.encode({p.name: p for p in plans}), type=dict[str, Plan]
            )
            self.stream, self.plan = catalog["test"], catalog.plans["test"]
        self.samples, self.classes, self.notes = (
            self.plan.samples,
            self.plan.scan_result.classes,
            " ".join(self.plan.scan_result.notes),
        )
        self.fingerprint = self.plan.fingerprint

    def encoded(self, format="frame", batch_size=None, shuffle=False, epoch=0, offset=0, seed=0):
        batch_size = None if self.plan.is_bucketed else batch_size or self.plan.history.samples_in(epoch)
        series = Series(self.plan.history.samples_in(epoch), batch_size, 0, 1, seed, shuffle, "keep")
        hooks = BuildHooks(1 << 30, lambda id: None, self.bad.append)
        batch = self.stream.build(Address(series, Position(epoch, offset)), hooks)
        encoded = encode(batch, format)
        out = np.full(encoded.size, 0xAB, np.uint8)  # as dirty as reused space
        encoded.write(out)
        return out.tobytes()

    def frame(self, **address):
        return Frame(io.BytesIO(self.encoded(**address)).read)

    def all(self, **address):
        """Every sample, in one batch."""
        return self.frame(**address).data

    def lists(self, **address):
        """The same in plain lists, with None for NaN."""

        def plain(value):
            value = value.tolist() if isinstance(value, np.ndarray) else value
            return [plain(item) for item in value] if isinstance(value, list) else value if value == value else None

        return {name: plain(rows) for name, rows in self.all(**address).items()}


def photo(height=60, width=80, seed=0):
    """Smooth shapes under fine detail, as a photograph has."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    return np.clip(np.asarray(coarse) + rng.normal(0, 12, (height, width, 3)), 0, 255).astype(np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def photo_folder(root, count=12, classes=("cat", "dog")):
    for at in range(count):
        save(root / classes[at % len(classes)] / f"{at:03}.jpg", photo(60 + at, 90 - at % 7, at))
    return root
