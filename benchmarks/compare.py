"""batchwell and its peers in turn on the same work: rates, CPU, memory and a chart. Each has a script in loaders/."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

import h5py
import numpy as np
import psutil
from PIL import Image

import data
import harness

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = {
    "torch": ["torch", "torchvision", HERE.parent],
    "grain": ["grain"],
    "tensorflow": ["tensorflow-cpu"],
    "ray": ["ray[data]"],
    "spdl": ["spdl"],
}
OURS, IN_TRAINER = "batchwell", "in the trainer"
TORCHVISION, OPENCV = {"DataLoader, torchvision": "torch torchvision"}, {"DataLoader, OpenCV": "torch"}
PEERS = {"Grain": "grain", "tf.data service": "tensorflow service", "Ray Data": "ray"}
WORKS = {
    "photos": {
        "batchwell, cache off": "batchwell",
        "batchwell, from the second epoch": "batchwell cache",
        "batchwell, the same through memory": "batchwell cache auto",
        "batchwell.local(), torchvision": "torch torchvision local",
        **TORCHVISION,
        **OPENCV,
        **PEERS,
        "SPDL, in the trainer": "spdl",
        "tf.data, in the trainer": "tensorflow",
        "tf.data with cache(), in the trainer": "tensorflow cache",
    },
    "phone": {
        "batchwell": "batchwell",
        "batchwell, scale_jpeg off": "batchwell full",
        **TORCHVISION,
        **OPENCV,
        **PEERS,
    },
    "tensors": {
        "batchwell, HTTP": "batchwell",
        "batchwell, websocket": "batchwell ws",
        "batchwell, through memory": "batchwell auto",
        "batchwell.local(), the array": "batchwell local",
        "batchwell.local(), the same Dataset": "torch local",
        "DataLoader": "torch",
        **PEERS,
        "NumPy, in the trainer": "numpy",
        "a bare TCP socket": "numpy socket",
    },
    "rows": {
        "batchwell": "batchwell",
        "batchwell, through memory": "batchwell auto",
        "DataLoader": "torch",
        **PEERS,
        "NumPy, in the trainer": "numpy",
    },
}
BATCHES = {"photos": 64, "phone": 8, "tensors": 64, "rows": 256}
JOBS, STAGGER, EPOCHS = 4, 3.0, 5


class Result(NamedTuple):
    rate: float
    cpu: float  # seconds for 1,000 samples, over all processes
    trainer: float  # CPU seconds a GB
    service: float
    memory: float


class Bench:
    def __init__(self, given, folder):
        self.given, self.out = given, folder / "checked.npz"
        self.pythons = {"batchwell": sys.executable, "numpy": sys.executable} | dict(
            pair.split("=", 1) for pair in given.python
        )
        # Without that file Ray asks cloud metadata addresses; the variables keep it quiet and on 127.0.0.1.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.log = folder / "log"

    def python(self, name):
        def make(out):
            subprocess.run([sys.executable, "-m", "venv", out], check=True)
            subprocess.run(
                [
                    out / "bin" / "python",
                    "-m",
                    "pip",
                    "install",
                    "-q",
                    *ENVIRONMENTS[name],
                    "h5py",
                    "opencv-python-headless",
                ],
                check=True,
            )

        return self.pythons.get(name) or data.made(self.given.data / f"env-{name}", make) / "bin" / "python"

    def source(self, work):
        root, photos = self.given.data, self.given.photos
        if work in ("photos", "phone"):
            folder = (data.photos if work == "photos" else data.phone_photos)(root, photos)
            return folder, sorted(map(str, folder.rglob("*.jpg")))
        if work == "tensors":
            return (path := data.tensors(root)), np.load(path, mmap_mode="r")
        with h5py.File(path := data.hdf5_rows(root, 60_000)) as file:
            return path, file["image"][:]

    @contextlib.contextmanager
    def started(self, work, how, **more):
        (name, _, variant), (path, samples) = how.partition(" "), self.source(work)
        job = {"work": work, "variant": variant, "path": str(path), "samples": len(samples), "batch": BATCHES[work]}
        job |= {
            "seconds": self.given.seconds,
            "warm_samples": 1.2 * len(samples) * ("cache" in variant),
            "out": str(self.out),
        }
        environment = self.environment | {"JOB": json.dumps(job | {"epochs": 0, "seed": 0, "url": None} | more)}
        command = [self.python(name), HERE / "loaders" / f"with_{name}.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            open(self.log, "w") as log,
            subprocess.Popen(command, stderr=log, env=environment, **pipes) as process,
        ):
            try:
                yield process
            finally:
                harness.kill_family(process.pid)

    def heard(self, process):
        line = next((line for line in process.stdout if line.startswith("benchmark: ")), None)
        return line.split()[1] if line else sys.exit(f"{process.args[1]} failed:\n{self.log.read_text()[-3000:]}")

    def measure(self, work, how):
        with self.started(work, how) as process:
            self.heard(process)
            before, began = cpu_by_process(process), time.monotonic()
            print(file=process.stdin, flush=True)
            rate = float(self.heard(process))
            used = {member: seconds - before.get(member, 0) for member, seconds in cpu_by_process(process).items()}
            count, memory = rate * (time.monotonic() - began), sum(member.memory_full_info().pss for member in used)
            service = sum(seconds for member, seconds in used.items() if "batchwell_service.child" in member.cmdline())
        size = check(work, how, self.source(work)[1], **np.load(self.out)) * count / 1e9
        return Result(rate, sum(used.values()) / count * 1000, next(iter(used.values())) / size, service / size, memory)

    def sweep(self, how):
        """The CPU seconds of several jobs with their own seeds, start-up included."""
        with contextlib.ExitStack() as stack:
            started, more = [], {}
            if how == "batchwell":
                started.append(stack.enter_context(self.started("photos", "batchwell serve cache")))
                more = {"url": self.heard(started[0])}
            for seed in range(JOBS):
                started.append(stack.enter_context(self.started("photos", how, epochs=EPOCHS, seed=seed, **more)))
                time.sleep(STAGGER)
            for job in started[-JOBS:]:
                self.heard(job)
            return sum(sum(cpu_by_process(process).values()) for process in started)


def cpu_by_process(process):
    found = {}
    for member in harness.family(process.pid):
        with contextlib.suppress(psutil.Error):
            found[member] = sum(member.cpu_times()[:2]) if member.status() != psutil.STATUS_ZOMBIE else None
    return {member: seconds for member, seconds in found.items() if seconds is not None}


def check(work, how, samples, images, ids):
    """Every loader must give the same dtype and shape, and the samples that its ids name. Returns a sample's bytes."""
    is_right = images.dtype == np.uint8 and images.shape[1:] == ((28, 28) if work == "rows" else (224, 224, 3))
    if work == "phone":
        wanted = np.stack(
            [
                Image.open(samples[id]).resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
                for id in ids[:2]
            ]
        )
        is_right = is_right and np.square(wanted - images[:2].astype(float)).mean() < 255**2 / 10**2.8  # 28 dB
    elif work == "photos":  # the crops are random, but their colours follow the photos'
        wanted = np.stack([np.mean(Image.open(samples[id]), (0, 1)) for id in ids[:96]])
        is_right = is_right and np.corrcoef(wanted.ravel(), images[:96].mean((1, 2)).ravel())[0, 1] > 0.8
    else:
        is_right = is_right and np.array_equal(samples[ids], images)
    return images[0].nbytes if is_right else sys.exit(f"{how} gave other {work} than were asked for")


