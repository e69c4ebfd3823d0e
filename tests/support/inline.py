"""A stream in the test's own process, for tests of sources and ops that need no service."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from batchwell.address import Address, Position, Series
from batchwell_workers.encode import encode
from batchwell_workers.index import IndexBuilder
from batchwell_workers.params import parse
from batchwell_workers.spec import StreamSpec
from batchwell_workers.stream import Stream, Watch
from batchwell_workers.usercode import Library
from support.service import Frame


class Inline:
    def __init__(self, type, path, ops=(), stream=None, **keys):
        table = {"source": {"type": type, "path": str(path), **keys}, "ops": list(ops), **(stream or {})}
        spec, library = parse(table, StreamSpec, "streams.test"), Library(Path.cwd())
        self.bad = []
        with tempfile.TemporaryFile() as index:
            self.plan = Stream("test", spec, library).scan(IndexBuilder(index.fileno(), lambda *progress: None))
            self.stream = Stream("test", spec, library)  # another, as in a worker that did not scan
            self.stream.open(self.plan, index.fileno())
        survey = self.plan.survey
        self.samples, self.classes, self.notes = survey.samples, survey.classes, " ".join(survey.notes)
        self.fingerprint = self.plan.fingerprint

    def encoded(self, format="frame", batch_size=None, shuffle=False, epoch=0, offset=0):
        series = Series(self.samples, batch_size or self.samples, 0, 1, 0, shuffle, "keep")
        batch = self.stream.build(
            Address(series, Position(epoch, offset)), Watch(1 << 30, lambda id: None, self.bad.append)
        )
        encoded = encode(batch, format)
        out = np.full(encoded.size, 0xAB, np.uint8)  # as dirty as reused space
        encoded.write(out)
        return out.tobytes()

    def frame(self, **address):
        return Frame(io.BytesIO(self.encoded(**address)).read)

    def all(self, **address):
        """Every sample, in one batch."""
        return self.frame(**address).data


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
