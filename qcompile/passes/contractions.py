"""A product of dequantized operands becomes an integer product, dequantized once."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.parameters import varying_axes
from qcompile.ir.types import F32, I8, I16, I32, is_integer, limits


def integer_contraction(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Contraction) or not all(map(_is_eight_bit, node.inputs)):
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = (operand.inputs for operand in node.inputs)
    is_matmul = isinstance(node.op, ops.MatMul)
    # A scale comes out of the sum only if it is the same for every term.
    x_summed = {x.rank - 1} if is_matmul else {1, 2, 3}
    w_summed = {w.rank - 2} if is_matmul else {0, 1, 2}
    if x_summed & {*varying_axes(x_scale), *varying_axes(x_zero)} or w_summed & set(
        varying_axes(w_scale)
    ):
        return None
    weights, zeros = build.value_of(w), build.value_of(w_zero)
    if weights is None or zeros is None:
        sums = node.op(_centred(x, x_zero), _centred(w, w_zero))
    else:
        if zeros.any() or w.dtype != I8:
            weights = weights.astype(I16) - zeros.astype(I16)
            weights = weights.astype(I8) if np.array_equal(weights, weights.astype(I8)) else weights
        sums = node.op(x, build.constant(weights))
        known = build.value_of(x_zero)
        if known is None or known.any():
            totals = build.constant(weights.sum(tuple(w_summed), I32, keepdims=True))
            sums = build.math("sub", sums, build.math("mul", build.cast(x_zero, I32), totals))
    scale = build.math("mul", build.cast(x_scale, F32), build.cast(w_scale, F32))
    return ops.Dequantize(F32, I32)(sums, scale, build.scalar(0, I32))


def _is_eight_bit(operand: Node) -> bool:
    if not isinstance(operand.op, ops.Dequantize) or operand.op.difference.itemsize < 4:
        return _is_unshifted(operand)
    codes, _, zero = operand.inputs
    if codes.dtype.itemsize != 1 or not is_integer(zero.dtype):
        return False
    known, (low, high) = build.value_of(zero), limits(codes.dtype)
    return known is None or bool(((low <= known) & (known <= high)).all())


def _is_unshifted(operand: Node) -> bool:
    """A difference taken in 8 bits may wrap, unless the zero point is zero."""
    if not isinstance(operand.op, ops.Dequantize) or operand.inputs[0].dtype.itemsize != 1:
        return False
    known = build.value_of(operand.inputs[2])
    return known is not None and not known.any()


def _centred(codes: Node, zero: Node) -> Node:
    return build.math("sub", build.cast(codes, I16), build.cast(zero, I16))
