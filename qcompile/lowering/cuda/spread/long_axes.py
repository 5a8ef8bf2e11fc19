"""Cuts a long reduction, scan or mask into parts. A second kernel joins them in a fixed order."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, interval
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, Substitution, product
from qcompile.ir.types import F32, F64, I64, is_float
from qcompile.lowering.cuda.code import BLOCK_THREADS
from qcompile.lowering.cuda.fragments import MULTIPROCESSORS
from qcompile.lowering.cuda.spread.scans import PositionsInParts

# A block takes each part of a row, and a thread each part of a column.
_ROW_PART, _COLUMN_PART, _MASK_PART = 4096, 64, 2048
_FEWEST_PARTS = 4
_BUSY_BLOCKS = 4 * MULTIPROCESSORS


def _part_length(outer: Dim, length: Dim, inner: Dim, typical: Substitution) -> int | None:
    """None where the rows are short, or so many that they fill the GPU."""
    part, busy = (
        (_ROW_PART, _BUSY_BLOCKS) if inner == 1 else (_COLUMN_PART, _BUSY_BLOCKS * BLOCK_THREADS)
    )
    is_long = typical.integer(length) > _FEWEST_PARTS * part
    return part if is_long and typical.integer(outer * inner) < busy else None


def _may_be_long(outer: Dim, length: Dim, inner: Dim) -> bool:
    """Nothing but its length could give a single row more blocks, however short the example."""
    return outer == inner == 1 and interval(length)[1] > _FEWEST_PARTS * _ROW_PART


def _in_parts(x: Node, part: int, neutral: float) -> Node:
    """Cuts the second of three axes."""
    outer, length, inner = x.shape
    count = ceil_divide(length, part)
    whole = build.pad_with(x, 1, 0, count * part - length, build.scalar(neutral, x.dtype))
    return build.reshape(whole, (outer, count, part, inner))


def reduced(node: Node, typical: Substitution) -> Node:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Reduce)
    axes = sorted(op.axes)
    before = [axis for axis in range(axes[-1]) if axis not in axes]
    groups = before, axes, range(axes[-1] + 1, x.rank)
    outer, length, inner = (product(x.shape[axis] for axis in group) for group in groups)
    part = _part_length(outer, length, inner, typical)
    part = _ROW_PART if _may_be_long(outer, length, inner) else part
    if part is None or x.type.size == 0:
        return node
    x = build.permute(x, [axis for group in groups for axis in group])
    x = build.reshape(x, (outer, length, inner))
    while part is not None:
        parts = _in_parts(x, part, identity(op.function, x.dtype))
        x = build.reshape(build.reduce(op.function, parts, [2]), (outer, parts.shape[1], inner))
        part = _part_length(outer, x.shape[1], inner, typical)
    return build.reshape(build.reduce(op.function, x, [1]), node.shape)


def running(node: Node, typical: Substitution, *, is_first: bool = True) -> Node:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Running)
    outer, inner = product(x.shape[: op.axis]), product(x.shape[op.axis + 1 :])
    length = x.shape[op.axis]
    part = _part_length(outer, length, inner, typical)
    part = _ROW_PART if is_first and _may_be_long(outer, length, inner) else part
    # A part's product may overflow where the whole one is zero by then.
    if part is None or x.type.size == 0 or (op.function == "mul" and is_float(x.dtype)):
        return node
    wide = F64 if x.dtype == F32 and op.function == "add" else x.dtype
    neutral = identity(op.function, wide)
    parts = _in_parts(build.reshape(build.cast(x, wide), (outer, length, inner)), part, neutral)
    within, count = ops.Running(op.function, 2)(parts), parts.shape[1]
    totals = build.pad_with(
        build.take_slice(within, 2, part - 1, 1), 1, 1, 0, build.scalar(neutral, wide)
    )
    earlier = running(ops.Running(op.function, 1)(totals), typical, is_first=False)
    joined = build.math(op.function, build.take_slice(earlier, 1, 0, count), within)
    joined = build.take_slice(build.reshape(joined, (outer, count * part, inner)), 1, 0, length)
    return build.cast(build.reshape(joined, node.shape), node.dtype)


def positions(node: Node, typical: Substitution) -> Node:
    op, (weights,) = node.op, node.inputs
    assert isinstance(op, ops.Positions)
    if weights.type.size == 0:
        return node
    if interval(length := weights.shape[0])[1] <= _MASK_PART:
        ends = build.reshape(ops.Size(op.count)(), (1,))
        return PositionsInParts(op.count)(build.reshape(weights, (1, length)), ends)
    parts = _in_parts(build.reshape(weights, (1, length, 1)), _MASK_PART, 0)
    parts = build.reshape(parts, parts.shape[1:3])
    counts = build.flatten(build.reduce("add", build.cast(parts, I64), [1]))
    ends = running(ops.Running("add", 0)(counts), typical, is_first=False)
    return PositionsInParts(op.count)(parts, ends)
