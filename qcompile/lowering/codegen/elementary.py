"""The elementary functions, on vectors of float32.

Models round logarithms and powers to integers, as in buckets of relative positions, where a wrong
last bit is a wrong bucket. So those are computed in float64, and rounded once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from qcompile.ir.types import F32, F64, I32, I64
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import U64, Value, joined, matched

Function = Callable[..., Value]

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

# Adding this rounds a float64 to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**52
_ROOT_HALF_BITS, _ONE_BITS, _TWO_TO_52_BITS = 0x3FE6A09E667F3BCD, 0x3FF << 52, 0x433 << 52
# Pi in two parts. The first has 27 bits, so its products with whole and half turns are exact.
_PI_HIGH = math.floor(math.pi * 2**25) / 2**25
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_LARGEST_ANGLE = 2.0**24
_LARGEST_EXACT_QUOTIENT = 2.0**27


def _library(name: str, *operands: Value) -> Value:
    """From the C library, one lane at a time."""
    dtype, code = operands[0].dtype, operands[0].code
    lanes = zip(*(x.parts(1) for x in matched(*operands)), strict=True)
    return joined([code.extern(name + "f" * (dtype == F32), *each, dtype=dtype) for each in lanes])


def _in_float32(name: str) -> Callable[[Function], Function]:
    """For float64, the C library's function of this name takes its place."""

    def wrap(function: Function) -> Function:
        def apply(*operands: Value) -> Value:
            code = operands[0].code
            assert isinstance(code, Code)
            if operands[0].dtype != F32:
                return _library(name, *operands)
            if name in code.own_functions:
                return code.extern(code.own_functions[name], *matched(*operands), dtype=F32)
            return function(*matched(*operands))

        return apply

    return wrap


def _or_library(is_right: Value, result: Value, name: str, *operands: Value) -> Value:
    """For the rare lanes that a formula does not cover. The others keep their bits."""
    code = result.code
    assert isinstance(code, Code)
    chosen, wrong = Variable(code, result), (~is_right).to(I32)
    if wrong.lanes > 1:
        wrong = wrong.call("llvm.vector.reduce.or", lanes=1)
    with code.when((wrong > 0).call("llvm.expect", False)):
        chosen.set(is_right.select(result, _library(name, *operands)))
    return chosen.get()


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first. LLVM fuses the steps where the CPU can."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


@_in_float32("exp")
def _exp(x: Value) -> Value:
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


@_in_float32("tanh")
def _tanh(x: Value) -> Value:
    size = x.call("llvm.fabs")
    large = (1.0 - 2.0 / (_exp(size * 2.0) + 1.0)).call("llvm.copysign", x)
    small = x * _polynomial(x * x, [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0])
    return (size < 0.25).select(small, large)


def _erf_fraction(x: Value) -> tuple[Value, Value]:
    x = x.at_least(-_ERF_REACH).at_most(_ERF_REACH)
    square = x * x
    return x * _polynomial(square, _ERF_NUMERATOR), _polynomial(square, _ERF_DENOMINATOR)


@_in_float32("erf")
def _erf(x: Value) -> Value:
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


def _wide_log(x: Value) -> tuple[Value, Value]:
    """A positive float64 is m * 2^e, with m near 1. Gives e and the logarithm of m."""
    bits = x.bits_as(U64) + (_ONE_BITS - _ROOT_HALF_BITS)
    exponent = ((bits >> 52) | _TWO_TO_52_BITS).bits_as(F64) - (2.0**52 + 1023)
    near_one = ((bits & (2**52 - 1)) + _ROOT_HALF_BITS).bits_as(F64)
    ratio = (near_one - 1.0) / (near_one + 1.0)
    return exponent, ratio * _polynomial(ratio * ratio, [2 / n for n in range(15, 0, -2)])


