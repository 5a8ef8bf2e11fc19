"""The quantize and dequantize formulas, on vectors."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.types import F32, I8, I16, I32, I64, U8, DType, is_float, is_integer, limits
from qcompile.lowering import functions
from qcompile.lowering.scalar import Literal, Load, Scalar
from qcompile.lowering.tir import Value, joined, matched, shuffle
from qcompile.targets import Target

# Zero points up to this size keep every difference with an 8- or 16-bit code exact in float32.
_SMALL_ZERO = 1 << 22


def cheapest_difference(op: ops.Dequantize, codes: Scalar, zero: Scalar, scale: DType) -> DType:
    """Vectors convert int64 slowly, so use the scale's dtype where that gives the same
    difference.
    """
    known = zero.value if isinstance(zero, Literal) else None
    if isinstance(zero, Load):
        known = build.value_of(zero.buffer)
    if not is_integer(op.difference) or op.difference.itemsize < 4:
        return op.difference
    if known is not None and not known.any():
        return scale
    small = known is None or bool((abs(known) < _SMALL_ZERO).all())
    return scale if small and codes.dtype.itemsize <= 2 else op.difference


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
    target: Target,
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
    if target.has_avx2 and steps.dtype == F32 and op.dtype.itemsize == 1 and steps.lanes % 8 == 0:
        offset = 0 if later is None else known_zero
        if later is not None and not (isinstance(offset, int) and abs(offset) <= 1024):
            steps, offset = steps.call("llvm.rint") + later, 0
        return _bytes_avx2(op, steps, int(offset or 0), never_nan)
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


def _bytes_avx2(op: ops.Quantize, steps: Value, zero: int, never_nan: bool) -> Value:
    """The conversion rounds to even and gives NaN and all that is too low the least integer.

    So only the upper limit needs a float op, and the saturating packs do the rest.
    """
    high = float(op.high - zero)
    if never_nan or op.nan_code == op.low:
        steps = steps.at_most(high)
    elif op.nan_code == op.high:
        steps = (steps < high).select(steps, high)
    else:
        limited = steps.at_least(float(op.low - zero)).at_most(high)
        steps = steps.equals(steps).select(limited, float(op.nan_code - zero))
    words = [part.call("llvm.x86.avx.cvt.ps2dq.256", dtype=I32) for part in steps.parts(8)]
    groups = [_packed(words[at : at + 4], zero, op.dtype) for at in range(0, len(words), 4)]
    codes = joined(groups)
    is_clamped = op.low == limits(op.dtype)[0] or not (
        never_nan or op.nan_code in (op.low, op.high)
    )
    return codes if is_clamped else codes.at_least(op.low)


def _packed(words: list[Value], zero: int, dtype: DType) -> Value:
    """Up to four vectors of int32, plus the zero point, saturated to bytes."""
    count = len(words)
    words = words + words[-1:] * (count % 2)
    halves = [
        a.call("llvm.x86.avx2.packssdw", b, dtype=I16, lanes=16)
        for a, b in zip(words[::2], words[1::2], strict=True)
    ]
    halves = [half.call("llvm.sadd.sat", zero) if zero else half for half in halves]
    pack = "llvm.x86.avx2.packuswb" if dtype == U8 else "llvm.x86.avx2.packsswb"
    packed = halves[0].call(pack, halves[-1], dtype=I8, lanes=32).bits_as(I32)
    return shuffle([packed], [0, 4, 1, 5, 2, 6, 3, 7][: 2 * count]).bits_as(dtype)
