"""JAX needs no adapter: a batch is a plain pytree."""

from pathlib import Path

import jax

import batchwell


def loss_of(weights, image):
    return ((image @ weights - image) ** 2).mean()


@jax.jit
def step(weights, image):
    return weights - jax.grad(loss_of)(weights, image)


with (
    batchwell.serve(Path(__file__).with_name("shapes.toml"), runs="runs") as service,
    batchwell.Loader(service.url, "train") as train,
    batchwell.Loader(service.url, "val") as val,
    batchwell.Reporter("jax", train, logdir="logs") as reporter,
):
    weights = jax.random.normal(jax.random.key(0), (3, 3))
    for epoch in range(8):
        for batch in train:
            weights = step(weights, batch["image"])
        reporter.log(val_loss=sum(loss_of(weights, batch["image"]) for batch in val) / len(val), epoch=epoch)
