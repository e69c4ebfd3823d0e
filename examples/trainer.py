"""A small trainer that needs only batchwell: softmax regression on thumbnails of labelled pictures. trainer.py URL"""

import sys

import numpy as np

import batchwell


def features(batch):
    pixels = batch["image"][:, ::14, ::14].mean(3).reshape(len(batch["label"]), -1)
    return (pixels - pixels.mean(1, keepdims=True)) / 255


with batchwell.Loader(sys.argv[1]) as loader, batchwell.Reporter(service=loader) as reporter:
    if not loader.classes:
        sys.exit("This example needs a folder of pictures for each class.")
    weights = np.zeros((features(loader[0]).shape[1], len(loader.classes)))
    for _ in range(20):
        for batch in loader:
            x, wanted = features(batch), np.eye(len(loader.classes))[batch["label"]]
            odds = np.exp(x @ weights)
            chances = odds / odds.sum(1, keepdims=True)
            weights -= 0.1 * x.T @ (chances - wanted) / len(x)
            reporter.log(loss=-np.log((chances * wanted).sum(1)).mean())
