"""The `Math` functions and casts, on vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx

from qcompile.ir.types import BF16, BOOL, F16, F32, I32, I64, U16, DType, is_float, limits
from qcompile.lowering.codegen.elementary import ELEMENTARY
from qcompile.lowering.codegen.values import U32, Value, floor_divided, matched


def convert(x: Value, source: DType, result: DType) -> Value:
    """`source` tells what the bits of a 16-bit float are."""
    if source == result:
        return x
    if source == BF16:
        x = (x.to(U32) << 16).bits_as(F32)
    elif source == F16:
        x = x.code.from_half(x)
    if result == BOOL:
        return ~x.equals(0)
    if result == BF16:
        real = x.to(F32)
        bits = real.bits_as(U32)
        return real.equals(real).select((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0).to(U16)
    if result == F16:
        return x.code.to_half(x.to(F32))
    if is_float(x.dtype) and not is_float(result):
        # Out of range, LLVM's conversion is undefined; x86 and so eager give the least integer.
        wide = I64 if result == I64 else I32
        least = float(limits(wide)[0])
        return (x.call("llvm.fabs") < -least).select(x, least).to(wide).to(result)
    return x.to(result)


def _wrapping(function: Callable[..., Value]) -> Callable[..., Value]:
    """TVM tells LLVM that arithmetic of 32 or 64 bits cannot overflow; torch wraps."""

    def apply(*operands: Value) -> Value:
        if (dtype := operands[0].dtype) not in (I32, I64):
            return function(*operands)
        wide = I64 if dtype == I32 else operands[0].code.int64_wraps_in
        return function(*(x.to(wide) for x in matched(*operands))).to(dtype)

    return apply


def _multiply(a: Value, b: Value) -> Value:
    return (a * b).unfused() if is_float(a.dtype) else a * b


def _negate(x: Value) -> Value:
    return x * -1.0 if is_float(x.dtype) else 0 - x


def _absolute(x: Value) -> Value:
    return x.call("llvm.fabs") if is_float(x.dtype) else (x < 0).select(_wrapping(_negate)(x), x)


def _extreme(limit: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    result = limit(a, b)
    is_number = not is_float(b.dtype) or (
        isinstance(b.expr, tirx.FloatImm) and not math.isnan(b.expr.value)
    )
    return result if is_number else b.equals(b).select(result, b)


def _divided(divide: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """Dividing the least integer by -1 would trap, and so would a size that is zero."""
    if a.dtype.kind == "u":
        return divide(a, b)
    negates = b.equals(-1)
    return negates.select(_wrapping(_negate)(a), divide(a, (negates | b.equals(0)).select(1, b)))


def _modulo(a: Value, b: Value) -> Value:
    return _wrapping(lambda x, q, y: x - q * y)(a, _divided(floor_divided, a, b), b)


def _shift(left: bool, a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    valid = (b >= 0) & (b <= last)
    amount = valid.select(b, last)
    if left or a.dtype.kind == "u":
        return valid.select(a << amount if left else a >> amount, 0)
    return a >> amount


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.call(f"llvm.{name}", *others)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": _wrapping(operator.add),
    "sub": _wrapping(operator.sub),
    "mul": _wrapping(_multiply),
    "neg": _wrapping(_negate),
    "abs": _absolute,
    "max": partial(_extreme, Value.at_least),
    "min": partial(_extreme, Value.at_most),
    "div": lambda a, b: (a / b).unfused(),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("fma", "sqrt", "floor", "ceil", "trunc")},
    "floor_div": partial(_divided, floor_divided),
    "trunc_div": partial(_divided, operator.truediv),
    "mod": _modulo,
    "shift_left": partial(_shift, True),
    "shift_right": partial(_shift, False),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "lt": operator.lt,
    "le": operator.le,
    **ELEMENTARY,
    "average": operator.truediv,
    "lerp": lambda a, b, share: (a * (1.0 - share)).unfused() + (b * share).unfused(),
}
REDUCERS = {name: FUNCTIONS[name] for name in ("add", "max", "min")}
