"""`batchwell demo`: draw shapes, serve them, and learn to tell them apart through the real client."""

import logging
import math
import os
import random
import tempfile
import threading
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import batchwell
from batchwell._wire.frame import Array
from batchwell_service.commands.serve import announce
from batchwell_service.config.settings import server_flags
from batchwell_service.runtime.console import Bars

log = logging.getLogger("batchwell")

SHAPES = ("circle", "cross", "square", "triangle")
_IMAGES_PER_SHAPE = {"train": 300, "val": 60}
_SIDE, _INPUT, _HIDDEN, _EPOCHS = 64, 20, 96, 12


def draw_data(root: Path) -> None:
    chance = random.Random(0)
    jobs = [(part, shape, at) for part, count in _IMAGES_PER_SHAPE.items() for shape in SHAPES for at in range(count)]
    with Bars() as bars:
        for done, (part, shape, at) in enumerate(jobs):
            (root / part / shape).mkdir(parents=True, exist_ok=True)
            _draw(shape, chance).save(root / part / shape / f"{at:03}.jpg", quality=90)
            bars.update("drawing", done, len(jobs))


def _draw(shape: str, chance: random.Random) -> Image.Image:
    dark, light = (tuple(chance.randint(low, low + 80) for _ in range(3)) for low in (0, 170))
    image = Image.new("RGB", (_SIDE, _SIDE), dark)
    x, y = (_SIDE / 2 + chance.uniform(-4, 4) for _ in range(2))
    radius, tilt = chance.uniform(17, 24), chance.uniform(-0.2, 0.2)
    count, turn = {"circle": 48, "triangle": 3}.get(shape, 4), math.pi / 4 * (shape == "square")
    angles = [tilt + turn + math.tau * at / count for at in range(count)]
    points = [(x + radius * math.sin(angle), y - radius * math.cos(angle)) for angle in angles]
    if shape == "cross":
        for ends in (points[0::2], points[1::2]):
            ImageDraw.Draw(image).line(ends, light, width=8)
    else:
        ImageDraw.Draw(image).polygon(points, light)
    return image


def demo_config(root: Path) -> dict[str, Any]:
    crop = {"op": "random_resized_crop", "size": _INPUT, "scale": [0.8, 1.0]}
    ops: dict[str, list[Any]] = {"train": [crop, {"op": "flip"}], "val": [{"op": "resize", "size": _INPUT}]}
    streams = {
        part: {
            "source": {"type": "images", "path": str(root / part)},
            "ops": [*ops[part], {"op": "normalize"}],
            "batch_size": 32,
            "shuffle": part == "train",
        }
        for part in ops
    }
    return {"server": {"runs": root / "runs"}, "streams": streams}


class _Network:
    """One hidden layer, trained by gradient descent with momentum."""

    def __init__(self) -> None:
        rng, inputs = np.random.default_rng(0), _INPUT * _INPUT
        sizes = [(inputs, _HIDDEN), (_HIDDEN, len(SHAPES))]
        self._weights = [rng.normal(0, rows**-0.5, (rows, columns)) for rows, columns in sizes]
        self._velocities = [np.zeros(size) for size in sizes]

    def run(self, images: Array, labels: Array, rate: float) -> tuple[float, int]:
        """Return a batch's summed loss and its number of correct answers. If `rate` is above 0, also train on it."""
        x = images.mean(axis=3).reshape(len(images), -1)
        x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
        hidden = np.maximum(x @ self._weights[0], 0)
        scores = hidden @ self._weights[1]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        if rate:
            error = (chances - np.eye(len(SHAPES))[labels]) / len(labels)
            gradients = [x.T @ (error @ self._weights[1].T * (hidden > 0)), hidden.T @ error]
            for weights, velocity, gradient in zip(self._weights, self._velocities, gradients, strict=True):
                velocity[...] = 0.9 * velocity + gradient
                weights -= rate * velocity
        loss = -np.log(chances[np.arange(len(labels)), labels] + 1e-12).sum()
        return float(loss), int((scores.argmax(axis=1) == labels).sum())


def _train(url: str) -> None:
    network = _Network()
    with (
        batchwell.Loader(url, "train") as train,
        batchwell.Loader(url, "val", transport="ws") as val,
        batchwell.Reporter("demo", url) as reporter,
    ):
        for epoch in range(_EPOCHS):
            for prefix, loader, rate in (("", train, 0.01 * (1 - epoch / _EPOCHS)), ("val_", val, 0.0)):
                totals = np.sum([network.run(batch["image"], batch["label"], rate) for batch in loader], axis=0)
                loss, accuracy = np.round(totals / loader.samples, 4)
                reporter.log({f"{prefix}loss": loss, f"{prefix}accuracy": accuracy}, epoch=epoch)


def run(arguments: Namespace) -> int:
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"):  # the demo runs alone, even in a distributed job
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="batchwell-demo-") as folder:
        draw_data(Path(folder))
        with batchwell.serve(demo_config(Path(folder)), **server_flags(arguments)) as service:
            log.info("drew %d kinds of shape; training on them through %s", len(SHAPES), service.url)
            _train(service.url)
            if arguments.keep_serving:
                announce(service.url)
                log.info("open %s for the batches and the run; Ctrl-C stops", service.url)
                threading.Event().wait()
    return 0
