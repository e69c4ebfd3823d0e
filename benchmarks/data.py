"""The benchmarks' data, made once under one folder."""

import random
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

PHOTOS = 5000
TENSORS = 4096


def made(path, make):
    """`path`, after `make` has filled it if it was missing."""
    if not path.exists():
        print(f"making {path}", flush=True)
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path


def originals(folder):
    found = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not found:
        raise SystemExit(f"{folder} holds no photos.")
    return found


def photos(root, folder):
    """Different cuts of real photos, at about ImageNet's size in pixels and in bytes."""

    def make(out):
        chance, sources = random.Random(0), originals(folder)
        for at in range(PHOTOS):
            with Image.open(sources[at % len(sources)]) as image:
                size = (500, 375) if image.width >= image.height else (375, 500)
                centre = (chance.random(), chance.random())
                cut = ImageOps.fit(image.convert("RGB"), size, Image.Resampling.LANCZOS, chance.random() / 20, centre)
            (out / f"class{at % 10}").mkdir(parents=True, exist_ok=True)
            cut.save(out / f"class{at % 10}" / f"{at}.jpg", quality=96, subsampling=0)

    return made(root / f"photos-{Path(folder).resolve().name}", make)


def tensors(root):
    def make(out):
        array = np.lib.format.open_memmap(out, "w+", np.uint8, (TENSORS, 224, 224, 3))
        for at in range(TENSORS):
            array[at] = np.random.default_rng(at).integers(0, 256, array.shape[1:], np.uint8)

    return made(root / "tensors.npy", make)


def tiny_images(root, count):
    """Hard links, so that a million take no room."""

    def make(out):
        for label in range(count // 1000):
            first, *rest = (out / f"class{label:04}" / f"a-name-of-the-usual-length-{at}.jpg" for at in range(1000))
            first.parent.mkdir(parents=True)
            Image.new("RGB", (8, 8), label).save(first)
            for path in rest:
                path.hardlink_to(first)

    return made(root / f"images-{count}", make)
