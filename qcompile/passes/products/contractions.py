"""A product of dequantized operands becomes an integer product, dequantized once."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Node
from qcompile.ir.parameters import varying_axes
from qcompile.ir.ranges import value_range
from qcompile.ir.types import F32, I8, I16, I32, I64, U8, Array, DType, is_integer, limits, replaced
from qcompile.passes.products.centring import centred
from qcompile.passes.products.long_sums import IsLong, wide_sums

_FEWEST_TO_SHIFT = 64  # terms and columns; with fewer, the data's sums cost more than bytes save


def integer_contraction(node: Node, *, is_long: IsLong) -> Node | None:
    """A call fails if a zero point that could not be proved a code is none."""
    if not isinstance(node.op, ops.Contraction) or not all(map(_is_eight_bit, node.inputs)):
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = (operand.inputs for operand in node.inputs)
    x_summed, w_summed = _summed_axes(node)
    # A scale comes out of the sum only if it is the same for every term.
    if x_summed & {*varying_axes(x_scale), *varying_axes(x_zero)} or w_summed & set(
        varying_axes(w_scale)
    ):
        return None
    x_zero, w_zero = _as_code(x_zero, x.dtype), _as_code(w_zero, w.dtype)
    sums = node.op(centred(x, x_zero), centred(w, w_zero))
    scale = build.math("mul", build.cast(x_scale, F32), build.cast(w_scale, F32))
    if is_long(node.op.terms(w.type)):
        return build.math("mul", build.cast(wide_sums(sums), F32), scale)
    return ops.Dequantize(F32, I32)(sums, scale, build.scalar(0, I32))


def multiply_codes(node: Node) -> Node | None:
    """With constant weights, the data's zero point comes out of the sum, and bytes are left."""
    if not isinstance(node.op, ops.Contraction) or node.inputs[0].op != ops.Math("sub"):
        return None
    (wide, zero), (data_summed, summed) = node.inputs[0].inputs, _summed_axes(node)
    if wide.op != ops.Cast(I16) or wide.inputs[0].dtype not in (U8, I8):
        return None
    weights = known_value(node.inputs[1])
    if weights is None or data_summed & set(varying_axes(zero)):
        return None
    sums, known = _by_bytes(node, wide.inputs[0], weights), build.value_of(zero)
    if known is not None and not known.any():
        return sums
    totals = build.constant(weights.sum(tuple(summed), I32, keepdims=True))
    return build.math("sub", sums, build.math("mul", build.cast(zero, I32), totals))


def _by_bytes(node: Node, codes: Node, weights: Array) -> Node:
    """A column of weights that does not fit int8 is shifted, which the data's sum makes up for."""
    if np.array_equal(weights, weights.astype(I8)):
        return node.op(codes, build.constant(weights.astype(I8)))
    summed, (low, high) = tuple(_summed_axes(node)[1]), limits(I8)
    least, most = (f(summed, keepdims=True).astype(I32) for f in (weights.min, weights.max))
    repays = min(weights.size // least.size, weights.shape[-1]) >= _FEWEST_TO_SHIFT
    is_grouped = isinstance(node.op, ops.Convolution) and node.op.groups > 1
    if not repays or is_grouped or (most - least > high - low).any():
        return node.op(codes, build.constant(weights))
    shifts = np.maximum(most - high, 0) + np.minimum(least - low, 0)
    sums = node.op(codes, build.constant((weights - shifts.astype(weights.dtype)).astype(I8)))
    return build.math(
        "add", sums, build.math("mul", _data_sums(node, codes), build.constant(shifts))
    )


def _data_sums(node: Node, codes: Node) -> Node:
    """What a column of ones would give."""
    sums = build.reduce("add", build.cast(codes, I32), [node.rank - 1])
    if isinstance(node.op, ops.Convolution):
        sizes = (size for size in node.inputs[1].shape[:2] if isinstance(size, int))
        for axis, window in enumerate(
            zip(sizes, node.op.strides, node.op.dilations, strict=True), 1
        ):
            windows = build.windows(sums, axis, node.shape[axis], *window)
            shape = replaced(sums.shape, axis, node.shape[axis])
            sums = build.reshape(build.reduce("add", windows, [axis + 1]), shape)
    return sums


def _summed_axes(node: Node) -> tuple[set[int], set[int]]:
    """Of the data, and of the weights."""
    if isinstance(node.op, ops.MatMul):
        return {node.rank - 1}, {node.rank - 2}
    return {1, 2, 3}, {0, 1, 2}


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


def _as_code(zero: Node, dtype: DType) -> Node:
    (low, high), (least, most) = limits(dtype), value_range(zero)
    if low <= least and most <= high:
        return zero
    problem = f"the zero point of an integer product must lie in [{low}, {high}]"
    above = ops.CheckValue(256, False, problem)(build.math("sub", build.cast(zero, I64), low))
    return build.math("add", above, low)


def round_in_blocks(node: Node) -> Node | None:
    """Spells the op out, as codes and their scales."""
    if not isinstance(node.op, ops.RoundInBlocks):
        return None
    (x,), (rows, terms), size = node.inputs, node.shape, node.op.size
    count, zero = ceil_divide(terms, size), build.scalar(0, F32)
    blocks = build.reshape(build.pad_with(x, 1, 0, count * size - terms, zero), (rows, count, size))
    reach = build.reduce("max", build.math("abs", blocks), [2])
    inverse = build.where(build.math("eq", reach, 0), zero, build.math("div", 127, reach))
    codes = ops.Quantize(I8, -127, 127, ops.Rounding.MULTIPLY)(
        build.math("mul", blocks, inverse), build.scalar(1, F32), build.scalar(0, I8)
    )
    codes, scales = (
        build.take_slice(build.reshape(each, (rows, count * size)), 1, 0, terms)
        for each in (codes, build.broadcast(build.math("div", reach, 127), blocks.shape))
    )
    return ops.Dequantize(F32, F32)(codes, scales, build.scalar(0, I8))
