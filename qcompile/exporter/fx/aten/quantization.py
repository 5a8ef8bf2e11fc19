"""Quantize and dequantize: the decomposed ops of PT2E, and those of native tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten.reductions import extreme, results
from qcompile.exporter.fx.markers import codes_dtype
from qcompile.exporter.fx.native.value import Native, Value, native_from
from qcompile.exporter.fx.registry import Call, axis_of, translates
from qcompile.exporter.fx.tensors import TORCH_DTYPES, dtype_of
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, F64, I8, I32, I64, U8, DType, is_float, is_integer, limits

Parameter = Node | build.Number


def _scalar(value: Parameter, dtype: DType) -> Node:
    if isinstance(value, Node):
        return build.cast(build.reshape(value, ()), dtype)
    return build.scalar(value, dtype)


def _promote(a: DType, b: DType) -> DType:
    return dtype_of(torch.promote_types(TORCH_DTYPES[a], TORCH_DTYPES[b]))


def _quantize(
    call: Call, real: Node, scale: Node, zero: Node, low: Parameter, high: Parameter
) -> Node:
    dtype = call.dtype
    if not is_integer(dtype):
        raise UnsupportedError(f"codes of dtype {dtype.name} are not supported")
    if isinstance(low, int) and isinstance(high, int):
        return ops.Quantize(dtype, low, high, ops.Rounding.MULTIPLY)(real, scale, zero)
    codes = ops.Quantize(dtype, *limits(dtype), ops.Rounding.MULTIPLY)(real, scale, zero)
    return build.math("min", build.math("max", codes, _scalar(low, dtype)), _scalar(high, dtype))


@translates("quantized_decomposed::quantize_per_tensor", ignores="dtype")
def quantize_per_tensor(
    call: Call,
    x: Node,
    scale: Parameter,
    zero: Parameter,
    low: Parameter,
    high: Parameter,
    dtype: Any,
) -> Node:
    zero_dtype = zero.dtype if isinstance(zero, Node) and is_float(zero.dtype) else I64
    return _quantize(
        call, build.cast(x, F32), _scalar(scale, F64), _scalar(zero, zero_dtype), low, high
    )


@translates(
    "quantized_decomposed::dequantize_per_tensor", ignores="quant_min quant_max dtype out_dtype"
)
def dequantize_per_tensor(
    call: Call, x: Node, scale: Parameter, zero: Parameter, *_: Any, **__: Any
) -> Node:
    zero_dtype = zero.dtype if isinstance(zero, Node) and is_float(zero.dtype) else I64
    op = ops.Dequantize(call.dtype, call.dtype)
    return op(x, _scalar(scale, F64 if call.dtype == F64 else F32), _scalar(zero, zero_dtype))


def _per_channel(parameter: Node, axis: int, x: Node) -> Node:
    return build.fitted(build.along(parameter, axis_of(axis, x.rank), x.rank), x.shape)


def _require_wide(scales: Node) -> None:
    if scales.dtype not in (F32, F64):
        raise UnsupportedError(f"scales must be float32 or float64, not {scales.dtype.name}")


@translates("quantized_decomposed::quantize_per_channel", ignores="dtype")
def quantize_per_channel(
    call: Call, x: Node, scales: Node, zeros: Node, axis: int, low: int, high: int, dtype: Any
) -> Node:
    _require_wide(scales)
    scales, zeros = (_per_channel(p, axis, x) for p in (scales, zeros))
    return _quantize(call, build.cast(x, scales.dtype), scales, zeros, low, high)


@translates(
    "quantized_decomposed::dequantize_per_channel", ignores="quant_min quant_max dtype out_dtype"
)
def dequantize_per_channel(
    call: Call, x: Node, scales: Node, zeros: Node | None, axis: int, *_: Any, **__: Any
) -> Node:
    _require_wide(scales)
    zero = build.scalar(0, x.dtype) if zeros is None else _per_channel(zeros, axis, x)
    difference = x.dtype if zero.dtype == x.dtype else _promote(x.dtype, zero.dtype)
    return ops.Dequantize(call.dtype, difference)(x, _per_channel(scales, axis, x), zero)


def _checked(native: Native) -> Native:
    """Eager refuses a zero point that is not a code."""
    low, high = limits(native.codes.dtype)
    known = build.value_of(native.zero)
    if (
        known is not None
        and not is_float(known.dtype)
        and not np.all((low <= known) & (known <= high))
    ):
        raise UnsupportedError(f"the zero point must lie in [{low}, {high}]")
    return native


@translates("qcompile::quantize")
def quantize_native(
    call: Call, x: Node, scale: Node, zero: Node, axis: int | None, dtype: torch.dtype
) -> Native:
    empty = _checked(native_from(build.full(x.shape, 0, dtype_of(dtype)), scale, zero, axis))
    return empty.with_codes(empty.encode(x))


@translates("quantize_per_tensor.default quantize_per_tensor.tensor_qparams")
def quantize_native_per_tensor(
    call: Call, x: Node, scale: Parameter, zero: Parameter, dtype: torch.dtype
) -> Native:
    return quantize_native(
        call, x, _scalar(scale, F64), _scalar(zero, I64), None, codes_dtype(dtype)
    )


@translates("qcompile::native")
def native(call: Call, codes: Node, scale: Node, zero: Node, axis: int | None) -> Native:
    return native_from(codes, scale, zero, axis)


@translates("dequantize.self qcompile::dequantize", native=True)
def dequantize_native(call: Call, x: Value) -> Node:
    return x.dequantized() if isinstance(x, Native) else build.cast(x, call.dtype)


@translates("int_repr qcompile::codes", plain=False, native=True, ignores="dtype")
def codes(call: Call, x: Native, *_: Any) -> Node:
    return x.codes


@translates("qcompile::parameters", plain=False, native=True, ignores="floats")
def parameters(call: Call, x: Native, axis: int | None, *_: Any) -> tuple[Node, Node]:
    if x.axis != axis:
        raise UnsupportedError(f"the tensor's parameters are {x.scheme.replace('_', '-')}")
    return x.vectors()


@translates("quantized_decomposed::choose_qparams quantized_decomposed::choose_qparams_symmetric")
def choose_parameters(
    call: Call, x: Node, low: int, high: int, epsilon: float, dtype: torch.dtype
) -> list[Node]:
    """Dynamic quantization. As in eager, the scale is worked out in the precision of `x`."""

    def rounded(value: Node) -> Node:
        return build.cast(build.cast(value, x.dtype), F32)

    flat = build.flatten(build.cast(x, F32))
    least = build.math("min", extreme(call, "min", flat, [0]), 0)
    most = build.math("max", extreme(call, "max", flat, [0]), 0)
    if call.name.endswith("symmetric"):
        reach = build.math("max", build.math("neg", least), most)
        scale = build.math("max", rounded(build.math("div", reach, (high - low) / 2)), epsilon)
        return results(call, scale, build.scalar(128 if dtype == torch.uint8 else 0, I64))
    span = rounded(build.math("sub", most, least))
    scale = build.math("max", rounded(build.math("div", span, high - low)), epsilon)
    zero = build.math(
        "sub", low, build.cast(build.math("round", build.math("div", least, scale)), I64)
    )
    return results(call, scale, build.math("min", build.math("max", zero, low), high))


@translates("qcompile::fma")
def fused_multiply_add(call: Call, a: Node, b: Node, c: Node) -> Node:
    call.eager_faults.append("eager's native add rounds the end of a tensor by another formula")
    return build.math("fma", a, b, c)


@translates("qcompile::scaled_codes")
def scaled_codes(call: Call, codes: Node, scale: Node, bias: Node, misread: bool) -> Node:
    if misread:
        call.eager_faults.append("eager reads this table with the wrong number of bits")
    return build.math("fma", codes, scale, bias)


def _fake_quantized(call: Call, x: Node, scale: Node, zero: Node, low: int, high: int) -> Any:
    if x.dtype == F64 or is_float(zero.dtype):
        raise UnsupportedError("float64 values and float zero points are not supported")
    dtype = next(
        each for each in (U8, I8, I32) if limits(each)[0] <= low and high <= limits(each)[1]
    )
    real, zero = build.cast(x, F32), build.cast(zero, I64)
    # NaN takes the lowest code here, as minus infinity does.
    numbers = (
        build.where(build.math("eq", real, real), real, build.scalar(-np.inf, F32)) if low else real
    )
    codes = ops.Quantize(dtype, low, high, ops.Rounding.MULTIPLY)(numbers, scale, zero)
    result = ops.Dequantize(x.dtype, I64)(codes, scale, zero)
    if not isinstance(call.result, list | tuple):
        return result
    free = ops.Quantize(I32, *limits(I32), ops.Rounding.MULTIPLY)(real, scale, zero)
    return [result, build.math("eq", free, build.cast(codes, I32))]


@translates("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask")
def fake_quantize(
    call: Call, x: Node, scale: Parameter, zero: Parameter, low: int, high: int
) -> Any:
    return _fake_quantized(call, x, _scalar(scale, F32), _scalar(zero, I64), low, high)


@translates("fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(
    call: Call, x: Node, scales: Node, zeros: Node, axis: int, low: int, high: int
) -> Any:
    scale, zero = (_per_channel(p, axis, x) for p in (build.cast(scales, F32), zeros))
    return _fake_quantized(call, x, scale, zero, low, high)
