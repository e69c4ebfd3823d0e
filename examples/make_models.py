"""Trains two small classifiers of circles and squares, and writes them to examples/data/models as ONNX."""

from pathlib import Path

import numpy as np
from make_data import draw, two_colors
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image

SIDE = 32  # what config/ensemble.toml resizes to


def pictures(count, rng):
    labels = rng.integers(0, 2, count)
    drawn = (
        draw(("circle", "square")[label], *rng.uniform(24, 40, 2), rng.uniform(8, 20), two_colors(rng))[0]
        for label in labels
    )
    pixels = np.stack([np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) for image in drawn])
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255, labels


def train(images, labels, filters, rng):
    """Random 3×3 filters, the mean of each one's response, and a ridge regression on those."""
    kernels = rng.normal(0, 1, (filters, 1, 3, 3)).astype(np.float32)
    kernels -= kernels.mean((2, 3), keepdims=True)
    patches = np.lib.stride_tricks.sliding_window_view(images.mean(1), (3, 3), (1, 2))
    responses = np.maximum(np.einsum("nyxab,fab->nfyx", patches, kernels[:, 0], optimize=True), 0)
    features = responses.mean((2, 3))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    design = np.c_[features, np.ones(len(labels))]
    fit = np.linalg.solve(design.T @ design + 1e-3 * np.eye(filters + 1), design.T @ (np.eye(2)[labels] * 8 - 4))
    print(f"{filters} filters: accuracy {((design @ fit).argmax(1) == labels).mean():.3f} in training")
    return {"kernels": kernels.repeat(3, 1) / 3, "weights": fit[:-1], "bias": fit[-1]}


def write(path, weights):
    node = helper.make_node
    graph = helper.make_graph(
        [
            node("Conv", ["image", "kernels"], ["edges"]),
            node("Relu", ["edges"], ["responses"]),
            node("ReduceMean", ["responses"], ["means"], axes=[2, 3], keepdims=0),
            node("LpNormalization", ["means"], ["embedding"], axis=1),
            node("Gemm", ["embedding", "weights", "bias"], ["logits"]),
            node("Softmax", ["logits"], ["chances"]),
        ],
        path.stem,
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])],
        [
            helper.make_tensor_value_info("chances", TensorProto.FLOAT, ["batch", 2]),
            helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["batch", len(weights["kernels"])]),
        ],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


def main():
    folder, rng = Path(__file__).with_name("data") / "models", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for name, filters in (("small", 8), ("large", 48)):
        write(folder / f"{name}.onnx", train(*pictures(2000, rng), filters, rng))


if __name__ == "__main__":
    main()
