"""HDF5, Parquet and tar beside their usual readers, and what ten times the data costs."""

import asyncio
import itertools
import multiprocessing
import os
import socket
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

import batchwell
import data
import harness

ROWS, PHOTOS = 256, 64  # batch sizes


class H5Rows:
    """As h5py is usually put behind a DataLoader: opened once in each worker, and read a row at a time."""

    def __init__(self, path):
        self.path, self.datasets = path, None

    def __len__(self):
        return 60_000

    def __getitem__(self, id):
        import h5py

        self.datasets = self.datasets or list(h5py.File(self.path).values())
        return [dataset[id] for dataset in self.datasets]


def rows(given):
    plain, packed = data.hdf5_rows(given.data), data.hdf5_rows(given.data, compression="gzip")

    def ours(path):
        return harness.our_rate(harness.one_stream({"path": path}, batch_size=ROWS), given.seconds)

    contenders = {
        "batchwell": partial(ours, plain),
        "batchwell, gzip": partial(ours, packed),
        "DataLoader over h5py": partial(harness.in_own_process, harness.torch_rate, H5Rows(plain), ROWS, given.seconds),
    }
    harness.compare("rows: 60,000 shuffled 28×28 rows of an HDF5 file", contenders, given.rounds)


def _arrow_rate(path, shuffled, seconds):
    import pyarrow.parquet as pq

    def batches():
        table, rng = shuffled and pq.read_table(path).combine_chunks(), np.random.default_rng(0)
        while shuffled:
            yield from map(table.take, np.array_split(rng.permutation(len(table)), len(table) // ROWS))
        while True:
            yield from pq.ParquetFile(path).iter_batches(ROWS)

    converted = ([column.to_numpy(zero_copy_only=False) for column in batch.columns] for batch in batches())
    return harness.rate((len(columns[0]) for columns in converted), seconds)


def parquet(given):
    path = data.table(given.data, 10**6)
    contenders = {
        "batchwell, shuffled": partial(
            harness.our_rate, harness.one_stream({"path": path}, batch_size=ROWS), given.seconds
        ),
        "pyarrow iter_batches, in file order": partial(harness.in_own_process, _arrow_rate, path, False, given.seconds),
        "pyarrow take, shuffled, all in memory": partial(
            harness.in_own_process, _arrow_rate, path, True, given.seconds
        ),
    }
    harness.compare(
        "Parquet: a million rows of ten columns; pyarrow runs in the trainer's process", contenders, given.rounds
    )


def _webdataset_rate(folder, seconds):
    import webdataset
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    shards = webdataset.WebDataset(f"{folder}/{{0..9}}.tar", shardshuffle=10).shuffle(500).decode("pil")
    return harness.torch_rate(shards.to_tuple("jpg", "cls").map_tuple(transform, None), PHOTOS, seconds, shuffle=False)


def tar(given):
    folder = data.photo_shards(given.data, given.photos)
    source = {"path": folder, "fields": {"image": "jpg", "label": "cls"}}
    contenders = {
        "batchwell, full shuffle": partial(
            harness.our_rate, harness.one_stream(source, ops="train", batch_size=PHOTOS), given.seconds
        ),
        "webdataset, buffer of 500": partial(harness.in_own_process, _webdataset_rate, folder, given.seconds),
    }
    harness.compare("tar: the photos in ten shards, cropped and flipped", contenders, given.rounds)


def _serve_slowly(folder, latency, urls):
    """A web server for a folder, which waits before each answer."""
    from aiohttp import web

    @web.middleware
    async def wait(request, handler):
        await asyncio.sleep(latency)
        return await handler(request)

    async def send(request):
        path = Path(folder, request.match_info["path"])
        if path.is_dir():
            links = "".join(f'<a href="{each.name}{"/" * each.is_dir()}">.</a>' for each in path.iterdir())
            return web.Response(text=links)
        data, part = path.read_bytes(), request.http_range
        if part.start is None:
            return web.Response(body=data, headers={"ETag": "1"})
        headers = {"ETag": "1", "Content-Range": f"bytes {part.start}-{part.stop - 1}/{len(data)}"}
        return web.Response(body=data[part], status=206, headers=headers)

    app = web.Application(middlewares=[wait])
    app.router.add_get("/{path:.*}", send)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    urls.put(f"http://127.0.0.1:{listener.getsockname()[1]}")
    web.run_app(app, sock=listener, print=None, access_log=None, loop=uvloop.new_event_loop())


def remote(given):
    folder, context = data.photos(given.data, given.photos), multiprocessing.get_context("spawn")
    server = context.Process(target=_serve_slowly, args=(folder.parent, 0.03, urls := context.Queue()))
    server.start()

    def ours(path, batch_size, **keys):
        with harness.serve(harness.one_stream({"path": path}, ops="train", batch_size=batch_size), **keys) as service:
            return harness.in_own_process(harness.pull, service.url, given.seconds)

    try:
        url = f"{urls.get()}/{folder.name}"
        for batch_size in (PHOTOS, 256):
            contenders = {
                "behind a web server": partial(ours, url, batch_size),
                "the same with 4 workers": partial(ours, url, batch_size, workers=4),
                "on the disk": partial(ours, folder, batch_size),
            }
            harness.compare(f"photos behind 30 ms of latency, in batches of {batch_size}", contenders, given.rounds)
    finally:
        server.kill()


def _start(path):
    """Seconds to the first batch, and the largest worker's private MB after 100,000 samples."""
    started = time.perf_counter()
    with (
        harness.serve(harness.one_stream({"path": path}, batch_size=1000)) as service,
        batchwell.Loader(service.url) as loader,
    ):
        batches = harness.epochs(loader)
        next(batches)
        took = time.perf_counter() - started
        for _ in itertools.islice(batches, 100):
            pass
        return took, max(map(harness.anonymous, harness.family(service.pid)[1:])) / 1e6


def _arrow_read_time(path):
    import pyarrow.csv

    started = time.perf_counter()
    pyarrow.csv.read_csv(path)
    return time.perf_counter() - started


def _first_start_time(path):
    usual = os.environ["BATCHWELL_CACHE_DIR"]
    with tempfile.TemporaryDirectory() as os.environ["BATCHWELL_CACHE_DIR"]:
        took, _ = _start(path)
    os.environ["BATCHWELL_CACHE_DIR"] = usual
    return took


def csv(given):
    path = data.table(given.data, 10**7, format="csv")
    contenders = {
        "batchwell, launch to first batch": lambda: 1000 * _first_start_time(path),
        "pyarrow read_csv, with its threads": lambda: 1000 * harness.in_own_process(_arrow_read_time, path),
    }
    harness.compare("CSV: the first start on 10 million rows; less is better", contenders, given.rounds, "ms")


def scale(given):
    kinds = {
        "image files": (data.tiny_images, 10**5),
        "Parquet rows": (data.table, 10**6),
        "CSV rows": (partial(data.table, format="csv"), 10**6),
        "gzip HDF5 rows": (partial(data.hdf5_rows, compression="gzip"), 10**5),
        "shards": (data.small_shards, 100),
    }
    usual = os.environ["BATCHWELL_CACHE_DIR"]
    print("\nlaunch to first batch, and the largest worker's private memory: first start, then second")
    for name, (make, small) in kinds.items():
        for count in (small, 10 * small):
            path = make(given.data, count)
            with tempfile.TemporaryDirectory() as os.environ["BATCHWELL_CACHE_DIR"]:
                results = "; ".join("{:6.1f} s {:4.0f} MB".format(*_start(path)) for _ in range(2))
            print(f"  {count:>10,} {name:15} {results}")
    os.environ["BATCHWELL_CACHE_DIR"] = usual


def main():
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    harness.run_parts(parser, rows, parquet, csv, tar, remote, scale)


if __name__ == "__main__":
    main()
