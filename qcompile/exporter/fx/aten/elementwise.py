"""Arithmetic, comparisons and activations, with torch's type promotion spelled out."""

from __future__ import annotations

from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.native.value import Native, Value
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.layers import elementary
from qcompile.exporter.layers.precision import operand_as, working_dtype
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL, F32, DType, is_float

Operand = Node | build.Number
_RENAMED = {
    "maximum": "max",
    "minimum": "min",
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
    "__lshift__": "shift_left",
    "__rshift__": "shift_right",
}


def _promoted(call: Call) -> DType:
    like: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0}
    plain = (like.get(type(x), x) for x in call.examples[:2])
    return dtype_of(torch.result_type(*plain))


def _factor(value: Operand, dtype: DType) -> Node:
    """Torch multiplies and divides 16-bit floats by a scalar that it has not rounded to 16 bits."""
    is_scalar = not isinstance(value, Node) or value.type.size == 1
    return operand_as(value, working_dtype(dtype) if is_scalar and is_float(dtype) else dtype)


def _apply(call: Call, function: str, *operands: Operand) -> Node:
    return build.cast(
        build.math(function, *(operand_as(x, call.dtype) for x in operands)), call.dtype
    )


@translates("add.Tensor add.Scalar sub.Tensor sub.Scalar rsub")
def add(call: Call, a: Operand, b: Operand, alpha: build.Number = 1) -> Node:
    dtype = _promoted(call)
    left, right = (operand_as(x, dtype) for x in ((b, a) if call.name == "rsub" else (a, b)))
    if alpha == 1:
        return build.cast(build.math("add" if call.name == "add" else "sub", left, right), dtype)
    factor = operand_as(alpha if call.name == "add" else -alpha, dtype)
    if is_float(dtype):
        return build.cast(build.math("fma", right, factor, left), dtype)
    return build.cast(build.math("add", left, build.math("mul", right, factor)), dtype)


@translates("mul.Tensor mul.Scalar")
def mul(call: Call, a: Operand, b: Operand) -> Node:
    dtype = _promoted(call)
    return build.cast(build.math("mul", operand_as(a, dtype), _factor(b, dtype)), dtype)


@translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode floor_divide remainder")
def div(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    dtype = _promoted(call)
    mode = {"floor_divide": "floor", "remainder": "mod"}.get(call.name, rounding_mode)
    if mode is None or (mode == "trunc" and is_float(dtype)):
        dtype = dtype if is_float(dtype) else call.dtype
        quotient = build.math("div", operand_as(a, dtype), _factor(b, dtype))
        return build.cast(build.math("trunc", quotient) if mode else quotient, dtype)
    divisor = operand_as(b, dtype)
    if is_float(dtype):
        rule = elementary.float_remainder if mode == "mod" else elementary.float_floor_quotient
        divisor = divisor if mode == "mod" else _factor(b, dtype)
        return build.cast(rule(operand_as(a, dtype), divisor), dtype)
    if isinstance(b, Node | int):
        known = build.value_of(b if isinstance(b, Node) else divisor)
        if known is None or not known.all():
            divisor = elementary.nonzero_divisor(divisor)
    else:
        assert not isinstance(b, float)
        call.sizes.require(b - 1, f"{b} > 0")
    return build.math("mod" if mode == "mod" else f"{mode}_div", operand_as(a, dtype), divisor)


@translates("fmod")
def truncated_remainder(call: Call, a: Operand, b: Operand) -> Node:
    if is_float(call.dtype):
        return _apply(call, "fmod", a, b)
    multiple = build.math("mul", div(call, a, b, rounding_mode="trunc"), operand_as(b, call.dtype))
    return build.math("sub", operand_as(a, call.dtype), multiple)


@translates("eq ne lt le gt ge")
def compare(call: Call, a: Operand, b: Operand) -> Node:
    left, right = (operand_as(x, _promoted(call)) for x in (a, b))
    if call.name in ("gt", "ge"):
        return build.math(call.name.replace("g", "l"), right, left)
    return build.math(call.name, left, right)


@translates("bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__")
def bitwise(call: Call, *operands: Operand) -> Node:
    nodes = (build.cast(operand_as(x, call.dtype), call.dtype) for x in operands)
    return build.math(call.name.removeprefix("bitwise").strip("_"), *nodes)


@translates("logical_and logical_or logical_xor logical_not")
def logical(call: Call, *operands: Node) -> Node:
    return build.math(call.name.removeprefix("logical_"), *(build.cast(x, BOOL) for x in operands))


@translates(
    "abs neg sqrt exp expm1 log log1p sin cos tanh erf sigmoid silu maximum minimum max.other "
    "log2 log10 atan atan2 min.other bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
)
def function(call: Call, *operands: Operand) -> Node:
    name = call.op.overloadpacket.__name__
    return _apply(call, _RENAMED.get(name, name), *operands)


@translates(" ".join(elementary.COMPOSED))
def composed(call: Call, *operands: Operand) -> Node:
    wide = (operand_as(x, call.dtype) for x in operands)
    return build.cast(elementary.COMPOSED[call.name](*wide), call.dtype)


@translates("sign")
def sign(call: Call, x: Node) -> Node:
    return build.cast(elementary.sign(operand_as(x, x.dtype)), x.dtype)


@translates("signbit")
def sign_bit(call: Call, x: Node) -> Node:
    return elementary.has_sign_bit(operand_as(x, x.dtype))


@translates("copysign")
def copy_sign(call: Call, a: Operand, b: Operand) -> Node:
    wide = (operand_as(x, call.dtype) for x in (a, b))
    return build.cast(elementary.with_sign_of(*wide), call.dtype)


@translates("fmax fmin")
def extreme_number(call: Call, a: Node, b: Node) -> Node:
    """NaN loses to any number."""
    a, b = (operand_as(x, call.dtype) for x in (a, b))
    a, b = (build.where(build.math("ne", x, x), y, x) for x, y in ((a, b), (b, a)))
    return build.cast(build.math(call.name[1:], a, b), call.dtype)


@translates("round.decimals")
def round_to_decimals(call: Call, x: Node, *, decimals: int) -> Node:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    steps = build.math(there, operand_as(x, x.dtype), 10.0 ** abs(decimals))
    return build.cast(build.math(back, build.math("round", steps), 10.0 ** abs(decimals)), x.dtype)


@translates("round.default floor ceil trunc")
def rounding(call: Call, x: Node) -> Node:
    return _apply(call, call.name, x) if is_float(x.dtype) else x


@translates("gelu")
def gelu(call: Call, x: Node, *, approximate: str = "none") -> Node:
    return _apply(call, "gelu" if approximate == "none" else "gelu_tanh", x)


@translates("reciprocal rsqrt")
def reciprocal(call: Call, x: Node) -> Node:
    x = operand_as(x, call.dtype)
    x = build.math("sqrt", x) if call.name == "rsqrt" else x
    return build.cast(build.math("div", 1, x), call.dtype)


@translates("pow")
def power(call: Call, base: Operand, exponent: Operand) -> Node:
    x = operand_as(base, call.dtype)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        result = x
        for _ in range(int(exponent) - 1):
            result = build.math("mul", result, x)
        return build.cast(result, call.dtype)
    if not is_float(call.dtype):
        return build.cast(elementary.integer_power(x, operand_as(exponent, call.dtype)), call.dtype)
    return _apply(call, "sqrt", x) if exponent == 0.5 else _apply(call, "pow", x, exponent)


@translates("isnan")
def isnan(call: Call, x: Node) -> Node:
    x = operand_as(x, x.dtype)
    return build.math("ne", x, x)


@translates("clamp clamp_min clamp_max hardtanh relu relu6", native=True)
def clamp(call: Call, x: Value, *given: Operand | None) -> Value:
    defaults = {"hardtanh": (-1, 1), "relu": (0, None), "relu6": (0, 6)}.get(
        call.name, (None, None)
    )
    given = (None, *given) if call.name == "clamp_max" else given
    low, high = [*given, *defaults[len(given) :]][:2]
    if isinstance(x, Native):  # on the codes, between the codes of the limits
        result = x.codes
        for name, limit in (("max", low), ("min", high)):
            if isinstance(limit, Native):
                raise UnsupportedError("the limits of a clamp cannot be quantized tensors")
            if limit is not None:
                result = build.math(name, result, x.encode(operand_as(limit, F32), fused=False))
        return x.with_codes(result)
    result = operand_as(x, call.dtype)
    for name, limit in (("max", low), ("min", high)):
        if limit is not None:
            result = build.math(name, result, operand_as(limit, call.dtype))
    return build.cast(result, call.dtype)


@translates(
    "_to_copy to type_as prims::convert_element_type quantized_decomposed::convert_element_type",
    ignores="dtype other copy",
)
def convert(call: Call, x: Node, *_: Any, **__: Any) -> Node:
    if call.result.is_cpu and not call.examples[0].is_cpu:
        raise UnsupportedError("a compiled model does not copy tensors back from the GPU")
    return build.cast(x, call.dtype)


@translates("dropout feature_dropout", native=True)
def dropout(call: Call, x: Value, probability: float, train: bool) -> Value:
    if train and probability:
        raise UnsupportedError("dropout is random in training mode; call model.eval() first")
    return x
