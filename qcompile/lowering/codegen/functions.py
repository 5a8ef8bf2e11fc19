"""The `Math` functions and casts, on vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from qcompile.ir.types import BF16, BOOL, F16, F32, I32, I64, U16, DType, is_float, limits
from qcompile.lowering.codegen.values import U32, Value, floor_divided, joined, matched

# A minimax fit of erf(x) / x by a ratio of polynomials in x * x; within 4e-7 in float32.
_ERF_REACH = 3.92
_ERF_NUMERATOR = (
    2.06647207e-06,
    2.85062577e-04,
    3.73835952e-03,
    0.0526681251,
    0.189667127,
    1.12837915,
)
_ERF_DENOMINATOR = (3.8270028e-05, 1.15737955e-03, 0.0149143042, 0.113819085, 0.501420897, 1.0)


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
    """TVM tells LLVM that 32-bit arithmetic cannot overflow, but in torch it wraps."""

    def apply(*operands: Value) -> Value:
        if operands[0].dtype != I32:
            return function(*operands)
        return function(*(x.to(I64) for x in operands)).to(I32)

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


def _library(name: str, *operands: Value) -> Value:
    """From the C library, one lane at a time."""
    dtype, code = operands[0].dtype, operands[0].code
    lanes = zip(*(x.parts(1) for x in matched(*operands)), strict=True)
    return joined([code.extern(name + "f" * (dtype == F32), *each, dtype=dtype) for each in lanes])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first. LLVM fuses the steps where the CPU can."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def _exp(x: Value) -> Value:
    if x.dtype != F32:
        return _library("exp", x)
    x = x.at_least(-104.0).at_most(89.0)
    # Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    shifted = x * math.log2(math.e) + 12582912.0
    whole = shifted - 12582912.0
    rest = x - whole * 0.693359375 + whole * 2.12194440e-4
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(7, -1, -1)])
    exponent = shifted.bits_as(I32) + (254 - 0x4B400000)
    half = exponent >> 1  # two factors, so that neither leaves the normal range
    return series * (half << 23).bits_as(F32) * ((exponent - half) << 23).bits_as(F32)


def _sigmoid(x: Value) -> Value:
    return 1.0 / (_exp(x * -1.0) + 1.0)


def _tanh(x: Value) -> Value:
    if x.dtype != F32:
        return _library("tanh", x)
    size = x.call("llvm.fabs")
    large = (1.0 - 2.0 / (_exp(size * 2.0) + 1.0)).call("llvm.copysign", x)
    small = x * _polynomial(x * x, [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0])
    return (size < 0.25).select(small, large)


def _erf_fraction(x: Value) -> tuple[Value, Value]:
    x = x.at_least(-_ERF_REACH).at_most(_ERF_REACH)
    square = x * x
    return x * _polynomial(square, _ERF_NUMERATOR), _polynomial(square, _ERF_DENOMINATOR)


def _erf(x: Value) -> Value:
    if x.dtype != F32:
        return _library("erf", x)
    numerator, denominator = _erf_fraction(x)
    return (numerator / denominator).at_least(-1.0).at_most(1.0)


def _gelu(x: Value) -> Value:
    scaled = x * math.sqrt(0.5)
    if x.dtype != F32:
        return x * 0.5 * (_erf(scaled) + 1.0)
    # 1 + erf cancels for negative x, so the sum is taken before the division rounds.
    numerator, denominator = _erf_fraction(scaled)
    twice = ((numerator + denominator) / denominator).at_most(2.0)
    return x * 0.5 * (scaled > -_ERF_REACH).select(twice, 0.0)


def _gelu_tanh(x: Value) -> Value:
    return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))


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
    **{name: partial(_library, name) for name in ("expm1", "log", "log1p", "pow", "sin", "cos")},
    "exp": _exp,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "average": operator.truediv,
    "lerp": lambda a, b, share: (a * (1.0 - share)).unfused() + (b * share).unfused(),
}
REDUCERS = {name: FUNCTIONS[name] for name in ("add", "max", "min")}
