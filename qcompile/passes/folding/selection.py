"""Selection by order, on codes."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import evaluate_nodes
from qcompile.ir.graph import Node
from qcompile.ir.parameters import varying_axes
from qcompile.ir.types import limits


def top_codes(node: Node) -> Node | None:
    """Where unequal codes stand for unequal values in the same order, the codes can be ranked."""
    if not isinstance(node.op, ops.Result) or not isinstance(node.inputs[0].op, ops.TopK):
        return None
    (top,) = node.inputs
    (dequantize,) = top.inputs
    if not isinstance(dequantize.op, ops.Dequantize):
        return None
    codes, scale, zero = dequantize.inputs
    if codes.dtype.itemsize > 1 or codes.shape != dequantize.shape:
        return None
    if any(build.value_of(x) is None or codes.rank - 1 in varying_axes(x) for x in (scale, zero)):
        return None
    low, high = limits(codes.dtype)
    every = np.arange(low, high + 1).astype(codes.dtype)
    (values,) = evaluate_nodes([dequantize], {codes: every})
    if not (values[..., 1:] > values[..., :-1]).all():
        return None
    result = node.op(top.with_inputs(codes))
    return result if node.op.index else dequantize.with_inputs(result, scale, zero)
