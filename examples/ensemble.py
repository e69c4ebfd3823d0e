"""The last node of config/ensemble.toml. Run this file to serve that graph and ask it about some pictures."""

from pathlib import Path

import batchwell

CLASSES = ("circle", "square")


def vote(answers):
    chances = (answers["small"]["chances"] + answers["large"]["chances"]) / 2
    return {
        "shape": [CLASSES[row.argmax()] for row in chances] if chances.ndim > 1 else CLASSES[chances.argmax()],
        "chances": chances,
    }


if __name__ == "__main__":
    root = Path(__file__).parents[1]
    with (
        batchwell.serve(root / "config" / "ensemble.toml") as service,
        batchwell.Graph(service.url, "classify") as classify,
    ):
        for path in sorted((root / "examples" / "data" / "photos" / "val").glob("*/*.png")):
            answer = classify({"image": path.read_bytes()})
            print(f"{path.parent.name}/{path.name}: {answer['shape']} ({answer['chances'].max():.0%})")
