"""Moves that need no index tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qcompile.exporter.fx.native.value import Native, Value, codes_of, moved
from qcompile.exporter.fx.registry import Call, axis_of, moves, static, translates
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, choose, floor_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F64, I64

_TO_THE_END = 2**62


@moves("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")
def identity(call: Call, x: Node, *_: Any, **__: Any) -> Node:
    return x


@moves("view.default view_copy.default _unsafe_view reshape")
def reshape(call: Call, x: Node, shape: Sequence[Dim]) -> Node:
    # Torch may have simplified the result's shape by a guard that is not kept.
    for asked, size in zip(shape, call.shape, strict=True):
        if asked not in (-1, size):
            call.sizes.require_equal(asked, size)
    return build.reshape(x, call.shape)


@moves("flatten.using_ints")
def flatten(call: Call, x: Node, start: int = 0, end: int = -1) -> Node:
    first, last = axis_of(start, x.rank), axis_of(end, x.rank)
    return reshape(call, x, (*x.shape[:first], -1, *x.shape[last + 1 :]))


@moves("unflatten.int")
def unflatten(call: Call, x: Node, dim: int, sizes: Sequence[Dim]) -> Node:
    axis = axis_of(dim, x.rank)
    return reshape(call, x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@moves("unsqueeze", ignores="dim")
def unsqueeze(call: Call, x: Node, *_: Any) -> Node:
    return build.reshape(x, call.shape)


@moves("squeeze")
def squeeze(call: Call, x: Node, dim: int | Sequence[int] | None = None) -> Node:
    axes = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    for size in (x.shape[axis] for axis in axes):
        if not isinstance(size, int):  # traced as if it were not 1
            call.sizes.require(maximum(size - 2, -size), f"{size} != 1")
    return build.reshape(x, call.shape)


@moves("permute")
def permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return build.permute(x, [axis_of(dim, x.rank) for dim in dims])


@moves("transpose.int t")
def transpose(call: Call, x: Node, dim0: int = 0, dim1: int = -1) -> Node:
    a, b = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return build.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@moves("expand", ignores="size implicit")
def expand(call: Call, x: Node, *_: Any, **__: Any) -> Node:
    return build.broadcast(x, call.shape)


def sliced(
    call: Call, x: Node, example: Any, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Node:
    """Python's slice. `example` is a fake tensor with the shape of the result."""
    axis, stride = axis_of(dim, x.rank), static(step, "the step of a slice")
    size = x.shape[axis]

    def clamped(at: Dim | None, default: Dim) -> Dim:
        if at is None:
            return default
        if isinstance(at, int) and at >= _TO_THE_END:
            return size
        return choose(at, minimum(at, size), maximum(at + size, 0))

    first = clamped(start, 0)
    count = ceil_divide(maximum(clamped(end, size) - first, 0), stride)
    count = call.sizes.settled(example.shape[axis], count)
    return build.take_slice(x, axis, first, count, stride)


@moves("slice.Tensor")
def slice_(
    call: Call,
    x: Node,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Node:
    return sliced(call, x, call.result, dim, start, end, step)


def selected(x: Node, dim: int, index: Dim) -> Node:
    axis = axis_of(dim, x.rank)
    size = x.shape[axis]
    if not isinstance(index, int) or not isinstance(size, int):
        return build.gather(x, axis, [build.checked(build.scalar(index, I64), size, wrap=True)])
    one = build.take_slice(x, axis, index % size, 1)
    return build.reshape(one, x.shape[:axis] + x.shape[axis + 1 :])


@translates("select.int", native=True)
def select(call: Call, x: Value, dim: int, index: Dim) -> Value:
    result = moved(x, lambda codes: selected(codes, dim, index))
    if isinstance(x, Native) and isinstance(result, Native):
        one_channel = x.axis == axis_of(dim, x.codes.rank) and not result.scale.rank
        if one_channel and x.scheme == "per_channel":
            return replace(result, scale=build.cast(result.scale, F64), axis=None)
    return result


@translates(
    "split split_with_sizes chunk unsafe_split unsafe_split_with_sizes",
    native=True,
    ignores="split_size split_sizes chunks",
)
def split(call: Call, x: Value, sections: Any, dim: int = 0) -> list[Value]:
    axis = axis_of(dim, codes_of(x).rank)
    parts = []
    start: Dim = 0
    for example in call.result:
        count = call.sizes.dim(example.shape[axis])
        parts.append(_part(x, axis, start, count))
        start = start + count
    size = codes_of(x).shape[axis]
    call.sizes.require(minimum(start - size, size - start), f"{size} == {start}")
    return parts


def _part(x: Value, axis: int, start: Dim, count: Dim) -> Value:
    return moved(x, lambda codes: build.take_slice(codes, axis, start, count))


@translates("unbind.int", native=True)
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [select(call, x, dim, index) for index in range(len(call.result))]


@moves("flip")
def flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(dim, x.rank) for dim in dims if x.rank):
        x = ops.Slice(axis, x.shape[axis] - 1, -1, x.shape[axis])(x)
    return x


