"""The values that an integer node can take."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import UNBOUNDED
from qcompile.ir.types import is_integer, limits

_MOST_STEPS = 12


def value_range(node: Node, steps: int = _MOST_STEPS) -> tuple[float, float]:
    """Inclusive. A node that is no integer is unbounded."""
    op, whole = node.op, limits(node.dtype) if is_integer(node.dtype) else UNBOUNDED
    if isinstance(op, ops.Constant):
        return (
            (op.value.min().item(), op.value.max().item())
            if op.value.size and is_integer(node.dtype)
            else whole
        )
    if isinstance(op, ops.Quantize):
        return min(op.low, op.nan_code), max(op.high, op.nan_code)
    passes_on = isinstance(op, ops.Move | ops.Cast | ops.Concat | ops.Where)
    chooses = op in (ops.Math("min"), ops.Math("max"))
    if not steps or not is_integer(node.dtype) or not (passes_on or chooses):
        return whole
    operands = (
        node.inputs[:1] if isinstance(op, ops.Move) else node.inputs[isinstance(op, ops.Where) :]
    )
    lows, highs = zip(*(value_range(x, steps - 1) for x in operands), strict=True)
    low = max(lows) if op == ops.Math("max") else min(lows)
    high = min(highs) if op == ops.Math("min") else max(highs)
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
