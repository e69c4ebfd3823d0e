"""What the benchmarks share: a real service, timed runs in processes of their own, and the report."""

import argparse
import contextlib
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import batchwell

WORKERS = 2
WARM_UP = 3.0


def arguments(description, seconds=10.0, rounds=3):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "batchwell-benchmarks")
    parser.add_argument("--seconds", type=float, default=seconds, help="timed, after a warm-up")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def machine():
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        name = next((line.partition(":")[2].strip() for line in file if line.startswith("model name")), "")
        return f"{os.cpu_count()} cores ({name}), {platform.system()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} cores, {platform.platform()}"


def run_parts(parser, *parts):
    """Those that --only names, or all, with a cache folder that is not the user's."""
    named = {part.__name__: part for part in parts}
    parser.add_argument("--only", choices=named, nargs="+", default=named)
    given = parser.parse_args()
    os.environ["BATCHWELL_CACHE_DIR"] = str(given.data / "cache")
    print(machine())
    for name in given.only:
        named[name](given)


def one_stream(source, **keys):
    return {"streams": {"default": {"source": source, **keys}}}


def serve(config, **server):
    return batchwell.serve(config, **{"workers": WORKERS, "cache": "0", **server})


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def rate(amounts, seconds):
    """Per second, of an endless iterable of amounts, after the warm-up."""
    amounts, started = iter(amounts), None
    for _ in amounts:
        started = started or time.perf_counter()
        if time.perf_counter() - started > WARM_UP:
            break
    total, started = 0, time.perf_counter()
    for amount in amounts:
        total += amount
        if (took := time.perf_counter() - started) >= seconds:
            return total / took
    raise RuntimeError("the batches ended before the time did")


def epochs(loader):
    while True:
        yield from loader


def pull(url, seconds, transport="http"):
    with batchwell.Loader(url, transport=transport) as loader:
        return rate((len(loader.info.ids) for _ in epochs(loader)), seconds)


def our_rate(config, seconds, transport="http"):
    """Samples a second from a fresh service, so that no address repeats."""
    with serve(config) as service:
        return in_own_process(pull, service.url, seconds, transport)


def torch_rate(dataset, batch_size, seconds, shuffle=True):
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset, batch_size, shuffle=shuffle, num_workers=WORKERS, persistent_workers=True)
    return rate((len(batch[0]) for batch in epochs(loader)), seconds)


def compare(title, contenders, rounds, unit="samples/s"):
    """Run the contenders in turn, round after round. Ratios are to the last one, within each round."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    print(f"\n{title}")
    *_, baseline = results.values()
    for name, values in results.items():
        ratio = statistics.median(value / base for value, base in zip(values, baseline, strict=True))
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"  {name:38} {statistics.median(values):>10,.0f} {unit} ({spread})  {ratio:.2f}×", flush=True)
    return results


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def kill_family(pid):
    for member in family(pid):
        with contextlib.suppress(psutil.Error):
            member.kill()


def resident(process, aside=()):
    """Resident bytes, without the arena, the cache, the index and mapped files whose path holds a word of `aside`."""
    return sum(part.rss for part in process.memory_maps() if not any(w in part.path for w in ("batchwell-", *aside)))


def anonymous(process):
    return sum(part.anonymous for part in process.memory_maps())


@contextlib.contextmanager
def command_line_service(*words, prefix=()):
    """`batchwell serve`, as a user starts it. Gives the process and its URL."""
    command = [*prefix, sys.executable, "-m", "batchwell_service", "serve", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def metrics(url):
    from http.client import HTTPConnection

    with contextlib.closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/metrics?format=json")
        return {line["metric"]: line["value"] for line in json.load(connection.getresponse())}