@moves("roll")
def roll(call: Call, x: Node, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Node:
    if not dims or not x.rank:
        return build.reshape(ops.Roll(0, shifts[0])(build.flatten(x)), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = ops.Roll(axis_of(dim, x.rank), shift)(x)
    return x


@moves("repeat tile")
def repeat(call: Call, x: Node, repeats: Sequence[Dim]) -> Node:
    rank = max(x.rank, len(repeats))
    x = build.reshape(x, (1,) * (rank - x.rank) + x.shape)
    for axis, times in enumerate(repeats, rank - len(repeats)):
        if times != 1:
            x = ops.Tile(axis, times)(x)
    return x


@moves("repeat_interleave.self_int", ignores="output_size")
def repeat_interleave(call: Call, x: Node, repeats: Dim, dim: int | None = None, **_: Any) -> Node:
    x = build.flatten(x) if dim is None or not x.rank else x
    return ops.Repeat(axis_of(dim or 0, x.rank), repeats)(x)


@moves("pixel_shuffle")
def pixel_shuffle(call: Call, x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    cells = (*batch, floor_divide(channels, factor**2), factor, factor, height, width)
    return _reordered(call, build.reshape(x, cells), (3, 1, 4, 2))


@moves("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: Node, factor: int) -> Node:
    cells = (*x.shape[:-2], call.shape[-2], factor, call.shape[-1], factor)
    return _reordered(call, build.reshape(x, cells), (2, 4, 1, 3))


def _reordered(call: Call, cells: Node, last_four: Sequence[int]) -> Node:
    channels = cells.rank - 5
    order = [*range(channels + 1), *(channels + axis for axis in last_four)]
    return build.reshape(build.permute(cells, order), call.shape)


@moves("channel_shuffle")
def channel_shuffle(call: Call, x: Node, groups: Dim) -> Node:
    grouped = build.reshape(x, (x.shape[0], groups, floor_divide(x.shape[1], groups), *x.shape[2:]))
    return build.reshape(transpose(call, grouped, 1, 2), x.shape)


@moves("unfold")
def unfold(call: Call, x: Node, dimension: int, size: int, step: int) -> Node:
    if not x.rank:
        return build.broadcast(x, call.shape)
    axis = axis_of(dimension, x.rank)
    call.sizes.require(x.shape[axis] - size, f"{x.shape[axis]} >= {size}")
    windows = build.windows(x, axis, call.shape[axis], size, step)
    return build.permute(windows, [*range(axis + 1), *range(axis + 2, windows.rank), axis + 1])


@moves("diagonal.default")
def diagonal(call: Call, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    rows, columns, count = axis_of(dim1, x.rank), axis_of(dim2, x.rank), call.shape[-1]
    x = build.take_slice(x, rows, max(-offset, 0), count)
    x = build.take_slice(x, columns, max(offset, 0), count)
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    x = build.permute(x, [*others, rows, columns])
    return build.gather(x, len(others), [build.iota(count)] * 2)
