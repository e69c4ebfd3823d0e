"""The ops by name. A new one is a file and a line here."""

from typing import Any

from batchwell_workers.ops.affine import Affine
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.call import Call
from batchwell_workers.ops.color import Bgr, ColorJitter, Gray
from batchwell_workers.ops.crop import CenterCrop, RandomCrop
from batchwell_workers.ops.fields import Rename, Select
from batchwell_workers.ops.flip import Flip
from batchwell_workers.ops.hull import HullMask
from batchwell_workers.ops.numbers import Cast, ChannelsFirst, Normalize
from batchwell_workers.ops.pad import Pad
from batchwell_workers.ops.resize import RandomResizedCrop, Resize
from batchwell_workers.ops.warp import Warp
from batchwell_workers.params import choose, parse

OPS: dict[str, type[Op]] = {
    "resize": Resize,
    "center_crop": CenterCrop,
    "random_crop": RandomCrop,
    "random_resized_crop": RandomResizedCrop,
    "flip": Flip,
    "affine": Affine,
    "warp": Warp,
    "color_jitter": ColorJitter,
    "gray": Gray,
    "bgr": Bgr,
    "hull_mask": HullMask,
    "normalize": Normalize,
    "cast": Cast,
    "channels_first": ChannelsFirst,
    "pad": Pad,
    "select": Select,
    "rename": Rename,
    "call": Call,
}


def usual_ops(purpose: str, field: str) -> list[dict[str, Any]]:
    """What `ops = "train"` and `ops = "val"` stand for."""
    train: list[dict[str, Any]] = [{"op": "random_resized_crop", "size": 224}, {"op": "flip"}]
    val = [{"op": "resize", "size": 256}, {"op": "center_crop", "size": 224}]
    return [{**table, "field": field} for table in (train if purpose == "train" else val)]


def make_op(table: Any, where: str) -> Op:
    return parse(table, choose(table, "op", OPS, where), where, also=["op"])
