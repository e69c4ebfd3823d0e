"""Converts a sample's leaves (tensors, images, numbers) and dict keys to the types that a frame can carry."""

import sys
from typing import Any

import numpy as np

from batchwell._wire.frame import BFLOAT16, DTYPE_NAMES, Array


def is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, without importing `module`. If nobody has imported it, `value` cannot be from it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_array(leaf: Any, name: str) -> Array:
    """Convert a leaf to an array with a dtype that a frame can carry. Raises ValueError if there is none."""
    if type(leaf) is np.ndarray:
        array = leaf
    elif is_instance(leaf, "torch", "Tensor"):
        array = _from_tensor(leaf)
    elif is_instance(leaf, "PIL.Image", "Image") and leaf.mode == "1":
        array = np.asarray(leaf).view(np.uint8) > 0  # Pillow's true is the byte 255
    elif np.ma.is_masked(leaf):
        raise ValueError(f"field {name!r} has masked entries, which would pass for data; call .filled() on it")
    else:
        array = np.asarray(leaf)
    if array.dtype not in DTYPE_NAMES:
        if array.dtype.name == "bfloat16":
            return array.view(BFLOAT16)
        if array.dtype.newbyteorder("<") not in DTYPE_NAMES:
            what = f"an array of {array.dtype}" if array is leaf else f"a {type(leaf).__name__}"
            raise ValueError(
                f"field {name!r} is {what}, which cannot be sent. A sample holds arrays of numbers, tensors, "
                "PIL images, 64-bit numbers, text, bytes and None. Build other objects in the loader's transform"
            )
        array = array.astype(array.dtype.newbyteorder("<"))
    return array


def _from_tensor(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.detach().view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(BFLOAT16) if is_bfloat16 else array


def to_key(key: Any) -> str | int:
    if not isinstance(key, str | int | np.integer):
        raise ValueError(f"a dict has the key {key!r:.80}; keys must be text or whole numbers")
    return str.__str__(key) if isinstance(key, str) else int(key)
