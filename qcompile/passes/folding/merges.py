"""Restates a scatter or a concat as a choice between reads, so that later moves can see through
it.
"""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import is_nonnegative
from qcompile.ir.graph import Node, coming_from, substituted
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import I32, I64, broadcast_shapes, replaced
from qcompile.passes.folding.analysis import moved_operands

_SMALL_MAP = 1 << 15
_MOST_PARTS = 8


def as_where(node: Node) -> Node | None:
    if isinstance(node.op, ops.Where):
        return node
    with coming_from(node.origin):
        if isinstance(node.op, ops.Concat):
            return _concat_as_where(node, node.op.axis)
        if type(node.op) is ops.Scatter and not node.op.accumulate:
            return _scatter_as_where(node, node.op.axis)
    return None


def _concat_as_where(node: Node, axis: int) -> Node | None:
    if len(node.inputs) > _MOST_PARTS or not all(
        is_nonnegative(x.shape[axis] - 1) for x in node.inputs
    ):
        return None
    result, length = None, node.shape[axis]
    start: Dim = 0
    for part in node.inputs:
        spread = ops.Pad(axis, start, length - start - part.shape[axis], "edge")(part)
        is_earlier = build.math("lt", build.iota(length, axis, node.rank), start)
        result = spread if result is None else build.where(is_earlier, result, spread)
        start = start + part.shape[axis]
    return result


def _scatter_as_where(node: Node, axis: int) -> Node:
    data, values, *indices = node.inputs
    picked = broadcast_shapes(index.shape for index in indices)
    count, stop = product(picked), axis + len(indices)
    dtype = I32 if isinstance(count, int) and count < 2**31 else I64
    numbers = build.reshape(build.cast(build.iota(count), dtype), picked)
    writers = build.cast(
        ops.LastWriter(0)(build.full(data.shape[axis:stop], count, dtype), numbers, *indices), I64
    )
    rows = build.reshape(values, (*data.shape[:axis], count, *data.shape[stop:]))
    if is_nonnegative(count - 1):
        written = ops.Gather(axis)(rows, build.math("min", writers, count - 1))
    else:  # there may be no row to read
        spare = build.full(replaced(rows.shape, axis, 1), 0, rows.dtype)
        written = ops.Gather(axis)(ops.Concat(axis)(rows, spare), writers)
    mask = build.reshape(
        build.math("lt", writers, count), (1,) * axis + writers.shape + (1,) * (data.rank - stop)
    )
    return ops.Where()(mask, written, data)


def read_through_scatter(node: Node) -> Node | None:
    """A scatter is stored before it is moved, unless a map of its writers takes less memory."""
    for operand in () if isinstance(node.op, ops.Reshape) else moved_operands(node):
        scatter = operand
        while isinstance(scatter.op, ops.Reshape | ops.Lookup | ops.Rescale):
            scatter = scatter.inputs[0]
        if type(scatter.op) is ops.Scatter and not scatter.op.accumulate:
            places = product(
                scatter.shape[scatter.op.axis : scatter.op.axis + len(scatter.inputs) - 2]
            )
            if is_nonnegative(scatter.type.nbytes - 4 * places) or is_nonnegative(
                _SMALL_MAP - places
            ):
                with coming_from(scatter.origin):
                    return substituted(node, {scatter: _scatter_as_where(scatter, scatter.op.axis)})
    return None
