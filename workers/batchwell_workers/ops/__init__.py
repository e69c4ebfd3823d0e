"""The registry of ops by name. To add an op, add a file and a line here. Each op is imported only when it is used."""

import importlib
from typing import Any

from batchwell_workers.ops.base import Op
from batchwell_workers.protocol.params import choose, parse

OPS = {
    "resize": "resize.Resize",
    "center_crop": "crop.CenterCrop",
    "random_crop": "crop.RandomCrop",
    "random_resized_crop": "resize.RandomResizedCrop",
    "fit_bucket": "fit_bucket.FitBucket",
    "letterbox": "letterbox.Letterbox",
    "mosaic": "mosaic.Mosaic",
    "drop_boxes": "drop_boxes.DropBoxes",
    "flip": "flip.Flip",
    "affine": "affine.Affine",
    "warp": "warp.Warp",
    "color_jitter": "color.ColorJitter",
    "rand_augment": "auto_augment.RandAugment",
    "trivial_augment": "auto_augment.TrivialAugment",
    "solarize": "color.Solarize",
    "blur": "blur.Blur",
    "erase": "erase.Erase",
    "mixup": "mixup.MixUp",
    "cutmix": "mixup.CutMix",
    "gray": "color.Gray",
    "bgr": "color.Bgr",
    "hull_mask": "hull.HullMask",
    "normalize": "numbers.Normalize",
    "cast": "numbers.Cast",
    "channels_first": "numbers.ChannelsFirst",
    "time_crop": "waveform.TimeCrop",
    "gain": "waveform.Gain",
    "speed": "waveform.Speed",
    "add_noise": "noise.AddNoise",
    "log_mel": "log_mel.LogMel",
    "spec_augment": "spec_augment.SpecAugment",
    "pad": "pad.Pad",
    "tokenize": "tokenize.Tokenize",
    "chat": "chat.Chat",
    "select": "fields.Select",
    "rename": "fields.Rename",
    "one_of": "one_of.OneOf",
    "call": "call.Call",
}


def usual_ops(purpose: str, field: str) -> list[dict[str, Any]]:
    """Return the op tables that `ops = "train"` or `ops = "val"` stands for."""
    train: list[dict[str, Any]] = [{"op": "random_resized_crop", "size": 224}, {"op": "flip"}]
    val = [{"op": "resize", "size": 256}, {"op": "center_crop", "size": 224}]
    return [{**table, "field": field} for table in (train if purpose == "train" else val)]


def op_class(place: str) -> type[Op]:
    module, name = place.split(".")
    kind: type[Op] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind


def make_op(table: Any, where: str) -> Op:
    return parse(table, op_class(choose(table, "op", OPS, where)), where, also=["op"])
