"""Draws the small data set in examples/data, on which the configs and the docs' examples run.

The speech needs the program espeak-ng.
"""

import csv
import io
import json
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageColor, ImageDraw

SIDE = 64


def draw(shape, x, y, radius, colors):
    """A picture of one shape, and its mask."""
    mask = Image.new("1", (SIDE, SIDE))
    pen = ImageDraw.Draw(mask)
    (pen.ellipse if shape == "circle" else pen.rectangle)([x - radius, y - radius, x + radius, y + radius], 1)
    back, front = (Image.new("RGB", mask.size, tuple(color)) for color in colors)
    return Image.composite(front, back, mask), mask


def two_colors(rng):
    return rng.integers(0, 90, 3), rng.integers(140, 256, 3)


def draw_clips(root, count, frames, rng):
    """Shapes that drift, with a mask beside each frame."""
    for clip in range(count):
        (folder := root / f"clip{clip}").mkdir(parents=True, exist_ok=True)
        start, speed, radius, colors = (
            rng.uniform(24, 40, 2),
            rng.uniform(-2, 2, 2),
            rng.uniform(7, 14),
            two_colors(rng),
        )
        for at in range(frames):
            image, mask = draw(("circle", "square")[clip % 2], *(start + at * speed), radius, colors)
            image.save(folder / f"{at}.png", optimize=True)
            mask.save(folder / f"{at}_mask.png", optimize=True)


