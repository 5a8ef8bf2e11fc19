"""Quantize and dequantize: per tensor, per axis and in blocks."""

from __future__ import annotations

from typing import Literal

import ml_dtypes

from qcompile.exporter.layers.precision import operand_as, widened
from qcompile.exporter.onnx import values
from qcompile.exporter.onnx.registry import MICROSOFT, Call, axis_of, translates
from qcompile.exporter.onnx.values import Value, node_of
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.graph import Node
from qcompile.ir.types import F16, F32, I32, U8, DType, expect, is_float, replaced

_FIRST_WITH_PRECISION = 23


def spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """So that it broadcasts against `x`."""
    if parameter.type.size == 1:
        return build.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        is_vector = sum(dim != 1 for dim in parameter.shape) == 1
        expect(is_vector, f"parameters of type {parameter.type} need a block size")
        return build.fitted(build.along(parameter, axis, x.rank), x.shape)
    expect(block_size > 0, "the block size must be positive")
    blocks = replaced(x.shape, axis, ceil_divide(x.shape[axis], block_size))
    parameter = build.fitted(parameter, blocks)
    if parameter.shape[axis] == 1:
        return parameter
    return build.take_slice(ops.Repeat(axis, block_size)(parameter), axis, 0, x.shape[axis])


def dequantized(codes: Value, scale: Node, zero: Value | None, dtype: DType = F32) -> Node:
    """The parameters broadcast against the codes."""
    steps, factor = values.numbers(codes), build.cast(scale, F32)
    offset = build.scalar(0, steps.dtype) if zero is None else values.numbers(zero)
    if is_float(steps.dtype):
        return build.cast(build.math("mul", build.math("sub", steps, offset), factor), dtype)
    op = ops.Dequantize(dtype, F32 if is_float(offset.dtype) else I32)
    return build.elementwise(op, steps, factor, offset)


def quantized(
    real: Node,
    scale: Node,
    zero: Value | None,
    dtype: DType | None = None,
    *,
    saturate: bool = True,
) -> Value:
    dtype = dtype or (U8 if zero is None else zero.dtype)
    real, scale = build.cast(real, F32), build.cast(scale, F32)
    if values.is_narrow_float(dtype):
        steps = build.math("div", real, scale)
        if zero is not None and dtype.name.startswith("float4"):  # a float8 zero point must be 0
            steps = build.math("add", steps, values.numbers(zero))
        return values.narrow_float(steps, dtype, saturate=saturate)
    info, storage = ml_dtypes.iinfo(dtype), values.storage_of(dtype)
    op = ops.Quantize(storage, int(info.min), int(info.max), ops.Rounding.DIVIDE)
    offset = build.scalar(0, storage) if zero is None else node_of(zero)
    return values.typed(build.elementwise(op, real, scale, offset), dtype)


def _parameters(
    x: Node, scale: Value, zero: Value | None, axis: int, block_size: int
) -> tuple[Node, Value | None]:
    def fitted(parameter: Node) -> Node:
        return spread(parameter, x, axis, block_size)

    return fitted(values.numbers(scale)), zero and values.moved(zero, fitted)


@translates("QuantizeLinear", narrow=True)
def quantize_linear(
    call: Call,
    x: Node,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1, 10, 16] = 0,  # the scale's, float32, float16 or bfloat16
    saturate: int = 1,
) -> Value:
    step, zero = _parameters(x, scale, zero, axis, block_size)
    working = values.dtype_of(precision) if precision else step.dtype
    if working == F16 and call.opset < _FIRST_WITH_PRECISION:
        working = F32  # as ONNX Runtime has it, where the standard names no precision
    if working.itemsize == 2:  # the quotient is taken in that precision
        x = build.cast(
            build.math("div", operand_as(x, working), operand_as(step, working)), working
        )
        step = build.scalar(1, F32)
    dtype = values.dtype_of(output_dtype) if output_dtype else None
    return quantized(x, step, zero, dtype, saturate=bool(saturate))


@translates("QuantizeLinear", MICROSOFT, narrow=True)
def quantize_in_float32(
    call: Call, x: Node, scale: Node, zero: Value | None = None, *, axis: int = 1
) -> Value:
    return quantized(x, *_parameters(x, scale, zero, axis, 0))


@translates("DequantizeLinear", narrow=True)
@translates("DequantizeLinear", MICROSOFT, narrow=True)
def dequantize_linear(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    step, zero = _parameters(node_of(x), scale, zero, axis, block_size)
    return dequantized(x, step, zero, values.dtype_of(output_dtype) if output_dtype else step.dtype)


@translates("DynamicQuantizeLinear")
def dynamic_quantize(call: Call, x: Node) -> list[Node]:
    real, axes = widened(x), range(x.rank)
    least = build.math("min", build.reshape(build.reduce("min", real, axes), ()), 0)
    most = build.math("max", build.reshape(build.reduce("max", real, axes), ()), 0)
    span = build.math("sub", most, least)
    scale = build.where(
        build.math("eq", span, 0), build.scalar(1, F32), build.math("div", span, 255)
    )
    zero = node_of(quantized(build.math("neg", least), scale, None))
    return [node_of(quantized(real, scale, zero)), scale, zero]
