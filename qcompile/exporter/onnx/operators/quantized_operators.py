"""Ops that take codes with their parameters: each is a dequantize, a float op and a quantize."""

from __future__ import annotations

from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.statistics import mean_of
from qcompile.exporter.onnx.operators import elementwise, pooling, products, reductions
from qcompile.exporter.onnx.operators.geometry import from_image
from qcompile.exporter.onnx.operators.products import per_column, per_output, per_row
from qcompile.exporter.onnx.operators.quantization import dequantized, dynamic_quantize, quantized
from qcompile.exporter.onnx.registry import MICROSOFT, Call, Translator, axis_of, translates
from qcompile.exporter.onnx.values import Value
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Shape
from qcompile.ir.types import F32, expect

Zero = Node | None
_SINGLE = ((), (1,))


def real_of(codes: Node, scale: Node, zero: Zero) -> Node:
    return dequantized(codes, per_column(scale), zero and per_column(zero))


def _codes_like(model: Node, real: Node, scale: Node, zero: Zero) -> Value:
    return quantized(real, per_column(scale), zero and per_column(zero), (zero or model).dtype)


def _rows(codes: Node, scale: Node, zero: Zero) -> Node:
    return dequantized(codes, per_row(scale), zero and per_row(zero))


def _with_integer_bias(sums: Node, bias: Node | None, a_scale: Node, b_scale: Node) -> Node:
    if bias is None:
        return sums
    step = build.math("mul", *(build.cast(per_column(s), F32) for s in (a_scale, b_scale)))
    return build.math("add", sums, dequantized(bias, step, None))


@translates("QLinearMatMul")
def matmul(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Zero,
    b: Node,
    b_scale: Node,
    b_zero: Zero,
    scale: Node,
    zero: Zero,
) -> Value:
    sums = products.matrix_product(_rows(a, a_scale, a_zero), real_of(b, b_scale, b_zero))
    return quantized(sums, per_row(scale), zero and per_row(zero))


@translates("QGemm", MICROSOFT)
def gemm(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Zero,
    b: Node,
    b_scale: Node,
    b_zero: Zero = None,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    expect((scale is None) == (zero is None), "the result needs both parameters, or neither")
    left = real_of(products.transposed(a, transA), a_scale, a_zero)
    sums = products.matrix_product(left, real_of(products.transposed(b, transB), b_scale, b_zero))
    real = products.scaled(_with_integer_bias(sums, bias, a_scale, b_scale), alpha)
    return real if scale is None else _codes_like(a, real, scale, zero)


@translates("MatMulIntegerToFloat", MICROSOFT)
def matmul_to_float(
    call: Call,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Node | None = None,
) -> Node:
    dtype = a_scale.dtype
    # Each scale broadcasts against the result, and ONNX Runtime's fusion may swap them.
    if _varies(a_scale, -1) or _varies(b_scale, -2):
        a_scale, b_scale = b_scale, a_scale
    is_plain = a_scale.shape in _SINGLE and b_scale.shape in _column_shapes(b)
    if _varies(a_scale, -1) or _varies(b_scale, -2) or (1 in (a.rank, b.rank) and not is_plain):
        raise UnsupportedError(f"scales of {a_scale.type} and {b_scale.type} are not supported")
    if bias is not None and not is_plain:  # ONNX Runtime would scale the bias too
        raise UnsupportedError("a bias needs one scale, or one for each column of the weights")
    a_step, b_step = (build.cast(x, F32) for x in (a_scale, b_scale))
    sums = products.matrix_product(_rows(a, a_step, a_zero), real_of(b, b_step, b_zero))
    return build.cast(products.with_bias(sums, bias), dtype)


def _varies(scale: Node, axis: int) -> bool:
    return scale.rank >= -axis and scale.shape[axis] != 1


def _column_shapes(b: Node) -> list[Shape]:
    """Those of a scale for all of the weights, or for each of their columns."""
    each = [(*b.shape[:-2], 1, b.shape[-1])] * (b.rank > 1)
    return [*_SINGLE, *each, *[b.shape[1:]] * (b.rank == 2)]


@translates("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_matmul(
    call: Call, a: Node, b: Node, b_scale: Node, b_zero: Zero = None, bias: Node | None = None
) -> Node:
    codes, scale, zero = dynamic_quantize(call, a)
    return matmul_to_float(call, codes, b, scale, b_scale, zero, b_zero, bias)


@translates("QLinearConv")
@translates("QLinearConv", MICROSOFT)
def convolution(
    call: Call,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weight: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    **attributes: Any,
) -> Value:
    factors = dequantized(weight, per_output(w_scale, weight), per_output(w_zero, weight))
    sums = products.convolved(
        call,
        x,
        build.reshape(x_zero, ()),
        lambda codes: real_of(codes, x_scale, x_zero),
        factors,
        **attributes,
    )
    real = _with_integer_bias(sums, bias, x_scale, w_scale)
    return _codes_like(x, from_image(real, x.rank, attributes.get("channels_last", 0)), scale, zero)


@translates("QLinearAdd QLinearMul", MICROSOFT)
def binary(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Zero,
    b: Node,
    b_scale: Node,
    b_zero: Zero,
    scale: Node,
    zero: Zero = None,
) -> Value:
    function = call.name.removeprefix("QLinear").lower()
    return _codes_like(
        a,
        build.math(function, real_of(a, a_scale, a_zero), real_of(b, b_scale, b_zero)),
        scale,
        zero,
    )


def _sigmoid(call: Call, x: Node) -> Node:
    return build.math("sigmoid", x)


def _softmax(call: Call, x: Node, *, opset: int, axis: int = -1) -> Node:
    return reductions.softmax_in_opset(call, x, axis, opset)


def _mean(call: Call, x: Node, *, axes: list[int], keepdims: int = 1) -> Node:
    chosen = [axis_of(axis, x.rank) for axis in axes]
    return reductions.without(mean_of(x, chosen), chosen, keepdims)


_UNARY: dict[str, Translator] = {
    "QLinearAveragePool": pooling.average_pool,
    "QLinearGlobalAveragePool": pooling.global_pool,
    "QLinearLeakyRelu": elementwise.leaky_relu,
    "QLinearReduceMean": _mean,
    "QLinearSigmoid": _sigmoid,
    "QLinearSoftmax": _softmax,
}


@translates(" ".join(_UNARY), MICROSOFT)
def unary(
    call: Call,
    x: Node,
    x_scale: Node,
    x_zero: Zero,
    scale: Node,
    zero: Zero = None,
    **attributes: Any,
) -> Value:
    return _codes_like(
        x, _UNARY[call.name](call, real_of(x, x_scale, x_zero), **attributes), scale, zero
    )


@translates("QLinearConcat", MICROSOFT)
def concat(call: Call, scale: Node, zero: Node, *triples: Node, axis: int) -> Value:
    parts = [real_of(*triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return _codes_like(zero, build.concat(parts, axis_of(axis, parts[0].rank)), scale, zero)


@translates("QLinearWhere", MICROSOFT)
def where(call: Call, mask: Node, *operands: Node) -> Value:
    real = build.where(mask, real_of(*operands[:3]), real_of(*operands[3:6]))
    return _codes_like(operands[0], real, *operands[6:])
