"""Small data sets for detection and segmentation, and the config that a refusal of one prints."""

import tomllib

import numpy as np
import pytest

from batchwell import ConfigError
from batchwell_service.config.target import read_target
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
    """The config's text, which must be the same for a TARGET and for a source with or without a type."""
    messages = set()
    for start in (lambda: read_target(str(root)), lambda: Inline("images", root), lambda: Inline(None, root)):
        with pytest.raises(ConfigError, match=f"is laid out as {layout}") as error:
            start()
        messages.add(str(error.value).partition("\n\n")[2])
    (config,) = messages
    return config


def first_batches(config):
    """All the samples of each of a config's streams."""
    streams = tomllib.loads(config)["streams"]
    return {name: Inline(**{"path": None, **each["source"]}, ops=each["ops"]).all() for name, each in streams.items()}
