"""Constants, sizes, and moves that need no index tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import MOST_NODES
from qcompile.exporter.onnx import values
from qcompile.exporter.onnx.dimensions import imply_equal
from qcompile.exporter.onnx.registry import Call, axis_of, moves, translates
from qcompile.exporter.onnx.sizes import FAR, vector_of
from qcompile.exporter.onnx.values import Value, moved, node_of
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import (
    ceil_divide,
    choose,
    floor_divide,
    is_nonnegative,
    maximum,
    minimum,
    running_totals,
)
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, exact_quotient, product, total
from qcompile.ir.types import F32, I64, Array, expect, is_float

Axes = Sequence[int] | None


@translates("Constant")
def constant(
    call: Call,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    for given, dtype in (
        (value_float, F32),
        (value_floats, F32),
        (value_int, I64),
        (value_ints, I64),
    ):
        value = value if given is None else np.array(given, dtype)
    assert value is not None
    return values.constant(value)


@translates("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node, *, value: Array | None = None) -> Value:
    element = values.constant(np.zeros((), F32) if value is None else value.reshape(()))
    return moved(element, lambda node: build.broadcast(node, call.sizes.dims(shape)))


@translates("Range", ignores="stash_type")
def range_(call: Call, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    start, limit, delta = (build.reshape(x, ()) for x in (start, limit, delta))
    step = build.value_of(delta)
    if is_float(start.dtype) or step is None:
        wide = [build.cast(x, np.dtype(float)) for x in (limit, start, delta)]
        steps = build.math("ceil", build.math("div", build.math("sub", *wide[:2]), wide[2]))
        steps = build.math("max", build.math("min", steps, FAR), 0)  # so that the cast is defined
        (count,) = call.sizes.dims(build.cast(steps, I64))
    else:
        expect(step != 0, "the step of a range cannot be 0")
        (first,), (last,) = map(call.sizes.dims, (start, limit))
        count = ceil_divide((last - first) * int(np.sign(step)), abs(int(step)))
    dtype = F32 if is_float(start.dtype) and start.dtype.itemsize < 4 else start.dtype
    offsets = build.math(
        "mul", build.cast(build.iota(maximum(count, 0)), dtype), build.cast(delta, dtype)
    )
    return build.cast(build.math("add", offsets, build.cast(start, dtype)), start.dtype)


@translates("Shape", narrow=True)
def shape_of(call: Call, x: Value, *, start: int = 0, end: int | None = None) -> Node:
    return vector_of(node_of(x).shape[start:end])


@translates("Size", narrow=True)
def size_of(call: Call, x: Value) -> Node:
    return build.scalar(node_of(x).type.size, I64)


@moves("Identity")
def identity(call: Call, x: Node) -> Node:
    return x


@moves("Reshape")
def reshape(call: Call, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    dims = list(call.sizes.dims(shape))
    for axis, dim in enumerate(dims):
        # A symbolic size that comes out as 0 is taken to mean 0: it is then an empty input's.
        if not allowzero and axis < x.rank and (dim == 0 or not is_nonnegative(dim)):
            dims[axis] = choose(minimum(dim, -dim), x.shape[axis], dim)
    known = product([choose(dim, dim, 1) for dim in dims])
    rest = exact_quotient(x.type.size, known)
    rest = floor_divide(x.type.size, known) if rest is None else rest
    return build.reshape(x, [choose(dim, dim, rest) for dim in dims])


@moves("Flatten")
def flatten(call: Call, x: Node, *, axis: int = 1) -> Node:
    return build.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def given_axes(call: Call, operand: Node | None, attribute: Axes) -> Axes:
    """Later opsets take axes as an input."""
    if operand is None:
        return attribute
    return [] if operand.type.size == 0 else call.sizes.integers(operand, "the axes")


@moves("Squeeze")
def squeeze(call: Call, x: Node, operand: Node | None = None, *, axes: Axes = None) -> Node:
    axes = given_axes(call, operand, axes)
    if axes is None:
        axes = [axis for axis, dim in enumerate(x.shape) if dim == 1]
        for dim in x.shape:  # the rank must be the same for every call
            if not isinstance(dim, int):
                call.sizes.require(maximum(dim - 2, -dim), f"{dim} != 1")
    dropped = {axis_of(axis, x.rank) for axis in axes}
    return build.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@moves("Unsqueeze")
def unsqueeze(call: Call, x: Node, operand: Node | None = None, *, axes: Axes = None) -> Node:
    axes, shape = given_axes(call, operand, axes) or (), list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return build.reshape(x, shape)


@moves("Transpose")
def transpose(call: Call, x: Node, *, perm: Axes = None) -> Node:
    return build.permute(x, range(x.rank)[::-1] if perm is None else perm)


@moves("Expand")
def expand(call: Call, x: Node, shape: Node) -> Node:
    dims = call.sizes.dims(shape)
    rank = max(x.rank, len(dims))
    have, want = ((1,) * (rank - len(each)) + tuple(each) for each in (x.shape, dims))
    result = []
    for own, other in zip(have, want, strict=True):
        if own != 1:
            call.sizes.require(
                maximum(minimum(other - own, own - other), minimum(other - 1, 1 - other)),
                f"{other} == {own}",
            )
        result.append(other if own == 1 else own)
    return build.broadcast(x, result)


@moves("Tile")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    for axis, times in enumerate(call.sizes.dims(repeats)):
        x = x if times == 1 else ops.Tile(axis, times)(x)
    return x


@moves("Slice")
def slice_(
    call: Call,
    x: Node,
    starts: Node,
    ends: Node,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    firsts, lasts = call.sizes.dims(starts), call.sizes.dims(ends)
    chosen = range(len(firsts)) if axes is None else call.sizes.integers(axes, "the axes")
    strides = [1] * len(firsts) if steps is None else call.sizes.integers(steps, "the steps")
    for given, start, end, stride in zip(chosen, firsts, lasts, strides, strict=True):
        expect(stride != 0, "the step of a slice cannot be 0")
        axis, step = axis_of(given, x.rank), max(min(stride, 2**31), -(2**31))
        size = x.shape[axis]
        if step > 0:
            first = _clamped(start, size, 0, size)
            span = _clamped(end, size, 0, size) - first
        else:
            first = _clamped(start, size, minimum(size - 1, 0), size - 1)
            span = first - _clamped(end, size, -1, size - 1)
        x = build.take_slice(x, axis, first, ceil_divide(maximum(span, 0), abs(step)), step)
    return x


def _clamped(at: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(at, int) and abs(at) >= FAR:
        return high if at > 0 else low
    return choose(at, minimum(at, high), maximum(at + size, low))


@translates("Concat")
def concat(call: Call, *parts: Node, axis: int) -> Node:
    axis = axis_of(axis, parts[0].rank)
    filled = [x.shape for x in parts if x.shape[axis] != 0]  # empty parts may have any shape
    for at, dims in enumerate(zip(*filled, strict=False)):
        if at != axis:
            imply_equal(call.sizes, dims)
    return build.concat(parts, axis)


@translates("Split")
def split_(
    call: Call,
    x: Node,
    lengths: Node | None = None,
    *,
    axis: int = 0,
    split: Axes = None,
    num_outputs: int | None = None,
) -> list[Node]:
    axis, count = axis_of(axis, x.rank), num_outputs or call.outputs
    if count > MOST_NODES:
        raise UnsupportedError(f"a tensor may be split into at most {MOST_NODES:,} parts")
    sizes: list[Dim] = list(call.sizes.dims(lengths) if lengths is not None else split or ())
    if not sizes:
        sizes = [ceil_divide(x.shape[axis], count)] * (count - 1)
        sizes.append(x.shape[axis] - total(sizes))
    *starts, end = running_totals(sizes)
    call.sizes.require_equal(end, x.shape[axis])
    return [build.take_slice(x, axis, *part) for part in zip(starts, sizes, strict=True)]


@translates("Pad")
def pad(
    call: Call,
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Node:
    widths = call.sizes.derived(pads, "the widths")
    chosen = range(x.rank) if axes is None else call.sizes.integers(axes, "the axes")
    is_given = value is not None and value.type.size != 0
    filler = (
        build.reshape(value, ()) if value is not None and is_given else build.scalar(0, x.dtype)
    )
    half = len(widths) // 2
    for given, before, after in zip(chosen, widths[:half], widths[half:], strict=True):
        axis = axis_of(given, x.rank)
        start, end = maximum(-before, 0), maximum(-after, 0)
        before, after = maximum(before, 0), maximum(after, 0)
        if mode == "constant":
            x = build.pad_with(x, axis, before, after, filler)
        x = build.take_slice(x, axis, start, x.shape[axis] - start - end)
        if mode != "constant" and (before, after) != (0, 0):
            x = ops.Pad(axis, before, after, mode)(x)
    return x


@moves("DepthToSpace")
def depth_to_space(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    depth, block = floor_divide(channels, blocksize**2), (blocksize, blocksize)
    cells = (*block, depth) if mode == "DCR" else (depth, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    woven = build.permute(build.reshape(x, (batch, *cells, height, width)), order)
    return build.reshape(woven, (batch, depth, height * blocksize, width * blocksize))


@moves("SpaceToDepth")
def space_to_depth(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, *image = x.shape
    height, width = (floor_divide(size, blocksize) for size in image)
    cells = build.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return build.reshape(
        build.permute(cells, order), (batch, channels * blocksize**2, height, width)
    )
