"""A node that applies ops, so that a request is prepared as a stream's samples are."""

import base64
import binascii
import secrets
from typing import Any

import numpy as np

from batchwell.errors import ConfigError, NodeError, RequestError
from batchwell_workers.batches import collate, tree
from batchwell_workers.batches.columns import Unpadded
from batchwell_workers.formats.images.decode import BadImage, decode_image, decode_mask
from batchwell_workers.graphs.teacher import as_trainer_sees
from batchwell_workers.ops.base import ArrayOp
from batchwell_workers.order.rng import Key
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.pipeline.fingerprint import describe_steps
from batchwell_workers.pipeline.steps import Steps
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.runtime.failures import describe_failure
from batchwell_workers.usercode.context import Context


class Prepare:
    def __init__(self, name: str, where: str, spec: StreamSpec, context: Context) -> None:
        self._steps = Steps(name, spec, context, where=where)
        self._steps.scan(None)
        self._steps.warm_up()
        self._steps.inherit(())
        self._steps.boxes.are_required = False  # a request may be an image alone
        ops = [op for _, op in self._steps.named]
        self._images = {"image"} | {getattr(op, "field", "image") for op in ops if op.takes_picture}
        self._masks = {name for name, kind in spec.followers.items() if kind == "mask"}
        self._arrays = {*self._images, *spec.followers, *(op.field for op in ops if isinstance(op, ArrayOp))}
        self._has_user_code = any(op.runs_user_code for op in ops)
        self.definition: list[Any] = [describe_steps(self._steps.named), spec.annotations, spec.scale_jpeg]
        self.definition += self._steps.contents()
        if spec.box_format != "xyxy":
            self.definition.append(spec.box_format)
        if self._steps.converts_for_torchvision:
            self.definition.append("torchvision")

    def __call__(self, request: dict[str, Any], place: Key | None) -> Any:
        """Apply the ops to a request.

        A stream's batch (which has a `place`) and a list of encoded images are both prepared row by row.
        """
        if place:
            leaves = tree.leaves_of(request, in_lists=False)
            rows = [self._row(request, at) for at in range(len(next(iter(leaves.values()))))]
            return self._stacked(rows, place, has_corners=True)
        key, images = Key(secrets.randbits(64), 0, 0, 0), request.get("image")
        if isinstance(images, list) and images and all(isinstance(image, str | bytes) for image in images):
            made = self._stacked([{"image": image} for image in images], key)
            return {name: leaf for name, leaf in request.items() if name != "image"} | made
        return _padded(self._apply(request, key))

    def _row(self, node: Any, at: int) -> Any:
        return {name: self._row(child, at) for name, child in node.items()} if isinstance(node, dict) else node[at]

    def _stacked(self, samples: list[Any], first: Key, has_corners: bool = False) -> Any:
        keys = [first._replace(offset=first.offset + at) for at in range(len(samples))]
        made = [self._apply(sample, key, has_corners) for sample, key in zip(samples, keys, strict=True)]
        leaves = [tree.leaves_of(sample, in_lists=False) for sample in made]
        ragged = {name for name in leaves[0] if len({getattr(each.get(name), "shape", ()) for each in leaves}) > 1}
        return as_trainer_sees(collate.stack([collate.to_row(each, ragged) for each in made], range(len(made)), ragged))

    def _apply(self, sample: Any, key: Key, has_corners: bool = False) -> Any:
        trace = SampleTrace()
        trace.has_corners = has_corners
        try:
            for field in self._arrays:
                if path := tree.find(sample, field):
                    trace.stage = f"field {field!r}"
                    sample = tree.put(sample, path, self._array(field, tree.get(sample, path), sample))
            return self._steps.apply(sample, key, 0, trace)
        except (ConfigError, BadImage) as error:
            raise RequestError(f"{trace.stage}: {error}") from None
        except (ValueError, TypeError) as error:
            if self._has_user_code and trace.stage.endswith("(call)"):
                raise NodeError(f"{trace.stage} failed with {describe_failure(error)}") from None
            raise RequestError(f"{trace.stage}: {error}") from None

    def _array(self, field: str, leaf: Any, sample: Any) -> Any:
        is_picture = field in self._images or field in self._masks
        if isinstance(leaf, str | bytes) and is_picture:
            hint = self._steps.shrink(sample) if field == "image" else None
            return decode_mask(_encoded(leaf)) if field in self._masks else decode_image(_encoded(leaf), hint)
        if not isinstance(leaf, list):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind not in "biuf":
            return leaf
        is_bytes = is_picture and array.dtype.kind == "i" and array.size and 0 <= array.min() <= array.max() <= 255
        return array.astype(np.uint8) if is_bytes else array


def _encoded(image: str | bytes) -> bytes:
    """Return an image file's bytes. JSON has no bytes, so an image in JSON is base64 text or a data URL."""
    data = image.encode() if isinstance(image, str) else image
    if not data[:64].isascii() or data[:2] in (b"P1", b"P2", b"P3", b"P5", b"P6", b"BM", b"II", b"MM"):
        return data
    try:
        return base64.b64decode(b"".join(data.rpartition(b";base64,")[2].split()), validate=True)
    except binascii.Error:
        if isinstance(image, str):
            raise BadImage(f"{image!r:.60} is text that is not base64. Send the file's bytes, not its name") from None
        return data


def _padded(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _padded(child) for name, child in node.items()}
    return node.padding.stack([node.row])[0] if isinstance(node, Unpadded) else node
