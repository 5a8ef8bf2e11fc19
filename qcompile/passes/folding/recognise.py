"""Finds dequantization that is written as plain arithmetic, as torchao and many users write it."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F16, F32, I8, U8, limits


def _codes_of(real: Node) -> Node | None:
    is_widened = real.op == ops.Cast(F32) and real.inputs[0].dtype in (U8, I8)
    return real.inputs[0] if is_widened else None


def _steps_of(real: Node) -> tuple[Node, Node] | None:
    """Codes and a zero point of their own dtype, if `real` is the difference of those."""
    if real.op != ops.Math("sub"):
        codes = _codes_of(real)
        return None if codes is None else (codes, build.scalar(0, codes.dtype))
    codes, zero, known = *map(_codes_of, real.inputs), build.value_of(real.inputs[1])
    if codes is None or codes.shape != real.shape:
        return None
    if known is not None and np.array_equal(known, np.rint(known).clip(*limits(codes.dtype))):
        zero = build.constant(known.astype(codes.dtype))
    return (codes, zero) if zero is not None and zero.dtype == codes.dtype else None


def skip_exact_rounding(node: Node) -> Node | None:
    """A 16-bit float holds every 8-bit code, and every difference of two."""
    if node.op != ops.Cast(F32) or node.inputs[0].op not in (ops.Cast(BF16), ops.Cast(F16)):
        return None
    (x,) = node.inputs[0].inputs
    return build.cast(x, F32) if x.dtype in (U8, I8) or _steps_of(x) else None


def plain_dequantize(node: Node) -> Node | None:
    if node.op != ops.Math("mul") or node.dtype != F32:
        return None
    for real, scale in (node.inputs, node.inputs[::-1]):
        is_parameter = scale.shape != node.shape and real.shape == node.shape
        if is_parameter and (steps := _steps_of(real)):
            return ops.Dequantize(F32, F32)(steps[0], scale, steps[1])
    return None


def uniform_zero_point(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Dequantize) or not node.inputs[2].rank:
        return None
    codes, scale, zero = node.inputs
    known = build.value_of(zero)
    if known is None or not known.size or codes.shape != node.shape or known.dtype.kind not in "iu":
        return None
    first = known[(0,) * known.ndim]
    return (
        node.with_inputs(codes, scale, build.constant(np.array(first)))
        if (known == first).all()
        else None
    )


def widen_last(node: Node) -> Node | None:
    """Constant codes are moved as codes, so that a product or a lookup finds them."""
    codes = _codes_of(node.inputs[0]) if isinstance(node.op, ops.Move) else None
    if codes is None or build.value_of(codes) is None:
        return None
    return build.cast(node.with_inputs(codes, *node.inputs[1:]), F32)
