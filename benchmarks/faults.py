"""The service among stalled, paused, numerous and fleeting trainers, and deep in a huge source."""

import contextlib
import itertools
import os
import random
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import batchwell
import data
import harness

MB = 1e6


def _tensors(given, batch_size=64):
    return harness.one_stream({"type": "arrays", "path": data.tensors(given.data)}, batch_size=batch_size)


def _ask(url, path):
    client = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    client.sendall(f"GET /v1/streams/default/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n".encode())
    return client


def _private(service):
    return sum(map(harness.anonymous, harness.family(service.pid))) / MB


def _in_sockets():
    """What the kernel holds for all TCP sockets of this machine, at both ends."""
    with open("/proc/net/sockstat") as file:
        return int(next(line for line in file if line.startswith("TCP:")).split()[-1]) * os.sysconf("SC_PAGESIZE") / MB


def stalled(given):
    rows = np.load(data.tensors(given.data), mmap_mode="r")

    def beside(count, come_back):
        with harness.serve(_tensors(given)) as service, contextlib.ExitStack() as stack:
            paused = stack.enter_context(batchwell.Loader(service.url, seed=999))
            batches = iter(paused)
            next(batches)
            ids, done = paused.info.ids, threading.Event()
            clients = [stack.enter_context(_ask(service.url, f"batches?seed={at + 1}")) for at in range(count)]

            def replace_those_cut():
                while come_back and not done.wait(0.5):
                    for at, client in enumerate(clients):
                        if client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                            clients[at] = stack.enter_context(_ask(service.url, f"batches?seed={at + 1}"))

            with ThreadPoolExecutor() as pool:
                pool.submit(replace_those_cut)
                rate = harness.in_own_process(harness.pull, service.url, given.seconds)
                done.set()
            now = harness.metrics(service.url)
            print(
                f"  {count} stalled: arena {now['memory/bytes'] / MB:.0f} MB, private {_private(service):.0f} MB, "
                f"sockets {_in_sockets():.0f} MB, {now['connections/reset']} cut"
            )
            for batch in batches:
                assert (batch["tensors"] == rows[paused.info.ids]).all()
                ids += paused.info.ids
            assert sorted(ids) == list(range(len(rows))), "the paused loader has a gap"
            return rate

    contenders = {
        "beside 200 stalled clients": lambda: beside(200, False),
        "beside 200 that reconnect when cut": lambda: beside(200, True),
        "alone": lambda: beside(0, False),
    }
    harness.compare("one healthy trainer; a paused one then finishes its epoch without a gap", contenders, given.rounds)


def paused(given):
    with harness.serve(_tensors(given)) as service, batchwell.Loader(service.url) as loader:
        batches = iter(loader)
        next(batches)
        print("\na trainer that pauses for a minute")
        for second in range(5, 65, 5):
            time.sleep(5)
            if second in (5, 60):
                now = harness.metrics(service.url)
                built, arena = now["streams/default/batches_built"], now["memory/bytes"] / MB
                print(f"  after {second} s: {built} built, arena {arena:.0f} MB, private {_private(service):.1f} MB")
        assert [loader.info.step for _ in batches] == list(range(1, len(loader)))


def crowd(given):
    rows = np.load(data.tensors(given.data), mmap_mode="r")
    with harness.serve(_tensors(given, 4)) as service, ThreadPoolExecutor(256) as pool:
        together = threading.Barrier(256)

        def train(rank):
            ids, options = [], {"rank": rank, "world_size": 256, "transport": ("http", "ws")[rank % 2]}
            with batchwell.Loader(service.url, **options) as loader:
                for batch in itertools.islice(harness.epochs(loader), 5 * len(loader)):
                    assert (batch["tensors"] == rows[loader.info.ids]).all()
                    ids += [(loader.info.epoch, id) for id in loader.info.ids]
                    together.wait()
            return ids

        started = time.perf_counter()
        seen = sorted(entry for ids in pool.map(train, range(256)) for entry in ids)
        assert seen == list(itertools.product(range(5), range(len(rows))))
        print(f"\n256 ranks in step: 5 epochs, every row checked, in {time.perf_counter() - started:.0f} s")


def soak(given):
    with harness.serve(_tensors(given, 4)) as service, ThreadPoolExecutor(8) as pool:
        done, visits = threading.Event(), itertools.count()

        def come_and_go(chance):
            while not done.is_set():
                seed, way = chance.randrange(1 << 30), chance.choice(["http", "ws", "batches", "batches/7", "x"])
                next(visits)
                if way in ("http", "ws"):
                    with batchwell.Loader(service.url, seed=seed, transport=way) as loader:
                        list(itertools.islice(loader, chance.randint(1, 5)))
                else:
                    with _ask(service.url, f"{way}?seed={seed}") as client:
                        chance.random() < 0.5 and client.recv(chance.randint(1, 1 << 20), socket.MSG_WAITALL)

        visitors = [pool.submit(come_and_go, random.Random(at)) for at in range(8)]
        print("\n8 threads that connect and leave, in order or in mid-frame")
        try:
            for minute in range(1, given.minutes + 1):
                time.sleep(60)
                descriptors = psutil.Process(service.pid).num_fds()
                print(
                    f"  minute {minute}: {next(visits):,} visits, private {_private(service):.1f} MB, {descriptors} fds"
                )
        finally:
            done.set()
        for visitor in visitors:
            visitor.result()


def deep(given):
    print("\nthe first batch of a new loader, shuffled; median of 21")
    for samples in (10**3, 10**9):
        with batchwell.local(range(samples), workers=harness.WORKERS) as loader:
            times = {0: [], 10**9: []}
            for seed, step in itertools.product(range(21), times):
                epoch, within = divmod(step, len(loader))
                started = time.perf_counter()
                loader.load_state_dict(loader.state_dict() | {"seed": seed, "epoch": epoch, "offset": within * 64})
                next(iter(loader))
                times[step].append(time.perf_counter() - started)
                assert loader.info.step == step
            first, later = (statistics.median(values) * 1000 for values in times.values())
            memory = _private(loader.service)
            print(
                f"  {samples:,} samples: step 0 in {first:.1f} ms, step 10^9 in {later:.1f} ms, private {memory:.1f} MB"
            )


def paths(given):
    config = harness.one_stream({"type": "images", "path": data.tiny_images(given.data, 10**6)}, batch_size=1000)
    with harness.serve(config, workers=4) as service, batchwell.Loader(service.url) as loader:
        print("\na million paths, 4 workers: each one's private memory")
        for step, _ in enumerate(loader, 1):
            if step in (50, 500, 1000):
                each = [f"{harness.anonymous(worker) / MB:.1f}" for worker in harness.family(service.pid)[1:]]
                print(f"  after {step * 1000:,} samples: {', '.join(each)} MB")


def main():
    parser = harness.arguments(__doc__)
    parser.add_argument("--minutes", type=int, default=10, help="of the soak")
    harness.run_parts(parser, stalled, paused, crowd, deep, paths, soak)


if __name__ == "__main__":
    main()
