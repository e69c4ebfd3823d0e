"""`batchwell pull`: a trainer that does nothing with its batches."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from batchwell import Loader
from batchwell_service.console import Bars, plain
from batchwell_workers.tree import weigh


def _batches(loader: Loader) -> Iterator[Any]:
    while True:
        yield from loader


def run(arguments: Namespace) -> int:
    options = {
        "batch_size": arguments.batch_size,
        "transport": arguments.transport,
        "timeout": arguments.timeout,
    }
    with Loader(arguments.url, arguments.stream, rank=0, world_size=1, **options) as loader, Bars() as bars:
        steps = None if arguments.seconds else arguments.steps or (arguments.epochs or 1) * len(loader)
        started, batches, samples, size, first = time.monotonic(), 0, 0, 0, 0.0
        try:
            for batch in itertools.islice(_batches(loader), steps):
                assert loader.info
                took = time.monotonic() - started
                batches, samples, size = batches + 1, samples + len(loader.info.ids), size + weigh(batch)
                first = first or took
                bars.update("pulling", batches if steps else int(took * 100), steps or arguments.seconds * 100)
                if arguments.seconds and took >= arguments.seconds:
                    break
        except KeyboardInterrupt:
            pass  # what was pulled so far is still worth printing
        took = time.monotonic() - started
    print(
        f"{plain(arguments.stream)}: {batches} batches, {samples} samples in {took:.2f} s over {arguments.transport}: "
        f"{samples / took:,.0f} samples/s, {size / took / 1e6:,.1f} MB/s, first batch after {first:.3f} s"
    )
    return 0
