"""Gives the right shape and dtype to the boxes and labels of an image that has no boxes.

`[]` and `np.array([])` have neither the columns nor the dtype of a filled array. Detectors need both: torchvision's
detectors reject boxes that are not N×4, and labels that are not int64.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell._wire.leaves import is_instance
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Ragged, Values

_LABELS = ("box_labels", "labels")  # the label fields next to boxes; "labels" is torchvision's name
_LEAF_TYPES = frozenset({np.ndarray, int, float, bool, str, bytes, type(None), np.int64, np.float32})  # the usual ones


def no_boxes() -> Array:
    return np.zeros((0, 4))  # float64, like a list of Python floats


def no_labels() -> Array:
    return np.zeros(0, np.int64)


class EmptyBoxes:
    """Gives empty boxes the shape (0, 4) and their labels an integer dtype, at any depth of a sample or a batch.

    `fields` are the stream's fields of boxes. Only the last part of each name counts, since a `collate` may put a
    field anywhere.
    """

    def __init__(self, fields: Collection[str]) -> None:
        self._keys = {"boxes", *(name.rpartition("/")[2] for name in fields)}

    def shaped(self, node: Any, also_lists: bool = True, depth: int = 0) -> Any:
        """Return `node`, or a copy in which empty boxes and labels are fixed.

        With `also_lists` false, empty lists stay lists. Use that for data that goes to user code, which expects its own
        lists back.
        """
        if self._is_flat_without_boxes(node) or tree.is_value(node) or depth > tree.MAX_DEPTH:
            return node
        if isinstance(node, Mapping):
            children: Any = node.items()
            if not self._keys.isdisjoint(node):
                blanks = dict.fromkeys(self._keys, no_boxes) | dict.fromkeys(_LABELS, no_labels)
                for key in blanks.keys() & node.keys():
                    if (leaf := _shaped(node[key], blanks[key](), also_lists)) is not node[key]:
                        node = tree.put(node, [key], leaf)
                children = [(key, child) for key, child in children if key not in blanks]
        else:
            children = enumerate(node) if isinstance(node, list | tuple) else ()
        for key, child in children:
            if isinstance(child, dict | list | tuple):
                if (changed := self.shaped(child, also_lists, depth + 1)) is not child:
                    node = tree.put(node, [key], changed)
            elif isinstance(child, int | float) and isinstance(node, list) and depth:
                break  # a list of numbers, which may be long
        return node

    def _is_flat_without_boxes(self, node: Any) -> bool:
        """Recognise the usual sample with no Python work for each field, since every row of every stream comes here."""
        if type(node) is dict:
            return self._keys.isdisjoint(node) and _LEAF_TYPES.issuperset(map(type, node.values()))
        return type(node) is tuple and _LEAF_TYPES.issuperset(map(type, node))

    def json_as_arrays(self, sample: Any, ragged: Collection[str]) -> Any:
        """Convert ragged boxes and labels that were read from JSON into arrays."""
        for name in ragged:
            key = name.rpartition("/")[2]
            if key in (*self._keys, "box_labels") and (path := tree.find(sample, name)):
                leaf = tree.get(sample, path)
                if isinstance(leaf, tree.ListValue) and not tree.is_value(tree.get(sample, path[:-1])):
                    with contextlib.suppress(ValueError):  # labels that are text
                        array = tree.to_array(leaf, name)
                        # JSON writes 1.0 as 1, and the rows of a batch need one dtype.
                        sample = tree.put(sample, path, array if key == "box_labels" else array.astype(np.float32))
        return sample


def _shaped(leaf: Any, blank: Array, also_lists: bool) -> Any:
    """Give the shape and dtype of `blank` to the empty boxes or labels of one sample, or of each row of a batch."""
    if isinstance(leaf, Values):  # a column that is `[]` in every row has no type
        is_empty = [] in leaf.rows and not any(leaf.rows)
        return Ragged([blank] * len(leaf.rows), blank.dtype) if is_empty else leaf
    if isinstance(leaf, list | tuple):
        if not leaf:
            return blank if also_lists else leaf
        rows = [_shaped(row, blank, also_lists) for row in leaf] if not tree.is_value(leaf) else leaf
        return leaf if all(new is old for new, old in zip(rows, leaf, strict=True)) else tree.like(leaf, rows)
    if getattr(leaf, "shape", None) != (0,):
        return leaf
    if is_instance(leaf, "torch", "Tensor"):
        return leaf.reshape(blank.shape) if blank.ndim > 1 else leaf.long() if leaf.is_floating_point() else leaf
    if not isinstance(leaf, np.ndarray):
        return leaf
    return blank if blank.ndim == 1 and leaf.dtype.kind == "f" else leaf.reshape(blank.shape)
