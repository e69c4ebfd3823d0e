"""What measuring costs, how far scaled decoding lies from a full one, and what compression gives."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import batchwell
import data
import harness
from batchwell._wire import compression
from batchwell._wire.address import Address, Series
from batchwell_service.metrics.meter import Meter
from batchwell_workers.batches.encode import encode
from batchwell_workers.pipeline.catalog import Catalog
from batchwell_workers.pipeline.protocols import BuildHooks
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime.clock import clock
from batchwell_workers.storage.cache_usage import Usage
from batchwell_workers.usercode.library import Library

WATCH = BuildHooks(1 << 30, lambda mark: None, print)


def builder(batch_size, **keys):
    """A function from a step to its batch, in this process."""
    with tempfile.TemporaryFile() as index:
        catalog = Catalog(Library(Path.cwd()), index.fileno())
        (plan,) = catalog.scan({"s": StreamSpec(**keys)}, lambda *progress: None, Usage())
    series = Series(plan.samples, batch_size, 0, 1, 0, True, "keep")
    return lambda step: catalog["s"].build(Address(series, series.position_of(step)), WATCH)


def frame(batch):
    encoded = encode(batch, "frame")
    encoded.write(out := np.empty(encoded.size, np.uint8))
    return out


def streams(given):
    return {
        "photos": builder(16, source={"path": str(data.photos(given.data, given.photos))}, ops="train"),
        "rows": builder(256, source={"path": str(data.hdf5_rows(given.data))}),
    }


def measuring(given):
    """The same builds with and without the clock, in turn; and then a real service's looks and pulses."""
    for name, build in streams(given).items():
        meter, ratios, count, deadline = Meter(), [], 2 if name == "photos" else 200, time.monotonic() + given.seconds

        def took(is_timed, build=build, meter=meter, count=count):
            began = time.perf_counter()
            for step in range(count):
                if is_timed:
                    clock.start("s", started := time.monotonic())
                frame(build(step))
                if is_timed:
                    meter.built(time.monotonic() - started, clock.stop("s", started))
            return time.perf_counter() - began

        while time.monotonic() < deadline:
            ratios.append(took(True) / took(False))
        build_time = f"{statistics.median(took(False) for _ in range(9)) / count * 1e6:,.0f} µs"
        print(f"{name}: timing adds {statistics.median(ratios) - 1:.2%} to a build of {build_time}")
    with (
        harness.serve(harness.one_stream({"path": data.hdf5_rows(given.data)})) as service,
        batchwell.Loader(service.url) as loader,
    ):
        next(iter(loader))
        time.sleep(2)
        before = harness.metrics(service.url)["service/cpu_seconds"]
        time.sleep(given.seconds)
        used = harness.metrics(service.url)["service/cpu_seconds"] - before
    print(f"watching one trainer takes {used / given.seconds:.2%} of a core in the service")


def scaling(given):
    for folder in (data.phone_photos(given.data, given.photos), *given.large):
        builds = [builder(8, source={"path": str(folder)}, ops="val", scale_jpeg=flag) for flag in (True, False)]
        scaled, full = (np.asarray(build(0).fields["image"]).astype(float) for build in builds)
        psnr = 10 * np.log10(255**2 / np.square(scaled - full).mean((1, 2, 3)))
        off = f"a value is off by {np.abs(scaled - full).mean():.2f} on average"
        print(f"{folder.name}: {np.median(psnr):.1f} dB, at worst {psnr.min():.1f}; {off}")


def compressing(given):
    for name, build in streams(given).items():
        plain = [frame(build(step)) for step in range(20)]
        began = time.perf_counter()
        packed, size = sum(len(compression.compress(each.data)) for each in plain), sum(map(len, plain))
        rate = size / (time.perf_counter() - began) / 1e6
        print(f"{name}: {packed / size:.0%} of the bytes, at {rate:.0f} MB/s a worker")


if __name__ == "__main__":
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    parser.add_argument("--large", type=Path, nargs="+", default=[], help="further folders of large photos")
    harness.run_parts(parser, measuring, scaling, compressing)
