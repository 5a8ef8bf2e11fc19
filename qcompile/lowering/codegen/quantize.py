"""The quantize and dequantize formulas, on vectors."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.polynomial import UNBOUNDED
from qcompile.ir.ranges import value_range
from qcompile.ir.types import F32, I32, I64, DType, is_float, is_integer, limits
from qcompile.lowering.codegen import functions
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.values import Value, matched
from qcompile.lowering.loops.scalar import Literal, Load, Scalar

# Zero points up to this size keep every difference with an 8- or 16-bit code exact in float32.
SMALL_ZERO = 1 << 22


def cheapest_difference(op: ops.Dequantize, codes: Scalar, zero: Scalar, scale: DType) -> DType:
    """Vectors convert int64 slowly, so use a float where that gives the same difference."""
    if not is_integer(op.difference) or op.difference.itemsize < 4:
        return op.difference
    least, most = limits(zero.dtype) if is_integer(zero.dtype) else UNBOUNDED
    if isinstance(zero, Literal):
        least = most = zero.value.item()
    elif isinstance(zero, Load):
        least, most = value_range(zero.buffer)
    if least == most == 0:
        return scale
    if codes.dtype.itemsize > 2:
        return op.difference
    # Larger zero points are taken off in two parts, of which the first is exact.
    return scale if max(-least, most) < SMALL_ZERO or op.difference == I64 else op.difference


def emit_dequantize(
    op: ops.Dequantize, difference: DType, codes: Value, zero: Value, scale: Value
) -> Value:
    working = F32 if is_float(difference) and difference.itemsize == 2 else difference
    steps = functions.FUNCTIONS["sub"](
        *(functions.convert(x, difference, working) for x in (codes, zero))
    )
    steps = functions.convert(
        functions.convert(steps, working, difference), difference, scale.dtype
    )
    return functions.convert((steps * scale).unfused(), scale.dtype, op.dtype)


def emit_quantize(
    intrinsics: Intrinsics,
    op: ops.Quantize,
    real: Value,
    factor: Value,
    zero: Value,
    *,
    never_nan: bool,
    known_zero: float | None,
) -> Value:
    """`factor` is the scale for the formula that divides, and its reciprocal for the others."""
    if op.rounding is ops.Rounding.FUSED:
        steps, later = real.call("llvm.fma", factor, zero), None
    elif op.rounding is ops.Rounding.ADD_FIRST:
        steps, later = (real * factor).unfused() + zero, None
    else:
        steps, later = real / factor if op.rounding is ops.Rounding.DIVIDE else real * factor, zero
    if later is not None:
        steps, later = matched(steps, later)
    is_whole = steps.dtype == F32 and steps.lanes * F32.itemsize % intrinsics.narrowest_bytes == 0
    if intrinsics.round_to_bytes and is_whole and op.dtype.itemsize == 1:
        offset = 0 if later is None else known_zero
        if later is not None and not (isinstance(offset, int) and abs(offset) <= 1024):
            steps, offset = steps.call("llvm.rint") + later, 0
        return intrinsics.round_to_bytes(op, steps, int(offset or 0), never_nan)
    steps = steps.call("llvm.rint")
    steps = steps if later is None else steps + later
    wide = I64 if op.dtype == I32 else I32
    clamped = (steps > op.low).select(steps, op.low).at_most(op.high).to(wide)
    # Rounded to float32, a 32-bit limit may itself lie outside the range.
    codes = (clamped.at_least(op.low).at_most(op.high) if op.dtype == I32 else clamped).to(op.dtype)
    return (
        codes
        if never_nan or op.nan_code == op.low
        else steps.equals(steps).select(codes, op.nan_code)
    )
