"""From launch to the first batch of photos, and memory after an epoch."""

import statistics
import time

import batchwell
import data
import harness


def start_up(given):
    firsts, memories, folder = [], [], data.photos(given.data, given.photos)
    for _ in range(given.rounds):
        launched = time.perf_counter()
        with (
            harness.command_line_service(folder, "--port", 0, "--workers", harness.WORKERS) as (process, url),
            batchwell.Loader(url) as loader,
        ):
            for at, _ in enumerate(loader):
                if at == 0:
                    firsts.append(time.perf_counter() - launched)
            memories.append(sum(map(harness.resident, harness.family(process.pid))) / 1e6)
    print(f"launch to first batch of photos: {statistics.median(firsts):.2f} s (at most {max(firsts):.2f})")
    print(f"service and workers after an epoch: {max(memories):.0f} MB resident, the arena and the cache aside")


if __name__ == "__main__":
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    harness.run_parts(parser, start_up)