def _at_the_ends(x: Value, logarithm: Value) -> Value:
    """The logarithm of `x`, where that may be zero, negative, infinite or NaN."""
    special = x.equals(0).select(x.like(-math.inf), (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(logarithm, special)


def _logarithm(base: float, x: Value) -> Value:
    exponent, rest = _wide_log(x.call("llvm.fabs").to(F64))
    return _at_the_ends(x, (exponent * math.log(2, base) + rest * (1 / math.log(base))).to(F32))


@_in_float32("log1p")
def _log1p(x: Value) -> Value:
    exponent, rest = _wide_log((x.to(F64) + 1.0).call("llvm.fabs"))
    result = _at_the_ends(x + 1.0, (exponent * math.log(2) + rest).to(F32))
    return (x.call("llvm.fabs") < 2.0**-25).select(x, result)


def _wide_exp(x: Value) -> tuple[Value, Value]:
    """The exponential of a float64 is s * (1 + r), for a power of two s. Gives s and r."""
    x = x.at_least(-120.0).at_most(120.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    rest = x - (shifted - _ROUNDER) * math.log(2)
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(10, 0, -1)])
    return ((shifted.bits_as(I64) + 1023) << 52).bits_as(F64), rest * series


@_in_float32("expm1")
def _expm1(x: Value) -> Value:
    scale, rest = _wide_exp(x.to(F64))
    return (x.call("llvm.fabs") > 0).select((scale * rest + (scale - 1.0)).to(F32), x)


@_in_float32("pow")
def _pow(x: Value, y: Value) -> Value:
    size = x.call("llvm.fabs")
    exponent, rest = _wide_log(size.to(F64))
    product = _at_the_ends(size.to(F64), exponent * math.log(2) + rest) * y.to(F64)
    scale, rest = _wide_exp(product)
    result = size.equals(1).select(1.0, (scale * rest + scale).to(F32))
    is_whole, half = y.call("llvm.trunc").equals(y), y * 0.5
    is_odd = is_whole & ~half.call("llvm.trunc").equals(half)
    result = is_odd.select(result.call("llvm.copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return y.equals(0).select(1.0, result)


def _wave(name: str, x: Value) -> Value:
    """The angle is brought within a quarter turn of a zero of the wave, in float64."""
    wide, phase = x.to(F64), 0.5 * (name == "cos")
    shifted = (wide * (1 / math.pi) + phase if phase else wide * (1 / math.pi)) + _ROUNDER
    halves = shifted - _ROUNDER - phase
    rest = (wide - halves * _PI_HIGH - halves * _PI_LOW).to(F32)
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(13, 0, -2)]
    result = (rest * _polynomial(rest * rest, series)).at_least(-1.0).at_most(1.0)
    signed = (result.bits_as(I32) ^ (shifted.bits_as(I64).to(I32) << 31)).bits_as(F32)
    signed = x.equals(0).select(1.0, signed) if phase else signed
    return _or_library(x.call("llvm.fabs") < _LARGEST_ANGLE, signed, name, x)


@_in_float32("atan2")
def _atan2(y: Value, x: Value) -> Value:
    up, across = y.call("llvm.fabs"), x.call("llvm.fabs")
    is_steep = up > across
    slope = is_steep.select(across, up) / is_steep.select(up, across)
    slope = up.equals(across).select((up > 0).select(up.like(1.0), 0.0), slope)
    is_far = slope > math.tan(math.pi / 8)
    near = is_far.select((slope - 1.0) / (slope + 1.0), slope)
    angle = near * _polynomial(near * near, [(-1) ** (n // 2) / n for n in range(17, 0, -2)])
    angle = is_far.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (x.bits_as(I32) < 0).select(math.pi - angle, angle).call("llvm.copysign", y)


@_in_float32("fmod")
def _fmod(a: Value, b: Value) -> Value:
    """Exact: a quotient of 27 bits times a float32 fits in a float64."""
    dividend, divisor = a.to(F64), b.to(F64)
    quotient = (dividend / divisor).call("llvm.trunc")
    rest = (dividend - quotient * divisor).to(F32).call("llvm.copysign", a)
    is_exact = (quotient.call("llvm.fabs") < _LARGEST_EXACT_QUOTIENT) & rest.equals(rest)
    return _or_library(is_exact, rest, "fmod", a, b)


ELEMENTARY: dict[str, Function] = {
    **{
        name: _in_float32(name)(partial(_logarithm, base))
        for name, base in (("log", math.e), ("log2", 2), ("log10", 10))
    },
    **{name: _in_float32(name)(partial(_wave, name)) for name in ("sin", "cos")},
    "log1p": _log1p,
    "exp": _exp,
    "expm1": _expm1,
    "pow": _pow,
    "atan": lambda x: _atan2(x, x.like(1.0)),
    "atan2": _atan2,
    "fmod": _fmod,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}
