"""`batchwell pull`: a trainer that does nothing with its batches."""

import contextlib
import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from batchwell import Error, Loader
from batchwell.errors import counted
from batchwell_service.commands.status import fetch_status
from batchwell_service.runtime.console import Bars, plain
from batchwell_workers.batches.tree import weigh


def _batches(loader: Loader) -> Iterator[Any]:
    yield from loader
    while loader.samples:  # a generator has one epoch
        yield from loader


def run(arguments: Namespace) -> int:
    options = {
        "batch_size": arguments.batch_size,
        "transport": arguments.transport,
        "compress": arguments.compress,
        "timeout": arguments.timeout,
    }
    with Loader(arguments.url.split(","), arguments.stream, rank=0, world_size=1, **options) as loader, Bars() as bars:
        epochs = None if arguments.seconds or not loader.samples else (arguments.epochs or 1) * len(loader)
        steps = arguments.steps or epochs
        started, batches, samples, size, first = time.monotonic(), 0, 0, 0, 0.0
        try:
            for batch in itertools.islice(_batches(loader), steps):
                assert loader.info
                took = time.monotonic() - started
                batches, samples, size = batches + 1, samples + len(loader.info.ids), size + weigh(batch)
                first = first or took
                done, total = (int(took * 100), arguments.seconds * 100) if arguments.seconds else (batches, steps)
                bars.update("pulling", done, total)
                if arguments.seconds and took >= arguments.seconds:
                    break
        except KeyboardInterrupt:
            pass  # what was pulled so far is still worth printing
        took = time.monotonic() - started
        verdict = _verdict(loader, arguments)
    print(
        f"{plain(arguments.stream)}: {counted(batches, 'batch')}, {counted(samples, 'sample')} "
        f"in {took:.2f} s over {arguments.transport}: "
        f"{samples / took:,.0f} samples/s, {size / took / 1e6:,.1f} MB/s, first batch after {first:.3f} s"
    )
    if verdict:
        print(plain(verdict))
    return 0


def _verdict(loader: Loader, arguments: Namespace) -> str:
    """Report this loader's waiting time, and return the service's verdict. Call it while the loader is connected."""
    loader._wait_reporter.beat()
    with contextlib.suppress(Error):  # an older service has no status route, or the service may have stopped
        for stream in fetch_status(arguments.url.split(",")[0], 1.0)["streams"]:
            if stream["name"] == loader._describe().name:
                return str(stream["verdict"]["text"])
    return ""
