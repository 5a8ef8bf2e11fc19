"""Finds the values that may be computed at compile time."""

from __future__ import annotations

from collections.abc import Sequence

from qcompile.ir import ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Node, topological
from qcompile.ir.types import I8, U8, Array, DType, is_float

_MOST_PLAIN_BYTES = 1024


def plain_value(node: Node) -> Array | None:
    """None for what follows from a quantized weight too, since that must stay codes."""
    for step in topological([node]):
        is_unknown = not step.inputs and not isinstance(step.op, ops.Constant | ops.Iota)
        if is_unknown or isinstance(step.op, ops.Dequantize | ops.DecodeWeights):
            return None
        if isinstance(step.op, ops.Cast) and widens_codes(step.inputs, step.dtype):
            return None
    return known_value(node)


def widens_codes(operands: Sequence[Node], result: DType) -> bool:
    """Whether it makes floats from many bytes, as a dequantize that is spelled out does."""
    sizes = [x.type.size for x in operands if x.dtype in (I8, U8)]
    return is_float(result) and any(not isinstance(n, int) or n > _MOST_PLAIN_BYTES for n in sizes)
