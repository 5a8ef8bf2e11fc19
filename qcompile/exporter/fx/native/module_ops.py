"""The ops of native quantized modules, restated as dequantize, float op, quantize.

These run while the model is traced. The passes then turn them back into integer kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from qcompile import torch_private
from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers
from qcompile.exporter.fx.native.embeddings import TABLE_OPS
from qcompile.exporter.fx.native.packed_weights import (
    CONVOLUTIONS,
    PACKING_OPS,
    convolved,
    multiplied,
    unpacked,
)
from qcompile.exporter.fx.native.range_parameters import SMALLEST_SCALE, is_narrowed, like_fbgemm

Tensor = torch.Tensor


def _like(x: Tensor, real: Tensor, scale: Any, zero: Any, relu: bool = False) -> Tensor:
    return torch.quantize_per_tensor(real.relu() if relu else real, scale, zero, x.dtype)


def _linear(x: Tensor, packed: Any, scale: Any, zero: Any, *, relu: bool) -> Tensor:
    return _like(x, multiplied(x, packed), scale, zero, relu)


def _conv(x: Tensor, packed: Any, scale: Any, zero: Any, *, relu: bool) -> Tensor:
    return _like(x, convolved(x, packed), scale, zero, relu)


def _conv_add(
    x: Tensor, other: Tensor, packed: Any, scale: Any, zero: Any, *, relu: bool
) -> Tensor:
    return _like(x, convolved(x, packed) + other.dequantize(), scale, zero, relu)


def _conv_dynamic(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    """Eager rounds the result too, with the parameters that it chose for the operand."""
    extremes = markers.extreme(x, "min"), markers.extreme(x, "max")
    scale, zero = like_fbgemm(*extremes, 0, 127 if is_narrowed(reduce_range) else 255, False)
    codes = torch.quantize_per_tensor(x, scale, zero, torch.quint8)
    return _like(codes, convolved(codes, packed, pads_codes=True), scale, zero).dequantize()


def _linear_dynamic(x: Any, packed: Any, reduce_range: bool = False, *, relu: bool) -> Tensor:
    scale: Any
    zero: Any
    reduce_range = is_narrowed(reduce_range)
    top = 127 if reduce_range else 255
    least = markers.extreme(x, "min").clamp(max=0).double()
    most = markers.extreme(x, "max").clamp(min=0).double()
    exact = (most - least) / top
    scale = torch.where(exact.float() == 0, 0.1, exact).clamp(min=SMALLEST_SCALE)
    zero = (-least / torch.where(exact.float() == 0, 0.1, exact)).round().clamp(0, top)
    codes = torch.quantize_per_tensor(x, scale, zero.long(), torch.quint8)
    if reduce_range:
        codes = torch_private.native_from_codes(codes.int_repr().clamp(max=top), scale, zero.long())
    result = multiplied(codes, packed)
    return result.relu() if relu else result


def _linear_half(x: Tensor, packed: Any, *, relu: bool) -> Tensor:
    layer = unpacked(packed)
    result = F.linear(x, layer.weight, layer.bias)
    return result.relu() if relu else result


def _from_steps(x: Tensor, steps: Tensor, scale: Any, zero: Any, relu: bool) -> Tensor:
    """The vector kernels of add and mul round before they add the zero point."""
    codes = markers.codes_dtype(x.dtype)
    limits, one = torch.iinfo(codes), torch.ones(()) if isinstance(zero, Tensor) else 1.0
    result = torch.ops.quantized_decomposed.quantize_per_tensor(
        steps.relu() if relu else steps, one, zero, limits.min, limits.max, codes
    )
    return torch_private.native_from_codes(result, scale, zero)


def _inverse(scale: Any) -> Tensor:
    return 1 / torch.as_tensor(scale, dtype=torch.float32)


def _add(a: Tensor, b: Tensor, scale: float, zero: int, *, relu: bool) -> Tensor:
    def real(x: Any) -> Tensor:
        step = x.q_scale().float()
        return markers.fma(x.int_repr().float(), step, step * -x.q_zero_point().float())

    return _from_steps(a, (real(a) + real(b)) * _inverse(scale), scale, zero, relu)


def _mul(a: Any, b: Any, scale: float, zero: int, *, relu: bool) -> Tensor:
    left, right = (x.int_repr().float() - x.q_zero_point().float() for x in (a, b))
    factor = a.q_scale().float() * b.q_scale().float() * _inverse(scale)
    return _from_steps(a, left * right * factor, scale, zero, relu)


def _add_scalar(x: Any, number: float, *, relu: bool) -> Tensor:
    """Moves the zero point. If that would leave the range, the scale grows instead."""
    limits, scale = torch.iinfo(markers.codes_dtype(x.dtype)), x.q_scale()
    shift = (torch.tensor(number, dtype=torch.float64) / scale).round()
    moved = x.q_zero_point() - shift
    span = (limits.max - moved.clamp(max=limits.min) + (moved - limits.max).clamp(min=0)) / (
        limits.max - limits.min
    )
    zero = moved.clamp(limits.min, limits.max)
    steps = (x.int_repr().float() - moved.float()) * (scale.float() / (span * scale).float())
    codes = (
        (steps.round() + zero.float())
        .clamp(limits.min, limits.max)
        .to(markers.codes_dtype(x.dtype))
    )
    result = torch_private.native_from_codes(codes, span * scale, zero.long())
    return result.relu() if relu else result


def _mul_scalar(x: Any, number: float, *, relu: bool) -> Tensor:
    codes, scale, zero = x.int_repr(), x.q_scale() * abs(number), x.q_zero_point()
    if number < 0:
        ends = torch.iinfo(codes.dtype).min + torch.iinfo(codes.dtype).max
        codes, zero = ends - codes, ends - zero
    elif number == 0:
        codes, scale, zero = torch.zeros_like(codes), 1.0, 0
    result = torch_private.native_from_codes(codes, scale, zero)
    return result.relu() if relu else result


def _binary(
    tensors: Callable[..., Tensor],
    number: Callable[..., Tensor],
    a: Any,
    b: Any,
    *rest: Any,
    **named: Any,
) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        named = {{"zero_point": "zero"}.get(key, key): value for key, value in named.items()}
        return tensors(a, b, *rest, **named)
    return number(a, b, **named) if isinstance(a, Tensor) else number(b, a, **named)


def _cat(parts: list[Any], dim: int, scale: Any, zero_point: Any, *, relu: bool) -> Tensor:
    scale = parts[0].q_scale() if scale is None else scale
    zero = parts[0].q_zero_point() if zero_point is None else zero_point
    return _like(parts[0], torch.cat([x.dequantize() for x in parts], dim), scale, zero, relu)


def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    scale: Any,
    zero: Any,
    *,
    relu: bool,
) -> Tensor:
    return _like(
        x, F.batch_norm(x.dequantize(), mean, variance, weight, bias, eps=eps), scale, zero, relu
    )


def _layer_norm(
    x: Tensor,
    shape: Any,
    weight: Any,
    bias: Any,
    eps: float,
    output_scale: Any,
    output_zero_point: Any,
) -> Tensor:
    return _like(
        x, F.layer_norm(x.dequantize(), shape, weight, bias, eps), output_scale, output_zero_point
    )


def _group_norm(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, scale: Any, zero: Any
) -> Tensor:
    return _like(x, F.group_norm(x.dequantize(), groups, weight, bias, eps), scale, zero)


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float, scale: Any, zero: Any) -> Tensor:
    return _group_norm(x, x.shape[1], weight, bias, eps, scale, zero)


def _prelu(x: Any, weight: Any, scale: Any, zero: Any) -> Tensor:
    """Eager's slope for positive values is 1 as the weights' codes hold it, which may clip."""
    one: Any = _like(weight, torch.ones(()), weight.q_scale(), weight.q_zero_point())
    steps, rising, falling = (
        each.int_repr().float() - each.q_zero_point().float() for each in (x, one, weight)
    )
    falling = falling.reshape([-1] + [1] * (x.dim() - 2))
    factor = x.q_scale().float() * weight.q_scale().float() * _inverse(scale)
    return _from_steps(
        x, steps * torch.where(steps > 0, rising, falling) * factor, scale, zero, False
    )


def _elu(
    x: Tensor, output_scale: Any, output_zero_point: Any, *factors: float, **named: float
) -> Tensor:
    real = torch.ops.aten.elu(x.dequantize(), *factors, **named)
    return _like(x, real, output_scale, output_zero_point)


def _threshold(x: Any, threshold: float, value: float, inplace: bool = False) -> Tensor:
    real = x.dequantize()
    result = _like(x, torch.where(real > threshold, real, value), x.q_scale(), x.q_zero_point())
    return x.copy_(result) if inplace else result


def _fixed(function: Callable[[Tensor], Tensor], scale: float, zero: int) -> Callable[..., Tensor]:
    """An activation whose result has parameters of its own. `zero` is that for unsigned codes."""

    def apply(x: Tensor, inplace: bool = False) -> Tensor:
        codes = markers.codes_dtype(x.dtype)
        if codes == torch.int32:
            raise UnsupportedError(f"{function.__name__} is not supported on qint32 tensors")
        result = _like(x, function(x.dequantize()), scale, zero + torch.iinfo(codes).min)
        return x.copy_(result) if inplace else result

    return apply


def _same(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Any, *args: Any, inplace: bool = False, out: Any = None, **kwargs: Any) -> Tensor:
        real, out = function(x.dequantize(), *args, **kwargs), x if inplace else out
        if out is None:  # a new tensor's scale is rounded to float32
            return _like(x, real, x.q_scale().float(), x.q_zero_point())
        return out.copy_(_like(out, real, out.q_scale(), out.q_zero_point()))

    return apply


_WITH_RELU: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    **dict.fromkeys(CONVOLUTIONS, _conv),
    "conv2d_add": _conv_add,
    "add": partial(_binary, _add, _add_scalar),
    "mul": partial(_binary, _mul, _mul_scalar),
    "add_scalar": _add_scalar,
    "mul_scalar": _mul_scalar,
    "cat": _cat,
    **dict.fromkeys(["batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"], _batch_norm),
}
# By name in `torch.ops.quantized`.
MODULE_OPS: dict[str, Callable[..., Tensor]] = {
    **TABLE_OPS,
    **PACKING_OPS,
    **{name: partial(op, relu=False) for name, op in _WITH_RELU.items()},
    **{f"{name}_relu": partial(op, relu=True) for name, op in _WITH_RELU.items()},
    "linear_dynamic": partial(_linear_dynamic, relu=False),
    "linear_relu_dynamic": partial(_linear_dynamic, relu=True),
    "linear_dynamic_fp16": partial(_linear_half, relu=False),
    "linear_relu_dynamic_fp16": partial(_linear_half, relu=True),
    **{f"{name}_dynamic": _conv_dynamic for name in CONVOLUTIONS},
    "linear_tanh": lambda x, packed, scale, zero: _like(
        x, multiplied(x, packed).tanh(), scale, zero
    ),
    "linear_leaky_relu": lambda x, packed, scale, zero, slope: _like(
        x, F.leaky_relu(multiplied(x, packed), slope), scale, zero
    ),
    "layer_norm": _layer_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "matmul": lambda a, b, scale, zero_point: _like(
        a, a.dequantize() @ b.dequantize(), scale, zero_point
    ),
    "softmax": lambda x, dim, scale, zero: _like(x, x.dequantize().softmax(dim), scale, zero),
    "hardswish": lambda x, scale, zero: _like(x, F.hardswish(x.dequantize()), scale, zero),
    "sigmoid": lambda x, scale, zero: _like(x, x.dequantize().sigmoid(), scale, zero),
    "elu": _elu,
    "celu": lambda x, scale, zero, alpha=1.0: _elu(x, scale, zero, alpha, 1.0, 1 / alpha),
    "prelu": _prelu,
    "threshold": _threshold,
    "dropout": lambda x, scale, zero, p=0.5, training=False: F.dropout(x, p, training),
    "clamp": torch.clamp,
    "max_pool1d": F.max_pool1d,
    "max_pool2d": F.max_pool2d,
    "leaky_relu": lambda x, slope, _, scale, zero: _like(
        x, F.leaky_relu(x.dequantize(), slope), scale, zero
    ),
    "relu6": lambda x, inplace=False: F.relu6(x, inplace),
}
# Ordinary functions, when their operand is a native tensor.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": _fixed(torch.sigmoid, 1 / 256, 0),
    "hardsigmoid": _fixed(F.hardsigmoid, 1 / 256, 0),
    "tanh": _fixed(torch.tanh, 1 / 128, 128),
    "gelu": _same(F.gelu),
    "leaky_relu": _same(F.leaky_relu),
    "leaky_relu_": partial(_same(F.leaky_relu), inplace=True),
    "prelu": lambda x, weight: _prelu(x, weight, x.q_scale(), x.q_zero_point()),
    **dict.fromkeys(["threshold", "_threshold"], _threshold),
    "quantized_batch_norm": partial(_batch_norm, relu=False),
    **{f"quantized_max_pool{n}d": getattr(F, f"max_pool{n}d") for n in (1, 2, 3)},
}
