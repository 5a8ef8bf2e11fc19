"""Rounding and rescaling of 8-bit codes, which AVX2 and AVX-512 do alike at their own widths."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.types import I8, I16, I32, U8, U16, DType, limits
from qcompile.lowering.codegen.fixed_point import Line
from qcompile.lowering.codegen.tables import finish_line
from qcompile.lowering.codegen.values import Operand, Value, joined, shuffle

_LANE_BYTES = 16
_CURRENT_ROUNDING = 4


def _pack(name: str, a: Value, b: Value, dtype: DType) -> Value:
    is_wide = a.lanes * a.dtype.itemsize == 64
    intrinsic = f"llvm.x86.avx512.{name}.512" if is_wide else f"llvm.x86.avx2.{name}"
    return a.call(intrinsic, b, dtype=dtype, lanes=2 * a.lanes)


def _to_words(x: Value) -> Value:
    if x.lanes == 8:
        return x.call("llvm.x86.avx.cvt.ps2dq.256", dtype=I32)
    constant = x.code.constant
    rest = constant(0, I32).spread(16), constant(-1, I16), constant(_CURRENT_ROUNDING, I32)
    return x.call("llvm.x86.avx512.mask.cvtps2dq.512", *rest, dtype=I32, lanes=16)


def rescale(line: Line[Operand], codes: Value) -> Value:
    """Nine instructions. Unpacking and packing both keep to 16-byte lanes, so none crosses one."""
    count = codes.lanes
    fractions, halves = codes.like(line.fraction).to(U8).spread(count), []
    upper_half = "llvm.x86.avx512.pmulhu.w.512" if count == 64 else "llvm.x86.avx2.pmulhu.w"
    for start in (0, 8):
        places = (lane + start + at for lane in range(0, count, _LANE_BYTES) for at in range(8))
        words = shuffle([codes, fractions], [at for place in places for at in (count, place)])
        products = words.bits_as(U16).call(upper_half, line.multiplier)
        halves.append(finish_line(line, products).bits_as(I16))
    return _pack("packuswb", halves[0], halves[1], U8)


def round_to_bytes(lanes: int, op: ops.Quantize, steps: Value, zero: int, never_nan: bool) -> Value:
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
    words = list(map(_to_words, steps.parts(lanes if steps.lanes % lanes == 0 else 8)))
    codes = joined([_packed(words[at : at + 4], zero, op.dtype) for at in range(0, len(words), 4)])
    is_clamped = op.low == limits(op.dtype)[0] or not (
        never_nan or op.nan_code in (op.low, op.high)
    )
    return codes if is_clamped else codes.at_least(op.low)


def _packed(words: list[Value], zero: int, dtype: DType) -> Value:
    """Up to four vectors of int32, plus the zero point, saturated to bytes."""
    count, lanes = len(words), words[0].lanes
    words = words + words[-1:] * (count % 2)
    halves = [_pack("packssdw", a, b, I16) for a, b in zip(words[::2], words[1::2], strict=True)]
    halves = [half.call("llvm.sadd.sat", zero) if zero else half for half in halves]
    packed = _pack("packuswb" if dtype == U8 else "packsswb", halves[0], halves[-1], I8)
    order = [at for vector in range(count) for at in range(vector, lanes, 4)]
    return shuffle([packed.bits_as(I32)], order).bits_as(dtype)
