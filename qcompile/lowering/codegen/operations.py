"""Emits one elementwise op."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.ops.elementwise import APPROXIMATE
from qcompile.ir.types import BOOL, F32, I64, U8, Array
from qcompile.lowering.codegen import functions, quantize, tables
from qcompile.lowering.codegen.kernel_function import KernelFunction
from qcompile.lowering.codegen.values import Value, register_dtype
from qcompile.lowering.loops.scalar import Apply, Literal, Load, Scalar

# Products of two such magnitudes, and sums of those, stay finite in float32.
_MODERATE = 1e15
_MOST_INSPECTED = 1 << 18
_ONE = Literal(np.ones((), F32))


def emit_apply(
    function: KernelFunction, value_of: Callable[[Scalar], Value], apply: Apply
) -> Value:
    op = apply.op
    if isinstance(op, ops.Lookup):
        return tables.emit_lookup(
            function, op, value_of(apply.children[0]), apply.children[0].dtype
        )
    if isinstance(op, ops.Quantize):
        real, scale, zero = apply.children
        factor = scale if op.rounding is ops.Rounding.DIVIDE else _reciprocal(scale)
        operands = (value_of(_as(x, real)) for x in (real, factor, zero))
        never_nan = _is_finite(real) and _is_moderate(scale) and _magnitudes(scale).is_nonzero
        known_zero = zero.value.item() if isinstance(zero, Literal) else None
        return quantize.emit_quantize(
            function.intrinsics, op, *operands, never_nan=never_nan, known_zero=known_zero
        )
    if isinstance(op, ops.Dequantize):
        codes, scale, zero = apply.children
        difference = quantize.cheapest_difference(op, codes, zero, scale.dtype)
        if (
            difference == F32
            and op.difference == zero.dtype == I64
            and not _magnitudes(zero).is_small
        ):
            low = Apply(ops.Math("and"), zero, Literal(np.array(quantize.SMALL_ZERO - 1)))
            codes = Apply(ops.Math("sub"), *(Apply(ops.Cast(F32), x) for x in (codes, low)))
            zero = Apply(ops.Math("sub"), zero, low)
        steps, offset = (value_of(Apply(ops.Cast(difference), x)) for x in (codes, zero))
        return quantize.emit_dequantize(op, difference, steps, offset, value_of(scale))
    values = [value_of(child) for child in apply.children]
    if isinstance(op, ops.Cast):
        return functions.convert(values[0], apply.children[0].dtype, op.dtype)
    if isinstance(op, ops.Bitcast):
        return values[0].bits_as(register_dtype(op.dtype))
    if isinstance(op, ops.Where):
        return values[0].select(values[1], values[2])
    assert isinstance(op, ops.Math)
    result = functions.FUNCTIONS[op.function](*values)
    if op.function in APPROXIMATE:  # so that its bits do not depend on what it is fused with
        return result.unfused()
    # Naming a mask keeps a chain of logical ops from growing exponentially.
    return result.to(U8) > 0 if values[0].dtype == BOOL else result


def _reciprocal(scale: Scalar) -> Scalar:
    """A known one is a literal, so that a product with 1 costs nothing."""
    one = scale.dtype.type(1)
    if isinstance(scale, Literal) and _magnitudes(scale).is_nonzero:
        return Literal((one / scale.value)[...])
    return Apply(ops.Math("div"), Literal(one[...]), scale)


def _as(scalar: Scalar, model: Scalar) -> Scalar:
    return scalar if scalar.dtype == model.dtype else Apply(ops.Cast(model.dtype), scalar)


class Magnitudes(NamedTuple):
    is_small: bool  # enough for a zero point in float32
    is_moderate: bool
    is_nonzero: bool


def magnitude_class(values: Array) -> Magnitudes:
    """All that generated code may assume of a constant that it loads."""
    if values.size > _MOST_INSPECTED:
        return Magnitudes(False, False, False)
    sizes = abs(values.astype(float))
    least, most = sizes.min(initial=np.inf), sizes.max(initial=0)
    return Magnitudes(most < quantize.SMALL_ZERO, most < _MODERATE, least > 1 / _MODERATE)


def _magnitudes(scalar: Scalar) -> Magnitudes:
    known = scalar.value if isinstance(scalar, Literal) else None
    if isinstance(scalar, Load):
        known = build.value_of(scalar.buffer)
    return Magnitudes(False, False, False) if known is None else magnitude_class(known)


def _is_moderate(scalar: Scalar) -> bool:
    return _magnitudes(scalar).is_moderate


def _is_finite(scalar: Scalar, depth: int = 6) -> bool:
    if not isinstance(scalar, Apply):
        return _is_moderate(scalar)
    if isinstance(scalar.op, ops.Dequantize):
        _, scale, zero = scalar.children
        return (
            scalar.dtype.itemsize >= 4
            and _is_moderate(scale)
            and (zero.dtype.kind in "iu" or _is_moderate(zero))
        )
    keeps = isinstance(scalar.op, ops.Math) and scalar.op.function in ("add", "sub", "max", "min")
    if scalar.op == ops.Math("fma"):  # whole numbers, times a moderate factor
        steps, factor, rest = scalar.children
        is_whole = (
            isinstance(steps, Apply)
            and isinstance(steps.op, ops.Dequantize)
            and steps.children[1].key == _ONE.key
        )
        return is_whole and _is_moderate(factor) and depth > 0 and _is_finite(rest, depth - 1)
    return keeps and depth > 0 and all(_is_finite(child, depth - 1) for child in scalar.children)
