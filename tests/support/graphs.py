"""Configs of graphs, and small ONNX models."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

NODES = Path(__file__).with_name("nodes.py")


def node(name, *after, **keys):
    return {"call": f"{NODES}:{name}", "after": list(after), **keys}


def obeying(name, *after, delay=0.0, **keys):
    return node("Obeying", *after, args={"name": name, "delay": delay}, **keys)


def graph(**nodes):
    return {"nodes": nodes}


def write_model(path, weight=1.0, batch="n", **options):
    """total = x · [weight, weight], and double = x + x."""
    body = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["total"]), helper.make_node("Add", ["x", "x"], ["double"])],
        "sum",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 2])],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, n])
            for name, n in (("total", 1), ("double", 2))
        ],
        [numpy_helper.from_array(np.full((2, 1), weight, np.float32), "w")],
    )
    onnx.save(helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path, **options)
    return path
