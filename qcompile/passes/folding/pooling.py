"""Pooling and resizing of dequantized values."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Node, substituted
from qcompile.ir.parameters import varying_axes
from qcompile.ir.types import F32, F64


def extreme_of_codes(node: Node) -> Node | None:
    """Dequantizing with a positive scale keeps the order, so the largest code is the largest
    value.
    """
    if not isinstance(node.op, ops.Reduce) or node.op.function == "add":
        return None
    (dequantize,) = node.inputs
    if not isinstance(dequantize.op, ops.Dequantize):
        return None
    codes, scale, zero = dequantize.inputs
    known = build.value_of(scale)
    may_wrap = dequantize.op.difference.itemsize <= codes.dtype.itemsize
    if known is None or may_wrap or not ((known > 0) & (known < 1e30)).all():
        return None
    if set(node.op.axes) & {*varying_axes(scale), *varying_axes(zero)}:
        return None
    return dequantize.with_inputs(node.with_inputs(codes), scale, zero)


def average_of_codes(node: Node) -> Node | None:
    """Averages whole steps and scales once, so that an exact tie is still a tie when it is
    rounded.
    """
    if not isinstance(node.op, ops.Quantize):
        return None
    real, scale, zero = node.inputs
    last = real
    while isinstance(last.op, ops.Move):
        last = last.inputs[0]
    if last.op not in (ops.Math("average"), ops.Math("lerp")) or real.dtype != F32:
        return None
    leaves = _averaged_leaves(last)
    scales = {leaf.inputs[1] for leaf in leaves or ()}
    if not leaves or len(scales) != 1 or (step := scales.pop()).rank:
        return None
    one = build.scalar(1, step.dtype)
    if step.op == one.op and node.op.rounding is ops.Rounding.DIVIDE:
        return None
    in_steps = substituted(real, {x: x.with_inputs(x.inputs[0], one, x.inputs[2]) for x in leaves})
    ratio = build.math("div", *(build.cast(build.cast(s, F32), F64) for s in (scale, step)))
    divide = ops.Quantize(node.dtype, node.op.low, node.op.high, ops.Rounding.DIVIDE)
    return divide(in_steps, ratio, zero)


def _averaged_leaves(root: Node) -> list[Node] | None:
    """The dequantize nodes of which `root` is a weighted mean, if it is one."""
    leaves, pending, seen = [], [root], set()
    while pending:
        node = pending.pop()
        op, known = node.op, build.value_of(node)
        if node in seen or (known is not None and not known.any()):
            continue
        seen.add(node)
        if isinstance(op, ops.Dequantize) and node.inputs[0].dtype.itemsize <= 2:
            leaves.append(node)
        elif op == ops.Math("lerp"):
            pending += node.inputs[:2]
        elif isinstance(op, ops.Concat | ops.Where):
            pending += node.inputs[isinstance(op, ops.Where) :]
        elif (
            isinstance(op, ops.Move)
            or op == ops.Math("average")
            or (isinstance(op, ops.Reduce) and op.function == "add")
        ):
            pending.append(node.inputs[0])
        else:
            return None
    return leaves
