"""The values that a node can take."""

from __future__ import annotations

import math

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import UNBOUNDED
from qcompile.ir.types import F32, F64, is_integer, limits

_MOST_STEPS = 12
_KEEP_LIMITS = tuple(map(ops.Math, ("min", "max", "round")))


def value_range(node: Node, steps: int = _MOST_STEPS) -> tuple[float, float]:
    """Inclusive, and apart from NaN, whose cast to an integer is undefined."""
    op, whole = node.op, limits(node.dtype) if is_integer(node.dtype) else UNBOUNDED
    if not steps or not (is_integer(node.dtype) or node.dtype in (F32, F64)):
        return whole
    if isinstance(op, ops.Constant):
        low, high = (op.value.min().item(), op.value.max().item()) if op.value.size else whole
        return (math.floor(low), math.ceil(high)) if math.isfinite(low + high) else whole
    if isinstance(op, ops.Quantize):
        return min(op.low, op.nan_code), max(op.high, op.nan_code)
    if not isinstance(op, ops.Move | ops.Cast | ops.Concat | ops.Where) and op not in _KEEP_LIMITS:
        return whole
    operands = (
        node.inputs[:1] if isinstance(op, ops.Move) else node.inputs[isinstance(op, ops.Where) :]
    )
    lows, highs = zip(*(value_range(x, steps - 1) for x in operands), strict=True)
    low = max(lows) if op == ops.Math("max") else min(lows)
    high = min(highs) if op == ops.Math("min") else max(highs)
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
