"""The benchmarks' data, made once under one folder."""

import io
import random
import shutil
import tarfile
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


def scenes(root, folder):
    """As COCO has them: 2,000 photos of 640×480 and about 160 KB, with 7 boxes each on average, in YOLO's layout."""

    def make(out):
        chance, sources = random.Random(0), originals(folder)
        (out / "images").mkdir(parents=True)
        (out / "labels").mkdir()
        for at in range(2000):
            with Image.open(sources[at % len(sources)]) as image:
                size = (640, 480) if image.width >= image.height else (480, 640)
                cut = ImageOps.fit(image.convert("RGB"), size, Image.Resampling.LANCZOS, chance.random() / 20)
            cut.save(out / "images" / f"{at}.jpg", quality=96, subsampling=0)
            boxes = [
                (
                    chance.randrange(80),
                    *(chance.uniform(0.2, 0.8) for _ in "xy"),
                    *(chance.uniform(0.02, 0.4) for _ in "wh"),
                )
                for _ in range(chance.randint(1, 13))
            ]
            (out / "labels" / f"{at}.txt").write_text("".join(" ".join(map(str, box)) + "\n" for box in boxes))

    return made(root / f"scenes-{Path(folder).resolve().name}", make)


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


def hdf5_rows(root, count=60_000, compression=None):
    """As sparse as handwritten digits, and with h5py's own choice of chunks when it is compressed."""

    def make(out):
        import h5py

        rng = np.random.default_rng(0)
        with h5py.File(out, "w") as file:
            images = file.create_dataset("image", (count, 28, 28), np.uint8, compression=compression)
            for start in range(0, count, 60_000):
                pixels = rng.integers(0, 256, images[start : start + 60_000].shape, np.uint8)
                images[start : start + 60_000] = np.where(pixels > 204, pixels, 0)
            file.create_dataset("label", data=rng.integers(0, 10, count), compression=compression)

    return made(root / f"rows-{count}-{compression or 'plain'}.h5", make)


def table(root, count, format="parquet"):
    """Eight floats, a label and a short text a row."""

    def make(out):
        import pyarrow as pa
        import pyarrow.csv
        import pyarrow.parquet

        rng = np.random.default_rng(0)
        columns = {f"x{at}": rng.normal(size=count).round(4).astype(np.float32) for at in range(8)}
        rows = pa.table(
            {**columns, "label": rng.integers(0, 10, count), "name": np.char.add("row ", np.arange(count).astype(str))}
        )
        pa.csv.write_csv(rows, out) if format == "csv" else pa.parquet.write_table(rows, out, row_group_size=100_000)

    return made(root / f"table-{count}.{format}", make)


def _write_shard(path, members):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def photo_shards(root, folder):
    def make(out):
        out.mkdir()
        paths = sorted(photos(root, folder).rglob("*.jpg"), key=lambda path: int(path.stem))
        for at in range(10):
            members = [
                (f"{p.stem}.{kind}", data)
                for p in paths[at::10]
                for kind, data in (("jpg", p.read_bytes()), ("cls", b"1"))
            ]
            _write_shard(out / f"{at}.tar", members)

    return made(root / f"shards-{Path(folder).resolve().name}", make)


def small_shards(root, count):
    """Of 500 samples each."""

    def make(out):
        out.mkdir()
        _write_shard(out / "0.tar", [(f"{at}.{kind}", b"%d" % at) for at in range(500) for kind in ("cls", "txt")])
        for at in range(1, count):
            (out / f"{at}.tar").hardlink_to(out / "0.tar")

    return made(root / f"small-shards-{count}", make)


def clips(root, folder):
    """The photos again, as 50 clips of 100 frames of one size."""

    def make(out):
        for at, path in enumerate(sorted(photos(root, folder).rglob("*.jpg"))):
            (out / f"clip{at // 100}").mkdir(parents=True, exist_ok=True)
            with Image.open(path) as image:
                wide = image if image.width > image.height else image.transpose(Image.Transpose.ROTATE_90)
                wide.save(out / f"clip{at // 100}" / f"{at % 100}.jpg", quality=90)

    return made(root / f"clips-{Path(folder).resolve().name}", make)


def looped_video(root, path, times):
    """A real video's packets again and again, with no new encoding."""

    def make(out):
        import av

        with av.open(out, "w", "mp4") as target, av.open(path) as source:
            stream = target.add_stream_from_template(source.streams.video[0])
            length = source.streams.video[0].duration
            for turn in range(times):
                source.seek(0)
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = (
                            packet.pts + turn * length,
                            packet.dts + turn * length,
                            stream,
                        )
                        target.mux(packet)

    return made(root / f"{Path(path).stem}-{times}.mp4", make)


def phone_photos(root, folder):
    """12 megapixels each. They are mosaics of real photos, since an enlarged one would have too little detail."""

    def make(out):
        chance, tiles = (
            random.Random(0),
            [ImageOps.fit(Image.open(path).convert("RGB"), (336, 252)) for path in originals(folder)[:400]],
        )
        (out / "class0").mkdir(parents=True)
        for at in range(96):
            mosaic = Image.new("RGB", (4032, 3024))
            for place in range(144):
                mosaic.paste(chance.choice(tiles), (place % 12 * 336, place // 12 * 252))
            mosaic.save(out / "class0" / f"{at}.jpg", quality=90)

    return made(root / f"phone-photos-{Path(folder).resolve().name}", make)
