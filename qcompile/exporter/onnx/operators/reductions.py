"""Reductions and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from qcompile.exporter.layers import statistics
from qcompile.exporter.layers.precision import operand_as, widened
from qcompile.exporter.layers.selection import top_k
from qcompile.exporter.onnx.operators.shapes import Axes, flatten, given_axes
from qcompile.exporter.onnx.registry import Call, axis_of, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import is_float, is_integer

_MOST_SPELLED_FACTORS = 32


def without(x: Node, axes: Sequence[int], keepdims: int) -> Node:
    return build.reshape(
        x, [dim for axis, dim in enumerate(x.shape) if keepdims or axis not in axes]
    )


@translates("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceSumSquare ReduceL1 ReduceL2")
def reduce(
    call: Call,
    x: Node,
    operand: Node | None = None,
    *,
    axes: Axes = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    given = given_axes(call, operand, axes) or (() if noop_with_empty_axes else range(x.rank))
    chosen, kind, wide = sorted({axis_of(a, x.rank) for a in given}), call.name[6:], widened(x)
    if kind in ("Max", "Min"):
        result = build.reduce("max" if kind == "Max" else "min", wide, chosen)
    elif kind == "Sum" and (known := _repeated(wide)) is not None:  # a mask of ones gives a size
        count = build.math("mul", known, product([x.shape[a] for a in chosen]))
        result = build.broadcast(count, [1 if a in chosen else n for a, n in enumerate(x.shape)])
    elif kind == "Prod":
        result = _product(wide, chosen)
    elif kind == "Mean" and is_float(x.dtype):
        result = statistics.mean_of(wide, chosen)
    else:
        wide = build.math("abs", wide) if kind == "L1" else wide
        wide = build.math("mul", wide, wide) if kind in ("SumSquare", "L2") else wide
        result = build.reduce("add", wide, chosen)
        result = build.math("sqrt", result) if kind == "L2" else result
        if kind == "Mean":
            result = build.math("trunc_div", result, product([x.shape[a] for a in chosen]))
    return without(build.cast(result, x.dtype), chosen, keepdims)


def _repeated(x: Node) -> Node | None:
    """The one integer that fills it."""
    if isinstance(x.op, ops.Cast) and is_integer(x.dtype):
        return (known := _repeated(x.inputs[0])) and build.cast(known, x.dtype)
    is_filled = isinstance(x.op, ops.Broadcast) and is_integer(x.dtype) and not x.inputs[0].rank
    return x.inputs[0] if is_filled else None


def _product(x: Node, axes: Sequence[int]) -> Node:
    """A short one is spelled out, so that the product of a shape's entries stays a size."""
    counts = [x.shape[axis] for axis in axes]
    if not all(isinstance(count, int) and 0 < count <= _MOST_SPELLED_FACTORS for count in counts):
        return statistics.product_of(x, axes)
    for axis in axes:
        count = static(x.shape[axis], "the length of a product")
        first, *rest = (build.take_slice(x, axis, at, 1) for at in range(count))
        for factor in rest:
            first = build.math("mul", first, factor)
        x = first
    return x


@translates("ArgMax ArgMin")
def position_of_extreme(
    call: Call, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    axis = axis_of(axis, x.rank)
    call.sizes.require(x.shape[axis] - 1, f"{x.shape[axis]} >= 1")
    best = build.reduce("max" if call.name == "ArgMax" else "min", widened(x), [axis])
    found = statistics.position_along(x, best, axis, last=bool(select_last_index))
    return without(found, [axis], keepdims)


@translates("Hardmax")
def mark_greatest(call: Call, x: Node, *, axis: int | None = None) -> Node:
    rows, along = x, axis_of(-1 if axis is None else axis, x.rank)
    if call.opset < 13:
        rows, along = flatten(call, x, axis=1 if axis is None else axis), 1
    places = build.iota(rows.shape[along], along, rows.rank)
    best = build.reduce("max", widened(rows), [along])
    is_first = build.math("eq", places, statistics.position_along(rows, best, along))
    return build.reshape(build.cast(is_first, x.dtype), x.shape)


@translates("TopK", ignores="sorted")
def best(
    call: Call, x: Node, count: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Node]:
    """The results are sorted in any case."""
    return top_k(x, axis_of(axis, x.rank), call.sizes.dims(count)[0], largest=bool(largest))


@translates("CumSum CumProd")
def running(call: Call, x: Node, operand: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    axis = axis_of(call.sizes.integers(operand, "the axis")[0], x.rank)
    size = x.shape[axis]

    def turned(node: Node) -> Node:
        return build.take_slice(node, axis, size - 1, size, -1) if reverse else node

    terms, op = turned(widened(x)), ops.Running("add" if call.name == "CumSum" else "mul", axis)
    if exclusive:
        shifted = build.pad_with(
            terms, axis, 1, 0, build.scalar(int(op.function == "mul"), terms.dtype)
        )
        terms = build.take_slice(shifted, axis, 0, size)
    return build.cast(turned(op(terms)), x.dtype)


def softmax_in_opset(call: Call, x: Node, axis: int | None, opset: int) -> Node:
    rows = widened(x)
    if opset < 13 and axis_of(1 if axis is None else axis, x.rank) != x.rank - 1:
        rows, axis = flatten(call, rows, axis=1 if axis is None else axis), -1
    along = axis_of(-1 if axis is None else axis, rows.rank)
    shifted = build.math("sub", rows, build.reduce("max", rows, [along]))
    if call.name == "LogSoftmax":
        # The largest term is 1. Leaving it out of the sum keeps a result near 0 precise.
        is_top = build.math("eq", shifted, 0)
        others = build.where(is_top, build.scalar(0, rows.dtype), build.math("exp", shifted))
        ties, rest = (
            build.reduce("add", t, [along]) for t in (build.cast(is_top, rows.dtype), others)
        )
        excess = build.math("add", build.math("sub", ties, 1), rest)
        weights = build.math("sub", shifted, build.math("log1p", excess))
    elif x.dtype != rows.dtype:  # ONNX defines it by steps that each round to 16 bits
        powers = operand_as(build.math("exp", operand_as(shifted, x.dtype)), x.dtype)
        weights = build.math(
            "div", powers, operand_as(build.reduce("add", powers, [along]), x.dtype)
        )
    else:
        weights = build.softmax(rows, along, safe=False)[0]
    return build.cast(build.reshape(weights, x.shape), x.dtype)


@translates("Softmax LogSoftmax")
def softmax(call: Call, x: Node, *, axis: int | None = None) -> Node:
    return softmax_in_opset(call, x, axis, call.opset)
