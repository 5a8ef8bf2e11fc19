"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.registry import Call, static, translates
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import F32, F64, I32, is_float


def _single(x: Node) -> Node:
    if not is_float(x.dtype) or x.dtype == F64:
        raise UnsupportedError(f"products of {x.dtype.name} tensors are not supported")
    return build.cast(x, F32)


def matmul_of(a: Node, b: Node) -> Node:
    """For operands of rank two or more, whose leading axes broadcast."""
    rows, depth, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    batch = build.common_shape([build.full(x.shape[:-2], 0, x.dtype) for x in (a, b)])
    if product(b.shape[:-2]) == 1:
        flat = build.reshape(a, (product(a.shape[:-1]), depth)), build.reshape(b, (depth, columns))
    else:
        a, b = (
            build.broadcast(a, (*batch, rows, depth)),
            build.broadcast(b, (*batch, depth, columns)),
        )
        flat = (
            build.reshape(a, (product(batch), rows, depth)),
            build.reshape(b, (product(batch), depth, columns)),
        )
    return build.reshape(ops.MatMul()(*flat), (*batch, rows, columns))


def _product(call: Call, a: Node, b: Node) -> Node:
    a = build.along(a, 1, 2) if a.rank == 1 else a
    b = build.along(b, 0, 2) if b.rank == 1 else b
    return build.reshape(matmul_of(_single(a), _single(b)), call.shape)


def _with_bias(call: Call, sums: Node, bias: Node | None) -> Node:
    return build.cast(sums if bias is None else build.math("add", sums, _single(bias)), call.dtype)


@translates("matmul.default mm.default bmm.default mv.default dot.default")
def matmul(call: Call, a: Node, b: Node) -> Node:
    return _with_bias(call, _product(call, a, b), None)


@translates("_int_mm.default")
def integer_matmul(call: Call, a: Node, b: Node) -> Node:
    return build.cast(matmul_of(a, b), I32)


