"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from qcompile.exporter.layers.precision import single
from qcompile.exporter.sizes import static
from qcompile.ir import build, ops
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