def draw_photos(root, rng):
    rows = []
    for split, count in (("train", 8), ("val", 2)):
        for shape in ("circle", "square"):
            (root / "photos" / split / shape).mkdir(parents=True, exist_ok=True)
            for at in range(count):
                rows.append((f"photos/{split}/{shape}/{at}.png", shape, round(rng.uniform(8, 20), 1)))
                draw(shape, *rng.uniform(24, 40, 2), rows[-1][2], two_colors(rng))[0].save(root / rows[-1][0])
    with open(root / "shapes.csv", "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("file", "shape", "radius"), *rows])
    return rows


def write_shards(root, rows):
    (root / "shards").mkdir(exist_ok=True)
    for shard in range(2):
        with tarfile.open(root / "shards" / f"{shard:03}.tar", "w") as archive:
            for at, (name, shape, _) in enumerate(rows[shard::5]):
                for kind, data in (("png", (root / name).read_bytes()), ("cls", b"%d" % (shape == "square"))):
                    info = tarfile.TarInfo(f"{shard}-{at}.{kind}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


def tell(rng):
    """A made-up story of a few sentences."""
    colors, shapes = ("red", "green", "blue", "small", "large"), ("circle", "square", "star")
    verbs = ("follows", "hides behind", "rolls past", "waits for", "is brighter than")
    words = ((rng.choice(each) for each in (colors, shapes, verbs, colors, shapes)) for _ in range(rng.integers(1, 7)))
    return " ".join("The {} {} {} the {} {}.".format(*sentence) for sentence in words)


def converse(rng, error=0):
    """Sums, asked and answered. `error` is added to the last answer."""
    messages = []
    for left in range(rng.integers(1, 4), 0, -1):
        a, b = rng.integers(0, 20, 2).tolist()
        messages.append({"role": "user", "content": f"What is {a} plus {b}?"})
        messages.append({"role": "assistant", "content": f"It is {a + b + (error if left == 1 else 0)}."})
    return messages


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_texts(root):
    """Stories, conversations and preference pairs, with a tokenizer of a few hundred tokens that is trained on them."""
    import tokenizers

    rng = np.random.default_rng(1)
    stories, chats = [tell(rng) for _ in range(120)], [converse(rng) for _ in range(80)]
    for shard in range(2):
        write_lines(root / "stories" / f"{shard}.jsonl", ({"text": text} for text in stories[shard::2]))
    write_lines(root / "chats.jsonl", ({"messages": messages} for messages in chats))
    pairs = ([converse(np.random.default_rng(seed), error) for error in (0, 3)] for seed in range(24))
    write_lines(root / "pairs.jsonl", ({"chosen": chosen, "rejected": rejected} for chosen, rejected in pairs))
    tokenizer, special = tokenizers.ByteLevelBPETokenizer(), ["<|end|>", "<|user|>", "<|assistant|>"]
    texts = [*stories, *(message["content"] for messages in chats for message in messages)]
    tokenizer.train_from_iterator(texts, 384, show_progress=False, special_tokens=special)
    (root / "tokenizer").mkdir(exist_ok=True)
    tokenizer.save(str(root / "tokenizer" / "tokenizer.json"), pretty=False)
    template = (
        "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": template}
    (root / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def draw_captioned(root, rng):
    """Wide, square and tall pictures, each with its caption in a text file."""
    root.mkdir(exist_ok=True)
    for at in range(18):
        shape, color = ("circle", "square")[at % 2], ("red", "green", "blue")[at // 6]
        picture = draw(shape, 32, 32, rng.uniform(10, 20), ((0, 0, 0), ImageColor.getrgb(color)))[0]
        wider, taller = ((24, 0), (0, 0), (0, 24))[at % 3] + rng.integers(0, 4, 2)
        picture.crop((-wider, -taller, SIDE + wider, SIDE + taller)).save(root / f"{at}.png", optimize=True)
        (root / f"{at}.txt").write_text(f"a {color} {shape}\n")


def write_speech(root):
    """Synthetic speech, laid out as LibriSpeech: a folder for each speaker and chapter, with a file of transcripts."""
    starts = ("the fox", "a small bird", "the old grey cat")
    endings = ("slept", "ran home", "found a stone by the river", "waited under the tree until the rain had stopped")
    (folder := root / "1" / "1").mkdir(parents=True, exist_ok=True)
    lines = []
    for at, text in enumerate(f"{start} {ending}" for start in starts for ending in endings):
        spoken, rate = soundfile.read(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", text])))
        samples = soxr.resample(spoken, rate, 16000)
        soundfile.write(folder / f"1-1-{at:04}.opus", samples, 16000, "OPUS", format="OGG", compression_level=0.96)
        lines.append(f"1-1-{at:04} {text}\n")
    (folder / "1-1.trans.txt").write_text("".join(lines))


def draw_scene(rng):
    """A picture of up to three figures, its mask of classes, and each figure's class and corners."""
    size = rng.integers(56, 97, 2).tolist()
    image, mask, figures = Image.new("RGB", size, tuple(two_colors(rng)[0])), Image.new("L", size), []
    for _ in range(rng.integers(1, 4)):
        label, radius = int(rng.integers(1, 3)), int(rng.integers(7, 15))
        x, y = (int(rng.integers(radius, side - radius)) for side in size)
        square = [
            (x - radius, y - radius),
            (x + radius, y - radius),
            (x + radius, y + radius),
            (x - radius, y + radius),
        ]
        corners = square if label == 1 else [(x, y - radius), *square[2:]]
        ImageDraw.Draw(image).polygon(corners, tuple(two_colors(rng)[1]))
        ImageDraw.Draw(mask).polygon(corners, label)
        figures.append((label, np.array(corners)))
    return image, mask, figures


def draw_detection(root, rng):
    """Scenes in COCO's layout. Each figure has a box, a polygon, and its first three corners as keypoints."""
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [{"id": 1, "name": "square"}, {"id": 2, "name": "triangle"}]
    for split, count in (("train", 12), ("val", 4)):
        (root / split).mkdir(exist_ok=True)
        images, annotations = [], []
        for id in range(1, count + 1):
            image, _, figures = draw_scene(rng)
            image.quantize(4).save(root / split / f"{id:02}.png", optimize=True)
            images.append({"id": id, "file_name": f"{id:02}.png", "width": image.width, "height": image.height})
            for label, corners in figures:
                annotation = {"id": len(annotations) + 1, "image_id": id, "category_id": label, "iscrowd": 0}
                annotation["bbox"] = [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]
                annotation["segmentation"] = [corners.ravel().tolist()]
                annotation["keypoints"] = [number for x, y in corners[:3].tolist() for number in (x, y, 2)]
                annotations.append(annotation)
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco, separators=(",", ":")) + "\n")


def draw_segmentation(root, rng):
    """Scenes with masks, in which 0 is the background, 1 a square and 2 a triangle."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for at in range(8):
        image, mask, _ = draw_scene(rng)
        image.quantize(4).save(root / "images" / f"{at}.png", optimize=True)
        mask.save(root / "masks" / f"{at}.png", optimize=True)


def main():
    root, rng = Path(__file__).with_name("data"), np.random.default_rng(0)
    write_shards(root, draw_photos(root, rng))
    draw_clips(root / "clips", 4, 6, rng)
    episode = np.repeat(np.arange(10, dtype=np.uint8), 20)
    signal = np.sin(np.arange(200)[:, None] * [0.1, 0.3] + episode[:, None]).astype(np.float32)
    np.savez(root / "signals.npz", signal=signal, episode=episode)
    rng.integers(0, 50_000, 1025, np.uint16).tofile(root / "tokens.bin")
    write_texts(root)
    draw_captioned(root / "captioned", np.random.default_rng(0))
    write_speech(root / "speech")
    draw_detection(root / "detection", np.random.default_rng(0))
    draw_segmentation(root / "segmentation", np.random.default_rng(1))


if __name__ == "__main__":
    main()
