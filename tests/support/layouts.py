"""Small data sets for detection and segmentation, and the streams that they give as a TARGET."""

import tomllib

import numpy as np
import pytest

from batchwell import ConfigError
from batchwell_service.config.target import read_target
from support.histories import opened
from support.inline import Inline, photo, save

MASK = np.repeat(np.array([[0, 7], [7, 26]], np.uint8), 16, 0).repeat(16, 1)
RESIZED_MASK = MASK.repeat(16, 0).repeat(16, 1)


def make(root, *names):
    """Images get a photo, PNGs other than Cityscapes' photos a mask, and text files one box of class 3."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".jpg", "_leftImg8bit.png")):
            save(root / name, photo(32, 32))
        elif name.endswith(".png"):
            save(root / name, MASK)
        else:
            (root / name).write_text("3 0.5 0.5 0.5 0.25\n" if name.endswith(".txt") else "{}")
    return root


def advised_config(root, layout):
    """The text of the config that a source's refusal prints, which is the same with a type and without."""
    messages = set()
    for type in ("images", None):
        with pytest.raises(ConfigError, match=f"is laid out as {layout}") as error:
            Inline(type, root)
        messages.add(str(error.value).partition("\n\n")[2])
    (config,) = messages
    return config


def advised_streams(root, layout):
    return tomllib.loads(advised_config(root, layout))["streams"]


def target_streams(target):
    return read_target(str(target)).tables["streams"]


def first_batches(streams, flips=False):
    """All the samples of each stream, with its random flip made certain or left out."""
    for stream in streams.values():
        if isinstance(stream["ops"], list):
            stream["ops"] = [op | {"p": int(flips)} if op["op"] == "flip" else op for op in stream["ops"]]
    children = {name: stream for name, stream in streams.items() if name[-2:] in ("_1", "_2")}
    return {name: opened(children | {"read": stream}, "read").all() for name, stream in streams.items()}