def report(work, results):
    """Ratios are to the fastest peer that works outside the trainer's process, within each round."""
    peers = [runs for name, runs in results.items() if not any(word in name for word in (OURS, IN_TRAINER, "socket"))]
    best = [max(run.rate for run in round) for round in zip(*(peers or results.values()), strict=True)]
    print(f"\n{work:40} samples/s {'(range)':>22}  ratio  CPU s/1000  trainer, service s/GB      MB")
    for name, runs in results.items():
        median, rates = Result(*map(statistics.median, zip(*runs, strict=True))), [run.rate for run in runs]
        ratio, spread = (
            statistics.median(a / b for a, b in zip(rates, best, strict=True)),
            f"({min(rates):,.0f} to {max(rates):,.0f})",
        )
        costs = f"{median.cpu:10.3f}  {median.trainer:8.2f} {median.service:7.2f} {median.memory / 1e6:12,.0f}"
        print(f"  {name:38} {median.rate:9,.0f} {spread:>22} {ratio:6.2f}  {costs}", flush=True)


def chart(everything):
    parts, y = [], 8
    for work, results in everything.items():
        rates = {name: statistics.median(run.rate for run in runs) for name, runs in results.items()}
        parts.append(f'<text x="12" y="{y + 20}" font-weight="bold">{work}, samples a second</text>')
        y += 30
        for name, rate in rates.items():
            width, color = 380 * rate / max(rates.values()), "#0b8585" if OURS in name else "#9aa3af"
            parts.append(f'<text x="262" y="{y + 12}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="270" y="{y + 1}" width="{width:.1f}" height="14" rx="2" fill="{color}"/>')
            parts.append(f'<text x="{276 + width:.1f}" y="{y + 12}">{rate:,.0f}</text>')
            y += 19
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="730" height="{y + 12}" font-family="sans-serif" '
    head += 'font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def main():
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    parser.add_argument("--only", choices=[*WORKS, "sweep"], nargs="+", default=[*WORKS, "sweep"])
    parser.add_argument("--loaders", nargs="+", default=[""], help="only those whose name holds one of these words")
    parser.add_argument(
        "--python", nargs="+", default=[], metavar="PEER=PATH", help=f"for {', '.join(ENVIRONMENTS)}; else one is made"
    )
    parser.add_argument("--chart", type=Path, default=Path("benchmark.svg"))
    given, everything = parser.parse_args(), {}
    print(harness.machine())
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(given, Path(folder))
        for work in (work for work in WORKS if work in given.only):
            results = everything[work] = {
                name: [] for name in WORKS[work] if any(word in name for word in given.loaders)
            }
            for _, name in itertools.product(range(given.rounds), results):
                results[name].append(bench.measure(work, WORKS[work][name]))
            report(work, results)
            given.chart.write_text(chart(everything))
        if "sweep" in given.only:
            sweeps = {
                "batchwell": lambda: bench.sweep("batchwell"),
                "DataLoaders, OpenCV": lambda: bench.sweep("torch"),
            }
            harness.compare(f"{JOBS} staggered jobs of {EPOCHS} epochs", sweeps, 1, "CPU seconds")


if __name__ == "__main__":
    main()
