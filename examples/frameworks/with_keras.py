"""Keras 3, on any back end."""

from pathlib import Path

import keras

import batchwell

model = keras.Sequential([keras.layers.Dense(3)])
model.compile(keras.optimizers.Adam(0.05), "mse")

with (
    batchwell.serve(Path(__file__).with_name("shapes.toml"), runs="runs") as service,
    batchwell.Loader(service.url, "train") as train,
    batchwell.Loader(service.url, "val") as val,
    batchwell.Reporter("keras", train, logdir="logs") as reporter,
):
    data, held_out = (batchwell.keras.dataset(loader, x="image", y="image") for loader in (train, val))
    model.fit(data, validation_data=held_out, epochs=8, callbacks=[batchwell.keras.Report(reporter, held_out)])