@translates("linear.default")
def linear(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    return _with_bias(
        call, _product(call, x, build.permute(weight, range(weight.rank)[::-1])), bias
    )


@translates("addmm.default baddbmm.default")
def addmm(call: Call, bias: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    sums = _product(call, a, b)
    sums = sums if alpha == 1 else build.math("mul", sums, alpha)
    scaled = bias if beta == 1 else build.math("mul", _single(bias), beta)
    return _with_bias(call, sums, scaled if beta else None)


def as_pair(values: Sequence[Dim], spatial: int, unit: int) -> tuple[int, int]:
    """For height and width. A 1-d op is a 2-d one of height one."""
    first, last = (static(values[at], "a window's geometry") for at in (0, -1))
    return (unit if spatial == 1 else first), last


def zero_padded(x: Node, before: Sequence[Dim], after: Sequence[Dim], first_axis: int = 1) -> Node:
    for axis, widths in enumerate(zip(before, after, strict=True), first_axis):
        x = build.pad_with(x, axis, *widths, build.scalar(0, x.dtype))
    return x


@translates("convolution.default _convolution.default")
def convolution(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[Dim],
    padding: Sequence[Dim] | str,
    dilation: Sequence[Dim],
    transposed: bool,
    output_padding: Any,
    groups: Dim,
    *_: Any,
) -> Node:
    spatial = weight.rank - 2
    if spatial > 2:
        raise UnsupportedError("only 1-d and 2-d convolutions are supported")
    is_batched, ones = x.rank == weight.rank, (1,) * (2 - spatial)
    *batch, channels = x.shape[:-spatial]
    image = build.to_channels_last(
        build.reshape(_single(x), (*(batch or [1]), channels, *x.shape[-spatial:]))
    )
    image = build.reshape(image, (image.shape[0], *ones, *image.shape[1:]))
    weight = build.reshape(_single(weight), (*weight.shape[:2], *ones, *weight.shape[2:]))
    strides, dilations = as_pair(stride, spatial, 1), as_pair(dilation, spatial, 1)
    size, count = (*ones, *call.shape[-spatial:]), static(groups, "the number of groups")
    if isinstance(padding, str):
        totals = [
            d * (static(k, "a kernel size") - 1) * (padding == "same")
            for d, k in zip(dilations, weight.shape[2:], strict=True)
        ]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        before = after = list(as_pair(padding, spatial, 0))
    if transposed:
        sums = _transposed(image, weight, bias, strides, dilations, before, size, count)
        bias = None
    else:
        op = ops.Convolution(strides, dilations, count)
        sums = op(zero_padded(image, before, after), build.permute(weight, (2, 3, 1, 0)))
    shape = call.shape if is_batched else (1, *call.shape)
    result = build.reshape(_with_bias(call, sums, bias), (shape[0], *shape[2:], shape[1]))
    return build.reshape(build.to_channels_first(result), call.shape)


def _transposed(
    image: Node,
    weight: Node,
    bias: Node | None,
    strides: tuple[int, int],
    dilations: tuple[int, int],
    padding: Sequence[int],
    size: Sequence[Dim],
    groups: int,
) -> Node:
    """One plain convolution gives every phase of the stride, so nothing is multiplied by
    inserted zeros.
    """
    inputs, outputs, *kernel = (static(dim, "a weight's size") for dim in weight.shape)
    taps = []
    for axis, (length, stride, dilation) in enumerate(
        zip(kernel, strides, dilations, strict=True), 2
    ):
        shape = weight.shape
        spaced = zero_padded(
            build.reshape(weight, (*shape[: axis + 1], 1, *shape[axis + 1 :])),
            [0],
            [dilation - 1],
            axis + 1,
        )
        taps.append(-(-(dilation * (length - 1) + 1) // stride))
        weight = build.reshape(spaced, (*shape[:axis], length * dilation, *shape[axis + 1 :]))
        weight = zero_padded(weight, [0], [taps[-1] * stride - length * dilation], axis)
    weight = build.reshape(
        weight, (groups, inputs // groups, outputs, taps[0], strides[0], taps[1], strides[1])
    )
    for axis, count in ((3, taps[0]), (5, taps[1])):
        weight = build.take_slice(weight, axis, count - 1, count, -1)
    weight = build.reshape(
        build.permute(weight, (3, 5, 1, 0, 4, 6, 2)),
        (*taps, inputs // groups, groups * outputs * strides[0] * strides[1]),
    )
    # Output padding may ask for more positions than the input reaches.
    after = [
        count - 1 + -(-max(stride, dilation) // stride)
        for count, stride, dilation in zip(taps, strides, dilations, strict=True)
    ]
    phases = ops.Convolution((1, 1), (1, 1), groups)(
        zero_padded(image, [count - 1 for count in taps], after), weight
    )
    if bias is not None:  # before the phases are woven, so that it joins the epilogue
        spread = ops.Tile(1, strides[0] * strides[1])(
            build.reshape(_single(bias), (groups, outputs))
        )
        phases = build.math("add", phases, build.flatten(spread))
    batch, height, width, _ = phases.shape
    result = build.permute(
        build.reshape(phases, (batch, height, width, groups, *strides, outputs)),
        (0, 1, 4, 2, 5, 3, 6),
    )
    result = build.reshape(
        result, (batch, height * strides[0], width * strides[1], groups * outputs)
    )
    return build.take_slice(
        build.take_slice(result, 1, padding[0], size[0]), 2, padding[1], size[1]
    )


@translates("conv1d conv2d")
def conv(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[Dim] = (1,),
    padding: Sequence[Dim] | str = (0,),
    dilation: Sequence[Dim] = (1,),
    groups: Dim = 1,
) -> Node:
    return convolution(call, x, weight, bias, stride, padding, dilation, False, None, groups)


@translates("conv_transpose1d conv_transpose2d")
def conv_transpose(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[Dim] = (1,),
    padding: Sequence[Dim] = (0,),
    output_padding: Any = None,
    groups: Dim = 1,
    dilation: Sequence[Dim] = (1,),
) -> Node:
    return convolution(call, x, weight, bias, stride, padding, dilation, True, None, groups)
