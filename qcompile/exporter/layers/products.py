"""Matrix products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from qcompile.exporter.layers.precision import single
from qcompile.exporter.sizes import static
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product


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


def zero_padded(x: Node, before: Sequence[Dim], after: Sequence[Dim], first_axis: int = 1) -> Node:
    for axis, widths in enumerate(zip(before, after, strict=True), first_axis):
        x = build.pad_with(x, axis, *widths, build.scalar(0, x.dtype))
    return x


def transposed_convolution(
    image: Node,
    weight: Node,
    bias: Node | None,
    strides: tuple[int, int],
    dilations: tuple[int, int],
    padding: Sequence[Dim],
    size: Sequence[Dim],
    groups: int,
) -> Node:
    """One plain convolution gives every phase of the stride, so nothing is multiplied by
    inserted zeros.
    """
    inputs, outputs, *kernel = (static(dim, "a weight's size") for dim in weight.shape)
    taps, is_codes = [], _is_dequantized(image)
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
    image = zero_padded(image, [count - 1 for count in taps], after)
    real = list(map(_real_taps, kernel, strides, dilations, taps))
    # A zero that pads the kernel would turn an infinite or NaN pixel into NaN for its neighbours.
    if is_codes or all(
        len(x) == count for each, count in zip(real, taps, strict=True) for x in each
    ):
        phases = ops.Convolution((1, 1), (1, 1), groups)(image, weight)
    else:
        phases = _phase_by_phase(image, weight, real, groups)
    if bias is not None:  # before the phases are woven, so that it joins the epilogue
        spread = ops.Tile(1, strides[0] * strides[1])(
            build.reshape(single(bias), (groups, outputs))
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


def _is_dequantized(x: Node) -> bool:
    while isinstance(x.op, ops.Move | ops.Cast):
        x = x.inputs[0]
    return isinstance(x.op, ops.Dequantize)


def _real_taps(length: int, stride: int, dilation: int, count: int) -> list[range]:
    """For each phase, the taps of the flipped kernel that hold a weight."""
    found = []
    for phase in range(stride):
        places = {(count - 1 - tap) * stride + phase: tap for tap in range(count)}
        taps = [tap for at, tap in places.items() if at % dilation == 0 and at // dilation < length]
        step = dilation // math.gcd(stride, dilation)
        found.append(range(taps[0], taps[-1] + 1, step) if taps else range(0))
    return found


def _phase_by_phase(
    image: Node, weight: Node, real: Sequence[Sequence[range]], groups: int
) -> Node:
    shape = ops.Convolution((1, 1), (1, 1), groups).infer(image.type, weight.type).shape
    count = len(real[0]) * len(real[1])
    outputs = floor_divide(shape[3], groups * count)
    by_phase, parts = build.reshape(weight, (*weight.shape[:3], groups, count, outputs)), []
    for phase, taps in enumerate(itertools.product(*real)):
        sums = build.full((*shape[:3], groups * outputs), 0, image.dtype)
        if all(taps):
            pixels, factors = image, build.take_slice(by_phase, 4, phase, 1)
            for axis, each in enumerate(taps):
                pixels = build.take_slice(
                    pixels, axis + 1, each[0], shape[axis + 1] + each[-1] - each[0]
                )
                factors = build.take_slice(factors, axis, each[0], len(each), each.step)
            factors = build.reshape(factors, (*factors.shape[:3], groups * outputs))
            sums = ops.Convolution((1, 1), (taps[0].step, taps[1].step), groups)(pixels, factors)
        parts.append(build.reshape(sums, (*shape[:3], groups, 1, outputs)))
    return build.reshape(build.concat(parts, 4), shape)
